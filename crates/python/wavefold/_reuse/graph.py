"""The objects that a cell can read, found by following only the attributes that its code names."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, TypeVar

from . import snapshots
from .bytecode import ANY, Variable
from .guard import GuardWriter
from .snapshots import Place, Snapshot
from .values import MISSING, is_constant

_T = TypeVar("_T")
_MOST_CHECKS = 20_000


@dataclass(eq=False)
class Node:
    value: Any
    place: Place
    # What the guard calls it.
    variable: str = ""
    # Where its attributes are, apart from its classes.
    tables: list["Table"] = field(default_factory=list)
    classes: list["Node"] = field(default_factory=list)
    # Of a Python module.
    members: "Table | None" = None
    # Told of each name that is asked of it.
    on_name: Callable[[str], None] | None = None
    names: set[str] = field(default_factory=set)
    children: list["Node"] = field(default_factory=list)
    # The variables by which code gets to it. None stands for any other way, such as an attribute.
    ways: set[Variable | None] = field(default_factory=set)
    # Code that does not tell whose attribute it reads may be reading this one's.
    is_passed_around: bool = False
    # Code that is not read has been given it, and may read all that it holds.
    is_exposed: bool = False
    # The guard calls the library code that computes its attributes, so that code need not be read.
    is_computed: bool = False


class Graph:
    """`describe` fills in a new node, given the guard's expression for its value."""

    def __init__(self, describe: Callable[["Graph", Node, str], None]) -> None:
        self.guard = GuardWriter()
        self.nodes: dict[int, Node] = {}
        self.snapshots: list[Snapshot] = []
        self.is_complete = True
        # Code that is not read, such as `inspect`, has been given a function, and may get at its variables.
        self.has_exposed_variables = False
        # Variables of the guard that must stay different objects.
        self.distinct: list[str] = []
        # These write the checks that must wait until the cell has run.
        self.last_checks: list[Callable[[], None]] = []
        # The globals of each piece of code that is to be read if it runs.
        self.scopes: defaultdict[CodeType, dict[int, Table]] = defaultdict(dict)
        self.globals: dict[int, Table] = {}
        self._describe = describe
        self._first_seen: dict[int, tuple[object, Any]] = {}
        self._names: dict[str, None] = {}
        self._passed_around: list[Node] = []
        self._has_run: set[int] = set()
        self._waiting: defaultdict[int, list[Callable[[], object]]] = defaultdict(list)
        self._work: deque[Callable[[], object]] = deque()

    def later(self, work: Callable[[], object]) -> None:
        """A queue in place of recursion, since objects may be nested to any depth."""
        self._work.append(work)

    def settle(self) -> None:
        while self._work:
            try:
                self._work.popleft()()
            except Exception:
                # An odd object must not fail the user's call. The cell is then run twice, and not kept.
                self.is_complete = False

    def first_seen(self, holder: object, contents: _T) -> _T:
        """A dict or a variable may be reached again by another way, after the cell has changed it."""
        first: _T = self._first_seen.setdefault(id(holder), (holder, contents))[1]
        return first

    def when_run(self, code: CodeType, work: Callable[[], object]) -> None:
        if id(code) in self._has_run:
            self.later(work)
        else:
            self._waiting[id(code)].append(work)

    def note_run(self, code: CodeType) -> None:
        if id(code) in self._waiting:
            self._has_run.add(id(code))
            self._work.extend(self._waiting.pop(id(code)))
            self.settle()

    def reach(
        self,
        expression: str,
        value: Any,
        place: Place,
        parent: Node | None = None,
        way: Variable | None = None,
    ) -> Node | None:
        """Has the guard check the value of an expression. A constant has no node."""
        node = self.reach_quietly(expression, value, place, way)
        if node is not None:
            self.pass_around(node)
            if parent is not None:
                self.adopt(parent, node)
        return node

    def reach_quietly(
        self, expression: str, value: Any, place: Place, way: Variable | None = None
    ) -> Node | None:
        """For an object whose attributes are all asked of it directly."""
        if len(self.guard) > _MOST_CHECKS:
            self.is_complete = False
        if is_constant(value):
            if self.is_complete:
                self.guard.require_constant(expression, value)
            return None
        node = self.nodes.get(id(value))
        if node is not None:
            if expression != node.variable:
                self.guard.miss_if(f"{expression} is not {node.variable}")
        elif len(self.nodes) < _MOST_CHECKS:
            node = self.nodes[id(value)] = Node(value, place)
            self._describe(self, node, expression)
        if node is not None:
            node.ways.add(way)
        return node

    def adopt(self, parent: Node, child: Node) -> None:
        parent.children.append(child)
        if parent.is_exposed:
            self.expose(child)

    def pass_around(self, node: Node) -> None:
        if not node.is_passed_around:
            node.is_passed_around = True
            self._passed_around.append(node)
            self.ask(node, [*self._names])

    def ask(self, node: Node, names: Iterable[str]) -> None:
        def follow() -> None:
            for name in names:
                if name not in node.names:
                    node.names.add(name)
                    for table in node.tables:
                        table.follow(name)
                    for cls in node.classes:
                        self.ask(cls, [name])
                    if node.on_name is not None:
                        node.on_name(name)

        self.later(follow)

    def ask_all(self, names: Iterable[str]) -> None:
        new = [name for name in names if name not in self._names]
        if new:
            self._names.update(dict.fromkeys(new))
            for node in self._passed_around:
                self.ask(node, new)

    def expose(self, node: Node) -> None:
        if not node.is_exposed and not node.is_computed:
            node.is_exposed = True
            self.ask(node, [ANY])
            for child in node.children:
                self.later(functools.partial(self.expose, child))


class Table:
    """Attributes or globals, as they were when first reached."""

    def __init__(
        self,
        graph: Graph,
        expression: str,
        read: Callable[[], Mapping[str, Any]],
        write: Callable[[str, Any], object],
        owner: Node | None,
    ) -> None:
        entries = read()
        self.entries = graph.first_seen(entries, dict(entries))
        self.names: set[str] = set()
        # The guard checks that no name at all comes or goes.
        self.has_fixed_keys = False
        self.place = owner.place if owner else Place("", "")
        self._graph, self._expression, self._owner = graph, expression, owner
        self._found: dict[str, Node | None] = {}
        snapshot = snapshots.of_entries(self.entries, read, write, self.place.attribute, self._is_watched)
        graph.snapshots.append(snapshot)
        graph.last_checks.append(self._check_keys)

    @property
    def variable(self) -> str:
        self._expression = self._graph.guard.variable(self._expression)
        return self._expression

    def follow(self, name: str) -> None:
        if name == ANY:
            self.names.add(ANY)
        for key in self.entries if name == ANY else [name]:
            if name != ANY or not key.startswith("__") or not key.endswith("__"):
                node = self.find(key)
                if node is not None:
                    self._graph.pass_around(node)

    def find(self, name: str, way: Variable | None = None) -> Node | None:
        self.names.add(name)
        value = self.entries.get(name, MISSING)
        if value is not MISSING and name not in self._found:
            expression = f"{self.variable}[{str.__repr__(name)}]"
            node = self._found[name] = self._graph.reach_quietly(
                expression, value, self.place.attribute(name), way
            )
            if node is not None and self._owner is not None:
                self._graph.adopt(self._owner, node)
        elif node := self._found.get(name):
            node.ways.add(way)
        return self._found.get(name)

    def _is_watched(self, name: str) -> bool:
        # Another thread may be changing the others.
        return name in self.names or (ANY in self.names and not name.startswith("__"))

    def _check_keys(self) -> None:
        guard, absent = self._graph.guard, frozenset(self.names - self.entries.keys())
        if not self.entries and absent:
            guard.miss_if(self._expression)
        elif self.has_fixed_keys or ANY in self.names:
            guard.require_equal(f"[*{self._expression}]", [*self.entries])
        elif absent and len(self._found) == len(self.entries):
            guard.miss_if(f"len({self._expression}) != {len(self.entries)}")
        elif absent and len(absent) <= 4:
            guard.miss_if(" or ".join(f"{name!r} in {self.variable}" for name in sorted(absent)))
        elif absent:
            guard.miss_if(f"not {self._expression}.keys().isdisjoint({guard.constant(absent)})")
