"""Operators that read or write at the indices that a tensor gives for one dimension."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._problems import Unsupported
from ..symbolic import any_rule, at_least_1d, broadcast, check, node, rule
from .factories import iota
from .gather_scatter import put, take

aten, prims = torch.ops.aten, torch.ops.prims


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
    source, columns = at_least_1d(x), at_least_1d(index)
    picked = take(_cut(source, columns.shape, dim % source.dim()), dim, _compacted(columns))
    return picked.expand(columns.shape).view(index.shape)


@any_rule(aten.scatter_reduce)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, values: Any, how: str | None, include_self: bool = True
) -> Tensor:
    whole = x.clone()
    target, index = at_least_1d(whole), at_least_1d(index)
    values = _cut(at_least_1d(values), index.shape) if isinstance(values, Tensor) else x.new_full((), values)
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
    source = at_least_1d(x)
    return take(source, dim, _along(source, dim, index))


@any_rule(aten.index_reduce)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, values: Any, how: str | None, include_self: bool = True
) -> Tensor:
    target = at_least_1d(x)
    return put(target, dim, _along(target, dim, index), values, how, include_self).view(x.shape)


any_rule(aten.index_copy)(lambda x, dim, index, values: _index_reduce(x, dim, index, values, None))
any_rule(aten.index_add)(
    lambda x, dim, index, values, alpha=1: _index_reduce(
        x, dim, index, values if alpha == 1 else values * alpha, "sum"
    )
)


@any_rule(aten.index_fill)
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """An index that is repeated adds to the value's gradient only once."""
    target = at_least_1d(x)
    is_filled = torch.zeros(target.shape[dim], dtype=torch.bool)
    is_filled = is_filled.index_put([index.flatten()], is_filled.new_ones(()), accumulate=True)
    return target.masked_fill(_along(target, dim, is_filled), value).view(x.shape)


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


@any_rule(aten.masked_scatter)
def _masked_scatter(x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    x, mask = broadcast(x, mask)
    is_taken = mask.flatten()
    counts = is_taken.cumsum(0)
    check(counts[-1] <= values.numel(), "`masked_scatter` has fewer values than its mask takes")
    return torch.where(is_taken, take(values.flatten(), 0, counts - 1, is_checked=False), x.flatten()).view(
        x.shape
    )


@rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def _embedding_bag(
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor, None, None, None]:
    rows = _embedding(table, index.long(), -1, scale_grad_by_freq)
    rows = rows if weights is None else rows * weights[:, None]
    count = len(offsets) - include_last_offset
    # One more bag takes the padding.
    bags = torch.where(index == padding, count, torch.searchsorted(offsets, iota(len(index)), right=True) - 1)
    how = ("sum", "mean", "amax")[mode]
    totals = put(table.new_zeros(count + 1, table.shape[1]), 0, bags[:, None], rows, how, include_self=False)
    return totals[:count], None, None, None
