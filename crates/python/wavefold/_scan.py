"""Cells of torch operations, compiled.

A cell is called once, on stand-ins, and the list of its operations names the compiled program. It is called
again in each later call, unless nothing that it can read has changed.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from ._autograd import autocast_dtype, is_traced
from ._dynamo import Replay
from ._memory import remembered
from ._recording import Recorded, Recording
from ._trace import Traced, unsupported
from ._trees import leaves, outline, rebuilt, signature
from ._watch import RefuseEffects, RefuseHooks

_Carry = TypeVar("_Carry")
_Cell = Callable[[Any, Any], tuple[Any, Any]]
# A carry for each layer, and the top one's results.
_Results = tuple[list[Any], Any]


def scan(cell: Callable[[_Carry, Any], tuple[_Carry, Any]], init: _Carry, xs: Any) -> tuple[_Carry, Any]:
    """Runs `carry, y = cell(carry, x)` for each `x` of `xs`, and returns the last carry and the stacked `y`s.

    The tensors of `xs` are `[length, batch, ...]` and those of `init` are `[batch, ...]`. Each of the carry,
    `x` and `y` is a tensor, or tuples, lists and dicts of tensors. Tensors that the cell closes over get
    gradients. An operation that cannot be compiled raises NotImplementedError.
    """
    carries, ys = scan_layers([cell], [init], xs)
    return carries[0], ys


def scan_layers(cells: Iterable[_Cell], inits: Iterable[Any], xs: Any) -> tuple[list[Any], Any]:
    """A `scan` for each cell, which reads the `ys` of the one before, all in one wavefront.

    Returns the last carry of each cell, and the `ys` of the top one.
    """
    cells, inits = list(cells), list(inits)
    if len(cells) != len(inits) or not cells:
        raise ValueError(
            f"there must be one init for each of some cells, but got {len(inits)} for {len(cells)}"
        )
    _check_arguments(leaves(xs), leaves(inits))
    if not torch.compiler.is_dynamo_compiling():
        return _scan_eagerly(cells, inits, xs)
    # It is private, so only compiled calls depend on it.
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper

    results: _Results = dynamo_bypassing_wrapper(_replayed, _mark_step, cells, inits, xs)
    return results


def _scan_eagerly(cells: Sequence[_Cell], inits: Sequence[Any], xs: Any) -> _Results:
    sequences = leaves(xs)
    first = sequences[0]
    record = functools.partial(_record, cells, inits, xs)
    if is_traced(first):
        recorded = record()
    else:
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_dtype(first)
        arguments = signature(xs, 1), signature(inits, 0), first.device, modes
        recorded = remembered(cells, arguments, record)
    results: _Results = rebuilt(recorded.form, iter(recorded.run(sequences, leaves(inits))))
    return results


@_disable_dynamo
def _record(cells: Sequence[_Cell], inits: Sequence[Any], xs: Any) -> Recorded:
    recording = Recording()
    with RefuseEffects(recording.tensors), RefuseHooks():
        recorded = recording.finish(_step(recording.enter, cells, inits, xs))
    recording.release()
    return recorded


def _mark_step(cells: Sequence[_Cell], inits: Sequence[Any], xs: Any) -> _Results:
    step = _step(torch.ops.wavefold.enter.default, cells, inits, xs)
    flat = torch.ops.wavefold.finish.default(leaves(xs), leaves(inits), leaves(step[0]), leaves(step[1]))
    results: _Results = rebuilt(step, iter(flat))
    return results


def _replayed(step: object) -> Callable[..., Any]:
    """What runs in place of `_mark_step`. Dynamo gives its graph, unless the cell breaks that."""
    return Replay(step).run if isinstance(step, torch.fx.GraphModule) else _scan_eagerly


def _step(enter: Callable[..., Any], cells: Sequence[_Cell], inits: Sequence[Any], x: Any) -> _Results:
    """Calls each cell once."""
    carries: list[Any] = []
    for cell, init in zip(cells, inits, strict=True):
        if not leaves(x):
            raise ValueError("each cell but the top one must return a y")
        x, start = rebuilt((x, init), iter(enter(leaves(x), leaves(init), not carries)))
        result = cell(start, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"a cell must return (carry, y), but returned {result!r}")
        carry, x = result
        if outline(carry) != outline(init):
            raise ValueError(f"a carry must keep its form, but {outline(init)} becomes {outline(carry)}")
        carries.append(carry)
    if not leaves((carries, x)):
        raise ValueError("the cell returns no tensor")
    return carries, x


def _check_arguments(sequences: list[Any], states: list[Any]) -> None:
    for tensor in sequences + states:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"init and xs must hold tensors, but one holds a {type(tensor).__name__}")
        if isinstance(tensor, Traced):
            raise unsupported("scan", "a cell cannot hold another scan")
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.bool):
            raise TypeError(f"init and xs may be float32, float16, bfloat16 or bool, but got {tensor.dtype}")
    if not sequences or any(it.dim() < 2 or it.shape[:2] != sequences[0].shape[:2] for it in sequences):
        shapes = [list(sequence.shape) for sequence in sequences]
        raise ValueError(f"xs must hold tensors that start with the same [length, batch], but has {shapes}")
    batch = sequences[0].shape[1]
    for state in states:
        if state.dim() == 0 or state.shape[0] != batch:
            raise ValueError(f"init must start with the batch of {batch}, but has shape {list(state.shape)}")
