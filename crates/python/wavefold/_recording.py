"""A stack of cells, from its first stand-ins to its compiled call."""

import gc
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._autograd import autocast_dtype, call, describe, new_seed
from ._trace import Trace, Traced, promoted, unsupported
from ._trace.core import Refusal, Shape
from ._trees import leaves, rebuilt


class Recording:
    """`enter` precedes each cell, and `finish` follows the top one."""

    def __init__(self) -> None:
        self._sequences: Sequence[Tensor] = []
        # As given: a trace holds booleans as floats.
        self._init: list[Tensor] = []
        self._layers: list[tuple[Trace, int]] = []
        self._ys: list[list[Traced]] = []

    def enter(self, xs: Sequence[Any], init: Sequence[Tensor], is_bottom: bool) -> list[Any]:
        """Stand-ins for a step of the sequences, or the `y` of the cell below, and then for the carry."""
        if is_bottom:
            self._sequences = xs
            steps = [(tuple(sequence.shape[2:]), sequence.dtype) for sequence in xs]
        else:
            self._ys.append(_returned(self._layers[-1][0], xs))
            steps = [(y.row, y.dtype) for y in self._ys[-1]]
        trace = Trace(self._sequences[0].shape[1], self._sequences[0].device)
        self._layers.append((trace, len(init)))
        self._init += init
        return [trace.leaf("x", *step) for step in steps] + [trace.batched(state, "carry") for state in init]

    def finish(self, step: tuple[Any, Any]) -> "Recorded":
        """`step` has the carry that each cell returned, and the top one's `y`."""
        self._ys.append(_returned(self._layers[-1][0], leaves(step[1])))
        remaining, descriptions = iter(leaves(step[0])), []
        ends: list[Traced] = []
        for (trace, count), ys in zip(self._layers, self._ys, strict=True):
            carries = _returned(trace, [next(remaining) for _ in range(count)])
            positions = [tuple([value.index for value in values]) for values in (carries, ys)]
            descriptions.append((tuple(trace.operations), *positions))
            ends += carries
        dtypes = result_dtypes(self._sequences, self._init, ends, self._ys[-1])
        products = [dtype for trace, _ in self._layers for dtype in trace.product_dtypes]
        return Recorded(
            text=describe(("cells", tuple(descriptions))),
            layers=[(count, trace.tensors[count:]) for trace, count in self._layers],
            has_dropout=any(trace.has_dropout for trace, _ in self._layers),
            ys=[y.row for y in self._ys[-1]],
            dtypes=dtypes,
            operands=autocast_dtype(self._sequences[0]) or promoted(products or dtypes),
            form=rebuilt(step, itertools.repeat(0)),
        )

    def tensors(self) -> Iterator[Tensor]:
        """The real ones that the cells have used so far."""
        return (tensor for trace, _ in self._layers for tensor in trace.tensors)

    def release(self) -> None:
        """Lets go of the stand-ins, and checks that the cells have too."""
        traces = [weakref.ref(trace) for trace, _ in self._layers]
        self._layers, self._ys = [], []
        # A cell's own cycles are young, and those are quick to collect.
        for generation in range(3):
            if any(trace() for trace in traces):
                gc.collect(generation)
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
    ys: list[Shape]
    # Those of the results, and of the operands of products.
    dtypes: list[torch.dtype]
    operands: torch.dtype
    # The containers of the results.
    form: Any

    def run(self, sequences: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
        """The last carries of all cells, and then the sequences of the top one."""
        first = sequences[0]
        if first.shape[0] == 0:
            empty = [first.new_empty((0, first.shape[1], *row)) for row in self.ys]
            return [it.to(dtype, copy=True) for it, dtype in zip((*states, *empty), self.dtypes, strict=True)]
        given = iter([it.float() if it.dtype == torch.bool else it for it in (*sequences, *states)])
        inputs = list(itertools.islice(given, len(sequences)))
        for count, tensors in self.layers:
            inputs += (*itertools.islice(given, count), *tensors)
        if self.has_dropout:
            inputs.append(new_seed(first))
        outputs = call(self.text, inputs, promoted(self.dtypes), self.operands)
        return [
            it if it.dtype == wanted else it.to(wanted)
            for it, wanted in zip(outputs, self.dtypes, strict=True)
        ]


def result_dtypes(
    sequences: Sequence[Tensor], init: Sequence[Tensor], carries: Sequence[Any], ys: Sequence[Any]
) -> list[torch.dtype]:
    """Those of the last carries and the stacked `ys`, from what one step returns."""
    if autocast_dtype(sequences[0]) is None:
        dtypes = [promoted([start.dtype, carry.dtype]) for start, carry in zip(init, carries, strict=True)]
        dtypes += [y.dtype for y in ys]
    else:
        # Autocast chooses by the operation and the device, which a trace does not follow.
        common = promoted([it.dtype for it in (*sequences, *init)])
        dtypes = [start.dtype for start in init] + [common] * len(ys)
    return [
        torch.bool if it.dtype == torch.bool else dtype
        for it, dtype in zip((*carries, *ys), dtypes, strict=True)
    ]


def _returned(trace: Trace, values: Sequence[Any]) -> list[Traced]:
    try:
        return [trace.batched(value) for value in values]
    except Refusal as refusal:
        raise unsupported("return", str(refusal)) from None
