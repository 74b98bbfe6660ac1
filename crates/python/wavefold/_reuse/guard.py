"""A function that tells whether some cells can read the same as those that were traced.

It is generated as straight-line Python, which is several times quicker than a walk. The user's objects are
in it as constants only if they are plain values; it finds the others anew from the cells in each call.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from .values import is_same_constant, is_singleton

# Gives the objects that stand where the captured ones stood. On a miss it gives None or raises.
Guard = Callable[[Sequence[Any]], list[Any] | None]


class GuardWriter:
    """Its methods take and give Python expressions. `cells` is the guard's argument."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: dict[str, object] = {}
        self._names: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def constant(self, value: object) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._constants[name] = value
        return name

    def call(self, function: object, *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def variable(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def miss_if(self, condition: str) -> None:
        self._lines.append(f"if {condition}: return None")

    def require_identical(self, expression: str, value: object) -> str:
        if expression != self.constant(value):
            self.miss_if(f"{expression} is not {self.constant(value)}")
        return self.constant(value)

    def require_identical_weakly(self, expression: str, value: object) -> str:
        variable = self.variable(self.call(weakref.ref(value)))
        self.miss_if(f"{expression} is not {variable} or {variable} is None")
        return variable

    def require_equal(self, expression: str, value: object) -> None:
        self.miss_if(f"{expression} != {self.constant(value)}")

    def require_constant(self, expression: str, value: object) -> None:
        if is_singleton(value):
            self.require_identical(expression, value)
        else:
            constant = self.constant(value)
            is_same = self.call(is_same_constant, "it", constant)
            self.miss_if(f"(it := {expression}) is not {constant} and not {is_same}")

    def require_distinct(self, variables: Sequence[str]) -> None:
        if len(variables) > 1:
            self.miss_if(f"len({{{', '.join(f'id({it})' for it in variables)}}}) != {len(variables)}")

    def finish(self, results: Sequence[str]) -> Guard:
        lines = ["def guard(cells):", *self._lines, f"return [{', '.join(results)}]"]
        names: dict[str, Any] = dict(self._constants)
        exec(_compiled("\n ".join(lines)), names)
        guard: Guard = names.pop("guard")
        return guard


def check(guard: Guard, cells: Sequence[Any]) -> list[Any] | None:
    try:
        return guard(cells)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> CodeType:
    return compile(source, "<wavefold guard>", "exec")
