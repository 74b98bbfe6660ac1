"""Joins, padding, and the views that are more than an index map."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..slots import Detached, Interleaved, Negated, View, every_second
from ..symbolic import Symbolic, any_rule, common_dtype, graph, nodes_of, wrap

aten, prims = torch.ops.aten, torch.ops.prims

any_rule(aten._unsafe_view, aten._reshape_alias, aten._reshape_copy)(lambda x, size, *_: x.view(size))
any_rule(aten.detach)(lambda x: Symbolic([Detached(graph(), it) for it in x.slots], x.shape, x.dtype))
any_rule(aten._neg_view)(lambda x: Symbolic([Negated(graph(), it) for it in x.slots], x.shape, x.dtype))
any_rule(aten._conj, prims.conj)(
    lambda x: Symbolic([x.slots[0], Negated(graph(), x.slots[1])], x.shape, x.dtype)
)
any_rule(aten.view_as_real)(
    lambda x: Symbolic([Interleaved(graph(), x.slots)], (*x.shape, 2), x.dtype.to_real())
)


@any_rule(aten.view_as_complex)
def _view_as_complex(x: Symbolic) -> Tensor:
    parts = [View(graph(), x.slots[0], every_second(tuple(x.shape), start)) for start in (0, 1)]
    return Symbolic(parts, x.shape[:-1], x.dtype.to_complex())


@any_rule(aten.cat)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = common_dtype(*tensors)
    # An empty vector may stand among tensors of any shape.
    tensors = [it.to(dtype) for it in tensors if it.shape != (0,)] or [tensors[0].to(dtype)]
    axis = dim % tensors[0].dim() - tensors[0].dim()
    return wrap(dtype, *[graph().concat(parts, axis) for parts in zip(*map(nodes_of, tensors), strict=True)])


@any_rule(aten.constant_pad_nd)
def _constant_pad(x: Tensor, pad: Sequence[int], value: Any = 0) -> Tensor:
    for at in range(len(pad) // 2):
        dim, sides = -1 - at, pad[2 * at : 2 * at + 2]
        before, after = (x.new_full([*x.shape[:dim], max(it, 0), *x.shape[dim:][1:]], value) for it in sides)
        x = torch.cat([before, x, after], dim)
        x = x.narrow(dim, max(-sides[0], 0), x.shape[dim] + min(sides[0], 0) + min(sides[1], 0))
    return x


def _replaced_part(view: Any, x: Tensor, part: Tensor, *where: Any, **options: Any) -> Tensor:
    whole = x.clone()
    view(whole, *where, **options).copy_(part)
    return whole


for _name in ("slice", "select", "diagonal", "as_strided"):
    _view = getattr(aten, _name)
    any_rule(getattr(aten, _name + "_scatter"))(
        lambda *args, view=_view, **options: _replaced_part(view, *args, **options)
    )


@any_rule(aten.repeat)
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.dim()) + list(x.shape), strict=True))
    spaced = x.view([it for _, length in pairs for it in (1, length)])
    return spaced.expand([it for pair in pairs for it in pair]).view(
        [count * length for count, length in pairs]
    )
