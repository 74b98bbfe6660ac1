"""Values that cannot change, and the contents of those that can."""

import contextlib
import functools
import hashlib
import re
import types
from collections import OrderedDict, defaultdict, deque
from types import CodeType, MappingProxyType, MemberDescriptorType
from typing import Any

import numpy as np
import torch

from .libraries import is_native

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "unset"})()
_SINGLETONS = {type(None), bool, type(...), type(NotImplemented), type(MISSING)}
_SINGLETONS |= {torch.dtype, torch.layout, torch.memory_format}
_BY_EQUALITY = {int, str, bytes, torch.device, torch.Size, CodeType, re.Pattern}
# Equality would confuse 0.0 with -0.0, and tell NaN from itself.
_BY_TEXT = {float, complex, range, torch.finfo, torch.iinfo}
_CONSTANTS = _SINGLETONS | _BY_EQUALITY | _BY_TEXT
MAPPINGS = (OrderedDict, dict, MappingProxyType)
SEQUENCES = (list, tuple, set, frozenset, deque)
# Objects that are wholly described by some attributes.
FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
    defaultdict: ("default_factory",),
}
_MOST_BYTES_UNHASHED = 1 << 16


def is_constant(value: object) -> bool:
    kind = type(value)
    if kind is torch.Size:
        return all(type(size) is int for size in value)  # type: ignore[attr-defined]
    return kind in _CONSTANTS or (issubclass(kind, np.number | np.bool_ | np.dtype))


def is_singleton(value: object) -> bool:
    return type(value) in _SINGLETONS


def is_same_constant(value: Any, constant: Any) -> bool:
    if type(value) is not type(constant):
        return False
    if type(constant) is float and constant and value == constant:
        return True
    if isinstance(constant, np.generic):
        return bool(value.tobytes() == constant.tobytes())
    return repr(value) == repr(constant) if type(constant) in _BY_TEXT else bool(value == constant)


def is_same(first: object, second: object) -> bool:
    return first is second or (is_constant(second) and is_same_constant(first, second))


def container_base(value: object) -> Any:
    """The built-in container that this is one of, whose methods run no code of the user's. Or None."""
    return next((base for base in (*MAPPINGS, *SEQUENCES) if issubclass(type(value), base)), None)


def items_of(value: Any) -> list[Any]:
    """A container's items; for a mapping, its keys and then its values."""
    base = container_base(value)
    return [*base.keys(value), *base.values(value)] if base in MAPPINGS else [*base.__iter__(value)]


def dict_of(value: object) -> dict[str, Any] | None:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return attributes if isinstance(attributes, dict) else None


def slot_descriptors(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if not is_native(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    }


def slots_of(value: object) -> dict[str, Any]:
    slots = {}
    for name, member in slot_descriptors(type(value)).items():
        with contextlib.suppress(AttributeError):
            slots[name] = member.__get__(value)
    return slots


def array_contents(array: Any) -> object:
    data = array.tobytes()
    contents = data if len(data) <= _MOST_BYTES_UNHASHED else hashlib.sha256(data).digest()
    return array.shape, array.strides, array.dtype, contents
