"""Compiles a tape whose sizes are symbols, as under `torch.compile` and `torch.export`.

Only the batch can stay a symbol. The tape is compiled at two sizes of it that nothing else has. If both give
one program, that serves any batch, unless the tape has such a number as `min(batch, 8)`.
Every other symbol is fixed at its present value.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import _torch_internals as internals
from ._compile import Compiled, Options, compile_tape
from ._tape import Call, Enter, Tape, flat, mapped

_TRIAL_SIZES = (1009, 1013)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def compiled(tape: Tape, options: Options) -> tuple[Compiled, Any]:
    """With the batch size, if that stays a symbol."""
    bottom = next(step for step in tape.steps if isinstance(step, Enter))
    sizes = [size for value in (*bottom.xs, *bottom.carries) for size in tape.metas[value].shape]
    rows = next(filter(internals.is_symbol, sizes), None)
    if rows is not None and all(internals.is_polynomial(it, rows) for it in _numbers(tape)):
        first, second = (
            _at(tape, options, functools.partial(internals.evaluated, symbol=rows, value=size))
            for size in _TRIAL_SIZES
        )
        if (first.rows, second.rows) == _TRIAL_SIZES and first == second:
            return first.with_prologue_of(tape), rows
    return _at(tape, options, internals.fixed).with_prologue_of(tape), None


def _numbers(tape: Tape) -> list[Any]:
    found = flat([[meta.shape for meta in tape.metas], [(call.args, call.kwargs) for call in tape.calls()]])
    return [it for it in found if isinstance(it, _SYMBOLIC)]


def _at(tape: Tape, options: Options, evaluate: Callable[[Any], Any]) -> Compiled:
    def concrete(item: Any) -> Any:
        return evaluate(item) if isinstance(item, _SYMBOLIC) else item

    metas = [meta._replace(shape=tuple(map(concrete, meta.shape))) for meta in tape.metas]
    steps = [
        it._replace(args=tuple(mapped(concrete, it.args)), kwargs=mapped(concrete, it.kwargs))
        if isinstance(it, Call)
        else it
        for it in tape.steps
    ]
    return compile_tape(
        Tape(metas, steps, tape.captured),
        options._replace(lengths=options.lengths and tuple(map(concrete, options.lengths))),
    )
