"""Runs a scan whose cells Python can call: traces them if need be, and calls their program."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import _any_batch
from . import _torch_internals as internals
from ._autograd import autocast_dtype, is_traced
from ._compile import Options
from ._loop import loop
from ._record import record
from ._request import Request, Results
from ._reuse import traced
from ._step import arguments_of
from ._trace import Recording, is_stand_in, recording_now
from ._trees import rebuilt, signature


def run_eagerly(request: Request, is_reusable: bool = True) -> Results:
    if recording_now() or internals.is_transformed():
        return _as_loops(request)
    first = request.first_tensor()
    is_plain = not is_traced(first)
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_dtype(first)
    options = request.options(autocast=modes[2])
    key = (
        (signature(request.xs, request.dim), signature(request.inits, None), first.device, options, modes)
        if is_plain and is_reusable
        else None
    )
    callables = request.cells if request.done is None else [*request.cells, request.done]
    recorded, captured = traced(
        callables, key, functools.partial(_record, request, options, is_plain), is_stand_in
    )
    compiled, rows = (recorded.compiled, None) if is_plain else _any_batch.compiled(recorded.tape, options)
    states = [
        it if isinstance(it, Tensor) else torch.full(start.shape, it, dtype=start.dtype, device=first.device)
        for it, start in zip(request.states, recorded.starts, strict=True)
    ]
    results = compiled.run(
        request.sequences, states, captured, request.lengths, request.steps, first.device, rows
    )
    carries, ys = rebuilt(recorded.form, iter([*results.carries, *results.ys]))
    return carries, ys, results.steps_taken


@internals.without_dynamo
def _record(request: Request, options: Options, is_plain: bool) -> Any:
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        raise NotImplementedError("wavefold.scan does not support torch.jit.trace; use torch.export")
    first = request.first_tensor()
    new_recording = functools.partial(
        Recording, first.device, None if is_plain else internals.fake_mode_of([first])
    )
    arguments = arguments_of(request.sequences, request.dim)
    return record(request.cells, request.inits, request.xs, arguments, request.done, options, new_recording)


def _as_loops(request: Request) -> Results:
    carries, xs, taken = [], request.xs, None
    for cell, init in zip(request.cells, request.inits, strict=True):
        carry, xs, taken = loop(
            cell, init, xs, request.steps, request.dim, request.reverse, request.lengths, request.done
        )
        carries.append(carry)
    return carries, xs, taken
