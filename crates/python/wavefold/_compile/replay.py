"""A scan's tape as a loop of PyTorch's own operators, which autograd can differentiate again."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._loop import loop
from .._tape import Call, CustomGradient, Enter, Leave, Literal, Ref, Tape, invariant_steps, mapped


def can_replay(tape: Tape) -> bool:
    """Not with other random numbers, nor if that would repeat a change to a tensor from outside. A backward
    half was traced without its own gradients."""
    is_random = any(
        call.is_forced and call.op is not torch.ops.aten._assert_async.msg for call in tape.calls()
    )
    has_rules = any(isinstance(step, CustomGradient) for step in tape.steps)
    return not (is_random or has_rules or tape.changed_captures())


class Replay:
    def __init__(self, tape: Tape, given: dict[int, Tensor], device: torch.device) -> None:
        """`given` has whole sequences, inits, and those invariant values that the program takes."""
        self._tape, self._given, self._device = tape, given, device
        self._invariant, self._written = invariant_steps(tape), tape.written_memories()
        self._makers: dict[int | None, Call | Literal] = {}
        for step in map(tape.steps.__getitem__, self._invariant):
            if isinstance(step, Call | Literal):
                self._makers.update(
                    dict.fromkeys(step.outputs if isinstance(step, Call) else [step.output], step)
                )
        # Those of the present step.
        self._values: dict[int, Tensor] = {}
        self._done: Any = None

    def run(self, steps: int, reverse: bool, lengths: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """The last carries and the `ys`. Steps lie along the first dimension."""
        marks = [at for at, step in enumerate(self._tape.steps) if isinstance(step, Enter | Leave)]
        carries, xs = [], None
        with internals.without_autocast():
            for start, end in zip(marks[::2], marks[1::2], strict=True):
                enter, leave = self._tape.steps[start], self._tape.steps[end]
                assert isinstance(enter, Enter) and isinstance(leave, Leave)
                xs = [self._argument(it, steps) for it in enter.xs] if xs is None else xs
                cell = functools.partial(self._step, enter, range(start + 1, end), leave)
                done = None if leave.done is None else lambda _: self._done
                inits = [self._argument(it) for it in enter.carries]
                last, xs, _ = loop(cell, inits, xs, steps, 0, reverse, lengths, done)
                carries += last
        assert xs is not None
        return carries, xs

    def _argument(self, value: int, *leading: int) -> Tensor:
        """The program is given no tensor whose numbers play no part."""
        shape, dtype = self._tape.metas[value][:2]
        if value in self._given:
            return self._given[value]
        return torch.zeros((*leading, *shape), dtype=dtype, device=self._device)

    def _step(
        self, enter: Enter, positions: Sequence[int], leave: Leave, carries: list[Tensor], xs: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        arguments = zip([*enter.xs, *enter.carries], [*xs, *carries], strict=True)
        self._values = {value: self._fresh(value, tensor) for value, tensor in arguments}
        # The only forced calls are checks, which the forward pass has made.
        for position in positions:
            step = self._tape.steps[position]
            if position not in self._invariant and isinstance(step, Call) and not step.is_forced:
                self._call(step)
        self._done = None if leave.done is None else self._value(leave.done)
        return list(map(self._value, leave.carries)), list(map(self._value, leave.ys))

    def _fresh(self, value: int, tensor: Tensor) -> Tensor:
        meta = self._tape.metas[value]
        return tensor.to(meta.dtype, copy=meta.memory in self._written).contiguous()

    def _value(self, value: int) -> Tensor:
        if value not in self._values:
            maker = None if value in self._given else self._makers.get(value)
            if isinstance(maker, Call):
                self._call(maker)
            else:
                self._values[value] = self._fresh(
                    value, self._argument(value) if maker is None else maker.tensor
                )
        return self._values[value]

    def _call(self, call: Call) -> None:
        args, kwargs = mapped(
            lambda it: self._value(it.value) if isinstance(it, Ref) else it, [call.args, call.kwargs]
        )
        # A tensor that is given may have other strides than it had on the tape.
        is_view = call.op in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
        with torch.set_grad_enabled(call.has_gradient):
            results = (torch.reshape if is_view else call.op)(*args, **kwargs)
        self._values.update(call.by_value(results))
