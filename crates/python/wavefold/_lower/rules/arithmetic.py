"""Arithmetic, comparisons and logic, element by element."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._graph import UNARY
from ..symbolic import check, common_dtype, elementwise, floating, graph, node, rule, straight, wrap

aten, prims = torch.ops.aten, torch.ops.prims


@rule(aten.where)
def _where(mask: Any, yes: Any, no: Any) -> Tensor:
    dtype = common_dtype(yes, no)
    return wrap(dtype, graph().select(node(mask, torch.bool), node(yes, dtype), node(no, dtype)))


@rule(aten.masked_fill)
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return wrap(x.dtype, graph().select(node(mask), node(value, x.dtype), node(x)))


@rule(aten.logical_and)
def _and(a: Any, b: Any) -> Tensor:
    return elementwise("min", a, b, dtype=torch.bool)


@rule(aten.logical_or)
def _or(a: Any, b: Any) -> Tensor:
    return elementwise("max", a, b, dtype=torch.bool)


@rule(aten.logical_xor)
def _xor(a: Any, b: Any) -> Tensor:
    return ~elementwise("equal", a, b, dtype=torch.bool)


def _flat(x: Tensor, value: Tensor) -> Tensor:
    """A step function of `x`. As in PyTorch, it gives `x` a gradient of zeros, rather than none."""
    return straight(_where(False, x, 0), value) if node(x).is_active else value


def _function(name: str, x: Tensor) -> Tensor:
    if name in ("floor", "round"):
        return _flat(x, elementwise(name, x)) if x.is_floating_point() else x
    return elementwise(name, x, dtype=None if name in ("neg", "abs") else floating(x.dtype))


for _name in UNARY - {"detach"}:
    rule(getattr(aten, _name).default)(functools.partial(_function, _name))


@rule(aten.add)
def _add(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    dtype = common_dtype(a, b)
    if dtype == torch.bool:
        return _or(a, _and(b, bool(alpha)))
    return elementwise("add", a, b if alpha == 1 else elementwise("mul", b, alpha, dtype=dtype), dtype=dtype)


@rule(aten.sub)
def _sub(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    dtype = common_dtype(a, b)
    return elementwise("sub", a, b if alpha == 1 else elementwise("mul", b, alpha, dtype=dtype), dtype=dtype)


rule(aten.rsub)(lambda a, b, alpha=1: _sub(b, a, alpha))


@rule(aten.mul)
def _mul(a: Any, b: Any) -> Tensor:
    return _and(a, b) if common_dtype(a, b) == torch.bool else elementwise("mul", a, b)


def _truncated_division(op: str, a: Any, b: Any) -> Tensor:
    if not common_dtype(a, b).is_floating_point and (isinstance(b, Tensor) or b == 0):
        check(~elementwise("equal", b, 0, dtype=common_dtype(a, b)), "an integer is divided by zero")
    return elementwise(op, a, b)


rule(aten.fmod)(functools.partial(_truncated_division, "fmod"))


def _rounds_wrong_way(left: Tensor, divisor: Any) -> Tensor:
    """Whether a division that left this much rounded up."""
    return (left != 0) & ((left < 0) != elementwise("less", divisor, 0, dtype=left.dtype))


@rule(aten.remainder)
def _remainder(a: Any, b: Any) -> Tensor:
    left = _truncated_division("fmod", a, b)
    return torch.where(_rounds_wrong_way(left, b), left + b, left)


@rule(aten.floor_divide)
def _floor_divide(a: Any, b: Any) -> Tensor:
    left = _truncated_division("fmod", a, b)
    # This quotient is whole, but for rounding.
    quotient = elementwise("div", _sub(a, left), b, dtype=left.dtype).round()
    exact = quotient - _rounds_wrong_way(left, b).to(left.dtype)
    return _where(_equal(b, 0), _div(a, b).detach(), exact) if left.is_floating_point() else exact


@rule(aten.div)
def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return elementwise("div", a, b, dtype=floating(common_dtype(a, b)))
    return _floor_divide(a, b) if rounding_mode == "floor" else _truncated_division("div", a, b).trunc()


@rule(prims.div)
def _prims_div(a: Any, b: Any) -> Tensor:
    return _truncated_division("div", a, b)


rule(aten.reciprocal)(lambda x: _div(1, x))


@rule(aten.pow)
def _pow(base: Any, exponent: Any) -> Tensor:
    dtype = common_dtype(base, exponent)
    if dtype == torch.bool:
        return _or(base, _equal(exponent, 0))
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor):
        base = base.to(dtype)
        cheaper: dict[float, Callable[[Tensor], Tensor]] = {
            1: torch.clone,
            2: lambda x: x * x,
            3: lambda x: x * x * x,
        }
        if dtype.is_floating_point:
            cheaper |= {0.5: torch.sqrt, -0.5: torch.rsqrt, -1: torch.reciprocal, -2: lambda x: 1 / (x * x)}
        if exponent in cheaper:
            return cheaper[exponent](base)
    return elementwise("pow", base, exponent, dtype=dtype)


rule(aten.exp2)(lambda x: elementwise("pow", 2, x, dtype=floating(x.dtype)))
rule(aten.log2)(lambda x: x.log() / math.log(2))
rule(aten.log10)(lambda x: x.log() / math.log(10))
rule(aten.ceil)(lambda x: -(-x).floor() if x.is_floating_point() else x)
rule(aten.trunc)(lambda x: x.abs().floor().copysign(x) if x.is_floating_point() else x)
rule(aten.frac)(lambda x: x - x.trunc())
rule(aten.sign, aten.sgn)(
    lambda x: x if x.dtype == torch.bool else _flat(x, (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
)
rule(aten.signbit)(lambda x: (elementwise("copysign", 1, x) if x.is_floating_point() else x) < 0)
rule(aten.isnan)(lambda x: x != x)
rule(aten.isinf)(
    lambda x: x.abs() == math.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)
)
rule(aten.atan2)(lambda a, b: elementwise("atan2", a, b, dtype=floating(common_dtype(a, b))))
rule(aten.copysign)(lambda a, b: elementwise("copysign", a, b, dtype=floating(common_dtype(a, b))))
rule(aten.lerp)(lambda start, end, weight: start + weight * (end - start))


@rule(aten.hypot)
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """Also where the squares would leave the range. At 0 it has no slope."""
    scale = torch.maximum(a.abs(), b.abs()).detach()
    is_plain = (scale > 0) & (scale < math.inf)
    x, y = (torch.where(is_plain, it, 1.0) / torch.where(is_plain, scale, 1.0) for it in (a, b))
    return torch.where(is_plain, (x * x + y * y).sqrt() * torch.where(is_plain, scale, 1.0), scale)


@rule(aten.logaddexp)
def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    # Equal infinities would give NaN.
    gap = torch.where(a == b, 0.0, a - b)
    return torch.maximum(a, b) + (-gap.abs()).exp().log1p()


def _extreme(op: str, a: Tensor, b: Tensor) -> Tensor:
    """At a tie, each side gets half of the gradient."""
    value = elementwise(op, a, b)
    return straight(torch.where(a == b, 0.5 * a + 0.5 * b, value), value) if node(value).is_active else value


rule(aten.maximum)(functools.partial(_extreme, "max"))
rule(aten.minimum)(functools.partial(_extreme, "min"))


rule(aten.fmax)(lambda a, b: _where(_or(b != b, a >= b), a, b))
rule(aten.fmin)(lambda a, b: _where(_or(b != b, a <= b), a, b))


@rule(aten.clamp, aten.clamp_min)
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """At a tie, the graph gives the gradient to the second side."""
    dtype = common_dtype(x, *[it for it in (min, max) if it is not None])
    raised = x if min is None else elementwise("max", min, x, dtype=dtype)
    return raised if max is None else elementwise("min", max, raised, dtype=dtype)


rule(aten.clamp_max)(lambda x, max: _clamp(x, None, max))


def _compared(op: str, a: Any, b: Any) -> Tensor:
    dtype = common_dtype(a, b)
    # A number is rounded as the floats that it is compared with are.
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        if dtype in (torch.float16, torch.bfloat16, torch.float32):
            a, b = (it if isinstance(it, Tensor) else _rounded(it, dtype) for it in (a, b))
    return elementwise(op, a, b, dtype=dtype)


def _rounded(number: float, dtype: torch.dtype) -> float:
    if not math.isfinite(number) or number == 0:
        return number
    limits = torch.finfo(dtype)
    step = max(2.0 ** math.floor(math.log2(abs(number))), limits.tiny) * limits.eps
    return round(number / step) * step


@rule(aten.eq)
def _equal(a: Any, b: Any) -> Tensor:
    return _compared("equal", a, b)


rule(aten.lt)(lambda a, b: _compared("less", a, b))
rule(aten.gt)(lambda a, b: _compared("less", b, a))
rule(aten.ne)(lambda a, b: ~_equal(a, b))
rule(aten.le)(lambda a, b: _or(_compared("less", a, b), _equal(a, b)))
rule(aten.ge)(lambda a, b: _or(_compared("less", b, a), _equal(a, b)))


rule(aten.logical_not)(lambda x: elementwise("equal", x, 0))
rule(aten.bitwise_not)(
    lambda x: elementwise("equal", x, 0) if x.dtype == torch.bool else elementwise("xor", x, -1)
)


def _bitwise(op: str, on_booleans: Any, a: Any, b: Any) -> Tensor:
    result: Tensor = on_booleans(a, b) if common_dtype(a, b) == torch.bool else elementwise(op, a, b)
    return result


for _name, _logic in (("and", _and), ("or", _or), ("xor", _xor)):
    rule(getattr(aten, "bitwise_" + _name))(functools.partial(_bitwise, _name, _logic))
rule(aten.bitwise_left_shift, aten.__lshift__)(functools.partial(elementwise, "shiftleft"))
rule(aten.bitwise_right_shift, aten.__rshift__)(functools.partial(elementwise, "shiftright"))
rule(aten._assert_async)(lambda condition, message="an assertion failed": check(condition, message))
