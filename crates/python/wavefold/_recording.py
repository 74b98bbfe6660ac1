"""A stack of cells, from its first stand-ins to its compiled call."""

import gc
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._autograd import autocast_dtype, call, describe, new_seed
from ._trace import Trace, Traced, unsupported
from ._trace.core import Refusal, Shape
from ._trees import leaves, rebuilt


class Recording:
    """`enter` precedes each cell, and `finish` follows the top one."""

    def __init__(self) -> None:
        self.sequences: Sequence[Tensor] = []
        self._layers: list[tuple[Trace, int]] = []
        self._ys: list[list[Traced]] = []

    def enter(
        self, xs: Sequence[Any], init: Sequence[Tensor], is_bottom: bool, dtype: torch.dtype
    ) -> list[Any]:
        """Stand-ins for a step of the sequences, or the `y` of the cell below, and then for the carry."""
        if is_bottom:
            self.sequences = xs
            steps = [(tuple(sequence.shape[2:]), sequence.dtype == torch.bool) for sequence in xs]
        else:
            self._ys.append(_returned(self._layers[-1][0], xs))
            steps = [(y.row, y.is_bool) for y in self._ys[-1]]
        trace = Trace(self.sequences[0].shape[1], self.sequences[0].device, dtype)
        self._layers.append((trace, len(init)))
        return [trace.leaf("x", *step) for step in steps] + [trace.batched(state, "carry") for state in init]

    def finish(self, step: tuple[Any, Any]) -> "Recorded":
        """`step` has the carry that each cell returned, and the top one's `y`."""
        self._ys.append(_returned(self._layers[-1][0], leaves(step[1])))
        if any(y.dtype not in (torch.bool, y.trace.dtype) for y in self._ys[-1]):
            raise unsupported(
                "return", "y is float32, which init and xs are not; convert it back, or make init float32"
            )
        remaining, descriptions = iter(leaves(step[0])), []
        for (trace, count), ys in zip(self._layers, self._ys, strict=True):
            carries = _returned(trace, [next(remaining) for _ in range(count)])
            positions = [tuple([value.index for value in values]) for values in (carries, ys)]
            descriptions.append((tuple(trace.operations), *positions))
        return Recorded(
            text=describe(("cells", tuple(descriptions))),
            layers=[(count, trace.tensors[count:]) for trace, count in self._layers],
            has_dropout=any(trace.has_dropout for trace, _ in self._layers),
            ys=[(y.row, y.dtype) for y in self._ys[-1]],
            form=rebuilt(step, itertools.repeat(0)),
        )

    def tensors(self) -> Iterator[Tensor]:
        """The real ones that the cells have used so far."""
        return (tensor for trace, _ in self._layers for tensor in trace.tensors)

    def release(self) -> None:
        """Lets go of the stand-ins, and checks that the cells have too."""
        traces = [weakref.ref(trace) for trace, _ in self._layers]
        self._layers, self._ys = [], []
        if any(trace() for trace in traces):
            gc.collect()
        if any(trace() for trace in traces):
            reason = (
                "the cell keeps a value in an attribute, a variable or a list; return it in the carry or in y"
            )
            raise unsupported("=", reason)


class Recorded(NamedTuple):
    text: str
    # For each, the number of its carries and the tensors that it closes over.
    layers: list[tuple[int, list[Tensor]]]
    has_dropout: bool
    ys: list[tuple[Shape, torch.dtype]]
    # The containers of the results.
    form: Any

    def run(self, sequences: Sequence[Tensor], states: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The last carries of all cells, and then the sequences of the top one."""
        first = sequences[0]
        if first.shape[0] == 0:
            empty = [first.new_empty((0, first.shape[1], *row), dtype=kind) for row, kind in self.ys]
            return [state.clone() for state in states] + empty
        given = iter([it.float() if it.dtype == torch.bool else it for it in (*sequences, *states)])
        inputs = list(itertools.islice(given, len(sequences)))
        for count, tensors in self.layers:
            inputs += (*itertools.islice(given, count), *tensors)
        if self.has_dropout:
            inputs.append(new_seed(first))
        outputs = call(self.text, inputs, dtype, autocast_dtype(first) or dtype)
        dtypes = [state.dtype for state in states] + [kind for _, kind in self.ys]
        return [
            it if it.dtype == wanted else it.to(wanted) for it, wanted in zip(outputs, dtypes, strict=True)
        ]


def _returned(trace: Trace, values: Sequence[Any]) -> list[Traced]:
    try:
        return [trace.batched(value) for value in values]
    except Refusal as refusal:
        raise unsupported("return", str(refusal)) from None
