"""What mutable objects held before a cell ran: to find what it changed, and to put that back."""

import contextlib
import gc
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import CellType, GeneratorType
from typing import Any, NamedTuple

import numpy as np

from .values import MISSING, array_contents, container_base, is_same, items_of, slot_descriptors

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)


class Place(NamedTuple):
    """How a cell gets to an object: the whole expression, and the last name in it."""

    text: str
    name: str

    def attribute(self, name: str) -> "Place":
        return Place(f"{self.text}.{name}" if self.text else name, name)

    def item(self, key: object) -> "Place":
        return Place(f"{self.text}[{repr(key) if type(key) in (int, str) else '...'}]", self.name)


class Change(NamedTuple):
    place: Place
    before: Any
    after: Any
    undo: Callable[[], object]
    # For a generator or an iterator, what to call it.
    source: str | None = None


# Gives the changes since it was taken.
Snapshot = Callable[[], Iterator[Change]]


def of_entries(
    before: Mapping[Any, Any],
    read: Callable[[], Mapping[Any, Any]],
    write: Callable[[Any, Any], object],
    place: Callable[[Any], Place],
    is_watched: Callable[[Any], bool] = lambda _: True,
) -> Snapshot:
    """`write` is given MISSING to remove an entry."""

    def change(key: object, old: object, new: object) -> Change:
        return Change(place(key), old, new, lambda: write(key, old))

    def changes() -> Iterator[Change]:
        after = dict(read())
        for key in filter(is_watched, {**before, **after}):
            old, new = before.get(key, MISSING), after.get(key, MISSING)
            if not is_same(old, new):
                yield change(key, old, new)

    return changes


def dict_writer(entries: Any) -> Callable[[Any, Any], object]:
    base = container_base(entries)
    return lambda key, it: (
        base.pop(entries, key, None) if it is MISSING else base.__setitem__(entries, key, it)
    )


def class_writer(cls: type) -> Callable[[str, Any], object]:
    return lambda name, it: type.__delattr__(cls, name) if it is MISSING else type.__setattr__(cls, name, it)


def slot_writer(owner: object) -> Callable[[str, Any], object]:
    slots = slot_descriptors(type(owner))
    return lambda name, it: slots[name].__delete__(owner) if it is MISSING else slots[name].__set__(owner, it)


def variable_contents(variable: CellType) -> Any:
    try:
        return variable.cell_contents
    except ValueError:
        return MISSING


def of_variable(variable: CellType, before: object, place: Place) -> Snapshot:
    def write(_: object, value: object) -> None:
        if value is MISSING:
            del variable.cell_contents
        else:
            variable.cell_contents = value

    return of_entries({0: before}, lambda: {0: variable_contents(variable)}, write, lambda _: place)


def of_class_of(owner: object, place: Place) -> Snapshot:
    def write(name: str, cls: type) -> None:
        object.__setattr__(owner, name, cls)

    return of_entries({"__class__": type(owner)}, lambda: {"__class__": type(owner)}, write, place.attribute)


def of_dict(entries: Any, before: dict[Any, Any], place: Place) -> Snapshot:
    items = container_base(entries).items
    return of_entries(before, lambda: dict(items(entries)), dict_writer(entries), place.item)


def of_sequence(container: Any, place: Place) -> Snapshot:
    base = container_base(container)

    def write(items: list[Any]) -> None:
        base.clear(container)
        (base.extend if base in (list, deque) else base.update)(container, items)

    return _of_whole(lambda: items_of(container), write, place, _are_same)


def of_array(array: Any, place: Place) -> Snapshot:
    def are_same(first: Any, second: Any) -> bool:
        return array_contents(first) == array_contents(second)

    return _of_whole(array.copy, lambda before: np.copyto(array, before), place, are_same)


def of_cached_function(function: Any, place: Place) -> Snapshot:
    return _of_whole(lambda: cached_objects(function), lambda _: function.cache_clear(), place, _are_same)


def cached_objects(function: object) -> list[Any]:
    """All that a `functools.lru_cache` holds, which it has no method to tell."""
    return gc.get_referents(function)


def of_generator(generator: Any, place: Place) -> Snapshot:
    if isinstance(generator, random.Random):
        return _of_whole(generator.getstate, generator.setstate, place, _are_equal, "random generator")
    if isinstance(generator, np.random.RandomState):
        return _of_whole(
            lambda: generator.get_state(legacy=False),
            generator.set_state,
            place,
            _are_equal,
            "random generator",
        )
    bits = getattr(generator, "bit_generator", generator)
    return _of_whole(
        lambda: bits.state, lambda it: setattr(bits, "state", it), place, _are_equal, "random generator"
    )


def of_iterator(iterator: Any, place: Place) -> Snapshot:
    """Only the iterators of sequences can be wound back."""

    def position() -> list[Any]:
        if isinstance(iterator, GeneratorType):
            frame = iterator.gi_frame
            return [frame.f_lasti, *frame.f_locals.values()] if frame else []
        if type(iterator).__module__ == "itertools":
            return [repr(iterator)] if isinstance(iterator, itertools.count) else []
        # The default would wrap a subclass of a file in a new one, which closes it when it is freed.
        if not any("__reduce__" in vars(base) for base in type(iterator).__mro__[:-1]):
            return []
        with contextlib.suppress(TypeError):
            return [*iterator.__reduce__()[2:3]]
        return []

    def wind_back(before: list[Any]) -> None:
        if before and hasattr(iterator, "__setstate__"):
            iterator.__setstate__(*before)

    return _of_whole(position, wind_back, place, _are_same, "iterator")


def _of_whole(
    read: Callable[[], Any],
    write: Callable[[Any], object],
    place: Place,
    are_same: Callable[[Any, Any], bool],
    source: str | None = None,
) -> Snapshot:
    before = read()

    def changes() -> Iterator[Change]:
        after = read()
        if not are_same(before, after):
            yield Change(place, before, after, lambda: write(before), source)

    return changes


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_same, first, second))


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_are_equal(value, second[key]) for key, value in first.items())
    return bool(np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second)
