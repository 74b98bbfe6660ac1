"""The arguments of one call of a scan, checked."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._compile import Options
from ._graph import DTYPES
from ._step import Cell
from ._trees import leaves

# A carry for each layer, the top one's `ys`, and for a loop that can end early the steps that it took.
Results = tuple[list[Any], Any, Tensor | None]

_DTYPES = frozenset([*DTYPES, torch.complex64, torch.complex128])


class Request(NamedTuple):
    cells: Sequence[Cell]
    inits: Sequence[Any]
    xs: Any
    # The tensors of `xs`, and of `inits`.
    sequences: list[Tensor]
    states: list[Tensor]
    steps: int
    dim: int
    reverse: bool
    lengths: Tensor | None
    done: Callable[[Any], Tensor] | None

    def first_tensor(self) -> Tensor:
        return (self.sequences or self.states)[0]

    def options(self, is_autocast: bool) -> Options:
        return Options(
            self.dim, self.reverse, None if self.lengths is None else self.lengths.shape[0], is_autocast
        )


def checked(
    cells: Sequence[Cell],
    inits: Sequence[Any],
    xs: Any,
    dim: int,
    reverse: bool,
    length: int | None,
    lengths: Tensor | Sequence[int] | None,
    done: Callable[[Any], Tensor] | None,
) -> Request:
    if len(cells) != len(inits) or not cells:
        raise ValueError(
            f"there must be one init for each of some cells, but got {len(inits)} for {len(cells)}"
        )
    sequences, states = leaves(xs), leaves(inits)
    for tensor in sequences + states:
        if not isinstance(tensor, Tensor):
            kind = type(tensor).__name__
            raise TypeError(
                f"init and xs must hold tensors, but one holds a {kind}; a counter can be `torch.tensor(0)`"
            )
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
            raise TypeError(f"init and xs cannot hold a {tensor.layout} tensor of {tensor.dtype}")
    if not sequences + states:
        raise ValueError("a scan needs a tensor in init or in xs")
    if lengths is not None:
        lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
        if (
            lengths.dim() != 1
            or lengths.is_floating_point()
            or lengths.is_complex()
            or lengths.dtype == torch.bool
        ):
            raise ValueError(
                f"`lengths` must be one integer for each row, but is {lengths.dtype} {list(lengths.shape)}"
            )
    return Request(
        cells, inits, xs, sequences, states, _steps(sequences, dim, length), dim, bool(reverse), lengths, done
    )


def _steps(sequences: Sequence[Tensor], dim: int, length: Any) -> int:
    if not sequences:
        if length is None or length < 0:
            raise ValueError(f"without xs, `length` must say how many steps there are, but is {length}")
        return length if isinstance(length, torch.SymInt) else operator.index(length)  # type: ignore[return-value]
    for sequence in sequences:
        if not -sequence.dim() <= dim < sequence.dim():
            raise ValueError(
                f"xs has no dimension {dim} for its steps in a tensor of shape {list(sequence.shape)}"
            )
        if length is None:
            length = sequence.shape[dim]
        elif sequence.shape[dim] != length:
            shapes = [list(it.shape) for it in sequences]
            raise ValueError(
                f"xs must have {length} steps along dimension {dim} throughout, but has shapes {shapes}"
            )
    return sequences[0].shape[dim]
