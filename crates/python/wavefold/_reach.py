"""All that some cells can read, so that their trace can be used again for as long as none of it changes.

It knows only functions, modules and plain containers. Other cells are traced in every call.
"""

import dis
import math
import operator
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, GetSetDescriptorType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._trace import Traced
from ._trees import leaves

_MOST_OBJECTS = 20_000
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, GetSetDescriptorType)
_LIBRARIES = (math, torch, torch.nn, torch.nn.functional)
_PURE_BUILTINS = set(
    "abs all any bool dict enumerate float int isinstance len list max min range reversed sum super "
    "tuple zip AssertionError RuntimeError TypeError ValueError".split()
)
_UNREAD = ("__init__", "__annotations__", "__annotate_func__", "reset_parameters")
# These read no numbers.
_QUERIES = set(
    "__get__ __len__ dim is_complex is_contiguous is_floating_point size storage_offset stride".split()
)
_TRANSPOSES = ("t", "T", "mT")
_GLOBAL_HOOKS = [
    f"_global_{way}_{kind}" for way in ("forward", "backward") for kind in ("hooks", "pre_hooks")
]
_behaviour = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
_describe = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class Opaque(Exception):
    """A cell reaches something whose changes could go unseen."""


class Reach:
    def __init__(self, first: object, others: Iterable[object]) -> None:
        """Does not keep `first` alive, and so refuses whatever leads back to it."""
        hooks = torch.nn.modules.module
        # After the visit only the tensors stay, so that this does not keep the cells alive.
        self._seen: dict[int, object] = {}
        self._empty: list[Collection[Any]] = []
        # Containers, and live views of dicts.
        self._filled: list[Collection[Any]] = []
        self._variables: list[CellType] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._functions: list[Any] = []
        self._tensors: list[Tensor] = []
        self._first = id(first)
        try:
            self._visit(first)
            self._visit_all([it for name, it in vars(hooks).items() if name in _GLOBAL_HOOKS])
            self._visit_all([other for other in others if other is not first])
            self._objects, self._values = self._snapshot()
        except (RecursionError, ValueError) as error:
            raise Opaque from error
        self._seen = {id(tensor): tensor for tensor in self._tensors}

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._seen

    def is_unchanged(self) -> bool:
        try:
            objects, values = self._snapshot()
        except (ReferenceError, ValueError):
            return False
        return values == self._values and all(map(operator.is_, objects, self._objects))

    def _snapshot(self) -> tuple[list[object], object]:
        """What must stay the same objects, and what must stay equal. An unset variable raises ValueError."""
        objects = [*chain.from_iterable(self._filled)]
        objects += [variable.cell_contents for variable in self._variables]
        objects += [names.get(name) for names, name in self._globals]
        objects += chain.from_iterable(map(_behaviour, self._functions))
        return objects, (any(self._empty), [*map(len, self._filled)], [*map(_describe, self._tensors)])

    def _visit_all(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) not in _CONSTANTS and id(value) not in self._seen:
                if len(self._seen) > _MOST_OBJECTS or id(value) == self._first:
                    raise Opaque
                self._seen[id(value)] = value
                self._visit(value)

    def _visit(self, value: Any) -> None:
        if type(value) in (Tensor, torch.nn.Parameter):
            self._tensors.append(value)
            self._visit_all([vars(value)])
        elif type(value) in (tuple, torch.Size):
            self._visit_all(value)
        elif type(value) in (list, set, dict, OrderedDict):
            parts = [value, value.values()] if isinstance(value, dict) else [value]
            self._empty += [] if value else [value]
            self._filled += parts if value else []
            self._visit_all(chain.from_iterable(parts))
        elif isinstance(value, torch.nn.Module):
            # Its names cannot change without its values.
            self._filled.append(vars(value).values())
            self._visit_all([*vars(value).values(), *type(value).__mro__])
        elif isinstance(value, type) and (value is object or issubclass(value, torch.nn.Module)):
            if value is not object and not value.__module__.startswith("torch.nn.modules."):
                self._filled.append(vars(value).values())
                self._visit_all([it for name, it in vars(value).items() if name not in _UNREAD])
        elif isinstance(value, MethodType):
            self._visit_all([value.__self__, value.__func__])
        elif isinstance(value, staticmethod | property):
            self._visit_all([value.fget if isinstance(value, property) else value.__func__])
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif not _is_library(value):
            raise Opaque

    def _visit_function(self, function: FunctionType) -> None:
        variables = function.__closure__ or ()
        self._variables += variables
        self._visit_all([variable.cell_contents for variable in variables])
        if function.__globals__ is vars(torch.nn.functional):
            return
        self._functions.append(weakref.proxy(function))
        self._visit_all([function.__defaults__, function.__kwdefaults__, vars(function)])
        for name in set(_global_names(function.__code__)):
            if name not in function.__globals__ and name not in _PURE_BUILTINS:
                raise Opaque
            self._globals.append((function.__globals__, name))
            self._visit_all([function.__globals__.get(name)])


def _is_library(value: object) -> bool:
    if isinstance(value, BuiltinFunctionType):
        return value.__module__ in ("math", "torch", "torch._C._nn")
    return any(value is library for library in _LIBRARIES)


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("IMPORT_NAME", "STORE_GLOBAL"):
            raise Opaque
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


class WatchTensors(TorchFunctionMode):
    """Notices work on real tensors, whose numbers may change."""

    def __init__(self) -> None:
        super().__init__()
        self.has_seen_work = False
        self._has_gradient = torch.is_grad_enabled()
        # By its id, each plain transpose that it saw being made, and what that is of.
        self._transposes: dict[int, tuple[Tensor, Tensor]] = {}

    def original(self, tensor: Tensor) -> Tensor:
        """`w` for a `w.t().t()` that was made while this watched, and otherwise the tensor itself.

        No other view may stand for its base: it can have hooks, a gradient of its own, or an
        autograd.Function behind it. A cell cannot give its own transpose any of those unseen.
        """
        source = tensor
        for _ in range(2):
            if id(source) not in self._transposes:
                return tensor
            _, source = self._transposes[id(source)]
        return source

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(leaf, Traced) for leaf in leaves([args, kwargs])):
            with self:
                return Traced.__torch_function__(function, types, args, kwargs)
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        result = function(*args, **(kwargs or {}))
        if (
            name in _TRANSPOSES
            and args
            and args[0].dim() == 2
            and torch.is_grad_enabled() == self._has_gradient
        ):
            self._transposes[id(result)] = result, args[0]
        elif function.__name__ not in _QUERIES:
            self.has_seen_work = True
        return result
