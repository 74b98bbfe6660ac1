"""One step of a scan's cells, on whatever stands in for their arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ._trees import leaves, outline, rebuilt

Cell = Callable[[Any, Any], tuple[Any, Any]]
# Those of Python's that a carry may start from.
NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Argument(NamedTuple):
    """A tensor that a cell is called with."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Marks(Protocol):
    """What is told where each cell begins and ends."""

    def enter(self, xs: Sequence[Any], carries: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]: ...
    def leave(self, carries: Sequence[Tensor], ys: Sequence[Tensor], done: Tensor | None) -> None: ...


class Stepped(NamedTuple):
    # What each cell returned as its carry, the top one's `y`, and what `done` said.
    carries: list[Any]
    y: Any
    done: Tensor | None


def arguments_of(sequences: Sequence[Tensor], dim: int) -> list[Argument]:
    """One step of each."""
    return [Argument(tuple(it.movedim(dim, 0).shape[1:]), it.dtype) for it in sequences]


def step(
    marks: Marks,
    cells: Sequence[Cell],
    inits: Sequence[Any],
    xs: Any,
    arguments: Sequence[Any],
    starts: Sequence[Argument],
    done: Callable[[Any], Tensor] | None,
) -> Stepped:
    """Calls each cell once. `arguments` describe `x`, and `starts` the carries."""
    carries: list[Any] = []
    remaining, is_last = iter(starts), None
    for cell, init in zip(cells, inits, strict=True):
        if carries and not arguments:
            raise ValueError("each cell but the top one must return a y")
        steps, given = marks.enter(arguments, [next(remaining) for _ in leaves(init)])
        result = cell(rebuilt(init, iter(given)), rebuilt(xs, iter(steps)))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"a cell must return (carry, y), but returned {result!r}")
        carry, xs = result
        for leaf in leaves(result):
            if not isinstance(leaf, Tensor):
                raise TypeError(f"a cell must return tensors, but returned a {type(leaf).__name__}")
        _check_form(init, given, carry)
        is_last = None if done is None else _checked(done(carry))
        arguments = leaves(xs)
        marks.leave(leaves(carry), arguments, is_last)
        carries.append(carry)
    if not leaves((carries, xs)):
        raise ValueError("the cell returns no tensor")
    return Stepped(carries, xs, is_last)


def _check_form(init: Any, given: list[Tensor], carry: Any) -> None:
    ends = leaves(carry)
    if len(ends) == len(given):
        # What started from a number may get a shape.
        triples = zip(leaves(init), given, ends, strict=True)
        given = [start if isinstance(leaf, Tensor) or start.dim() else end for leaf, start, end in triples]
    before = outline(rebuilt(init, iter(given)))
    if outline(carry) != before:
        raise ValueError(f"a carry must keep its form, but {before} becomes {outline(carry)}")


def _checked(done: Any) -> Tensor:
    if not isinstance(done, Tensor) or done.dtype != torch.bool:
        raise TypeError(f"`done` must return a boolean tensor, but returned {done!r}")
    if len([length for length in done.shape if length != 1]) > 1:
        raise ValueError(
            f"`done` must return one boolean, or one for each row, but has shape {list(done.shape)}"
        )
    return done


def first_starts(inits: Sequence[Any]) -> list[Argument]:
    """What stands for each leaf of the inits. A number starts as a scalar that loses no digits."""
    return [
        Argument(tuple(it.shape), it.dtype) if isinstance(it, Tensor) else Argument((), NUMBERS[type(it)])
        for it in leaves(inits)
    ]


def settled(inits: Sequence[Any], starts: Sequence[Argument], carries: Any) -> list[Argument]:
    """What the carries are from the second step on, as far as that changes what a step computes."""
    later = []
    for init, start, end in zip(leaves(inits), starts, leaves(carries), strict=True):
        if isinstance(init, Tensor) or start.shape:
            later.append(start._replace(dtype=_settled_dtype(start.dtype, end.dtype)))
        else:
            # A number goes with a tensor of any shape, and takes its dtype.
            dtype = end.dtype if end.dim() else _settled_dtype(start.dtype, end.dtype)
            later.append(Argument(tuple(end.shape), dtype))
    return later


def _settled_dtype(start: torch.dtype, end: torch.dtype) -> torch.dtype:
    """Halves are carried as float32 anyway, so narrowing to one needs no other trace."""
    is_alike = all(it in (torch.float16, torch.bfloat16, torch.float32) for it in (start, end))
    widens = torch.promote_types(start, end) == end
    if not is_alike and not widens:
        raise ValueError(f"a carry must keep its dtype or widen it, but {start} becomes {end}")
    return end if widens else start
