"""Traces a scan's cells, and compiles the tape when it is first needed."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from ._compile import Compiled, Options, compile_tape, problems_of
from ._problems import refusal
from ._reuse import Attempt
from ._step import Argument, Cell, first_starts, settled, step
from ._tape import Tape
from ._trace import Recording
from ._trees import rebuilt


class Recorded:
    """A tape, with the containers of what its cells returned. It holds none of the user's objects."""

    def __init__(self, tape: Tape, options: Options, form: Any, starts: list[Argument]) -> None:
        self.tape, self.options, self.form, self.starts = tape, options, form, starts

    @functools.cached_property
    def compiled(self) -> Compiled:
        return _compiled(_ByKey(self.tape), self.options)


class _ByKey:
    def __init__(self, tape: Tape) -> None:
        self.tape, self._key = tape, tape.key()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByKey) and self._key == other._key


# For the cells that are traced in every call.
@functools.lru_cache(64)
def _compiled(tape: _ByKey, options: Options) -> Compiled:
    return compile_tape(tape.tape, options)


@contextlib.contextmanager
def tracing(recording: Recording) -> Iterator[None]:
    """Raises all the problems of the cells that run in it at once, and before any error that they led to."""
    problems = recording.values.problems
    try:
        with recording.tracing():
            yield
    except Exception:
        if not problems:
            raise
    if problems:
        with contextlib.suppress(Exception):
            problems += problems_of(recording.values.tape)
        raise refusal(problems) from None


def record(
    cells: Sequence[Cell],
    inits: Sequence[Any],
    xs: Any,
    arguments: Sequence[Argument],
    done: Callable[[Any], Tensor] | None,
    options: Options,
    new_recording: Callable[[], Recording],
) -> Attempt[Recorded]:
    starts = first_starts(inits)
    while True:
        recording = new_recording()
        with tracing(recording):
            stepped = step(recording, cells, inits, xs, arguments, starts, done)
        # A number gets its shape once, and dtypes only widen, so this ends.
        if starts == (starts := settled(inits, starts, stepped.carries)):
            break
    values = recording.values
    recorded = Recorded(
        values.tape, options, rebuilt((stepped.carries, stepped.y), iter(lambda: 0, None)), starts
    )
    operations, operands = recording.essence()
    return Attempt(recorded, values.captured, operations, operands, values.is_repeatable)
