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
_LOADS_OUTER = (*_LOADS_GLOBAL, "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_LOADS_NUMBER = ("LOAD_CONST", "LOAD_SMALL_INT")
# What a tensor can be asked without telling any of its sizes.
SIZELESS = ("dtype", "device", "is_cpu", "is_cuda", "ndim", "dim", "is_floating_point", "requires_grad")


class _Instruction(NamedTuple):
    opname: str
    argval: Any
    stack_effect: int
    is_jump_target: bool


class Path(NamedTuple):
    """`variable.a.b`"""

    variable: str
    attributes: tuple[str, ...]


class Variable(NamedTuple):
    """A global or free variable, as one function uses it."""

    code: CodeType
    name: str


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


@functools.lru_cache(maxsize=2048)
def sizes_read(variable: Variable) -> frozenset[int] | None:
    """The dimensions in `variable.shape[2]` and `variable.size(2)`.

    None if the code does anything else with the variable than that, or than asking for what is `SIZELESS`.
    """
    instructions = [*_instructions(variable.code)]
    dimensions: set[int] = set()
    for at, load in enumerate(instructions):
        if load.opname in _LOADS_OUTER and load.argval == variable.name:
            if (asked := _sizes_asked(instructions[at + 1 : at + 4])) is None:
                return None
            dimensions.update(asked)
    for inner in nested(variable.code):
        if (read := sizes_read(variable._replace(code=inner))) is None:
            return None
        dimensions.update(read)
    return frozenset(dimensions)


def _sizes_asked(instructions: Sequence[_Instruction]) -> list[int] | None:
    """By the three instructions that follow the load of a tensor."""
    attribute = instructions[0].argval if instructions[0].opname in ("LOAD_ATTR", "LOAD_METHOD") else None
    if attribute in SIZELESS:
        return []
    if attribute not in ("shape", "size") or len(instructions) < 3:
        return None
    _, index, use = instructions
    is_number = index.opname in _LOADS_NUMBER and type(index.argval) is int
    is_taken = (
        use.opname == "BINARY_SUBSCR" if attribute == "shape" else use.opname in _CALLS and use.argval == 1
    )
    return [index.argval] if is_number and is_taken else None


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
            # From Python 3.14 on, a subscript is one of the binary operators.
            name = "BINARY_SUBSCR" if (it.opname, it.argrepr) == ("BINARY_OP", "[]") else it.opname
            yield _Instruction(name, it.argval, dis.stack_effect(it.opcode, it.arg), it.is_jump_target)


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
