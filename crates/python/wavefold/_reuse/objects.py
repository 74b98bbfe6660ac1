"""What a guard checks of each kind of object, and what is noted so that changes to it can be undone."""

import enum
import functools
import gc
import inspect
import logging
import os
import random
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._torch_internals import TENSOR_BASE, without_torch_functions
from . import code, libraries, snapshots, values
from .bytecode import ANY, SIZELESS, sizes_read
from .graph import Graph, Node, Table

_TRANSPARENT = {object, types.SimpleNamespace, threading.local, TENSOR_BASE, np.ndarray}
_TRANSPARENT |= {*values.FIELDS, *values.MAPPINGS, *values.SEQUENCES}
# What these do depends on the class that they are in.
_ACCESSORS = (types.GetSetDescriptorType, types.MemberDescriptorType, type(vars(snapshots.Place)["text"]))
_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_KNOWN_BY_TYPE = (*snapshots.GENERATORS, torch.Generator, logging.Logger, *_ACCESSORS, *_LOCKS)
_CACHED_FUNCTION = type(functools.cache(len))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Attributes that tell more about an object than its guard checks.
_UNCHECKED_OF_TENSORS = {"_base", "_version", "data_ptr", "grad_fn", "is_leaf", "storage_offset"}
_UNCHECKED_OF_LOGGERS = {"getEffectiveLevel", "isEnabledFor", "level"}
_UNCHECKED_OF_GENERATORS = {"bit_generator", "get_state", "getstate", "initial_seed", "spawn", "state"}
_MOST_ARRAY_BYTES = 1 << 26


def describe(graph: Graph, node: Node, expression: str) -> None:
    value, kind, guard = node.value, type(node.value), graph.guard
    if kind is types.FunctionType:
        code.describe_function(graph, node, expression)
    elif issubclass(kind, type):
        code.describe_class(graph, node, expression)
    elif kind.__module__ in ("torch._ops", "typing") or kind in (np.ufunc, types.UnionType, *_METHODS):
        node.variable = guard.require_identical(expression, value)
    elif issubclass(kind, types.ModuleType):
        code.describe_module(graph, node, expression)
    elif value is os.environ:
        node.variable = guard.require_identical(expression, value)
        code.check_environment(graph)
    elif kind.__module__.startswith("torch.backends"):
        node.variable = guard.require_identical(expression, value)
        code.describe_flags(graph, node)
    elif _is_native_function(value):
        node.variable = guard.require_identical(expression, value)
        _describe_native_function(graph, value)
    elif kind is torch.jit.ScriptFunction:
        node.variable = guard.require_identical_weakly(expression, value)
    else:
        node.variable = guard.variable(expression)
        _describe_instance(graph, node)


def _is_native_function(value: Any) -> bool:
    if type(value) is types.BuiltinFunctionType:
        return value.__module__ is not None and not isinstance(value.__self__, snapshots.GENERATORS)
    return type(value).__name__ in ("_ArrayFunctionDispatcher", "cython_function_or_method")


def _describe_native_function(graph: Graph, function: Any) -> None:
    module, name = function.__module__, function.__name__
    if libraries.is_reflective(module, name):
        graph.ask_all([ANY])
    elif libraries.is_setting(module, name):
        code.check_setting(graph, function)
    elif not function.__qualname__.startswith(("RandomState.", "Generator.")):
        graph.is_complete &= libraries.is_pure(module, name)


def _describe_instance(graph: Graph, node: Node) -> None:
    value, kind, guard = node.value, type(node.value), graph.guard
    # A cache's links are among its objects, beside the keys and results that they hold.
    if issubclass(kind, _KNOWN_BY_TYPE) or kind.__name__ == "_lru_list_elem":
        guard.require_identical_weakly(f"type({node.variable})", kind)
        _describe_by_type(graph, node)
        return
    code.add_class(graph, node, f"type({node.variable})", kind)
    if kind not in (tuple, types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property):
        graph.distinct.append(node.variable)
    if not libraries.is_immutable(kind):
        graph.snapshots.append(snapshots.of_class_of(value, node.place))
    if kind is _CACHED_FUNCTION:
        _describe_cached_function(graph, node)
    elif issubclass(kind, weakref.ref):
        graph.later(lambda: graph.reach(f"{node.variable}()", value(), node.place, node))
    elif issubclass(kind, enum.Enum):
        graph.ask(node, ["_name_", "_value_"])
    elif value is sys.modules:
        graph.is_complete = False
        return
    elif any(libraries.is_native(base) and base not in _TRANSPARENT for base in kind.__mro__):
        graph.is_complete = False
        if issubclass(kind, Iterator):
            _describe_iterator(graph, node)
    _describe_attributes(graph, node)
    if values.container_base(value) is not None:
        _describe_container(graph, node)
    elif issubclass(kind, Tensor):
        _describe_tensor(graph, node)
    elif issubclass(kind, np.ndarray):
        _describe_array(graph, node)
    elif issubclass(kind, torch.nn.Module) and "_modules" in node.tables[0].entries:
        _describe_torch_module(graph, node)


def _describe_by_type(graph: Graph, node: Node) -> None:
    """A cell that draws from a generator is refused or given the generator, so its state does not matter."""
    unchecked = _UNCHECKED_OF_LOGGERS if isinstance(node.value, logging.Logger) else _UNCHECKED_OF_GENERATORS
    node.on_name = lambda name: setattr(graph, "is_complete", graph.is_complete and name not in unchecked)
    if isinstance(node.value, torch.Generator):
        graph.distinct.append(node.variable)
        graph.guard.require_equal(f"{node.variable}.device", node.value.device)
    elif isinstance(node.value, random.SystemRandom):
        graph.is_complete = False
    elif isinstance(node.value, snapshots.GENERATORS):
        graph.snapshots.append(snapshots.of_generator(node.value, node.place))


def _describe_attributes(graph: Graph, node: Node) -> None:
    value, kind = node.value, type(node.value)
    entries = values.dict_of(value)
    if entries is not None and kind is not types.MethodType:
        code.add_dict(graph, node, entries)
    if values.slot_descriptors(kind):
        read, write = functools.partial(values.slots_of, value), snapshots.slot_writer(value)
        node.tables.append(Table(graph, graph.guard.call(values.slots_of, node.variable), read, write, node))
    for base in kind.__mro__:
        for name in values.FIELDS.get(base, ()):
            # A method's object is known to the user by the name of its first argument.
            is_method = name == "__self__" and type(getattr(value, "__func__", None)) is types.FunctionType
            is_generator = isinstance(getattr(value, name), snapshots.GENERATORS)
            place = snapshots.Place("self", "self") if is_method and not is_generator else node.place
            graph.later(
                functools.partial(graph.reach, f"{node.variable}.{name}", getattr(value, name), place)
            )


def _describe_container(graph: Graph, node: Node) -> None:
    value, guard = node.value, graph.guard
    base, items = values.container_base(value), values.items_of(value)
    if issubclass(base, dict):
        before = graph.first_seen(value, dict(base.items(value)))
        items = values.items_of(before)
        graph.snapshots.append(snapshots.of_dict(value, before, node.place))
    elif base not in (tuple, frozenset, types.MappingProxyType):
        graph.snapshots.append(snapshots.of_sequence(value, node.place))
    keys: Any = items[: len(items) // 2] * 2 if base in values.MAPPINGS else range(len(items))
    if type(value) is not base:
        expression = guard.call(values.items_of, node.variable)
    elif base in values.MAPPINGS:
        expression = f"[*{node.variable}, *{node.variable}.values()]"
    else:
        expression = node.variable if base in (list, tuple) else f"[*{node.variable}]"
    _reach_items(graph, node, expression, items, keys)


def _reach_items(graph: Graph, node: Node, expression: str, items: list[Any], keys: Any) -> None:
    variable = graph.guard.variable(expression)
    graph.guard.miss_if(f"len({variable}) != {len(items)}")

    def reach() -> None:
        for at, (key, item) in enumerate(zip(keys, items, strict=True)):
            if graph.is_complete or not values.is_constant(item):
                graph.reach(f"{variable}[{at}]", item, node.place.item(key), node)

    graph.later(reach)


def _describe_tensor(graph: Graph, node: Node) -> None:
    tensor, variable, guard = node.value, node.variable, graph.guard

    def check() -> None:
        if tensor.layout is not torch.strided or tensor.is_nested or not values.is_constant(tensor.shape):
            graph.is_complete = False
            return
        if graph.has_exposed_variables or (dimensions := _dimensions_read(node)) is None:
            guard.require_equal(f"{variable}.shape", tensor.shape)
            guard.require_equal(f"{variable}.stride()", tensor.stride())
        else:
            guard.require_equal(f"{variable}.ndim", tensor.ndim)
            for dimension in dimensions:
                guard.require_equal(f"{variable}.shape[{dimension}]", tensor.shape[dimension])
        guard.require_identical(f"{variable}.dtype", tensor.dtype)
        guard.require_identical(f"{variable}.requires_grad", tensor.requires_grad)
        if tensor.is_cpu:
            guard.miss_if(f"not {variable}.is_cpu")
        else:
            guard.require_equal(f"{variable}.device", tensor.device)

    def follow(name: str) -> None:
        graph.is_complete &= name not in _UNCHECKED_OF_TENSORS
        if name == "grad":
            with without_torch_functions():
                gradient = _gradient(tensor)
            graph.reach(guard.call(_gradient, variable), gradient, node.place.attribute(name))

    # While the cell runs, the tracer would take these questions for the cell's.
    graph.last_checks.append(check)
    node.on_name = follow


def _dimensions_read(node: Node) -> list[int] | None:
    """Those whose sizes the cells can learn of a tensor, or None for all.

    A cell often asks a tensor of `xs` only for its dtype or its width, and then serves any length.
    """
    tensor = node.value
    reads = [way and sizes_read(way) for way in node.ways]
    # With `vars()`, code gets to a variable's value without naming the variable.
    if None in reads or ANY in node.names:
        return None
    answers_as_usual = type(tensor) in (Tensor, torch.nn.Parameter) and all(
        inspect.getattr_static(tensor, name) is vars(TENSOR_BASE)[name]
        for name in (*SIZELESS, "shape", "size")
    )
    if not answers_as_usual:
        return None
    return sorted({it for read in reads for it in read or () if -tensor.ndim <= it < tensor.ndim})


def _gradient(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def _describe_array(graph: Graph, node: Node) -> None:
    array = node.value
    if array.dtype.hasobject or array.nbytes > _MOST_ARRAY_BYTES:
        graph.is_complete = False
        return
    graph.snapshots.append(snapshots.of_array(array, node.place))
    graph.guard.require_equal(
        graph.guard.call(values.array_contents, node.variable), values.array_contents(array)
    )


def _describe_torch_module(graph: Graph, node: Node) -> None:
    own = node.tables[0]
    for name in ("_parameters", "_buffers", "_modules"):
        if isinstance(own.entries[name], dict):
            code.add_dict(graph, node, own.entries[name], f"{own.variable}[{name!r}]")
        else:
            graph.is_complete = False
    if any(own.entries[name] for name in _HOOKS):
        graph.ask(node, _HOOKS)
    else:
        graph.guard.miss_if(" or ".join(f"{own.variable}[{name!r}]" for name in _HOOKS))
    graph.when_run(libraries.MODULE_CALL, lambda: _check_global_hooks(graph))
    graph.ask(node, ["forward", "_call_impl", "_compiled_call_impl"])


def _check_global_hooks(graph: Graph) -> None:
    names = vars(torch.nn.modules.module)
    if id(names["_global_forward_hooks"]) not in graph.nodes:
        for name in _HOOKS:
            hooks, place = names[f"_global{name}"], snapshots.Place(f"_global{name}", name)
            if hooks:
                graph.reach(graph.guard.constant(hooks), hooks, place)
            else:
                graph.nodes[id(hooks)] = Node(hooks, place, graph.guard.constant(hooks))
                graph.guard.miss_if(graph.guard.constant(hooks))


def _describe_cached_function(graph: Graph, node: Node) -> None:
    function = node.value
    graph.ask(node, ["__wrapped__"])
    file = getattr(sys.modules.get(function.__module__), "__file__", None) or ""
    # An installed package's caches are of pure functions, and are filled by all its other users too.
    if libraries.is_library(function.__module__) or "-packages" + os.sep in file:
        graph.guard.require_identical_weakly(node.variable, function)
        return
    graph.snapshots.append(snapshots.of_cached_function(function, node.place))
    items = snapshots.cached_objects(function)
    _reach_items(
        graph, node, graph.guard.call(snapshots.cached_objects, node.variable), items, [None] * len(items)
    )


def _describe_iterator(graph: Graph, node: Node) -> None:
    graph.snapshots.append(snapshots.of_iterator(node.value, node.place))
    held = gc.get_referents(node.value)
    # `map` and `zip` hold theirs in a tuple.
    for inner in held + gc.get_referents(*[it for it in held if type(it) is tuple]):
        if issubclass(type(inner), (Iterator, *snapshots.GENERATORS)):
            graph.later(functools.partial(graph.reach, node.variable, inner, node.place))
