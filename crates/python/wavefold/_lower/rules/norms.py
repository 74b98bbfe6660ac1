"""Norms, variances and normalisations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..symbolic import along, any_rule, rule, straight
from .reductions import Dims, count_of, dropped

aten, prims = torch.ops.aten, torch.ops.prims


def _root_of_squares(x: Tensor, dim: Dims, divisor: float = 1) -> Tensor:
    """Also where the squares leave their dtype's range. Like PyTorch's, it has no slope at 0."""
    # Powers of two scale exactly, with no division.
    usual, shift = (2.0**400, 2.0**700) if x.dtype == torch.float64 else (2.0**40, 2.0**70)
    largest = aten.amax(x.detach().abs(), dim, True)

    def by_size(if_large: float, if_small: float) -> Tensor:
        factor = torch.ones_like(largest).masked_fill(largest > usual, if_large)
        return factor.masked_fill(largest < 1 / usual, if_small)

    scaled = x.detach() * by_size(1 / shift, shift)
    square = aten.sum(scaled.square(), dim, True)
    root = (square if divisor == 1 else square / divisor).sqrt()
    # The slope is given outright, since a gradient times the scale could leave the range.
    slope = scaled / (root if divisor == 1 else root * divisor).masked_fill(root == 0, 1.0)
    return straight(aten.sum(x * slope, dim, True), root * by_size(shift, 1 / shift))


@any_rule(aten.linalg_vector_norm)
def _vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x, dims = x.to(dtype or x.dtype), dim or []
    x = x.abs() if x.is_complex() or ord != 2 else x
    if ord == 2:
        return dropped(_root_of_squares(x, dims), dims, keepdim)
    if ord in (0, 1):
        return (x if ord == 1 else (x != 0).to(x.dtype)).sum(dims, keepdim)
    if abs(ord) == math.inf:
        return x.amax(dims, keepdim) if ord > 0 else x.amin(dims, keepdim)
    # Neither a zero element nor a zero norm has a slope.
    total = torch.where(x == 0, 0.0 if ord > 0 else math.inf, torch.where(x == 0, 1.0, x) ** ord).sum(
        dims, keepdim
    )
    is_zero = total == (0 if ord > 0 else math.inf)
    return torch.where(is_zero, 0.0, torch.where(is_zero, 1.0, total) ** (1 / ord))


def _spread(
    x: Tensor, dim: Any, correction: float | None, keepdim: bool, is_root: bool
) -> tuple[Tensor, Tensor]:
    dims = dim or []
    mean = x.mean(dims, keepdim=True)
    deviations = (x - mean).abs() if x.is_complex() else x - mean
    freedom = max(count_of(x, dims) - (1 if correction is None else correction), 0)
    if is_root:
        spread = _root_of_squares(deviations, dims, freedom)
    elif freedom == 0:
        spread = deviations.square().sum(dims, keepdim=True) / 0.0
    else:
        # The sum of the squares may overflow where their mean does not.
        spread = (deviations * (deviations * (1 / freedom))).sum(dims, keepdim=True)
    return dropped(spread, dims, keepdim), dropped(mean, dims, keepdim)


def _register_spread(name: str, is_root: bool) -> None:
    @any_rule(getattr(aten, name + "_mean").correction)
    def with_mean(x: Tensor, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Any:
        return _spread(x, dim, correction, keepdim, is_root)

    any_rule(getattr(aten, name).correction)(lambda *args, **options: with_mean(*args, **options)[0])


_register_spread("var", False)
_register_spread("std", True)
rule(prims.var)(lambda x, dims, correction=1, **_: _spread(x, dims, correction, False, False)[0])


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """The gain and the bias have this many dimensions after their own."""
    widened = (..., *[None] * trailing)
    x = x if weight is None else x * weight[widened]
    return x if bias is None else x + bias[widened]


@rule(aten.native_layer_norm)
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    rows = x.flatten(-len(shape))
    variance, mean = _spread(rows, [-1], 0, True, False)
    normalised = along("layer_norm", rows, [-1], eps).view(x.shape)
    return _affine(normalised, weight, bias), mean.detach(), (variance + eps).rsqrt().detach()


@rule(aten._fused_rms_norm)
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Any, eps: float | None) -> tuple[Tensor, Tensor]:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    scale = ((x * x).mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return _affine(x * scale, weight, None), scale.detach()


@rule(aten.native_group_norm)
def _group_norm(
    x: Tensor, weight: Any, bias: Any, rows: int, channels: int, places: int, groups: int, eps: float
) -> tuple[Tensor, ...]:
    grouped = x.view(rows, groups, -1)
    variance, mean = _spread(grouped, [-1], 0, True, False)
    normalised, scale = along("layer_norm", grouped, [-1], eps), (variance + eps).rsqrt()
    return _affine(normalised.view(x.shape), weight, bias, x.dim() - 2), mean, scale


@rule(aten.native_batch_norm, aten._native_batch_norm_legit.default, aten.cudnn_batch_norm)
def _batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    variance, mean = running_var, running_mean
    if training:
        dims = [0, *range(2, x.dim())]
        (variance, mean), count = _spread(x, dims, 0, False, False), count_of(x, dims)
        if running_mean is not None:
            running_mean.detach().lerp_(mean.detach().to(running_mean.dtype), momentum)
            unbiased = variance.detach() * (count / max(count - 1, 1))
            running_var.detach().lerp_(unbiased.to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt()
    normalised = _affine(_affine(x, None, -mean, x.dim() - 2), scale, None, x.dim() - 2)
    return _affine(normalised, weight, bias, x.dim() - 2), mean.detach(), scale.detach()


@rule(aten._cdist_forward, aten._euclidean_dist)
def _distances(a: Tensor, b: Tensor, p: float = 2, *_: Any) -> Tensor:
    return _vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, [-1])


@rule(aten._pdist_forward)
def _pairwise_distances(x: Tensor, p: float = 2) -> Tensor:
    pairs = [x[at] - x[at + 1 :] for at in range(len(x))]
    return _vector_norm(torch.cat(pairs), p, [-1])
