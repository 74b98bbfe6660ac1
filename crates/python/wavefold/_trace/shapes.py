"""Operations that rearrange each row. The batch must stay the first dimension."""

import math
from collections.abc import Sequence
from typing import Any

from .core import MIXES_ROWS, Refusal, Shape, Traced, operation, trace_of


def _view(input: Traced, name: str, row: Shape, sizes: Shape) -> Traced:
    if any(size < 0 for size in row):
        raise RuntimeError(f"rows cannot have the shape {list(row)}")
    if 0 in row:
        raise Refusal("its result would be empty")
    is_same = row == input.row and name not in ("transpose", "detach")
    view = Traced(input.trace, input.index, row, input.dtype) if is_same else input.apply(name, row, sizes)
    view.dtype, view.is_aliased, input.is_aliased = input.dtype, True, True
    return view


def reshaped(input: Traced, row: Shape) -> Traced:
    return _view(input, "reshape", row, row)


@operation("detach")
def _detach(input: Traced) -> Traced:
    return _view(input, "detach", input.row, ())


def swapped(input: Traced, a: int, b: int) -> Traced:
    """With two axes of its rows swapped."""
    row = list(input.row)
    row[a], row[b] = row[b], row[a]
    return reshaped(input, input.row) if a == b else _view(input, "transpose", tuple(row), (a, b))


def permuted(input: Traced, wanted: Sequence[int]) -> Traced:
    """With the axes of its rows in another order."""
    order = sorted(wanted)
    for place, axis in enumerate(wanted):
        other = order.index(axis)
        if other != place:
            input, order[place], order[other] = swapped(input, place, other), axis, order[place]
    return input


def _part(input: Traced, axis: int, start: int, end: int) -> Traced:
    row = (*input.row[:axis], max(end - start, 0), *input.row[axis + 1 :])
    if axis == len(row) - 1:
        return _view(input, "slice", row, (start, end))
    return _view(input, "narrow", row, (axis, start, end))


def sizes_of(given: Sequence[Any]) -> Shape:
    return tuple(given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given)


def _completed(shape: Shape, elements: int) -> Shape:
    """With its -1 worked out."""
    known = math.prod([size for size in shape if size != -1])
    completed = tuple([elements // max(known, 1) if size == -1 else size for size in shape])
    if math.prod(completed) != elements:
        raise RuntimeError(f"{elements} numbers cannot take the shape {list(shape)}")
    return completed


@operation("view", "reshape")
def _reshape(input: Traced, *sizes: Any) -> Traced:
    shape, elements = sizes_of(sizes), math.prod(input.row)
    if not shape or not (
        math.prod(shape[1:]) == elements if shape[0] == -1 else shape[0] == input.trace.batch
    ):
        raise Refusal(MIXES_ROWS)
    return reshaped(input, _completed(shape[1:], elements))


@operation("view_as", "reshape_as")
def _reshape_as(input: Any, other: Any) -> Any:
    return input.reshape(other.shape)


@operation("flatten")
def flatten(input: Traced, start_dim: int = 0, end_dim: int = -1) -> Traced:
    start, end = input.axis(start_dim), input.axis(end_dim) + 1
    return reshaped(input, (*input.row[:start], math.prod(input.row[start:end]), *input.row[end:]))


@operation("unflatten")
def _unflatten(input: Traced, dim: int, sizes: Sequence[int]) -> Traced:
    axis, row = input.axis(dim), input.row
    return reshaped(input, (*row[:axis], *_completed(tuple(sizes), row[axis]), *row[axis + 1 :]))


@operation("unsqueeze")
def _unsqueeze(input: Traced, dim: int) -> Traced:
    axis = input.axis(dim, 1)
    return reshaped(input, (*input.row[:axis], 1, *input.row[axis:]))


@operation("squeeze")
def squeeze(input: Traced, dim: int | None = None) -> Traced:
    if dim is None and input.trace.batch != 1:
        return reshaped(input, tuple([size for size in input.row if size != 1]))
    axis, row = input.axis(dim), input.row
    return reshaped(input, row[:axis] + row[axis + 1 :] if row[axis] == 1 else row)


@operation("transpose", "swapaxes")
def _transpose(input: Traced, dim0: int, dim1: int) -> Traced:
    return swapped(input, input.axis(dim0), input.axis(dim1))


@operation("mT")
def _transpose_matrices(input: Traced) -> Traced:
    return _transpose(input, -2, -1)


# Only a compiled graph calls it as a function.
setattr(Traced, "mT", property(vars(Traced)["mT"]))  # noqa: B010


@operation("permute")
def _permute(input: Traced, *dims: Any) -> Traced:
    wanted = [dim % input.ndim for dim in sizes_of(dims)]
    if sorted(wanted) != list(range(input.ndim)):
        raise RuntimeError(f"{wanted} is no order of {input.ndim} dimensions")
    return permuted(input, [input.axis(dim) for dim in wanted[1:]])


@operation("expand", "broadcast_to")
def _expand(input: Traced, *sizes: Any) -> Traced:
    shape = sizes_of(sizes)
    if len(shape) != input.ndim or (shape[0] != -1 and shape[0] != input.trace.batch):
        raise Refusal(MIXES_ROWS)
    row = tuple([old if new == -1 else new for old, new in zip(input.row, shape[1:], strict=True)])
    return _view(input, "broadcast", row, row)


@operation("expand_as")
def _expand_as(input: Any, other: Any) -> Any:
    return input.expand(other.shape)


@operation("narrow")
def _narrow(input: Traced, dim: int, start: int, length: int) -> Traced:
    axis = input.axis(dim)
    start = start + input.row[axis] if start < 0 else start
    if not 0 <= start <= input.row[axis] - length:
        raise IndexError(f"{length} indices from {start} on exceed a dimension of {input.row[axis]}")
    return _part(input, axis, start, start + length)


@operation("split", "split_with_sizes")
def _split(tensor: Traced, split_size_or_sections: Any, dim: int = 0) -> tuple[Traced, ...]:
    axis, sizes = tensor.axis(dim), split_size_or_sections
    length = tensor.row[axis]
    if not isinstance(sizes, tuple | list):
        if sizes < 1:
            raise RuntimeError(f"each part must have a size of at least 1, but has {sizes}")
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    if sum(sizes) != length:
        raise RuntimeError(f"the sizes {list(sizes)} do not add up to {length}")
    parts, start = [], 0
    for size in sizes:
        parts.append(_part(tensor, axis, start, start + size))
        start += size
    return tuple(parts)


@operation("chunk", "unsafe_chunk")
def _chunk(input: Traced, chunks: int, dim: int = 0) -> tuple[Traced, ...]:
    if chunks < 1:
        raise RuntimeError(f"there must be at least one chunk, but there are {chunks}")
    return _split(input, (input.row[input.axis(dim)] + chunks - 1) // chunks, dim)


@operation("unbind")
def _unbind(input: Traced, dim: int = 0) -> tuple[Traced, ...]:
    return tuple([squeeze(part, dim) for part in _split(input, 1, dim)])


@operation("__getitem__")
def _index(input: Any, index: Any) -> Traced:
    items = list(index) if isinstance(index, tuple) else [index]
    is_simple = [
        item is None or item is ... or isinstance(item, slice) or type(item) is int for item in items
    ]
    if not isinstance(input, Traced) or not all(is_simple):
        raise Refusal("an index may hold only numbers, slices, None and ...")
    skipped = input.ndim - len([item for item in items if item is not None and item is not ...])
    if skipped < 0:
        raise IndexError(f"too many indices for a tensor with {input.ndim} dimensions")
    items = [part for item in items for part in ([slice(None)] * skipped if item is ... else [item])]
    first = items[0]
    if (
        not isinstance(first, slice)
        or first.start is not None
        or first.stop is not None
        or first.step is not None
    ):
        raise Refusal(MIXES_ROWS)
    dim = 1
    for item in items[1:]:
        if item is None:
            input, dim = _unsqueeze(input, dim), dim + 1
        elif isinstance(item, slice):
            start, end, step = item.indices(input.row[dim - 1])
            if step != 1:
                raise Refusal("a slice may have no step")
            input, dim = _part(input, dim - 1, start, end), dim + 1
        elif -input.row[dim - 1] <= item < input.row[dim - 1]:
            input = squeeze(_narrow(input, dim, item, 1), dim)
        else:
            raise IndexError(f"index {item} is out of range for a dimension of {input.row[dim - 1]}")
    return reshaped(input, input.row)


@operation("cat", "concat")
def _cat(tensors: Sequence[Any], dim: int = 0) -> Traced:
    first = trace_of(tensors)
    axis, last = first.axis(dim), len(first.row) - 1
    parts = [first.trace.batched(tensor) for tensor in tensors]
    if any(part.ndim != first.ndim for part in parts):
        raise RuntimeError("the tensors to be joined differ in their number of dimensions")
    # Only the last dimension can be joined.
    parts = parts if axis == last else [swapped(part, axis, last) for part in parts]
    row = (*parts[0].row[:-1], sum([part.row[-1] for part in parts]))
    joined = first.trace.emit("concat", parts, row)
    if all(part.is_bool for part in parts):
        joined.dtype = parts[0].dtype
    return joined if axis == last else swapped(joined, axis, last)


@operation("stack")
def _stack(tensors: Sequence[Any], dim: int = 0) -> Traced:
    return _cat([_unsqueeze(trace_of(tensors).trace.batched(tensor), dim) for tensor in tensors], dim)
