"""Changes in place that outlive their step.

A cell may change its carry, `x`, or a tensor from outside: each is then treated as a value that the step
replaces. That means the same as the loop unless something else holds on to the memory.
"""

from .._problems import Problem
from .._schemas import name_of
from .._tape import Enter, Leave, Tape

_RETURNED_TWICE = (
    "it changes a tensor that an earlier step has also returned, in `y` or in another carry, "
    "so the loop would change that as well; return a `clone()`"
)


def written_arguments(tape: Tape) -> list[int]:
    """The values of the cells' arguments and of the captured tensors that are changed, in this step or a
    later one."""
    written = tape.written_memories()
    for enter, leave in _cells(tape):
        handed_on = [
            (start, tape.metas[end].memory) for start, end in zip(enter.carries, leave.carries, strict=True)
        ]
        for _ in handed_on:
            written |= {end for start, end in handed_on if start in written}
    enters = [enter for enter, _ in _cells(tape)]
    given = [*tape.captured, *enters[0].xs, *[value for enter in enters for value in enter.carries]]
    return [value for value in given if value is not None and value in written]


def shared_changes(tape: Tape) -> list[Problem]:
    written, problems = written_arguments(tape), []
    for enter, leave in _cells(tape):
        returned = [tape.metas[value].memory for value in (*leave.carries, *leave.ys)]
        for start, memory in zip(enter.carries, returned, strict=False):
            if start in written and (returned.count(memory) > 1 or memory in tape.captured):
                problems.append(_change_of(tape, start))
        problems += [_change_of(tape, memory) for memory in returned if memory in tape.changed_captures()]
    return problems


def _cells(tape: Tape) -> list[tuple[Enter, Leave]]:
    enters = [step for step in tape.steps if isinstance(step, Enter)]
    return list(zip(enters, [step for step in tape.steps if isinstance(step, Leave)], strict=True))


def _change_of(tape: Tape, memory: int) -> Problem:
    writers = [call for call in tape.calls() if call.writes]
    call = next(
        (it for it in writers if memory in [tape.metas[value].memory for value in it.writes]), writers[0]
    )
    return Problem(name_of(call.op), _RETURNED_TWICE, call.line)
