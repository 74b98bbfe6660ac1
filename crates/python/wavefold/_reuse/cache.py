"""The kept traces."""

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from .guard import Guard, check

MOST_TRACES = 256
# They are tried one after another.
MOST_TRACES_PER_KEY = 32
_MOST_STEADY = 1024


class _Kept(NamedTuple):
    guard: Guard
    result: Any


class Cache:
    """Readers take no lock: they see a tuple of traces, which writers replace whole."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._traces: dict[Hashable, tuple[_Kept, ...]] = {}
        self._steady: deque[int] = deque(maxlen=_MOST_STEADY)

    def find(self, cells: Sequence[Any], arguments: Hashable) -> tuple[Any, list[Any]] | None:
        for guard, result in self._traces.get(_key(cells, arguments), ()):
            captured = check(guard, cells)
            if captured is not None:
                return result, captured
        return None

    def keep(self, cells: Sequence[Any], arguments: Hashable, guard: Guard, result: Any) -> None:
        key = _key(cells, arguments)
        with self._lock:
            self._traces[key] = (_Kept(guard, result), *self._traces.pop(key, ()))[:MOST_TRACES_PER_KEY]
            while sum(map(len, self._traces.values())) > MOST_TRACES:
                del self._traces[next(iter(self._traces))]

    def is_steady(self, run: int) -> bool:
        """Whether a run with this hash, of cells that cannot be kept, has been seen to repeat itself."""
        with self._lock:
            return run in self._steady

    def note_steady(self, run: int) -> None:
        with self._lock:
            self._steady.append(run)


def _key(cells: Sequence[Any], arguments: Hashable) -> Hashable:
    """It only narrows the search, so an id that is used again does no harm."""
    key = [arguments]
    for cell in cells:
        function = cell.__func__ if type(cell) is MethodType else cell
        key.append(id(function.__code__ if type(function) is FunctionType else type(function)))
    return tuple(key)
