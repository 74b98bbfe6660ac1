"""The names that a piece of code mentions."""

import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

# Stands for every attribute, where the code computes the name.
ANY = "*"
_ACCESSORS = ("getattr", "hasattr", "setattr", "delattr", "vars")
# These may be taken from a class, and given any object.
_REFLECTIVE = ("__getattr__", "__getattribute__", "__setattr__", "__delattr__", "__getstate__")
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_LOCAL = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM")
_CALLS = ("PRECALL", "CALL")


class _Instruction(NamedTuple):
    opname: str
    argval: Any
    stack_effect: int
    is_jump_target: bool


class Path(NamedTuple):
    """`variable.a.b`"""

    variable: str
    attributes: tuple[str, ...]


class Mentions(NamedTuple):
    from_globals: list[Path]
    # These start at arguments and free variables that hold one object throughout a call.
    from_locals: list[Path]
    # Attributes of objects that the code alone does not tell.
    attributes: list[str]
    imports: list[str]


@functools.lru_cache(maxsize=2048)
def mentions(code: CodeType) -> Mentions:
    instructions = [*_instructions(code)]
    fixed = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars}
    fixed -= set(_assigned(code))
    found = Mentions([], [], [], [])
    if any(name in _REFLECTIVE for name in code.co_names):
        found.attributes.append(ANY)
    at = 0
    while at < len(instructions):
        load, attributes = instructions[at], []
        at += 1
        if load.opname in _LOADS_GLOBAL and load.argval in _ACCESSORS:
            if name := _accessed_name(instructions, at - 1):
                load, attributes = instructions[at], [name]
                at += 1
        is_global = load.opname in (*_LOADS_GLOBAL, "STORE_GLOBAL", "DELETE_GLOBAL")
        if is_global or (load.opname in _LOADS_LOCAL and load.argval in fixed):
            while instructions[at].opname in _ATTRIBUTES and not instructions[at].is_jump_target:
                attributes.append(_attribute(instructions[at]))
                at += 1
            # Asking whether a module is imported reads none of them.
            if (
                attributes == ["modules"]
                and load.argval == "sys"
                and instructions[at].opname == "CONTAINS_OP"
            ):
                continue
            if is_global or attributes:
                paths = found.from_globals if is_global else found.from_locals
                paths.append(Path(load.argval, tuple(attributes)))
        elif attributes:
            found.attributes.extend(attributes)
        elif load.opname in _ATTRIBUTES:
            found.attributes.append(_attribute(load))
        elif load.opname == "MATCH_CLASS":
            found.attributes.append(ANY)
        elif load.opname == "IMPORT_NAME":
            # Two instructions earlier stands the number of leading dots.
            level = instructions[at - 3].argval
            found.imports.append("." * (level if isinstance(level, int) else 0) + load.argval)
    return found


def nested(code: CodeType) -> list[CodeType]:
    return [it for it in code.co_consts if isinstance(it, CodeType)]


def line_of(code: CodeType, name: str, *, is_store: bool) -> int | None:
    for instruction in dis.get_instructions(code):
        if instruction.argval == name and instruction.positions:
            if not is_store or instruction.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL"):
                return instruction.positions.lineno
    return None


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    for it in dis.get_instructions(code):
        if it.opname.count("LOAD_FAST") == 2:
            yield _Instruction("LOAD_FAST", it.argval[0], 1, it.is_jump_target)
            yield _Instruction("LOAD_FAST", it.argval[1], 1, False)
        else:
            yield _Instruction(it.opname, it.argval, dis.stack_effect(it.opcode, it.arg), it.is_jump_target)


def _attribute(instruction: _Instruction) -> str:
    return ANY if instruction.argval == "__dict__" else str(instruction.argval)


def _accessed_name(instructions: Sequence[_Instruction], start: int) -> str | None:
    """The attribute that a call such as `getattr(variable, ...)` takes, or None if it has another form."""
    accessor, variable = instructions[start : start + 2]
    if accessor.stack_effect != 2 or variable.stack_effect != 1:
        return None
    if variable.opname not in (*_LOADS_GLOBAL, *_LOADS_LOCAL):
        return None
    name = instructions[start + 2]
    found = name.argval if name.opname == "LOAD_CONST" and isinstance(name.argval, str) else ANY
    # How many values lie on the stack above the variable.
    depth = 0
    for instruction in instructions[start + 2 :]:
        depth += instruction.stack_effect
        if depth < 0 and instruction.opname in _CALLS:
            return ANY if found == "__dict__" else found
        # In `getattr(table[key], name)` the variable is not the object.
        if depth <= 0 or "JUMP" in instruction.opname:
            break
        if depth == 1 and instruction is not name:
            found = ANY
    return None


def _assigned(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            names = instruction.argval
            yield from names if isinstance(names, tuple) else [names]
    for inner in nested(code):
        yield from set(_assigned(inner)) & set(inner.co_freevars)
