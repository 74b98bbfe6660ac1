"""What a guard checks of functions, classes and Python modules."""

import functools
import os
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from . import libraries, snapshots
from .bytecode import ANY, Variable, nested
from .graph import Graph, Node, Table
from .libraries import Origin
from .values import MISSING, is_constant


def describe_function(graph: Graph, node: Node, expression: str) -> None:
    function, guard = node.value, graph.guard
    code, module = function.__code__, function.__globals__.get("__name__")
    is_read = libraries.origin(module) is Origin.READ and code not in libraries.MODULE_PLUMBING
    is_permanent = libraries.is_permanent(function)
    if is_permanent:
        node.variable = guard.require_identical(expression, function)
    else:
        node.variable = guard.variable(expression)
        guard.require_identical(f"type({node.variable})", FunctionType)
        graph.distinct.append(node.variable)
        add_dict(graph, node, vars(function))
        node.on_name = functools.partial(_check_name, graph, node)
    if is_read or not is_permanent:
        guard.require_identical(f"{node.variable}.__code__", code)
        graph.when_run(code, lambda: _enter(graph, node, is_read))
    if function is os.getenv:
        check_environment(graph)
    elif libraries.is_setting(module, function.__name__) and not is_read:
        graph.when_run(code, lambda: check_setting(graph, function))
    elif not is_read and module != "random" and not libraries.is_pure(module, function.__name__):
        graph.when_run(code, lambda: setattr(graph, "is_complete", False))


def _check_name(graph: Graph, node: Node, name: str) -> None:
    if name in ("__name__", "__qualname__"):
        graph.guard.require_equal(f"{node.variable}.{name}", getattr(node.value, name))
    elif name in ("__closure__", "__globals__"):
        # The code does not tell which of these variables it reads.
        graph.is_complete = False
    elif name == ANY:
        graph.has_exposed_variables = True


def _enter(graph: Graph, node: Node, is_read: bool) -> None:
    """A function's variables matter only once it runs."""
    function = node.value
    for name in ("__defaults__", "__kwdefaults__"):
        defaults = getattr(function, name)
        if defaults and name == "__defaults__" and all(map(is_constant, defaults)):
            if libraries.is_permanent(function):
                graph.guard.require_identical(f"{node.variable}.{name}", defaults)
                continue
        graph.reach(f"{node.variable}.{name}", defaults, node.place.attribute(name))
    for at, name in enumerate(function.__code__.co_freevars):
        variable, place = function.__closure__[at], snapshots.Place(name, name)
        expression = f"{node.variable}.__closure__[{at}]"
        contents = graph.first_seen(variable, snapshots.variable_contents(variable))
        graph.snapshots.append(snapshots.of_variable(variable, contents, place))
        if contents is MISSING:
            graph.reach(graph.guard.call(snapshots.variable_contents, expression), contents, place)
        else:
            graph.reach(f"{expression}.cell_contents", contents, place, way=Variable(function.__code__, name))
    if is_read:
        _add_scope(graph, function.__code__, _globals(graph, node))


def _globals(graph: Graph, node: Node) -> Table:
    names, expression = node.value.__globals__, f"{node.variable}.__globals__"
    if libraries.is_permanent(node.value):
        return globals_table(graph, graph.guard.constant(names), names)
    if id(names) in graph.globals:
        graph.guard.miss_if(f"{expression} is not {graph.globals[id(names)].variable}")
    return globals_table(graph, expression, names)


def globals_table(graph: Graph, expression: str, names: dict[str, Any]) -> Table:
    if id(names) not in graph.globals:
        graph.globals[id(names)] = Table(graph, expression, lambda: names, snapshots.dict_writer(names), None)
    return graph.globals[id(names)]


def _add_scope(graph: Graph, code: CodeType, table: Table) -> None:
    graph.scopes[code][id(table)] = table
    for inner in nested(code):
        _add_scope(graph, inner, table)


def add_dict(graph: Graph, node: Node, entries: dict[str, Any], expression: str | None = None) -> Table:
    expression = expression or f"{node.variable}.__dict__"
    node.tables.append(Table(graph, expression, lambda: entries, snapshots.dict_writer(entries), node))
    return node.tables[-1]


def describe_class(graph: Graph, node: Node, expression: str) -> None:
    cls, guard = node.value, graph.guard
    module, is_permanent = getattr(cls, "__module__", None), libraries.is_permanent(cls)
    node.place = snapshots.Place(cls.__name__, cls.__name__)
    require = guard.require_identical if is_permanent else guard.require_identical_weakly
    node.variable = require(expression, cls)
    if libraries.is_native(cls) or libraries.origin(module) is not Origin.READ:
        graph.is_complete &= libraries.is_pure(module, cls.__name__) or module == "pybind11_builtins"
    if libraries.is_reflective(module, cls.__name__):
        graph.ask_all([ANY])
    if libraries.is_immutable(cls):
        return
    entries = guard.constant(vars(cls)) if is_permanent else f"{node.variable}.__dict__"
    table = Table(graph, entries, lambda: vars(cls), snapshots.class_writer(cls), node)
    table.has_fixed_keys = True
    if is_permanent:
        # Whichever of a library's methods run are found below, and the rest are many.
        node.on_name = lambda name: None if name == ANY else table.follow(name)
    else:
        node.tables.append(table)
        guard.miss_if(f"len({node.variable}.__bases__) != {len(cls.__bases__)}")
    for name, member in table.entries.items():
        # Python and libraries call methods that the cell does not name.
        function = member.fget if isinstance(member, property) else member
        function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
        if type(function) is FunctionType:
            graph.when_run(function.__code__, functools.partial(table.follow, name))
        elif name.startswith("__") and callable(member):
            graph.later(functools.partial(table.follow, name))
    related = {f"{node.variable}.__bases__[{at}]": base for at, base in enumerate(cls.__bases__)}
    if not libraries.is_immutable(type(cls)):
        related[f"type({node.variable})"] = type(cls)
    for path, other in related.items():
        add_class(graph, node, guard.constant(other) if is_permanent else path, other)


def add_class(graph: Graph, node: Node, expression: str, cls: type) -> None:
    found = graph.reach_quietly(expression, cls, node.place)
    if found is not None:
        node.classes.append(found)


def describe_module(graph: Graph, node: Node, expression: str) -> None:
    module, guard = node.value, graph.guard
    name = vars(module).get("__name__")
    is_imported = sys.modules.get(name or "") is module
    require = guard.require_identical if is_imported else guard.require_identical_weakly
    node.variable = require(expression, module)
    if type(module) is not ModuleType and libraries.is_torch(type(module).__module__):
        describe_flags(graph, node)
        return
    entries = guard.constant(vars(module)) if is_imported else f"{node.variable}.__dict__"
    table = node.members = add_dict(graph, node, vars(module), entries)
    if not libraries.is_library(name):
        add_class(graph, node, f"type({node.variable})", type(module))
        graph.ask(node, ["__getattr__"])
    elif name in ("torch", "torch.nn", "torch.nn.functional", "numpy", "math"):
        node.tables.clear()
        node.on_name = lambda it: _check_whole(graph, table) if it == ANY else table.follow(it)


def _check_whole(graph: Graph, table: Table) -> None:
    """One quick comparison, in place of a check for each of a large library's members."""
    graph.guard.require_equal(f"[*{table.variable}.values()]", [*table.entries.values()])


def describe_flags(graph: Graph, node: Node) -> None:
    """The flags of `torch.backends` and of PyTorch's configurations are computed at each access."""
    node.is_computed = True
    node.on_name = functools.partial(_check_flag, graph, node)


def _check_flag(graph: Graph, node: Node, name: str) -> None:
    if name == ANY:
        graph.is_complete = False
        return
    try:
        value = getattr(node.value, name, MISSING)
    except (AssertionError, RuntimeError):
        return
    if value is not MISSING:
        graph.reach(f"getattr({node.variable}, {name!r})", value, node.place.attribute(name))


def check_setting(graph: Graph, function: Callable[..., Any]) -> None:
    def check() -> None:
        for arguments in libraries.setting_arguments(function):
            if arguments == () and function.__name__.startswith(("get_autocast_", "is_autocast_")):
                # These forms may warn, and those with a device say the same.
                if function not in (torch.is_autocast_enabled, torch.is_autocast_cache_enabled):
                    graph.is_complete &= function is torch.get_autocast_dtype
                    continue
            try:
                value = function(*arguments)
            except TypeError:
                # It is about its argument, as `torch.is_tensor` is.
                continue
            graph.is_complete &= is_constant(value)
            graph.guard.require_constant(graph.guard.call(function, *map(repr, arguments)), value)

    graph.last_checks.append(check)


def check_environment(graph: Graph) -> None:
    # Through its public methods this would decode each entry in each call.
    entries = vars(os.environ)["_data"]
    graph.guard.require_equal(graph.guard.constant(entries), dict(entries))
