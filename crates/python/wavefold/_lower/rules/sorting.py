"""Sorting, and the order statistics."""

import torch
from torch import Tensor

from ..symbolic import along, rule
from .indexing import take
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
    rows = torch.atleast_1d(x)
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
