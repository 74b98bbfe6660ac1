"""`take` and `put`, to which all reads and writes at indices come down.

The graph gathers and scatters within rows. Here all other dimensions broadcast, so that no table is repeated
for each row that looks something up in it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._graph import Bounds, Node
from ..symbolic import check, graph, node, nodes_of, placed, straight, wrap
from .factories import iota
from .reductions import positions_along, reversed_order


def out_of_range(length: int) -> str:
    return f"an index is out of range for a dimension of {length}"


def source_of(index: Node) -> Node:
    return source_of(index.args[0]) if index.op == "layout" else index


def is_in_range(index: Node, length: int) -> bool:
    """Whether that is certain."""
    source = source_of(index)
    if source.op in ("argmax", "argsort", "top_k"):
        return math.prod([source.args[0].shape[axis] for axis in source.attributes[0]]) <= length
    return (
        source.op == "iota"
        and source.size <= length
        or source.number is not None
        and 0 <= source.number < length
    )


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _grouped(whole: Sequence[int], index: Tensor, dim: int) -> tuple[list[int], list[int]]:
    """The other dimensions that make rows, with those that the index lacks first; and those only it has."""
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
        Bounds(placed(out_of_range(x.shape[dim])), is_in_range(columns, x.shape[dim])) if is_checked else None
    )
    sources = nodes_of(x.permute([*rows, *within]).view(*shape, x.shape[dim]))
    picked = [
        graph().add("gather", [it, columns], (*shape, columns.shape[-1]), it.dtype, bounds) for it in sources
    ]
    return (
        wrap(x.dtype, *picked)
        .view([*shape, *[index.shape[at] for at in within]])
        .permute(inverse([*rows, *within]))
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
        .permute(inverse([*rows, *within]))
    )


def put(
    x: Tensor, dim: int, index: Tensor, values: Tensor, how: str | None = None, include_self: bool = True
) -> Tensor:
    """The reverse of `take`. Values that meet are combined `how`, or else the last wins."""
    dim, values = dim % x.dim(), values.to(x.dtype)
    if index.numel() == 0:
        return x
    if not is_in_range(node(index), x.shape[dim]):
        check((index >= 0) & (index < x.shape[dim]), out_of_range(x.shape[dim]))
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
    # As in PyTorch, the values that are overwritten get the gradient too.
    kept = straight(values, torch.where(is_last, values, values.new_zeros(())))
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
