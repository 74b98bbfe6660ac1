"""The invariant work of a cell, such as `weight.exp()`. PyTorch does it before each call, with autograd."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._tape import Call, GeneratorRef, Literal, Ref, Tape, invariant_steps, mapped, reads

aten = torch.ops.aten


class Prologue:
    def __init__(self, tape: Tape, wanted: Iterable[int]) -> None:
        """It computes these values, unless the call is given them."""
        needed, invariant = set(wanted), invariant_steps(tape)
        self._steps: list[Call | Literal] = []
        for position in sorted(invariant, reverse=True):
            step = tape.steps[position]
            if isinstance(step, Literal):
                self._steps += [step] if step.output in needed else []
            elif isinstance(step, Call) and _is_needed(step, needed, tape):
                self._steps.append(step)
                needed.update(reads(step))
        self._steps.reverse()

    def __bool__(self) -> bool:
        return bool(self._steps)

    def run(self, tensors: dict[int, Tensor], captured: Sequence[Any]) -> None:
        """Adds its values to `tensors`."""

        def given(argument: Any) -> Any:
            if isinstance(argument, Ref):
                return tensors[argument.value]
            return captured[argument.position] if isinstance(argument, GeneratorRef) else argument

        has_gradient = torch.is_grad_enabled()
        # The casts that autocast wanted are on the tape.
        with internals.without_autocast():
            for step in self._steps:
                if isinstance(step, Literal):
                    tensors[step.output] = aten.lift_fresh_copy(step.tensor)
                    continue
                args, kwargs = mapped(given, [step.args, step.kwargs])
                if has_gradient and not step.has_gradient:
                    with torch.no_grad():
                        results = step.op(*args, **kwargs)
                else:
                    results = step.op(*args, **kwargs)
                tensors.update(step.by_value(results))


def _is_needed(call: Call, needed: set[int], tape: Tape) -> bool:
    if call.writes:
        return not {tape.metas[it].memory for it in call.writes}.isdisjoint(
            tape.metas[it].memory for it in needed
        )
    return call.op is aten._linalg_check_errors.default or not needed.isdisjoint(call.outputs)
