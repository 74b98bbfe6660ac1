"""Traces that are used again, without calling the cells."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.nn import Module

from ._reach import Opaque, Reach, WatchTensors
from ._recording import Recorded

_MOST_KEYS = 64
# Cells that prove changeable are only traced for this many calls, which is quicker than looking them through.
_PAUSE = 100


class _Kept(NamedTuple):
    recorded: Recorded
    reach: Reach
    # Keeps their ids from being used again.
    others: list[object]


# By the bottom cell. A number counts the calls until the next try.
_traces: WeakKeyDictionary[Any, dict[Hashable, _Kept | int]] = WeakKeyDictionary()


def remembered(cells: Sequence[Any], arguments: Hashable, record: Callable[[], Recorded]) -> Recorded:
    """What `record` gives, which may depend on `arguments` and on whatever the cells can read."""
    # A bound method is a new object each time.
    owners = [(cell.__self__, cell.__func__) if type(cell) is MethodType else (cell, None) for cell in cells]
    bottom = owners[0][0]
    if not isinstance(bottom, FunctionType | Module) or type(bottom).__hash__ is None:
        return record()
    traces = _traces.setdefault(bottom, {})
    key = (arguments, *[(id(owner), function) for owner, function in owners])
    known = traces.get(key, 1)
    if isinstance(known, _Kept) and known.reach.is_unchanged():
        return known.recorded
    if len(traces) >= _MOST_KEYS:
        traces.clear()
    traces[key] = known - 1 if isinstance(known, int) and known > 0 else _PAUSE
    if not isinstance(known, int) or known > 0:
        return record()
    try:
        reach = Reach(bottom, itertools.chain.from_iterable(owners))
    except Opaque:
        return record()
    with WatchTensors() as watch:
        recorded = record()
    layers = [(count, [watch.original(it) for it in tensors]) for count, tensors in recorded.layers]
    closed_over = [tensor for _, tensors in layers for tensor in tensors]
    if not watch.has_seen_work and reach.is_unchanged() and all(map(reach.holds, closed_over)):
        recorded = recorded._replace(layers=layers)
        traces[key] = _Kept(recorded, reach, [owner for owner, _ in owners if owner is not bottom])
    return recorded
