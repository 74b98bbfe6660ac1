"""`x[indices]` and assignments to it, where the indices are tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._layout import broadcast_shape
from ..._problems import Unsupported
from ..symbolic import any_rule, check, node
from .gather_scatter import inverse, is_in_range, out_of_range, put, source_of, take

aten = torch.ops.aten

_MASK_COUNTS = (
    "how many elements a mask takes differs from step to step; keep the whole shape, and use `torch.where`"
)


def _counts_along(index: Tensor, length: int) -> int | None:
    """The dimension along which an index counts through all of `length`, if that is all it does."""
    found = node(index)
    is_counting = source_of(found).op == "iota" and source_of(found).size == found.size == length
    is_in_order = found.op == "iota" or is_counting and found.attributes[0].runs() == [(length, 1)]
    return index.shape.index(length) if is_counting and is_in_order and length in index.shape else None


class _Advanced:
    """`x[indices]` as one `take`: of `[places..., flat, others...]`, where `flat` is the indexed dimensions.

    An index such as the `arange(batch)` of `x[arange(batch), i]` only lines a dimension up with the places.
    """

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        given = {at: it.long() for at, it in enumerate(indices) if it is not None}
        if any(it is not None and it.dtype in (torch.bool, torch.uint8) for it in indices):
            raise Unsupported(_MASK_COUNTS)
        self.places = broadcast_shape([it.shape for it in given.values()])
        given = {
            at: it.view([1] * (len(self.places) - it.dim()) + list(it.shape)) for at, it in given.items()
        }
        self.dim, self._others = len(self.places), [at for at in range(x.dim()) if at not in given]
        # Indexed dimensions that are neighbours keep their place in the result, and otherwise come first.
        self._first = min(given) if max(given) - min(given) < len(given) else 0
        lined_up: dict[int, int] = {}
        for at, index in given.items():
            if (place := _counts_along(index, x.shape[at])) is not None:
                lined_up.setdefault(place, at)
        flattened = [at for at in given if at not in lined_up.values()]
        self._order = [*[lined_up[place] for place in sorted(lined_up)], *flattened, *self._others]
        self._permuted = x.permute(self._order)
        trailing = [x.shape[at] for at in self._others]
        leading = [self.places[place] if place in lined_up else 1 for place in range(self.dim)]
        self.source = self._permuted.view([*leading, math.prod([x.shape[at] for at in flattened]), *trailing])
        index = torch.zeros([1] * self.dim, dtype=torch.int64)
        for at in flattened:
            own = _wrapped(given[at], x.shape[at], is_checked=len(flattened) > 1)
            index = own if at == flattened[0] else index * x.shape[at] + own
        self.index = index.view([*index.shape, *[1] * (1 + len(trailing))])

    def as_result(self, picked: Tensor) -> Tensor:
        picked = picked.squeeze(self.dim).expand([*self.places, *self.source.shape[self.dim + 1 :]])
        return picked.movedim(list(range(self.dim)), list(range(self._first, self._first + self.dim)))

    def as_values(self, values: Tensor) -> Tensor:
        rank = self.dim + len(self._others)
        values = values.view(([1] * rank + list(values.shape))[values.dim() :] if rank else [])
        return values.movedim(
            list(range(self._first, self._first + self.dim)), list(range(self.dim))
        ).unsqueeze(self.dim)

    def as_whole(self, source: Tensor) -> Tensor:
        return source.view(self._permuted.shape).permute(inverse(self._order))


def _wrapped(index: Tensor, length: int, is_checked: bool) -> Tensor:
    """Negative indices count from the end."""
    if is_in_range(node(index), length):
        return index
    if is_checked:
        check((index >= -length) & (index < length), out_of_range(length))
    return torch.where(index < 0, index + length, index)


@any_rule(aten.index, aten._unsafe_index)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    advanced = _Advanced(x, indices)
    return advanced.as_result(take(advanced.source, advanced.dim, advanced.index))


@any_rule(aten.index_put, aten._unsafe_index_put, aten._index_put_impl)
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any
) -> Tensor:
    given = [(at, it) for at, it in enumerate(indices) if it is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool:
        ((at, mask),) = given
        trailing = x.dim() - at - mask.dim()
        if math.prod(values.shape[: max(values.dim() - trailing, 0)]) == 1:
            values = values.view(values.shape[max(values.dim() - trailing, 0) :]).to(x.dtype)
            return torch.where(
                mask.view([*mask.shape, *[1] * trailing]), x + values if accumulate else values, x
            )
    advanced = _Advanced(x, indices)
    how = "sum" if accumulate else None
    return advanced.as_whole(
        put(advanced.source, advanced.dim, advanced.index, advanced.as_values(values), how)
    )


any_rule(aten.take)(lambda x, index: _index(x.flatten(), [index.flatten()]).view(index.shape))
any_rule(aten.put)(
    lambda x, index, values, accumulate=False: _index_put(
        x.flatten(), [index.flatten()], values.flatten(), accumulate
    ).view(x.shape)
)
