"""One trace, from its first stand-ins to its tape."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import _torch_internals as internals
from .._problems import Problem, users_line
from .._tape import Enter, Leave, invariant_steps, reads
from .functions import Functions
from .recorder import Recorder
from .stand_in import Geometry, StandIn
from .values import Values, is_stand_in

__all__ = ["Recording", "is_stand_in", "recording_now"]

_SEEDING = ("manual_seed", "set_state", "set_offset")
_RESEEDS = "each step would draw the same numbers; seed the generator before the scan"


class _Running(threading.local):
    depth = 0


_running = _Running()


def recording_now() -> bool:
    """Whether this thread is inside a cell that is being traced."""
    return _running.depth > 0


class Recording:
    """Within `tracing`, `enter` precedes each cell and `leave` follows it."""

    def __init__(self, device: torch.device, fake_mode: Any = None) -> None:
        """`fake_mode` is that of a caller which PyTorch is itself tracing."""
        self.values = Values()
        self._device, self._fake_mode = device, fake_mode
        self._recorder = Recorder(self.values, fake_mode)
        self._functions = Functions(self._recorder)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        has_gradient = torch.is_grad_enabled()
        with contextlib.ExitStack() as stack:
            stack.enter_context(internals.on_its_own(is_traced=self._fake_mode is not None))
            if self._fake_mode is not None:
                stack.enter_context(internals.plain_conversions())
            stack.enter_context(torch.set_grad_enabled(has_gradient))
            stack.enter_context(self._noticing_seeds())
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.callback(self._release)
            _running.depth += 1
            with self._functions, self._recorder:
                yield

    @contextlib.contextmanager
    def _noticing_seeds(self) -> Iterator[None]:
        """No mode is told when a generator is seeded, but Python tells a profiler, unless it has one
        already."""

        def on_call(_: Any, event: str, function: Any) -> None:
            if (
                event == "c_call"
                and function.__name__ in _SEEDING
                and type(function.__self__) is torch.Generator
            ):
                seeded.append(Problem(function.__name__, _RESEEDS, users_line()))

        seeded: list[Problem] = []
        is_free = sys.getprofile() is None
        if is_free:
            sys.setprofile(on_call)
        try:
            yield
        finally:
            if is_free:
                sys.setprofile(None)
        self.values.problems += seeded

    def _release(self) -> None:
        _running.depth -= 1
        self.values.mark_overwritten()
        for tensor in self._recorder.entangled:
            tensor.detach_()

    def enter(self, xs: Sequence[Any], carries: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
        """Stand-ins for these arguments of a cell, each of which has a shape and a dtype."""
        leaves = [StandIn(Geometry.dense(tuple(it.shape), it.dtype), self._device) for it in (*xs, *carries)]
        for leaf in leaves:
            leaf.requires_grad_(torch.is_grad_enabled() and (leaf.is_floating_point() or leaf.is_complex()))
        values = tuple([self.values.define(leaf) for leaf in leaves])
        step, position = Enter(values[: len(xs)], values[len(xs) :]), len(self.values.tape.steps)
        self.values.add(step)
        # Autograd lets no leaf be changed in place. The copies take their values.
        copies = [leaf.clone() for leaf in leaves]
        del self.values.tape.steps[position + 1 :]
        for copy, value in zip(copies, values, strict=True):
            self.values.rebind(copy, value)
        return copies[: len(xs)], copies[len(xs) :]

    def leave(self, carries: Sequence[Tensor], ys: Sequence[Tensor], done: Tensor | None) -> None:
        with internals.without_torch_functions():
            self._recorder.trace_functions()
            self._functions.windows.refresh([*carries, *ys, done])
            value_of = self._recorder.value_of
            last = None if done is None else value_of(done)
            self.values.add(Leave(tuple(map(value_of, carries)), tuple(map(value_of, ys)), last))

    def essence(self) -> tuple[str, list[Tensor]]:
        """What each step does, and the invariant tensors that it does it to, however those came about."""
        tape = self.values.tape
        invariant = invariant_steps(tape)
        steps = [step for at, step in enumerate(tape.steps) if at not in invariant]
        used = list(dict.fromkeys(value for step in steps for value in reads(step)))
        return tape.renumbered_key(steps), [self.values.tensors[it] for it in used if self._is_real(it)]

    def _is_real(self, value: int) -> bool:
        return not self.values.variation.varies(value) and not is_stand_in(self.values.tensors[value])
