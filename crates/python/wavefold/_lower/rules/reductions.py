"""Sums, products and extremes along some dimensions, and their running forms."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..symbolic import along, floating, node, rule, straight
from .factories import iota

aten, prims = torch.ops.aten, torch.ops.prims

Dims = int | Sequence[int] | None

# A maximum of so few and so wide pieces is taken element by element, so that they count as a cell's gates.
_MOST_PIECES, _WIDE_PIECE = 5, 32


def dims_of(x: Tensor, dim: Dims) -> list[int]:
    """None, like an empty list, is all of them."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return sorted({it % x.dim() for it in dims}) if x.dim() > 0 else []


def count_of(x: Tensor, dim: Dims) -> int:
    return math.prod([x.shape[it] for it in dims_of(x, dim)])


def dropped(kept: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """A reduction's result, without the dimensions that it reduced unless they are to be kept."""
    dims = [] if keepdim else dims_of(kept, dim)
    return kept.view([length for at, length in enumerate(kept.shape) if at not in dims])


def _reduced(op: str, x: Tensor, dim: Dims, keepdim: bool, identity: float = 0) -> Tensor:
    dims = dims_of(x, dim)
    if count_of(x, dim) == 0:
        x = x.new_full([1 if at in dims else length for at, length in enumerate(x.shape)], identity)
    return dropped(x if count_of(x, dim) == 1 else along(op, x, dims, length=1), dim, keepdim)


def _accumulated(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Integers and booleans add up in 64 bits."""
    x = x.to(dtype or x.dtype)
    return x if x.is_floating_point() else x.long()


def _total(
    op: str, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    total = _reduced(op, _accumulated(x, dtype), dim, keepdim, identity=op == "prod")
    return total.to(dtype or total.dtype)


def _running(op: str, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    totals = along(op, _accumulated(x, dtype), [dim])
    return totals.to(dtype or totals.dtype)


rule(aten.sum)(functools.partial(_total, "sum"))
rule(aten.prod)(functools.partial(_total, "prod"))
rule(aten.cumsum)(functools.partial(_running, "cumsum"))
rule(aten.cumprod)(functools.partial(_running, "cumprod"))
rule(aten.logcumsumexp, aten._logcumsumexp)(
    lambda x, dim: along("logcumsumexp", x.to(floating(x.dtype)), [dim])
)


@rule(prims.prod)
def _prims_prod(x: Tensor, dims: Sequence[int], output_dtype: torch.dtype | None = None) -> Tensor:
    return _total("prod", x, dims, dtype=output_dtype or x.dtype) if dims else x


@rule(aten.mean)
def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    count = count_of(x, dim)
    return _total("sum", x, dim, keepdim, dtype) * (1 / count if count else math.nan)


def reversed_order(x: Tensor) -> Tensor:
    """Other numbers, whose order is the opposite. It is its own inverse."""
    return -x if x.is_floating_point() else ~x


def _has_few_wide_pieces(x: Tensor, dim: int) -> bool:
    """As in maxout. The first dimension is most likely the batch, so its length does not count."""
    return (
        x.is_floating_point()
        and x.dim() > 2
        and 2 <= x.shape[dim] <= _MOST_PIECES
        and x.select(dim, 0).shape[1:].numel() >= _WIDE_PIECE
    )


def _first_largest(pieces: Sequence[Tensor]) -> Tensor:
    return functools.reduce(lambda best, it: torch.where((best >= it) | best.isnan(), best, it), pieces)


@rule(aten.amax, aten.max.default)
def _amax(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    dims = dims_of(x, dim)
    if len(dims) != 1 or not _has_few_wide_pieces(x, dims[0]):
        return _reduced("amax", x, dim, keepdim)
    pieces = x.unbind(dims[0])
    largest = _first_largest(pieces)
    # Equal pieces share the gradient evenly.
    shared = functools.reduce(torch.add, [torch.where(it == largest, it, 0) for it in pieces])
    count = functools.reduce(torch.add, [(it == largest).to(x.dtype) for it in pieces])
    return dropped(straight(shared / count, largest).unsqueeze(dims[0]), dim, keepdim)


@rule(aten.amin, aten.min.default)
def _amin(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return reversed_order(_amax(reversed_order(x), dim, keepdim))


@rule(aten.any)
def _any(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return x.bool() if dim == [] else _amax(x.bool(), dim, keepdim)


rule(aten.all, aten._is_all_true)(lambda x, *args, **options: ~_any(~x.bool(), *args, **options))


@rule(aten.argmax)
def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        return _argmax(x.flatten(), 0).view([1] * x.dim() if keepdim else [])
    return dropped(along("argmax", x, [dim], length=1, dtype=torch.int64), dim, keepdim)


rule(aten.argmin)(lambda x, *args, **options: _argmax(reversed_order(x), *args, **options))


def positions_along(x: Tensor, dim: int) -> Tensor:
    """Each element's index along a dimension, in a shape that broadcasts against the tensor."""
    return iota(x.shape[dim]).view([-1] + [1] * (x.dim() - 1 - dim % x.dim())) if x.dim() else iota(1)[0]


@rule(aten.max.dim)
def _max(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Of several largest, only the one whose index is returned gets the gradient."""
    largest, index = _amax(x, dim, True), _argmax(x, dim, True)
    if _has_few_wide_pieces(x, dim):
        largest = _first_largest(x.unbind(dim)).unsqueeze(dim)
    elif node(x).is_active:
        largest = straight(
            torch.where(positions_along(x, dim) == index, x, 0).sum(dim, keepdim=True), largest
        )
    return dropped(largest, dim, keepdim), dropped(index, dim, keepdim)


def _least(largest: Any, x: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    values, indices = largest(reversed_order(x), *args, **options)
    return reversed_order(values), indices


@rule(aten.cummax)
def _cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    is_record = (x == along("cummax", x, [dim])) | x.isnan()
    indices = along("cummax", torch.where(is_record, positions_along(x, dim), 0), [dim])
    return x.gather(dim, indices), indices


rule(aten.min.dim)(functools.partial(_least, _max))
rule(aten.cummin)(functools.partial(_least, _cummax))


@rule(aten.logsumexp)
def _logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    x = x.to(floating(x.dtype))
    largest = torch.finfo(torch.promote_types(x.dtype, torch.float32)).max
    # An infinite level would turn its row into NaN.
    level = _amax(x.detach(), dim, True).clamp(-largest, largest)
    return dropped(_total("sum", (x - level).exp(), dim, True).log() + level, dim, keepdim)


for _name in ("softmax", "log_softmax"):
    rule(getattr(aten, "_" + _name))(
        lambda x, dim, half_to_float, op=_name: along(op, x.float() if half_to_float else x, [dim])
    )


@rule(aten._safe_softmax)
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A row that is masked throughout gives zeros."""
    is_masked = x.amax(dim, keepdim=True) == -math.inf
    return torch.where(is_masked, 0, torch.where(is_masked, 0, x).softmax(dim, dtype=dtype))
