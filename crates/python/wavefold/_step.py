"""One step of a scan's cells, on whatever stands in for their arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ._trees import leaves, outline, rebuilt

Cell = Callable[[Any, Any], tuple[Any, Any]]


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
    dtypes: Sequence[torch.dtype],
    done: Callable[[Any], Tensor] | None,
) -> Stepped:
    """Calls each cell once. `arguments` describe `x`, and `dtypes` are those of the carries."""
    carries: list[Any] = []
    remaining, is_last = list(dtypes), None
    for cell, init in zip(cells, inits, strict=True):
        if carries and not arguments:
            raise ValueError("each cell but the top one must return a y")
        steps, starts = marks.enter(
            arguments, [Argument(tuple(it.shape), remaining.pop(0)) for it in leaves(init)]
        )
        result = cell(rebuilt(init, iter(starts)), rebuilt(xs, iter(steps)))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"a cell must return (carry, y), but returned {result!r}")
        carry, xs = result
        for leaf in leaves(result):
            if not isinstance(leaf, Tensor):
                raise TypeError(f"a cell must return tensors, but returned a {type(leaf).__name__}")
        if outline(carry) != outline(init):
            raise ValueError(f"a carry must keep its form, but {outline(init)} becomes {outline(carry)}")
        is_last = None if done is None else _checked(done(carry))
        arguments = leaves(xs)
        marks.leave(leaves(carry), arguments, is_last)
        carries.append(carry)
    if not leaves((carries, xs)):
        raise ValueError("the cell returns no tensor")
    return Stepped(carries, xs, is_last)


def _checked(done: Any) -> Tensor:
    if not isinstance(done, Tensor) or done.dtype != torch.bool:
        raise TypeError(f"`done` must return a boolean tensor, but returned {done!r}")
    if len([length for length in done.shape if length != 1]) > 1:
        raise ValueError(
            f"`done` must return one boolean, or one for each row, but has shape {list(done.shape)}"
        )
    return done


def settled_dtypes(starts: Sequence[torch.dtype], ends: Sequence[Tensor]) -> list[torch.dtype]:
    """The dtypes that carries have from the second step on, as far as that changes what a step computes.

    Halves are carried as float32 anyway, so a change among those three needs no other trace.
    """
    dtypes = []
    for start, end in zip(starts, [it.dtype for it in ends], strict=True):
        is_alike = all(it in (torch.float16, torch.bfloat16, torch.float32) for it in (start, end))
        if not is_alike and torch.promote_types(start, end) != end:
            raise ValueError(f"a carry must keep its dtype or widen it, but {start} becomes {end}")
        dtypes.append(start if is_alike else end)
    return dtypes
