"""The tensors of a trace, and the value on the tape that each stands for."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._problems import Problem, refusal, users_line
from .._tape import Call, GeneratorRef, Meta, Step, Tape, Variation
from .stand_in import STALE, StandIn

# Marks a real tensor that a cell has filled from stand-ins, so that its own numbers mean nothing.
_OVERWRITTEN = "_wavefold_overwritten"
# A loop over a condition that is never true would otherwise not end.
_MOST_PROBLEMS = 100
# A step of more operators would take many minutes to compile.
_MOST_STEPS = 20_000
_TOO_LONG = (
    f"one step has more than {_MOST_STEPS} operators, since loops inside a cell are unrolled; "
    "make the long loop the scan, and keep the short one in Python"
)


def is_stand_in(value: object) -> bool:
    return isinstance(value, StandIn) or isinstance(value, Tensor) and _OVERWRITTEN in vars(value)


class Values:
    def __init__(self) -> None:
        self.tape = Tape()
        self.variation = Variation(self.tape.metas)
        # For each value, the tensor that it was first.
        self.tensors: list[Tensor] = []
        self.captured: list[Tensor | torch.Generator] = []
        self.problems: list[Problem] = []
        # False once a cell has read the numbers of a real tensor.
        self.is_repeatable = True
        # How often the step has changed each memory.
        self.changes: Counter[int | None] = Counter()
        self._by_id: dict[int, int] = {}

    def complain(self, name: str, reason: str) -> None:
        """Notes a problem. The trace goes on, to find any others."""
        self.problems.append(Problem(name, reason, users_line()))
        if len(self.problems) >= _MOST_PROBLEMS:
            raise refusal(self.problems)

    def stop(self, name: str, reason: str) -> NotImplementedError:
        """Notes a problem that the trace cannot get past."""
        self.complain(name, reason)
        return refusal(self.problems)

    def add(self, step: Step) -> None:
        """For a step that is not invariant."""
        if len(self.tape.steps) > _MOST_STEPS:
            raise self.stop("scan", _TOO_LONG)
        self.tape.steps.append(step)
        self.changes.update(map(self.memory, step.writes if isinstance(step, Call) else ()))
        self.variation.follow(step)

    def define(self, tensor: Tensor, memory: int | None = None) -> int:
        """Makes a tensor stand for a new value, which has a memory of its own unless one is given."""
        value = len(self.tensors)
        memory = value if memory is None else memory
        self.tape.metas.append(Meta(tuple(tensor.shape), tensor.dtype, memory, tensor.requires_grad))
        self.tensors.append(tensor)
        self.rebind(tensor, value)
        return value

    def rebind(self, tensor: Tensor, value: int) -> None:
        self._by_id[id(tensor)] = value

    def find(self, tensor: Tensor) -> int | None:
        return self._by_id.get(id(tensor))

    def of(self, tensor: Tensor, user: str = "return") -> int:
        """A tensor that the trace has not seen is from outside."""
        value = self.find(tensor)
        if value is None:
            if is_stand_in(tensor):
                raise self.stop(user, STALE)
            value = self.define(tensor)
            self.captured.append(tensor)
            self.tape.captured.append(value)
            self.variation.pin(value)
        return value

    def of_generator(self, generator: torch.Generator) -> GeneratorRef:
        """The dispatcher passes on another object for the same generator, so the user's must come first."""
        for position, known in enumerate(self.captured):
            if isinstance(known, torch.Generator) and internals.is_same_generator(known, generator):
                return GeneratorRef(position)
        self.captured.append(generator)
        self.tape.captured.append(None)
        return GeneratorRef(len(self.captured) - 1)

    def has_numbers(self, argument: Any) -> bool:
        """Whether PyTorch itself may compute on it."""
        if not isinstance(argument, Tensor):
            return True
        value = self.find(argument)
        return not is_stand_in(argument) and (value is None or not self.variation.varies(value))

    def memory(self, value: int) -> int:
        return self.tape.metas[value].memory

    def is_from_outside(self, value: int) -> bool:
        return self.memory(value) in self.tape.captured

    def mark_overwritten(self) -> None:
        """After the trace, in case the cell has kept such a tensor."""
        for value, tensor in enumerate(self.tensors):
            if self.variation.varies(value) and not self.is_from_outside(value) and not is_stand_in(tensor):
                vars(tensor)[_OVERWRITTEN] = True
