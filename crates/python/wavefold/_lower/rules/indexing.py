"""Reads and writes at indices that are tensors.

The graph gathers and scatters within rows. Here all other dimensions broadcast, so that no table is repeated
for each row that looks something up in it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._graph import Bounds, Node
from ..._problems import Unsupported
from ..symbolic import any_rule, check, graph, node, nodes_of, placed, rule, wrap
from .factories import iota
from .reductions import positions_along, reversed_order

aten, prims = torch.ops.aten, torch.ops.prims

_MASK_COUNTS = (
    "how many elements a mask takes differs from step to step; keep the whole shape, and use `torch.where`"
)


def _out_of_range(length: int) -> str:
    return f"an index is out of range for a dimension of {length}"


def _source_of(index: Node) -> Node:
    return _source_of(index.args[0]) if index.op == "layout" else index


def _is_in_range(index: Node, length: int) -> bool:
    """Whether that is certain."""
    source = _source_of(index)
    if source.op in ("argmax", "argsort", "top_k"):
        return math.prod([source.args[0].shape[axis] for axis in source.attributes[0]]) <= length
    return (
        source.op == "iota"
        and source.size <= length
        or source.number is not None
        and 0 <= source.number < length
    )


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _grouped(whole: Sequence[int], index: Tensor, dim: int) -> tuple[list[int], list[int]]:
    """The other dimensions that make rows, those which the index lacks first, and the ones that only it has."""
    others = [at for at in range(len(whole)) if at != dim]
    own = [at for at in others if whole[at] == 1 and index.shape[at] != 1]
    return sorted([at for at in others if at not in own], key=lambda at: index.shape[at] != 1), own


def _as_rows(index: Tensor, rows: list[int], within: list[int]) -> Node:
    shared = [index.shape[at] for at in rows if index.shape[at] != 1]
    return node(
        index.permute([*rows, *within]).view(*shared, math.prod([index.shape[at] for at in within])),
        torch.int64,
    )


def take(x: Tensor, dim: int, index: Tensor, is_checked: bool = True) -> Tensor:
    """`gather`, for tensors of one rank whose other dimensions broadcast."""
    dim %= x.dim()
    rows, own = _grouped(x.shape, index, dim)
    within = sorted([*own, dim])
    columns, shape = _as_rows(index, rows, within), [x.shape[at] for at in rows]
    bounds = (
        Bounds(placed(_out_of_range(x.shape[dim])), _is_in_range(columns, x.shape[dim]))
        if is_checked
        else None
    )
    sources = nodes_of(x.permute([*rows, *within]).view(*shape, x.shape[dim]))
    picked = [
        graph().add("gather", [it, columns], (*shape, columns.shape[-1]), it.dtype, bounds) for it in sources
    ]
    return (
        wrap(x.dtype, *picked)
        .view([*shape, *[index.shape[at] for at in within]])
        .permute(_inverse([*rows, *within]))
    )


def _scattered(op: str, shape: Sequence[int], dim: int, index: Tensor, values: Tensor) -> Tensor:
    """The sum or the largest of the values for each element of a tensor of this shape."""
    rows, own = _grouped(shape, index, dim)
    within, lengths = sorted([*own, dim]), [shape[at] for at in rows]
    columns = _as_rows(index, rows, within)
    values = values.expand([index.shape[at] if at in within else shape[at] for at in range(len(shape))])
    sources = nodes_of(values.permute([*rows, *within]).view(*lengths, columns.shape[-1]))
    sums = [graph().add(op, [it, columns], (*lengths, shape[dim]), it.dtype) for it in sources]
    return (
        wrap(values.dtype, *sums)
        .view([*lengths, *[shape[at] for at in within]])
        .permute(_inverse([*rows, *within]))
    )


def put(
    x: Tensor, dim: int, index: Tensor, values: Tensor, how: str | None = None, include_self: bool = True
) -> Tensor:
    """The reverse of `take`. Values that meet are combined `how`, or else the last wins."""
    dim, values = dim % x.dim(), values.to(x.dtype)
    if index.numel() == 0:
        return x
    if not _is_in_range(node(index), x.shape[dim]):
        check((index >= 0) & (index < x.shape[dim]), _out_of_range(x.shape[dim]))
    own = _grouped(x.shape, index, dim)[1]
    if how is None and index.shape[dim] == 1 and not own:
        return torch.where(positions_along(x, dim) == index, values, x)
    places = [length if at == dim or index.shape[at] != 1 else 1 for at, length in enumerate(x.shape)]
    if how is None:
        return _overwritten(x, dim, index, values, places, own)
    counts = _scattered("scatter_add", places, dim, index, torch.ones_like(index))
    combined = _combined(x, dim, index, values, how, include_self)
    if how == "mean":
        total = (counts + include_self).clamp(min=1)
        combined = combined / total if x.is_floating_point() or x.is_complex() else combined // total
    return (combined if include_self else torch.where(counts > 0, combined, x)).to(x.dtype)


def _overwritten(
    x: Tensor, dim: int, index: Tensor, values: Tensor, places: list[int], own: list[int]
) -> Tensor:
    within = [length if at == dim or at in own else 1 for at, length in enumerate(index.shape)]
    writers = iota(math.prod(within)).view(within)
    last = _scattered("scatter_max", places, dim, index, writers)
    is_last = take(last, dim, index, is_checked=False) == writers
    kept = torch.where(is_last, values, values.new_zeros(()))
    written = _scattered("scatter_add", x.shape, dim, index, kept.long() if x.dtype == torch.bool else kept)
    return torch.where(last >= 0, written.to(x.dtype), x)


def _combined(x: Tensor, dim: int, index: Tensor, values: Tensor, how: str, include_self: bool) -> Tensor:
    if x.dtype == torch.bool:
        return _combined(x.long(), dim, index, values.long(), how, include_self)
    if how in ("sum", "add", "mean"):
        sums = _scattered("scatter_add", x.shape, dim, index, values)
        return x + sums if include_self else sums
    if how == "amin":
        return reversed_order(
            _combined(reversed_order(x), dim, index, reversed_order(values), "amax", include_self)
        )
    values = values.expand([index.shape[at] if at == dim else length for at, length in enumerate(x.shape)])
    index = index.expand(values.shape)
    if include_self:
        index, values = (
            torch.cat([positions_along(x, dim).expand(x.shape), index], dim),
            torch.cat([x, values], dim),
        )
    if how == "amax":
        return _scattered("scatter_max", x.shape, dim, index, values)
    is_for = index.unsqueeze(dim) == positions_along(x, dim).unsqueeze(dim - x.dim())
    return torch.where(is_for, values.unsqueeze(dim), 1).prod(dim + 1)


def _cut(x: Tensor, shape: Sequence[int], spared: int | None = None) -> Tensor:
    return x[tuple([slice(None if at == spared else length) for at, length in enumerate(shape)])]


def _compacted(index: Tensor) -> Tensor:
    """An index without its repeats, such as those that `expand` adds for `gather`."""
    found = node(index)
    if found.op != "layout":
        return index
    return _cut(
        index,
        [
            length if stride else 1
            for length, stride in zip(index.shape, found.attributes[0].strides, strict=True)
        ],
    )


@any_rule(aten.gather)
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    source, columns = torch.atleast_1d(x, index)
    picked = take(_cut(source, columns.shape, dim % source.dim()), dim, _compacted(columns))
    return picked.expand(columns.shape).view(index.shape)


@any_rule(aten.scatter_reduce)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, values: Any, how: str | None, include_self: bool = True
) -> Tensor:
    whole = x.clone()
    target, index = torch.atleast_1d(whole, index)
    values = (
        _cut(torch.atleast_1d(values), index.shape) if isinstance(values, Tensor) else x.new_full((), values)
    )
    if index.numel() > 0:
        part = _cut(target, index.shape, dim % target.dim())
        lengths = [
            index.shape[at] if at == dim % target.dim() else it
            for at, it in enumerate(_compacted(index).shape)
        ]
        part.copy_(put(part, dim, _cut(index, lengths), values, how, include_self))
    return whole


any_rule(aten.scatter)(
    lambda x, dim, index, values, reduce=None: _scatter_reduce(x, dim, index, values, reduce)
)
any_rule(aten.scatter_add)(lambda x, dim, index, values: _scatter_reduce(x, dim, index, values, "sum"))


def _along(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """A vector of indices, with a tensor's rank."""
    return index.view([index.numel() if at == dim % x.dim() else 1 for at in range(x.dim())])


@any_rule(aten.index_select)
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    source = torch.atleast_1d(x)
    return take(source, dim, _along(source, dim, index))


@any_rule(aten.index_reduce)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, values: Any, how: str | None, include_self: bool = True
) -> Tensor:
    target = torch.atleast_1d(x)
    return put(target, dim, _along(target, dim, index), values, how, include_self).view(x.shape)


any_rule(aten.index_copy)(lambda x, dim, index, values: _index_reduce(x, dim, index, values, None))
any_rule(aten.index_add)(
    lambda x, dim, index, values, alpha=1: _index_reduce(
        x, dim, index, values if alpha == 1 else values * alpha, "sum"
    )
)


@any_rule(aten.flip, prims.rev)
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.dim() else ():
        x = take(x, dim, _along(x, dim, x.shape[dim] - 1 - iota(x.shape[dim])), is_checked=False)
    return x


@any_rule(aten.embedding)
def _embedding(
    table: Tensor, index: Tensor, padding: int = -1, scale_grad_by_freq: bool = False, *_: Any
) -> Tensor:
    if scale_grad_by_freq:
        raise Unsupported("`scale_grad_by_freq` is not supported; leave it off")
    rows = take(table, 0, index.view(-1, 1)).view(*index.shape, table.shape[1])
    return rows if padding < 0 else torch.where(index[..., None] == padding, rows.detach(), rows)


def _counts_along(index: Tensor, length: int) -> int | None:
    """The dimension along which an index counts through all of `length`, if that is all it does."""
    found = node(index)
    is_counting = _source_of(found).op == "iota" and _source_of(found).size == found.size == length
    is_in_order = found.op == "iota" or is_counting and found.attributes[0].runs() == [(length, 1)]
    return index.shape.index(length) if is_counting and is_in_order and length in index.shape else None


class _Advanced:
    """`x[indices]` as one `take`: of `[places..., flat, others...]`, where `flat` stands for the indexed dimensions.

    An index such as the `arange(batch)` of `x[arange(batch), i]` only lines a dimension up with the places.
    """

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        given = {at: it.long() for at, it in enumerate(indices) if it is not None}
        if any(it is not None and it.dtype in (torch.bool, torch.uint8) for it in indices):
            raise Unsupported(_MASK_COUNTS)
        self.places = torch.broadcast_shapes(*[it.shape for it in given.values()])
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
        return source.view(self._permuted.shape).permute(_inverse(self._order))


def _wrapped(index: Tensor, length: int, is_checked: bool) -> Tensor:
    """Negative indices count from the end."""
    if _is_in_range(node(index), length):
        return index
    if is_checked:
        check((index >= -length) & (index < length), _out_of_range(length))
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


any_rule(aten.put)(
    lambda x, index, values, accumulate=False: _index_put(
        x.flatten(), [index.flatten()], values.flatten(), accumulate
    ).view(x.shape)
)


@any_rule(aten.masked_scatter)
def _masked_scatter(x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    is_taken = mask.expand(x.shape).flatten()
    counts = is_taken.cumsum(0)
    check(counts[-1] <= values.numel(), "`masked_scatter` has fewer values than its mask takes")
    return torch.where(is_taken, take(values.flatten(), 0, counts - 1, is_checked=False), x.flatten()).view(
        x.shape
    )


@rule(aten.searchsorted)
def _searchsorted(
    edges: Tensor,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Tensor:
    """The number of edges before each value, which needs no order among them."""
    values = values if isinstance(values, Tensor) else torch.full((), values)
    edges, values = edges if edges.dim() == 1 else edges.unsqueeze(-2), values.unsqueeze(-1)
    is_after = edges > values if right or side == "right" else edges >= values
    return (~is_after).sum(-1).to(torch.int32 if out_int32 else torch.int64)


rule(aten.bucketize)(lambda values, edges, **options: _searchsorted(edges, values, **options))
