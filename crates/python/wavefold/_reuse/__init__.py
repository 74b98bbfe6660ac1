"""The Python state around a trace: when a trace may be used again, and which effects of a cell are refused.

`watch` follows a run of the cells and builds a `graph` of what they can read, by the names in their
`bytecode`. For each of its objects, `objects` and `code` write checks into a `guard` and take `snapshots`.
`effects` judges what changed, and `cache` keeps the trace under its guard.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import effects
from .cache import Cache
from .guard import check
from .watch import Watch, running

T = TypeVar("T")
_cache = Cache()


class Attempt(NamedTuple, Generic[T]):
    """One call of each cell on stand-ins."""

    # What is kept. It holds none of the user's objects.
    result: T
    # The objects from outside that the cells used.
    captured: list[Tensor | torch.Generator]
    # Equal exactly when two runs recorded the same operations and constants.
    operations: Hashable
    # The real tensors that those operations take: captured ones, and what the cells made of them.
    operands: list[Tensor]
    # False if a cell read the numbers of a real tensor.
    is_repeatable: bool


def traced(
    cells: Sequence[Any],
    arguments: Hashable | None,
    record: Callable[[], Attempt[T]],
    is_stand_in: Callable[[object], bool],
) -> tuple[T, list[Tensor | torch.Generator]]:
    """The result of `record` and the objects that it captures, from an earlier call if one is known to agree.

    `record` may depend on `arguments` and on whatever the cells can read, and must run all of their code on
    this thread. With None for `arguments` nothing is kept.
    """
    if running.depth:
        # The watch of the cell around these must see them run.
        arguments = None
    if arguments is not None and (found := _cache.find(cells, arguments)) is not None:
        return found
    watches = [Watch(cells, is_stand_in)]
    try:
        attempt = _steady_attempt(cells, watches, record, is_stand_in)
    except BaseException:
        effects.undo(watches)
        raise
    else:
        effects.remove_stand_ins(watches, is_stand_in)
        if arguments is not None and attempt.is_repeatable:
            _keep(cells, arguments, watches, attempt)
        return attempt.result, attempt.captured
    finally:
        for watch in watches:
            watch.close()


def _keep(cells: Sequence[Any], arguments: Hashable, watches: list[Watch], attempt: Attempt[T]) -> None:
    first, last = watches[0], watches[-1]
    # The guard is the first run's, so the second may have read nothing more.
    if not last.is_complete or not set(last.code()) <= set(first.code()):
        return
    guard = first.guard(attempt.captured)
    if guard is not None:
        # A hit skips the cell's Python, so a run that initialised something is not one to keep.
        captured = check(guard, cells)
        if captured is not None and all(map(operator.is_, captured, attempt.captured)):
            _cache.keep(cells, arguments, guard, attempt.result)


def _steady_attempt(
    cells: Sequence[Any],
    watches: list[Watch],
    record: Callable[[], Attempt[T]],
    is_stand_in: Callable[[object], bool],
) -> Attempt[T]:
    """Runs the cells, and again if the next step might differ. A second run's watch is added to `watches`."""
    watch = watches[0]
    first = watch.run(record)
    if watch.is_complete and any(
        type(it) is torch.Generator and not watch.knows(it) for it in first.captured
    ):
        raise effects.refusal(
            ["it makes a generator, so each step would draw the same; make that before the scan"]
        )
    changes = [*watch.changes()]
    run = 0 if watch.is_complete else hash((*watch.code(), first.operations))
    if not changes and (watch.is_complete or _cache.is_steady(run)):
        return first
    watches.append(Watch(cells, is_stand_in))
    try:
        second = watches[1].run(record)
    except Exception as error:
        if not changes:
            raise
        # Most likely it read a stand-in that the first run left.
        suspects = [it for it in changes if effects.holds_stand_in(it.after, watch, is_stand_in)]
        suspects += effects.lasting_changes(watches[1], is_stand_in)
        raise effects.refusal(effects.explain(it, watch) for it in suspects or changes) from error
    suspects = effects.lasting_changes(watches[1], is_stand_in)
    is_same = first.operations == second.operations
    is_same = is_same and effects.capture_the_same(first.operands, second.operands, watch)
    if suspects:
        raise effects.refusal(effects.explain(it, watches[1]) for it in suspects)
    if not is_same:
        problems = [effects.explain(it, watch) for it in changes]
        raise effects.refusal(problems if problems and watch.is_complete else [*problems, effects.DIFFERS])
    if not changes:
        _cache.note_steady(run)
    return second
