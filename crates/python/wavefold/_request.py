"""The arguments of one call of a scan, checked."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._compile import Options
from ._dtypes import DTYPE_NAMES
from ._step import NUMBERS, Cell
from ._trees import leaves, rebuilt

# A carry for each layer, the top one's `ys`, and for a loop that can end early the steps that it took.
Results = tuple[list[Any], Any, Tensor | None]

_DTYPES = frozenset([*DTYPE_NAMES, torch.complex64, torch.complex128])


class Request(NamedTuple):
    cells: Sequence[Cell]
    inits: Sequence[Any]
    xs: Any
    # The tensors of `xs`, and the tensors and numbers of `inits`.
    sequences: list[Tensor]
    states: list[Any]
    steps: int
    dim: int
    reverse: bool
    lengths: Tensor | None
    done: Callable[[Any], Tensor] | None
    step_by_step: bool

    def first_tensor(self) -> Tensor:
        """Numbers alone run on the default device."""
        tensors = self.sequences or [it for it in self.states if isinstance(it, Tensor)]
        return tensors[0] if tensors else torch.empty(0)

    def options(self, autocast: torch.dtype | None) -> Options:
        lengths = None if self.lengths is None else tuple(self.lengths.shape)
        return Options(self.dim, self.reverse, lengths, autocast, self.step_by_step)


def checked(
    cells: Sequence[Cell],
    inits: Sequence[Any],
    xs: Any,
    dim: int,
    reverse: bool,
    length: int | None,
    lengths: Tensor | Sequence[int] | None,
    done: Callable[[Any], Tensor] | None,
    step_by_step: bool,
) -> Request:
    if len(cells) != len(inits) or not cells:
        raise ValueError(
            f"there must be one init for each of some cells, but got {len(inits)} for {len(cells)}"
        )
    for cell in cells:
        if isinstance(cell, torch.nn.RNNCellBase):
            raise TypeError(
                f"a cell takes (carry, x) and returns (carry, y), but a {type(cell).__name__} takes "
                "(x, h) and returns only its state; call it in a function of your own"
            )
    sequences, states = leaves(xs), leaves(inits)
    if range in map(type, sequences):
        devices = [it.device for it in (*sequences, *states) if isinstance(it, Tensor)]
        sequences = [_counted(it, devices) if isinstance(it, range) else it for it in sequences]
        xs = rebuilt(xs, iter(sequences))
    for tensor in sequences + [it for it in states if type(it) not in NUMBERS]:
        if not isinstance(tensor, Tensor):
            kind = type(tensor).__name__
            raise TypeError(
                f"xs must hold tensors, and init tensors or numbers, but one holds `{kind}`; "
                "convert it with `torch.as_tensor`, or let the cell close over it"
            )
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
            raise TypeError(f"init and xs cannot hold a {tensor.layout} tensor of {tensor.dtype}")
    if not sequences + states:
        raise ValueError("a scan needs a tensor in init or in xs")
    if lengths is not None:
        lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
        if (
            lengths.dim() == 0
            or len([size for size in lengths.shape if size != 1]) > 1
            or lengths.is_floating_point()
            or lengths.is_complex()
            or lengths.dtype == torch.bool
        ):
            raise ValueError(
                f"`lengths` must be one integer for each row, but is {lengths.dtype} {list(lengths.shape)}"
            )
    steps = _steps(sequences, dim, length)
    return Request(
        cells, inits, xs, sequences, states, steps, dim, bool(reverse), lengths, done, bool(step_by_step)
    )


def _counted(steps: range, devices: Sequence[torch.device]) -> Tensor:
    return torch.arange(len(steps), device=devices[0] if devices else None) * steps.step + steps.start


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
