"""Sorting, searching, counting, and the order statistics."""

from typing import Any

import torch
from torch import Tensor

from ..symbolic import along, any_rule, at_least_1d, rule
from .factories import iota
from .gather_scatter import take
from .reductions import dropped

aten = torch.ops.aten


def _at(x: Tensor, dim: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    return (take(x, dim, indices, is_checked=False) if x.dim() else x), indices


@rule(aten.sort)
def _sort(
    x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    return _at(x, dim, along("argsort", x, [dim], descending, dtype=torch.int64))


@rule(aten.topk)
def _topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    if largest or x.dim() == 0:
        return _at(x, dim, along("top_k", x, [dim], k, length=k, dtype=torch.int64))
    return _at(x, dim, _sort(x, dim)[1].narrow(dim, 0, k))


@rule(aten.kthvalue)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    order = _sort(x, dim)[1]
    values, indices = _at(x, dim, order.narrow(dim, k - 1, 1) if x.dim() else order)
    return dropped(values, dim, keepdim), dropped(indices, dim, keepdim)


def _middle(x: Tensor, dim: int, keepdim: bool, skips_nan: bool) -> tuple[Tensor, Tensor]:
    """The lower of two middles. NaN sorts last."""
    rows = at_least_1d(x)
    numbers = (rows == rows).sum(dim, keepdim=True)
    middle = (numbers - 1).clamp(min=0) // 2
    rank = middle if skips_nan else torch.where(numbers < rows.shape[dim], numbers, middle)
    values, indices = _at(rows, dim, take(_sort(rows, dim)[1], dim, rank, is_checked=False))
    return dropped(values, dim, keepdim), dropped(indices, dim, keepdim)


def _middle_of_all(x: Tensor, skips_nan: bool) -> Tensor:
    """All elements that equal it share its gradient."""
    if x.numel() == 0:
        return x.new_full((), torch.nan)
    middle = _middle(x.flatten(), 0, False, skips_nan)[0].detach()
    if not x.is_floating_point():
        return middle
    is_middle = x == middle
    return middle + torch.where(is_middle & x.isfinite(), x - x.detach(), 0).sum() / is_middle.sum().clamp(
        min=1
    )


rule(aten.median.dim)(lambda x, dim, keepdim=False: _middle(x, dim, keepdim, False))
rule(aten.nanmedian.dim)(lambda x, dim, keepdim=False: _middle(x, dim, keepdim, True))
rule(aten.median.default)(lambda x: _middle_of_all(x, False))
rule(aten.nanmedian.default)(lambda x: _middle_of_all(x, True))


@rule(aten.mode)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The least of the most frequent values, at its last position."""
    values, order = _sort(at_least_1d(x).movedim(dim, -1))
    positions = iota(values.shape[-1])
    starts = torch.where(values != values.roll(1, -1), positions, 0).cummax(-1)[0]
    end = (positions - starts).argmax(-1, keepdim=True)
    mode, index = (take(it, -1, end, is_checked=False).movedim(-1, dim) for it in (values, order))
    return dropped(mode, dim, keepdim), dropped(index, dim, keepdim)


@any_rule(aten.nonzero_static)
def _nonzero_static(x: Tensor, size: int, fill_value: int = -1) -> Tensor:
    positions = torch.searchsorted((x != 0).flatten().cumsum(0), iota(size) + 1)[:, None]
    columns = [positions // step % max(n, 1) for n, step in zip(x.shape, x.stride(), strict=True)]
    return torch.where(positions < x.numel(), torch.cat(columns, -1), fill_value)


@rule(aten.histc)
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = x.detach().flatten()
    low, high = x.aminmax() if min == max and len(x) else (x.new_full((), min), x.new_full((), max))
    low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
    is_counted = (x >= low) & (x <= high)
    index = torch.where(is_counted, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).index_add(0, index, is_counted.to(x.dtype))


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
    is_after: Tensor = edges > values if right or side == "right" else edges >= values
    return (~is_after).sum(-1).to(torch.int32 if out_int32 else torch.int64)


rule(aten.bucketize)(lambda values, edges, **options: _searchsorted(edges, values, **options))
