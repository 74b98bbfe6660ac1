"""Reductions, normalisations and PyTorch's own cells."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .core import LARGEST, MIXES_ROWS, Refusal, Shape, Traced, operation, trace_of
from .elementwise import clone, relu
from .products import linear
from .shapes import flatten, reshaped, squeeze, swapped


def _along(input: Traced, dim: int | None, name: str, keeps_width: bool) -> Traced:
    """An operation on the last dimension, done on another."""
    axis, last = input.axis(dim), len(input.row) - 1
    moved = input if axis == last else swapped(input, axis, last)
    result = moved.apply(name, moved.row if keeps_width else (*moved.row[:-1], 1))
    return result if axis == last else swapped(result, axis, last)


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(input: Traced, dim: Any = None, keepdim: bool = False) -> Any:
        dims = dim if isinstance(dim, tuple | list) and len(dim) > 0 else [None if dim in ((), []) else dim]
        axes = sorted([input.axis(each) for each in dims], reverse=True)
        if len(set(axes)) < len(axes):
            raise RuntimeError(f"{list(dims)} names a dimension twice")
        for axis in axes:
            input = _along(input, axis + 1, name, False)
            input = input if keepdim else squeeze(input, axis + 1)
        return clone(input)

    return operation(name)(reduce)


_sum, _mean, _amax = _reduction("sum"), _reduction("mean"), _reduction("amax")


@operation("amin")
def _amin(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return -_amax(-input, dim, keepdim)


def _deviations(input: Any, dim: Any, unbiased: bool, correction: float | None) -> tuple[Any, float]:
    """Those from the mean, and their degrees of freedom."""
    mean = _mean(input, dim, True)
    count = math.prod(input.row) // math.prod(mean.row)
    return input - mean, max(count - (int(unbiased) if correction is None else correction), 0)


@operation("var")
def _var(
    input: Any,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    deviations, freedom = _deviations(input, dim, unbiased, correction)
    if freedom == 0:
        return _sum(deviations.square(), dim, keepdim) / 0.0
    # The sum of the squares may overflow where their mean does not.
    return _sum(deviations * (deviations * (1 / freedom)), dim, keepdim)


def _root_of_squares(input: Any, dim: Any, keepdim: bool, divisor: float = 1) -> Any:
    """Also where the squares leave float32's range. Like PyTorch's, it has no slope at 0."""
    # Within these bounds any row's squares are in range, and a gradient times the scale is too.
    scale = _amax(input.detach().abs(), dim, True).clamp(2.0**-90, 2.0**90)
    square = _sum((input / scale).square(), dim, True) / divisor
    is_zero = square == 0
    root = square.masked_fill(is_zero, 1.0).sqrt().masked_fill(is_zero, 0.0) * scale
    return root if keepdim else clone(reshaped(root, _without(root, dim)))


def _without(input: Traced, dim: Any) -> Shape:
    """The row that is left when these dimensions are dropped."""
    axes = [input.axis(each) for each in (dim if isinstance(dim, tuple | list) else [dim])]
    return tuple([size for axis, size in enumerate(input.row) if axis not in axes])


@operation("std")
def _std(
    input: Any,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    deviations, freedom = _deviations(input, dim, unbiased, correction)
    return _root_of_squares(deviations, dim, keepdim, freedom)


@operation("norm")
def _norm(
    input: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: None = None, dtype: None = None
) -> Any:
    if p not in ("fro", 1, 2) or out is not None or dtype is not None:
        raise Refusal("it takes only the norms 1 and 2")
    return _sum(input.abs(), dim, keepdim) if p == 1 else _root_of_squares(input, dim, keepdim)


@operation("linalg_vector_norm")
def _vector_norm(x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return _norm(x, ord, dim, keepdim)


@operation("normalize")
def _normalize(input: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Any:
    return input / _norm(input, p, dim, True, out).clamp(min=eps)


@operation("logsumexp")
def _logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    # An infinite level would turn its row into NaN.
    level = _amax(input.detach(), dim, True).clamp(-LARGEST, LARGEST)
    return _sum((input - level).exp(), dim, keepdim).log() + _amax(level, dim, keepdim)


def _distribution(name: str) -> None:
    @operation(name)
    def distribute(input: Traced, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Traced:
        return _along(input if dtype is None else input.to(dtype), dim, name, True)


_distribution("softmax")
_distribution("log_softmax")


def _normalised(input: Any, name: str, shape: Sequence[int], weight: Any, eps: float) -> Any:
    rank, row = len(shape), trace_of([input]).row
    if rank > len(row):
        raise Refusal(MIXES_ROWS)
    if tuple(shape) != row[-rank:]:
        raise RuntimeError(f"a tensor of shape {list(input.shape)} does not end in {list(shape)}")
    rows = input if rank == 1 else flatten(input, -rank)
    result: Any = rows.apply(name, rows.row, (), float(eps))
    result = result if rank == 1 else reshaped(result, row)
    return result if weight is None else result * weight


def _like(input: Traced, result: Traced) -> Traced:
    """A normalisation keeps the dtype of its input, whatever those of its weights."""
    result.dtype = input.dtype
    return result


@operation("layer_norm")
def _layer_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    scaled = _normalised(input, "layer_norm", normalized_shape, weight, eps)
    return _like(input, scaled if bias is None else scaled + bias)


@operation("rms_norm")
def _rms_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    return _like(
        input, _normalised(input, "rms_norm", normalized_shape, weight, 2.0**-23 if eps is None else eps)
    )


@operation("group_norm")
def _group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    groups = flatten(input.unflatten(1, (num_groups, -1)), 2)
    result: Any = reshaped(_normalised(groups, "layer_norm", groups.row[1:], None, eps), input.row)
    channels = (slice(None), *[None] * (input.ndim - 2))
    result = clone(result) if weight is None else result * (weight[channels] if input.ndim > 2 else weight)
    return _like(input, result if bias is None else result + (bias[channels] if input.ndim > 2 else bias))


@operation("glu")
def _glu(input: Traced, dim: int = -1) -> Any:
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


def _products(
    input: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> tuple[Any, Any]:
    trace = trace_of([input, h]).trace
    return linear(trace.batched(input), w_ih, b_ih), linear(trace.batched(h), w_hh, b_hh)


@operation("lstm_cell")
def _lstm_cell(input: Any, hx: Sequence[Any], *weights: Any) -> tuple[Any, Any]:
    from_x, from_h = _products(input, hx[0], *weights)
    i, f, g, o = (from_x + from_h).chunk(4, 1)
    c = f.sigmoid() * hx[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


@operation("gru_cell")
def _gru_cell(input: Any, hx: Any, *weights: Any) -> Any:
    (xr, xz, xn), (hr, hz, hn) = [product.chunk(3, 1) for product in _products(input, hx, *weights)]
    update = (xz + hz).sigmoid()
    return (1.0 - update) * (xn + (xr + hr).sigmoid() * hn).tanh() + update * hx


@operation("rnn_tanh_cell")
def _rnn_tanh_cell(*args: Any) -> Any:
    from_x, from_h = _products(*args)
    return (from_x + from_h).tanh()


@operation("rnn_relu_cell")
def _rnn_relu_cell(*args: Any) -> Any:
    from_x, from_h = _products(*args)
    return relu(from_x + from_h)
