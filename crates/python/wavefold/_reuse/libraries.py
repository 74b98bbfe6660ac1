"""Whose code is read, whose is trusted, and whose results may change unseen."""

import enum
import functools
import os
import re
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType
from typing import Any

from torch.nn import Module


class Origin(enum.Enum):
    # The user's and third parties' code, and torch.nn's: it is read for the names that it mentions.
    READ = enum.auto()
    # Its results depend on its arguments alone.
    PURE = enum.auto()
    # Clocks, files, the network and the like.
    IMPURE = enum.auto()


_PURE_STANDARD = set(
    "__future__ abc argparse bisect builtins cmath collections collections_abc contextlib copy copyreg "
    "dataclasses enum fractions functools heapq inspect itertools json keyword logging math numbers operator "
    "re statistics string struct textwrap thread types typing warnings weakref weakrefset".split()
)
_IMPURE_PACKAGES = ("numpy.random", "torch.distributed", "torch.hub", "torch.random", "torch.cuda.memory")
_IMPURE_FUNCTIONS = set(
    "__import__ breakpoint currentframe eval exec from_file fromfile genfromtxt get_ident globals id input "
    "load loadtxt locals memmap open".split()
)
_REFLECTIVE = set("attrgetter delattr dir getattr hasattr methodcaller setattr vars".split())
_SETTING = re.compile(r"_?(get|is|are|current)_.*|.*_(enabled|available|allowed|count|library)")
_STANDARD_DIRECTORY = os.path.dirname(os.__file__)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

_PASSING_ON = {
    ("contextlib", "helper"),
    ("contextlib", "inner"),
    ("torch.amp.autocast_mode", "decorate_autocast"),
}
# The walk knows what these do. By their names they would seem to read all of every module.
MODULE_SETATTR = Module.__setattr__.__code__
MODULE_CALL = Module._call_impl.__code__
MODULE_PLUMBING = {
    vars(Module)[name].__code__
    for name in ("_wrapped_call_impl", "_call_impl", "__getattr__", "__setattr__", "__delattr__")
}


def passes_on(module: str | None, code: CodeType) -> bool:
    """Whether this is a decorator's wrapper, which hands its arguments on and reads nothing of them."""
    # That of `no_grad` and its kin takes the name of its context in some versions.
    is_context = module == "torch.utils._contextlib" and "ctx_factory" in code.co_freevars
    return is_context or (module, code.co_name) in _PASSING_ON


def is_torch(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "torch"


@functools.cache
def is_library(module: str | None) -> bool:
    top = str(module).partition(".")[0]
    if top in sys.stdlib_module_names:
        # A user's file may have the same name.
        file = getattr(sys.modules.get(top), "__file__", None) or ""
        return not file.endswith(".py") or file.startswith(_STANDARD_DIRECTORY)
    return top in ("torch", "numpy", "wavefold", "typing_extensions")


@functools.cache
def origin(module: str | None) -> Origin:
    if module is None or not is_library(module) or module.startswith("torch.nn."):
        return Origin.READ
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:
        return Origin.PURE if top.strip("_") in _PURE_STANDARD or top == "__future__" else Origin.IMPURE
    return Origin.IMPURE if module.startswith(_IMPURE_PACKAGES) else Origin.PURE


def is_pure(module: str | None, name: str) -> bool:
    """Of a function or a class whose code is not read."""
    return is_library(module) and origin(module) is not Origin.IMPURE and name not in _IMPURE_FUNCTIONS


def is_reflective(module: str | None, name: str) -> bool:
    return name in _REFLECTIVE and module in ("builtins", "operator", "_operator")


def is_setting(module: str | None, name: str) -> bool:
    """Whether a function may report on PyTorch's global state, as `torch.get_default_dtype` does."""
    return is_torch(module) and _SETTING.fullmatch(name) is not None


def setting_arguments(function: Callable[..., Any]) -> list[tuple[str, ...]]:
    return [(), ("cpu",), ("cuda",)] if "autocast" in function.__name__ else [()]


def is_immutable(cls: type) -> bool:
    return not cls.__flags__ & _HEAP_TYPE or bool(cls.__flags__ & _IMMUTABLE_TYPE)


def is_native(cls: type) -> bool:
    """Whether its instances may have state that is in no attribute."""
    return is_immutable(cls) or isinstance(vars(cls).get("__new__"), BuiltinFunctionType)


def is_permanent(value: Any) -> bool:
    """Whether a library holds this class or function anyway, so that a guard may."""
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or not is_library(module):
        return False
    if isinstance(value, type):
        return is_immutable(value) or vars(sys.modules.get(module, sys)).get(value.__name__) is value
    return "<locals>" not in value.__qualname__ and is_library(value.__globals__.get("__name__"))
