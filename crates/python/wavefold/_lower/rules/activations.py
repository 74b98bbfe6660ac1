"""Activations, each with PyTorch's slope at its kinks, and without NaN from the branch that is not taken."""

import math
from typing import Any

import torch
from torch import Tensor

from ..symbolic import elementwise, rule, straight

aten = torch.ops.aten

rule(aten.relu)(lambda x: elementwise("max", x, 0))
rule(aten.leaky_relu)(lambda x, slope=0.01: torch.where(x > 0, x, x * slope))
rule(aten.hardtanh)(lambda x, low=-1, high=1: elementwise("min", elementwise("max", x, low), high))
rule(aten.hardsigmoid)(lambda x: aten.hardtanh(x + 3, 0, 6) / 6)
rule(aten.hardswish)(lambda x: x * aten.hardsigmoid(x))
rule(aten.silu)(lambda x: x * x.sigmoid())
rule(aten.mish)(lambda x: x * aten.softplus(x).tanh())
rule(aten.log_sigmoid_forward)(lambda x: (-aten.softplus(-x, 1, _plain_above(x)), None))
rule(aten.celu)(lambda x, alpha=1.0: aten.elu(x, alpha, 1, 1 / alpha))
rule(aten.softshrink)(lambda x, width=0.5: torch.where(x.abs() <= width, 0, x - x.sign() * width))
rule(aten._prelu_kernel)(lambda x, slope: torch.where(x > 0, x, x * slope))


def _plain_above(x: Tensor) -> float:
    """From here on, softplus is its argument to the last digit."""
    return 40 if x.dtype == torch.float64 else 20


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@rule(aten.elu)
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    below = _scaled(_scaled(x.clamp(max=0), input_scale).expm1(), alpha)
    return _scaled(torch.where(x > 0, x, below), scale)


@rule(aten.softplus)
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = _scaled(x, beta)
    curve = scaled.clamp(max=threshold).exp().log1p()
    return torch.where(scaled > threshold, x, curve if beta == 1 else curve / beta)


@rule(aten.gelu)
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * 0.5 * ((math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh() + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).erf() + 1)


@rule(aten.sinc)
def _sinc(x: Tensor) -> Tensor:
    angle = torch.where(x == 0, 1.0, x * math.pi)
    return torch.where(x == 0, 1.0, angle.sin() / angle)


def _weighted(x: Any, y: Any, logarithm: Any) -> Tensor:
    """`x * logarithm(y)`, which is 0 where `x` is."""
    x, y = (it if isinstance(it, Tensor) else torch.scalar_tensor(it, dtype=torch.float64) for it in (x, y))
    product = x * logarithm(y)
    return straight(product, torch.where((x == 0) & (y == y), 0, product))


rule(aten.xlogy)(lambda x, y: _weighted(x, y, torch.log))
rule(aten.special_xlog1py)(lambda x, y: _weighted(x, y, torch.log1p))
