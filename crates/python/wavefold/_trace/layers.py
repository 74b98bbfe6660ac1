"""Products, reductions, normalisations and PyTorch's own cells."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .core import MIXES_ROWS, Refusal, Traced, operation, trace_of
from .elementwise import relu
from .shapes import flatten, reshaped, squeeze, swapped


def _times(input: Traced, matrix: Traced) -> Traced:
    if not input.row:
        raise Refusal(MIXES_ROWS)
    if input.row[-1] != matrix.row[0]:
        raise RuntimeError(f"rows of width {input.row[-1]} cannot multiply a matrix of {list(matrix.row)}")
    return input.trace.emit("matmul", (input.index, matrix.index), (*input.row[:-1], matrix.row[1]))


@operation("linear")
def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if not isinstance(input, Traced) or not isinstance(weight, Tensor) or weight.dim() != 2:
        raise Refusal("its weight must be a matrix that depends on neither the carry nor x")
    outputs, inputs = weight.shape
    product: Any = _times(input, input.trace.closed_over("transposed", weight, (inputs, outputs)))
    return product if bias is None else product + bias


@operation("matmul", "mm", "bmm", "__matmul__")
def _matmul(input: Any, other: Any) -> Any:
    trace = trace_of([input, other]).trace
    if input.dim() == 3 and other.dim() == 3:
        return _times(trace.batched(input), trace.batched(other))
    if isinstance(other, Traced) or other.dim() > 2:
        raise Refusal("it takes batched rows times a weight, or two batches of matrices")
    if other.dim() == 1:
        return squeeze(_matmul(input, other[:, None]), -1)
    if not other.is_contiguous():
        return _linear(input, _transposed(other))
    return _times(input, trace.closed_over("weight", other, tuple(other.shape)))


def _transposed(matrix: Tensor) -> Tensor:
    """For `w.t()` this is `w` itself, which a trace can keep."""
    base = matrix._base
    if base is None or (base.requires_grad and torch.is_grad_enabled() and matrix.grad_fn is None):
        return matrix.t()
    layout = matrix.shape[::-1], matrix.stride()[::-1], matrix.storage_offset(), matrix.requires_grad
    is_same = layout == (base.shape, base.stride(), base.storage_offset(), base.requires_grad)
    return base if is_same and base.dtype == matrix.dtype else matrix.t()


@operation("__rmatmul__")
def _matmul_reflected(input: Any, other: Any) -> Any:
    return _matmul(other, input)


@operation("addmm")
def _addmm(input: Any, mat1: Any, mat2: Any) -> Any:
    return _matmul(mat1, mat2) + input


def _along(input: Traced, dim: int | None, name: str, keeps_width: bool) -> Traced:
    """An operation on the last dimension, done on another."""
    axis, last = input.axis(dim), len(input.row) - 1
    moved = input if axis == last else swapped(input, axis, last)
    result = moved.apply(name, moved.row if keeps_width else (*moved.row[:-1], 1))
    return result if axis == last else swapped(result, axis, last)


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(input: Traced, dim: Any = None, keepdim: bool = False) -> Any:
        dims = dim if isinstance(dim, tuple | list) and len(dim) > 0 else [None if dim in ((), []) else dim]
        for axis in sorted([input.axis(each) for each in dims], reverse=True):
            input = _along(input, axis + 1, name, False)
            input = input if keepdim else squeeze(input, axis + 1)
        return input

    return operation(name)(reduce)


_sum, _mean, _amax = _reduction("sum"), _reduction("mean"), _reduction("amax")


@operation("amin")
def _amin(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return -_amax(-input, dim, keepdim)


@operation("var")
def _var(
    input: Any,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    mean = _mean(input, dim, True)
    count = math.prod(input.row) // math.prod(mean.row)
    freedom = count - (int(unbiased) if correction is None else correction)
    return _sum((input - mean).square(), dim, keepdim) / max(freedom, 0)


@operation("std")
def _std(*args: Any, **kwargs: Any) -> Any:
    return _var(*args, **kwargs).sqrt()


def _distribution(name: str) -> None:
    @operation(name)
    def distribute(input: Traced, dim: int, _stacklevel: int = 0, dtype: torch.dtype | None = None) -> Traced:
        return _along(input, dim, name, True)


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


@operation("layer_norm")
def _layer_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    scaled = _normalised(input, "layer_norm", normalized_shape, weight, eps)
    return scaled if bias is None else scaled + bias


@operation("rms_norm")
def _rms_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    return _normalised(input, "rms_norm", normalized_shape, weight, 2.0**-23 if eps is None else eps)


@operation("glu")
def _glu(input: Traced, dim: int = -1) -> Any:
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


def _products(
    input: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> tuple[Any, Any]:
    trace = trace_of([input, h]).trace
    return _linear(trace.batched(input), w_ih, b_ih), _linear(trace.batched(h), w_hh, b_hh)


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
