"""What an operator's schema says: which arguments it changes, and which operator does the same on copies."""

import functools
from typing import Any

import torch

from ._torch_internals import schema_of

# With one of these off, an operation draws nothing and updates nothing.
_SWITCHES = ("train", "training", "use_input_stats", "dropout_p")


def name_of(op: Any) -> str:
    name: str = op.overloadpacket.__name__
    return name


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        it.name: args[at] if at < len(args) else kwargs.get(it.name, it.default_value)
        for at, it in enumerate(schema_of(op).arguments)
    }


def _is_idle(given: dict[str, Any]) -> bool:
    return any(isinstance(it, int | float) and it == 0 for it in map(given.get, _SWITCHES))


def draws(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call draws random numbers."""
    return torch.Tag.nondeterministic_seeded in op.tags and not _is_idle(named_arguments(op, args, kwargs))


def written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call changes. A batch normalisation does not declare its statistics."""
    if not schema_of(op).is_mutable and "batch_norm" not in name_of(op):
        return []
    given = named_arguments(op, args, kwargs)
    updates = "backward" not in name_of(op) and "no_training" not in name_of(op) and not _is_idle(given)
    return [
        given[it.name]
        for it in schema_of(op).arguments
        if (updates if it.name.startswith("running_") else it.is_write)
    ]


def out_names(op: Any) -> list[str]:
    """Those of the arguments through which it returns its results, as in `torch.add(a, b, out=c)`."""
    return [it.name for it in schema_of(op).arguments if it.is_out]


@functools.cache
def without_out(op: Any) -> Any | None:
    """The overload that returns what this one writes to its `out` arguments."""
    return _overload_like(op, op.overloadpacket)


def _overload_like(op: Any, operator: Any) -> Any | None:
    """The one that takes the same arguments, but for `out`."""
    wanted = [(it.name, str(it.type)) for it in schema_of(op).arguments if not it.is_out]
    overloads = [getattr(operator, name) for name in operator.overloads()]
    # A factory's overload has further options, which `out` would have settled.
    for other in sorted(overloads, key=lambda it: len(schema_of(it).arguments)):
        arguments = schema_of(other).arguments
        if not out_names(other) and [(it.name, str(it.type)) for it in arguments[: len(wanted)]] == wanted:
            return other
    return None


def is_in_place(op: Any) -> bool:
    """Whether it is the form of another operator that stores its result in its first argument."""
    arguments = schema_of(op).arguments
    return name_of(op).endswith("_") and bool(arguments) and arguments[0].is_write


def out_of_place(op: Any) -> Any | None:
    """That other operator, with all its overloads."""
    name = name_of(op)
    name = name.replace("__i", "__") if name.startswith("__i") else name[:-1]
    return getattr(getattr(torch.ops, op.namespace), name, None)


def out_of_place_overload(op: Any) -> Any | None:
    operator = out_of_place(op)
    return None if operator is None else _overload_like(op, operator)
