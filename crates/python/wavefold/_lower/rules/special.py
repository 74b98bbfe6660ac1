"""Special functions that the graph lacks, from series in float64.

Each branch of a `where` gets only arguments that it can take, so that no gradient is NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..symbolic import common_dtype, floating, node, rule, straight, wrap
from .factories import iota

aten = torch.ops.aten

# The Bernoulli numbers B2, B4 and so on, and how many terms of a zeta function are added one by one.
_BERNOULLI, _TERMS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6), 16
# From here on, the first terms of an asymptotic series are exact to the last digit.
_FAR, _FAR_TERMS = 25, 20
# Below that, a power series needs this many.
_NEAR_TERMS = 48


def _in_float64(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def widened(*operands: Any) -> Tensor:
        exact = [wrap(torch.float64, node(it, torch.float64)) for it in operands]
        return function(*exact).to(floating(common_dtype(*operands)))

    return widened


def _series(x: Tensor, count: int, ratio: Callable[[Tensor], Tensor]) -> Tensor:
    """It starts with 1, and its term `k` is the one before times `x * ratio(k)`."""
    return 1 + (x[..., None] * ratio(iota(count).double() + 1)).cumprod(-1).sum(-1)


def _erfcx(x: Tensor) -> Tensor:
    near, far = torch.where(x > _FAR, 0, x), torch.where(x > _FAR, x, _FAR)
    tail = _series(-1 / (far * far), _FAR_TERMS // 2, lambda k: k - 0.5) / (far * math.sqrt(math.pi))
    return torch.where(x > _FAR, tail, (near * near).exp() * near.erfc())


def _log_ndtr(x: Tensor) -> Tensor:
    low, high = (torch.where(it, x * math.sqrt(0.5), 0) for it in (x < -1, ~(x < -1)))
    return torch.where(x < -1, (_erfcx(-low) / 2).log() - low * low, (high.erfc() / -2).log1p())


def _ndtri(p: Tensor) -> Tensor:
    """`2p - 1` would lose a tiny probability, so Newton's method finds the tails."""
    least = torch.minimum(p, 1 - p).detach()
    is_tail = (least > 0) & (least < 1e-3)
    goal = torch.where(is_tail, least, 1e-3).log()
    x = -(-2 * goal - (-4 * math.pi * goal).log()).sqrt()
    for _ in range(3):
        scaled = _erfcx(x * -math.sqrt(0.5)) / 2
        x = x - (scaled.log() - x * x / 2 - goal) * scaled * math.sqrt(2 * math.pi)
    x = torch.where(is_tail, x.copysign(p - 0.5), (2 * p - 1).erfinv() * math.sqrt(2)).detach()
    return straight(p * ((x * x / 2).exp() * math.sqrt(2 * math.pi)), x)


def _scaled_bessel(order: int, x: Tensor) -> Tensor:
    """The modified Bessel function of the first kind and order 0 or 1, over `exp(|x|)`."""
    is_far = x.abs() > _FAR
    near, far = torch.where(is_far, 0, x), torch.where(is_far, x.abs(), _FAR)
    body = _series(near * near / 4, _NEAR_TERMS, lambda k: 1 / (k * (k + order))) * (-near.abs()).exp()
    tail = _series(1 / far, _FAR_TERMS, lambda k: ((2 * k - 1) ** 2 - 4 * order) / (8 * k))
    tail = tail / (2 * math.pi * far).sqrt()
    return torch.where(is_far, tail * x.sign(), body * near / 2) if order else torch.where(is_far, tail, body)


def _bessel(order: int, x: Tensor) -> Tensor:
    return _scaled_bessel(order, x) * x.abs().exp()


def _hurwitz_zeta(s: int, q: Tensor) -> Tensor:
    """By Euler and Maclaurin's formula, for a positive `q`."""
    far = q + _TERMS
    total = ((q[..., None] + iota(_TERMS)) ** -s).sum(-1) + far ** (1 - s) / (s - 1) + far**-s / 2
    for k, number in enumerate(_BERNOULLI, 1):
        factor = number * math.perm(s + 2 * k - 2, 2 * k - 1) / math.factorial(2 * k)
        total = total + factor * far ** (1 - s - 2 * k)
    return total


def _cotangent_derivative(order: int, cotangent: Tensor) -> Tensor:
    """Each is a polynomial in the cotangent, whose own derivative is `-1 - cot^2`."""
    factors = [0, 1]
    for _ in range(order):
        slopes = [power * factor for power, factor in enumerate(factors)][1:]
        factors = [-a - b for a, b in zip([*slopes, 0, 0], [0, 0, *slopes], strict=True)]
    total = torch.full_like(cotangent, float(factors[-1]))
    for factor in reversed(factors[:-1]):
        total = total * cotangent + float(factor)
    return total


def _polygamma(order: int, x: Tensor) -> Tensor:
    is_reflected = x < 0
    zeta = _hurwitz_zeta(order + 1, torch.where(is_reflected, 1 - x, x)) * float(math.factorial(order))
    cotangent = 1 / (math.pi * torch.where(is_reflected, x - x.round(), 0.25)).tan()
    reflected = -zeta - math.pi ** (order + 1) * _cotangent_derivative(order, cotangent)
    return torch.where(is_reflected, reflected, zeta if order % 2 else -zeta)


rule(aten.special_erfcx)(_in_float64(_erfcx))
rule(aten.special_log_ndtr)(_in_float64(_log_ndtr))
rule(aten.special_ndtri)(_in_float64(_ndtri))
rule(aten.special_i0e)(_in_float64(functools.partial(_scaled_bessel, 0)))
rule(aten.special_i1e)(_in_float64(functools.partial(_scaled_bessel, 1)))
rule(aten.i0, aten.special_modified_bessel_i0)(_in_float64(functools.partial(_bessel, 0)))
rule(aten.special_i1, aten.special_modified_bessel_i1)(_in_float64(functools.partial(_bessel, 1)))
rule(aten.polygamma)(
    lambda order, x: _in_float64(functools.partial(_polygamma, order))(x) if order else x.digamma()
)
