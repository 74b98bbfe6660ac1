"""Arithmetic on complex tensors, which are pairs of real ones."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..symbolic import (
    Symbolic,
    any_rule,
    at_least_1d,
    broadcast,
    common_dtype,
    complex_rule,
    floating,
    node,
    nodes_of,
    wrap,
)

aten, prims = torch.ops.aten, torch.ops.prims


@any_rule(aten.complex)
def joined(real: Tensor, imag: Tensor) -> Tensor:
    dtype = torch.promote_types(real.dtype, imag.dtype)
    return wrap(dtype.to_complex(), *[node(it, dtype) for it in broadcast(real, imag)])


def parts(z: Any, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """Those of a tensor or a number, once it is converted to a complex dtype."""
    z = z.to(dtype or z.dtype) if isinstance(z, Tensor) else torch.full((), z, dtype=dtype)
    real, imag = [wrap(z.dtype.to_real(), it) for it in nodes_of(z)]
    return real, imag


def _both(a: Any, b: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype = floating(common_dtype(a, b)).to_complex()
    return *parts(a, dtype), *parts(b, dtype)


def _is_zero(x: Tensor) -> bool:
    return bool(node(x).number == 0)


any_rule(aten.polar)(lambda size, angle: joined(size * angle.cos(), size * angle.sin()))
complex_rule(aten.real, prims.real)(lambda z: Symbolic(z.slots[:1], z.shape, z.dtype.to_real()))
complex_rule(aten.imag, prims.imag)(lambda z: Symbolic(z.slots[1:], z.shape, z.dtype.to_real()))
complex_rule(aten._conj_physical, aten.conj_physical)(lambda z: joined(z.real, -z.imag))
complex_rule(aten.abs)(lambda z: torch.hypot(z.real, z.imag))
any_rule(aten.angle)(
    lambda z: torch.atan2(z.imag, z.real) if z.is_complex() else torch.where(z != z, z, (z < 0) * math.pi)
)
complex_rule(aten.sgn)(lambda z: torch.where(z == 0, 0, z / torch.where(z == 0, 1, z.abs())))
complex_rule(aten.isnan)(lambda z: z.real.isnan() | z.imag.isnan())
complex_rule(aten.isinf)(lambda z: z.real.isinf() | z.imag.isinf())
complex_rule(aten.ne)(lambda a, b: ~aten.eq(a, b))
complex_rule(aten.reciprocal)(lambda z: aten.div(z.new_ones(()), z))
complex_rule(aten.lerp)(lambda start, end, weight: start + weight * (end - start))
complex_rule(aten.masked_fill)(lambda z, mask, value: aten.where(mask, value, z).to(z.dtype))


def _on_each_part(op: Any, z: Tensor, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    if dtype is not None and not dtype.is_complex:
        return op(z.to(dtype), *args, **options, dtype=dtype)  # type: ignore[no-any-return]
    return joined(*[op(part, *args, **options) for part in parts(z, dtype)])


for _op in (aten.neg, aten.sum, aten.mean, aten.cumsum):
    complex_rule(_op)(functools.partial(_on_each_part, _op))


def _sum(op: Any, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    a_real, a_imag, b_real, b_imag = _both(a, b if alpha == 1 else b * alpha)
    real = op(a_real, b_real)
    return joined(real, a_imag if _is_zero(b_imag) else op(a_imag, b_imag))


complex_rule(aten.add)(functools.partial(_sum, torch.add))
complex_rule(aten.sub)(functools.partial(_sum, torch.sub))
complex_rule(aten.rsub)(lambda a, b, alpha=1: _sum(torch.sub, b, a, alpha))


def _product(times: Callable[[Tensor, Tensor], Tensor], a: Any, b: Any) -> Tensor:
    a_real, a_imag, b_real, b_imag = _both(a, b)
    # A real tensor that was made complex costs half.
    if _is_zero(a_imag):
        return joined(times(a_real, b_real), times(a_real, b_imag))
    if _is_zero(b_imag):
        return joined(times(a_real, b_real), times(a_imag, b_real))
    return joined(
        times(a_real, b_real) - times(a_imag, b_imag), times(a_real, b_imag) + times(a_imag, b_real)
    )


for _op in (aten.mul, aten.mm, aten.bmm):
    complex_rule(_op)(functools.partial(_product, _op))


@complex_rule(aten.convolution)
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    result = _product(lambda a, b: aten.convolution(a, b, None, *settings), x, weight)
    return result if bias is None else result + bias.view(-1, *[1] * (x.dim() - 2))


@complex_rule(aten.div, prims.div)
def _div(a: Any, b: Any, rounding_mode: None = None) -> Tensor:
    a_real, a_imag, b_real, b_imag = _both(a, b)
    if _is_zero(b_imag):
        return joined(a_real / b_real, a_imag / b_real)
    # Scaled, so that the divisor's square stays in range.
    scale = torch.maximum(b_real.abs(), b_imag.abs()).detach()
    c, d = b_real / scale, b_imag / scale
    size = (c * c + d * d) * scale
    return joined((a_real * c + a_imag * d) / size, (a_imag * c - a_real * d) / size)


@complex_rule(aten.eq)
def _equal(a: Any, b: Any) -> Tensor:
    a_real, a_imag, b_real, b_imag = _both(a, b)
    return (a_real == b_real) & (a_imag == b_imag)


@complex_rule(aten.where)
def _where(mask: Tensor, yes: Any, no: Any) -> Tensor:
    yes_real, yes_imag, no_real, no_imag = _both(yes, no)
    return joined(torch.where(mask, yes_real, no_real), torch.where(mask, yes_imag, no_imag))


@complex_rule(aten.pow)
def _pow(base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and exponent in range(-4, 5):
        power = functools.reduce(torch.mul, [base] * abs(int(exponent)), torch.ones_like(base))
        return power if exponent >= 0 else 1 / power
    four = _both(base, exponent)
    base, exponent = joined(*four[:2]), joined(*four[2:])
    is_zero = base == 0
    return torch.where(
        is_zero, (exponent == 0).to(base.dtype), (exponent * torch.where(is_zero, 1, base).log()).exp()
    )


def _tanh(z: Tensor) -> Tensor:
    real, imag = z.real.tanh(), z.imag.tan()
    return joined(real, imag) / joined(torch.ones_like(real), real * imag)


# These three are in Kahan's forms, which do not cancel.
def _asin(z: Tensor) -> Tensor:
    below, above = _one_minus(z).sqrt(), (1 + z).sqrt()
    return joined(torch.atan2(z.real, (below * above).real), (below.conj() * above).imag.asinh())


def _acos(z: Tensor) -> Tensor:
    below, above = _one_minus(z).sqrt(), (1 + z).sqrt()
    return joined(2 * torch.atan2(below.real, above.real), (above.conj() * below).imag.asinh())


def _acosh(z: Tensor) -> Tensor:
    below, above = (z - 1).sqrt(), (z + 1).sqrt()
    return joined((below.conj() * above).real.asinh(), 2 * torch.atan2(below.imag, above.real))


def _one_minus(z: Tensor) -> Tensor:
    """It turns the sign of an imaginary zero, which chooses the side of a branch cut."""
    return joined(1 - z.real, -z.imag)


def _atanh(z: Tensor) -> Tensor:
    return (z.log1p() - (-z).log1p()) / 2


@complex_rule(aten.cumprod)
def _cumprod(z: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Each round doubles the number of factors."""
    z, reach = at_least_1d(z.to(dtype or z.dtype)).movedim(dim, -1), 1
    while reach < z.shape[-1]:
        z, reach = torch.cat([z[..., :reach], z[..., reach:] * z[..., :-reach]], -1), 2 * reach
    return z.movedim(-1, dim)


@complex_rule(aten.prod)
def _prod(
    z: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    z = z.to(dtype or z.dtype)
    z, dim = (z.flatten(), 0) if dim is None or z.dim() == 0 else (z, dim)
    z = z.movedim(dim, -1)
    z = z if z.shape[-1] else z.new_ones(*z.shape[:-1], 1)
    while (half := z.shape[-1] // 2) > 0:
        z = torch.cat([z[..., :half] * z[..., half : 2 * half], z[..., 2 * half :]], -1)
    return z.movedim(-1, dim) if keepdim else z.squeeze(-1)


_FUNCTIONS: dict[Any, Callable[[Tensor], Tensor]] = {
    aten.exp: lambda z: torch.polar(z.real.exp(), z.imag),
    aten.expm1: lambda z: joined(
        z.real.expm1() * z.imag.cos() - 2 * (z.imag / 2).sin() ** 2, z.real.exp() * z.imag.sin()
    ),
    aten.log: lambda z: joined(z.abs().log(), z.angle()),
    aten.log1p: lambda z: joined(
        (z.real * (2 + z.real) + z.imag**2).log1p() / 2, torch.atan2(z.imag, 1 + z.real)
    ),
    aten.sqrt: lambda z: torch.polar(z.abs().sqrt(), z.angle() / 2),
    aten.rsqrt: lambda z: torch.polar(z.abs().rsqrt(), z.angle() / -2),
    aten.sin: lambda z: joined(z.real.sin() * z.imag.cosh(), z.real.cos() * z.imag.sinh()),
    aten.cos: lambda z: joined(z.real.cos() * z.imag.cosh(), -z.real.sin() * z.imag.sinh()),
    aten.sinh: lambda z: joined(z.real.sinh() * z.imag.cos(), z.real.cosh() * z.imag.sin()),
    aten.cosh: lambda z: joined(z.real.cosh() * z.imag.cos(), z.real.sinh() * z.imag.sin()),
    aten.tanh: _tanh,
    aten.tan: lambda z: _tanh(z * 1j) * -1j,
    aten.exp2: lambda z: (z * math.log(2)).exp(),
    aten.log2: lambda z: z.log() / math.log(2),
    aten.log10: lambda z: z.log() / math.log(10),
    aten.asin: _asin,
    aten.acos: _acos,
    aten.atan: lambda z: _atanh(z * 1j) * -1j,
    aten.asinh: lambda z: _asin(z * 1j) * -1j,
    aten.acosh: _acosh,
    aten.atanh: _atanh,
    aten.sigmoid: lambda z: _tanh(z / 2) / 2 + 0.5,
}
complex_rule.update(_FUNCTIONS)
