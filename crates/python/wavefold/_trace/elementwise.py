"""Arithmetic, comparisons, activations and conversions. Booleans are traced as 0 and 1."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .core import Refusal, Shape, Traced, operation, overwritten, trace_of
from .shapes import sizes_of


def elementwise(name: str, *values: Any) -> Traced:
    first = trace_of(values)
    trace, row, is_bool = first.trace, first.row, True
    args: list[Traced] = []
    for value in values:
        operand = trace.operand(value, len(row))
        if operand.row != row:
            row = _broadcast(row, operand.row)
        # A mask takes no part in the type of what it chooses.
        is_bool = is_bool and (operand.is_bool or (name == "where" and not args))
        args.append(operand)
    if is_bool and name in ("add", "sub"):
        raise Refusal("both sides are booleans; use | or ^")
    result = trace.emit(name, args, row)
    if name in ("less", "equal") or (is_bool and name in ("mul", "max", "min", "where")):
        result.dtype = torch.bool
    return result


def _broadcast(row: Shape, other: Shape) -> Shape:
    pairs = list(zip(row, (1,) * (len(row) - len(other)) + other, strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise RuntimeError(f"rows of shape {list(row)} and {list(other)} do not broadcast")
    return tuple([b if a == 1 else a for a, b in pairs])


def _in_place(handler: Callable[..., Traced]) -> Callable[..., Traced]:
    return lambda input, *args, **kwargs: overwritten(input, handler(input, *args, **kwargs))


def _function(*names: str) -> Callable[[Callable[..., Traced]], Callable[..., Traced]]:
    """Registers a function together with its form in place."""

    def register(handler: Callable[..., Traced]) -> Callable[..., Traced]:
        operation(*[name + "_" for name in names])(_in_place(handler))
        return operation(*names)(handler)

    return register


def _operator(stem: str, *names: str) -> Callable[[Callable[..., Traced]], Callable[..., Traced]]:
    """Registers a function that Python also has an operator for."""

    def register(handler: Callable[..., Traced]) -> Callable[..., Traced]:
        operation(f"__{stem}__")(handler)
        operation(f"__r{stem}__")(lambda input, other: handler(other, input))
        operation(f"__i{stem}__")(_in_place(handler))
        return _function(*names)(handler)

    return register


def _unary(name: str) -> Callable[[Traced], Traced]:
    return lambda input: input.apply(name, input.row)


for _name in "neg abs sigmoid tanh exp expm1 log log1p sqrt rsqrt erf floor".split():
    _function(_name)(_unary(_name))
operation("__neg__")(_unary("neg"))
operation("__abs__")(_unary("abs"))


@_operator("add", "add")
def _add(input: Any, other: Any, *, alpha: float = 1) -> Traced:
    return elementwise("add", input, other if alpha == 1 else other * alpha)


@_operator("sub", "sub", "subtract")
def _sub(input: Any, other: Any, *, alpha: float = 1) -> Traced:
    return elementwise("sub", input, other if alpha == 1 else other * alpha)


@_operator("mul", "mul", "multiply")
def _mul(input: Any, other: Any) -> Traced:
    return elementwise("mul", input, other)


@_operator("truediv", "div", "divide", "true_divide")
def _div(input: Any, other: Any) -> Traced:
    return elementwise("div", input, other)


@_operator("pow", "pow")
def _pow(input: Any, exponent: Any) -> Traced:
    is_square = isinstance(exponent, int | float) and exponent == 2
    return _square(input) if is_square else elementwise("pow", input, exponent)


@_function("square")
def _square(input: Traced) -> Traced:
    return elementwise("mul", input, input)


@_function("reciprocal")
def _reciprocal(input: Traced) -> Traced:
    return elementwise("div", 1.0, input)


@_function("lerp")
def _lerp(input: Any, end: Any, weight: Any) -> Traced:
    return _add(input, weight * (end - input))


@_function("addcmul")
def _addcmul(input: Any, tensor1: Any, tensor2: Any, *, value: float = 1) -> Traced:
    return _add(input, tensor1 * tensor2, alpha=value)


def _extreme(name: str) -> Callable[..., Traced]:
    def extreme(input: Any, other: Any = None, *args: Any, **kwargs: Any) -> Traced:
        if not isinstance(other, torch.Tensor) or args or kwargs:
            raise Refusal(f"it takes two tensors here; reduce a dimension with a{name}")
        return elementwise(name, input, other)

    return extreme


operation("max", "maximum")(_extreme("max"))
operation("min", "minimum")(_extreme("min"))


# At a tie, the gradient goes to the second side.
@_function("clamp", "clip", "clamp_min")
def _clamp(input: Any, min: Any = None, max: Any = None) -> Traced:
    raised = input if min is None else elementwise("max", min, input)
    return raised if max is None else elementwise("min", max, raised)


@_function("clamp_max")
def _clamp_max(input: Any, max: Any) -> Traced:
    return elementwise("min", max, input)


@operation("lt", "less", "__lt__")
def _less(input: Any, other: Any) -> Traced:
    return elementwise("less", input, other)


@operation("gt", "greater", "__gt__")
def _greater(input: Any, other: Any) -> Traced:
    return elementwise("less", other, input)


@operation("eq", "__eq__")
def _equal(input: Any, other: Any) -> Traced:
    return elementwise("equal", input, other)


@operation("ne", "__ne__")
def _unequal(input: Any, other: Any) -> Traced:
    return _not(_equal(input, other))


@operation("le", "__le__")
def _at_most(input: Any, other: Any) -> Traced:
    return elementwise("max", _less(input, other), _equal(input, other))


@operation("ge", "__ge__")
def _at_least(input: Any, other: Any) -> Traced:
    return _at_most(other, input)


@operation("logical_not", "bitwise_not", "__invert__")
def _not(input: Traced) -> Traced:
    return elementwise("equal", input, 0.0)


def _truth(value: Any) -> Any:
    return value if getattr(value, "dtype", None) == torch.bool else value != 0


@_operator("and", "logical_and", "bitwise_and")
def _and(input: Any, other: Any) -> Traced:
    return elementwise("min", _truth(input), _truth(other))


@_operator("or", "logical_or", "bitwise_or")
def _or(input: Any, other: Any) -> Traced:
    return elementwise("max", _truth(input), _truth(other))


@_operator("xor", "logical_xor", "bitwise_xor")
def _xor(input: Any, other: Any) -> Traced:
    return _unequal(_truth(input), _truth(other))


@operation("_where")
def _where(condition: Any, input: Any, other: Any) -> Traced:
    return elementwise("where", condition, input, other)


@operation("where")
def _where_method(input: Any, condition: Any, other: Any) -> Traced:
    return _where(condition, input, other)


@_function("masked_fill")
def _masked_fill(input: Any, mask: Any, value: Any) -> Traced:
    return _where(mask, value, input)


@_function("relu")
def relu(input: Traced, inplace: bool = False) -> Traced:
    return overwritten(input, elementwise("max", input, 0.0), inplace)


@_function("leaky_relu")
def _leaky_relu(input: Traced, negative_slope: float = 0.01, inplace: bool = False) -> Traced:
    return overwritten(input, _where(_greater(input, 0.0), input, _mul(input, negative_slope)), inplace)


@_function("elu")
def _elu(input: Traced, alpha: float = 1.0, inplace: bool = False) -> Traced:
    below = _mul(_clamp_max(input, 0.0).expm1(), alpha)
    return overwritten(input, _where(_greater(input, 0.0), input, below), inplace)


@_function("hardtanh")
def _hardtanh(input: Traced, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Traced:
    return overwritten(input, elementwise("min", elementwise("max", input, min_val), max_val), inplace)


@operation("hardsigmoid")
def _hardsigmoid(input: Traced, inplace: bool = False) -> Traced:
    return overwritten(input, _div(_hardtanh(_add(input, 3.0), 0.0, 6.0), 6.0), inplace)


@operation("silu")
def _silu(input: Traced, inplace: bool = False) -> Traced:
    return overwritten(input, _mul(input, input.sigmoid()), inplace)


@operation("gelu")
def _gelu(input: Any, *, approximate: str = "none") -> Traced:
    if approximate == "tanh":
        return _mul(
            input * 0.5, (math.sqrt(2 / math.pi) * (input + 0.044715 * input * input * input)).tanh() + 1.0
        )
    return _mul(input * 0.5, (input * math.sqrt(0.5)).erf() + 1.0)


@operation("relu6")
def _relu6(input: Traced, inplace: bool = False) -> Traced:
    return _hardtanh(input, 0.0, 6.0, inplace)


@operation("hardswish")
def _hardswish(input: Traced, inplace: bool = False) -> Traced:
    return overwritten(input, _mul(input, _hardsigmoid(input)), inplace)


@operation("selu")
def _selu(input: Traced, inplace: bool = False) -> Traced:
    return overwritten(input, _mul(_elu(input, 1.6732632423543772), 1.0507009873554805), inplace)


@operation("mish")
def _mish(input: Traced, inplace: bool = False) -> Traced:
    return overwritten(input, _mul(input, _softplus(input).tanh()), inplace)


@operation("softsign")
def _softsign(input: Traced) -> Traced:
    return _div(input, _add(input.abs(), 1.0))


@_function("sign")
def _sign(input: Traced) -> Traced:
    sign = _where(_less(input, 0.0), -1.0, _where(_greater(input, 0.0), 1.0, 0.0))
    sign.dtype = input.dtype
    return sign


@operation("softplus")
def _softplus(input: Traced, beta: float = 1.0, threshold: float = 20.0) -> Traced:
    scaled = input if beta == 1 else _mul(input, beta)
    curve = _clamp_max(scaled, threshold).exp().log1p()
    return _where(_greater(scaled, threshold), input, curve if beta == 1 else _div(curve, beta))


@operation("log_sigmoid")
def _log_sigmoid(input: Traced) -> Any:
    return _softplus(input.neg()).neg()


@operation("dropout")
def _dropout(input: Traced, p: float = 0.5, training: bool = True, inplace: bool = False) -> Traced:
    if not 0 <= p <= 1:
        raise ValueError(f"the probability of dropout must be from 0 to 1, but is {p}")
    if not training or p == 0:
        return input
    input.trace.has_dropout = True
    return overwritten(input, input.apply("dropout", input.row, (), float(p)), inplace)


@operation("clone")
def clone(input: Traced, *, memory_format: object = None) -> Traced:
    return Traced(input.trace, input.index, input.row, input.dtype)


@operation("contiguous", "__pos__")
def _unchanged(input: Traced, memory_format: object = None) -> Traced:
    copy = clone(input)
    copy.is_aliased = input.is_aliased = True
    return copy


def _as_float(input: Traced, dtype: torch.dtype) -> Traced:
    """No number is rounded."""
    copy = _unchanged(input) if dtype == input.dtype else clone(input)
    copy.dtype = dtype
    return copy


for _name, _dtype in (("float", torch.float32), ("half", torch.float16), ("bfloat16", torch.bfloat16)):
    operation(_name)(functools.partial(_as_float, dtype=_dtype))


@operation("bool")
def _as_bool(input: Traced) -> Any:
    return _truth(input)


@operation("to", "type_as")
def _to(
    input: Any,
    *targets: Any,
    dtype: torch.dtype | None = None,
    device: Any = None,
    non_blocking: bool = False,
) -> Any:
    for target in targets:
        if isinstance(target, torch.Tensor):
            device, dtype = target.device, target.dtype
        elif isinstance(target, torch.dtype):
            dtype = target
        else:
            device = target
    if not isinstance(input, Traced):
        return input.to(device, dtype)
    if device is not None and torch.device(device).type != input.device.type:
        raise Refusal("a cell stays on one device")
    return converted(input, dtype)


def converted(input: Traced, dtype: torch.dtype | None) -> Any:
    if dtype not in (None, torch.bool, torch.float32, torch.float16, torch.bfloat16):
        raise Refusal(f"a cell computes in float32, and cannot hold {dtype}")
    if dtype is None:
        return _unchanged(input)
    return _truth(input) if dtype == torch.bool else _as_float(input, dtype)


@operation("full_like")
def _full_like(input: Traced, fill_value: float, *, dtype: Any = None, device: Any = None) -> Any:
    return clone(_to(input.trace.constant(fill_value, input.row), dtype=dtype or input.dtype, device=device))


@operation("new_full")
def _new_full(input: Traced, size: Any, fill_value: float, *, dtype: Any = None, device: Any = None) -> Any:
    return torch.full(size, fill_value, dtype=dtype or input.dtype, device=device or input.device)


def _filled(name: str, number: float) -> None:
    operation(f"{name}_like")(functools.partial(_full_like, fill_value=number))

    @operation(f"new_{name}")
    def new(input: Traced, *size: Any, **options: Any) -> Any:
        return _new_full(input, sizes_of(size), number, **options)


_filled("zeros", 0.0)
_filled("ones", 1.0)
