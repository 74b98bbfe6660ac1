"""A cell's Python runs once, where its loop would run it at each step. That is right only if a second run
does the same as the first, and leaves things as the first did."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor

from .._torch_internals import is_fake
from . import values
from .libraries import is_native
from .snapshots import Change, variable_contents
from .watch import Watch

_IsStandIn = Callable[[object], bool]
_CARRY = "put what changes from step to step in the carry, and return what is to be collected as y"
_REWRITES = {
    "random generator": "draw with torch in the cell, or draw before the scan and pass the numbers in xs",
    "iterator": "stack its items before the scan and pass them in xs",
}
DIFFERS = (
    "two runs of it did different things, so it reads something that changes, such as a clock, an iterator "
    "or fresh random numbers; compute that before the scan and pass it in xs"
)


def refusal(problems: Iterable[str]) -> NotImplementedError:
    lines = "".join(f"\n- {problem}" for problem in dict.fromkeys(problems))
    return NotImplementedError(
        f"wavefold.scan cannot compile this cell, since its Python runs once and not at each step:{lines}"
    )


def explain(change: Change, watch: Watch) -> str:
    line = watch.line(change.place.name)
    where = f"`{change.place.text}`" + (f" ({line})" if line else "")
    if change.source:
        return f"it advances the {change.source} of {where}; {_REWRITES[change.source]}"
    return f"it changes {where}; {_CARRY}"


def lasting_changes(second: Watch, is_stand_in: _IsStandIn) -> list[Change]:
    """What the second run left otherwise than the first."""
    return [
        change
        for change in second.changes()
        if change.source or not _are_alike(change.before, change.after, second, is_stand_in)
    ]


def capture_the_same(first: Sequence[Any], second: Sequence[Any], watch: Watch) -> bool:
    """Tensors from before the first run get gradients of their own, so equal values will not do."""
    return len(first) == len(second) and all(
        old is new or (not watch.knows(old) and not watch.knows(new) and _are_equal(old, new))
        for old, new in zip(first, second, strict=True)
    )


def undo(watches: Sequence[Watch]) -> None:
    for watch in reversed(watches):
        for change in [*watch.changes()]:
            change.undo()


def remove_stand_ins(watches: Sequence[Watch], is_stand_in: _IsStandIn) -> None:
    # The first run's come last, as they know what was there before.
    for watch in reversed(watches):
        for change in [*watch.changes()]:
            if holds_stand_in(change.after, watches[0], is_stand_in):
                change.undo()


def holds_stand_in(root: object, watch: Watch, is_stand_in: _IsStandIn) -> bool:
    """Objects that were there before are left out, since they have changes of their own."""
    seen: dict[int, object] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if is_stand_in(value):
            return True
        if id(value) not in seen and not watch.knows(value):
            seen[id(value)] = value
            pending += _parts(value) or []
    return False


def _are_alike(before: Any, after: Any, watch: Watch, is_stand_in: _IsStandIn) -> bool:
    """Whether `after` is `before`, or a new object that is just like it."""
    seen: dict[tuple[int, int], object] = {}
    pending = [(before, after)]
    while pending:
        old, new = pending.pop()
        if values.is_same(old, new) or (id(old), id(new)) in seen:
            continue
        seen[id(old), id(new)] = old, new
        if is_stand_in(old) and is_stand_in(new):
            continue
        if type(old) is not type(new) or is_stand_in(old) or is_stand_in(new) or watch.knows(new):
            return False
        if isinstance(new, Tensor | np.ndarray):
            if not _are_equal(old, new):
                return False
            continue
        old_parts, new_parts = _parts(old), _parts(new)
        if old_parts is None or new_parts is None or len(old_parts) != len(new_parts):
            return False
        pending += zip(old_parts, new_parts, strict=True)
    return True


def _parts(value: Any) -> list[Any] | None:
    """All that an object holds, or None if that cannot be told."""
    kind = type(value)
    if values.is_constant(value) or issubclass(kind, type | type(weakref)):
        return None
    if kind is FunctionType:
        return [value.__code__, value.__defaults__, *map(variable_contents, value.__closure__ or ())]
    if issubclass(kind, weakref.ref):
        return [value()]
    parts = [getattr(value, name) for base in kind.__mro__ for name in values.FIELDS.get(base, ())]
    entries = values.dict_of(value) if kind is not MethodType else None
    if values.container_base(value) is not None:
        parts += values.items_of(value)
    elif not parts and entries is None and any(map(is_native, kind.__mro__[:-1])):
        return None
    return [*parts, *values.items_of({**(entries or {}), **values.slots_of(value)})]


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray):
        return values.array_contents(first) == values.array_contents(second)
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return False
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    # Under torch.export they have no numbers.
    if first.is_meta or is_fake(first):
        return True
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
