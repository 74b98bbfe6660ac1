"""Watches one run of some cells.

Python reports the start of each function. The objects that the function names are added to the graph at that
moment, so each is noted before anything can have changed it, and code that does not run costs nothing.
"""

import builtins
import functools
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar

import torch

from .._torch_internals import has_function_modes
from . import libraries, values
from .bytecode import ANY, Path, Variable, line_of, mentions, nested
from .code import globals_table
from .graph import Graph, Node, Table
from .guard import Guard
from .libraries import Origin
from .objects import describe
from .snapshots import Change, Place

_T = TypeVar("_T")
# PyTorch calls these for the tracer, `print` for its stream, and the collector at any time.
_UNRELATED = ("__torch_function__", "__torch_dispatch__", "write", "flush", "__del__")
_CALLS_FORWARD = (libraries.MODULE_CALL, *nested(libraries.MODULE_CALL))


class _Running(threading.local):
    # How many runs this thread is within.
    depth = 0


running = _Running()


class Watch:
    def __init__(self, cells: Sequence[Any], is_stand_in: Callable[[object], bool]) -> None:
        self._graph = graph = Graph(describe)
        self._is_stand_in = is_stand_in
        # The code that has been read, each with the globals that it had.
        self._read: dict[int, tuple[CodeType, set[int]]] = {}
        graph.guard.miss_if(f"len(cells) != {len(cells)}")
        graph.reach(graph.guard.constant(torch.Tensor), torch.Tensor, Place("Tensor", "Tensor"))
        for at, cell in enumerate(cells):
            graph.later(functools.partial(graph.reach, f"cells[{at}]", cell, Place("self", "self")))
        graph.settle()

    @property
    def is_complete(self) -> bool:
        """Whether the guard would notice a change in anything that the cells read."""
        return self._graph.is_complete

    def knows(self, value: object) -> bool:
        """Whether it was there before the run."""
        return id(value) in self._graph.nodes

    def changes(self) -> Iterator[Change]:
        for snapshot in self._graph.snapshots:
            yield from snapshot()

    def code(self) -> list[CodeType]:
        return [code for code, _ in self._read.values()]

    def line(self, name: str) -> str | None:
        """Where the user's code assigns to a name, or else mentions it."""
        for is_store in (True, False):
            for code in self.code():
                scopes = self._graph.scopes[code].values()
                if not any(libraries.is_library(scope.entries.get("__name__")) for scope in scopes):
                    if line := line_of(code, name, is_store=is_store):
                        return f"{code.co_filename}:{line}"
        return None

    def run(self, record: Callable[[], _T]) -> _T:
        # A debugger's, a coverage tool's, or that of a scan around this one.
        outer = sys.gettrace()

        def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
            try:
                self._on_call(frame)
            except Exception:
                # Python would raise it in the user's code. The cell is run twice instead, and not kept.
                self._graph.is_complete = False
            if outer is None:
                return None
            local = outer(frame, event, argument)
            sys.settrace(on_call)
            return local

        running.depth += 1
        sys.settrace(on_call)
        try:
            return record()
        finally:
            running.depth -= 1
            if sys.gettrace() is on_call:
                sys.settrace(outer)
            else:
                self._graph.is_complete = False

    def guard(self, captured: Iterable[object]) -> Guard | None:
        """For the state before the run. None if something that matters could change unseen."""
        graph = self._graph
        nodes = [graph.nodes.get(id(it)) for it in captured]
        if not graph.is_complete or None in nodes:
            return None
        if any(self._is_stand_in(node.value) for node in graph.nodes.values()):
            return None
        for node in filter(None, nodes):
            # The trace holds all its sizes, however it came by it.
            node.ways.add(None)
        try:
            for check in graph.last_checks:
                check()
        except (AssertionError, RuntimeError, ValueError):
            return None
        graph.guard.require_distinct(graph.distinct)
        graph.guard.require_identical(graph.guard.call(torch.get_default_dtype), torch.get_default_dtype())
        graph.guard.require_equal(graph.guard.call(_default_device), _default_device())
        return graph.guard.finish([node.variable for node in nodes if node]) if graph.is_complete else None

    def close(self) -> None:
        """The graph is full of cycles, which would hold the user's tensors until the next collection."""
        for node in self._graph.nodes.values():
            vars(node).clear()
        vars(self._graph).clear()

    def _on_call(self, frame: FrameType) -> None:
        code, graph = frame.f_code, self._graph
        caller = frame.f_back.f_code if frame.f_back else None
        module = frame.f_globals.get("__name__")
        if caller is libraries.MODULE_SETATTR and libraries.is_library(module):
            return
        graph.note_run(code)
        if libraries.origin(module) is Origin.READ and code in graph.scopes:
            self._read_code(frame)
        elif id(caller) in self._read or any(caller is it for it in _CALLS_FORWARD):
            self._note_unread_code(frame, module)
        graph.settle()

    def _read_code(self, frame: FrameType) -> None:
        code, graph = frame.f_code, self._graph
        found = mentions(code)
        _, done = self._read.setdefault(id(code), (code, set()))
        for scope in [it for key, it in graph.scopes[code].items() if key not in done]:
            done.add(id(scope))
            graph.ask_all(found.attributes)
            for path in found.from_globals:
                self._follow_global(code, scope, path)
            for name in found.imports:
                self._follow_import(importlib.util.resolve_name(name, scope.entries.get("__package__")))
        graph.settle()
        variables = frame.f_locals if found.from_locals else {}
        for variable, attributes in found.from_locals:
            value = variables.get(variable)
            node = graph.nodes.get(id(value))
            if node is not None:
                graph.ask(node, attributes[:1])
            elif attributes[0] != ANY:
                graph.ask_all(attributes[:1])
            elif id(type(value)) in graph.nodes:
                # It was made in this run, so all that it holds has been seen on its way in.
                graph.ask(graph.nodes[id(type(value))], [ANY])
            graph.ask_all(attributes[1:])

    def _follow_global(self, code: CodeType, scope: Table, path: Path) -> None:
        graph, attributes = self._graph, path.attributes
        node = scope.find(path.variable, Variable(code, path.variable))
        if path.variable not in scope.entries:
            node = globals_table(graph, graph.guard.constant(vars(builtins)), vars(builtins)).find(
                path.variable
            )
        # In `torch.nn.functional.silu` no other attribute of these modules is read.
        while node and type(node.value) is ModuleType and attributes and attributes[0] in vars(node.value):
            assert node.members is not None
            node, attributes = node.members.find(attributes[0]), attributes[1:]
        if node is None:
            graph.ask_all(attributes)
        elif attributes:
            graph.ask(node, attributes[:1])
            graph.ask_all(attributes[1:])
            if not isinstance(node.value, ModuleType):
                # Its methods are given it.
                graph.pass_around(node)
        else:
            graph.pass_around(node)

    def _follow_import(self, name: str) -> None:
        for part in {name, name.partition(".")[0]}:
            if part in sys.modules:
                expression = f"{self._graph.guard.constant(sys.modules)}[{part!r}]"
                self._graph.reach(expression, sys.modules[part], Place(part, part))
            else:
                self._graph.is_complete = False

    def _note_unread_code(self, frame: FrameType, module: str | None) -> None:
        code = frame.f_code
        if code in libraries.MODULE_PLUMBING or code in _CALLS_FORWARD or code.co_name in _UNRELATED:
            return
        count = code.co_argcount + code.co_kwonlyargcount
        count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
        arguments = [frame.f_locals.get(name) for name in code.co_varnames[:count]]
        if not libraries.is_library(module):
            # The walk did not find this function, and so knows nothing of its variables.
            self._graph.is_complete &= bool(arguments) and self._is_stand_in(arguments[0])
        elif module not in ("logging", "warnings") and not libraries.passes_on(module, code):
            for node in self._known_among(arguments):
                self._graph.expose(node)

    def _known_among(self, arguments: list[Any]) -> Iterator[Node]:
        seen = {}
        while arguments:
            value = arguments.pop()
            if id(value) in seen or values.is_constant(value) or issubclass(type(value), torch.Tensor):
                continue
            seen[id(value)] = value
            if id(value) in self._graph.nodes:
                yield self._graph.nodes[id(value)]
            elif values.container_base(value) is not None:
                arguments += values.items_of(value)
            elif not libraries.is_library(type(value).__module__):
                arguments += [*(values.dict_of(value) or {}).values(), *values.slots_of(value).values()]


def _default_device() -> torch.device | None:
    # A default device is a mode, and asking for it is slow.
    return torch.get_default_device() if has_function_modes() else None
