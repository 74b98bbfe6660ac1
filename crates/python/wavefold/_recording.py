"""A stack of cells, from its first stand-ins to its compiled call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ._autograd import autocast_dtype, call, new_seed
from ._trace import Trace, Traced, unsupported
from ._trace.core import Refusal


class Recording:
    """`enter` precedes each cell, and `finish` follows the top one."""

    def __init__(self) -> None:
        self._sequences: Sequence[Tensor] = []
        self._layers: list[tuple[Trace, Sequence[Tensor]]] = []
        self._ys: list[list[Traced]] = []

    def enter(
        self, xs: Sequence[Any], init: Sequence[Tensor], is_bottom: bool, dtype: torch.dtype
    ) -> list[Any]:
        """Stand-ins for a step of the sequences, or the `y` of the cell below, and then for the carry."""
        if is_bottom:
            self._sequences = xs
            steps = [(tuple(sequence.shape[2:]), sequence.dtype == torch.bool) for sequence in xs]
        else:
            self._ys.append(_returned(self._layers[-1][0], xs))
            steps = [(y.row, y.is_bool) for y in self._ys[-1]]
        trace = Trace(self._sequences[0].shape[1], self._sequences[0].device, dtype)
        self._layers.append((trace, init))
        return [trace.leaf("x", *step) for step in steps] + [trace.batched(state, "carry") for state in init]

    def finish(
        self,
        first: Tensor,
        states: Sequence[Tensor],
        carries: Sequence[Any],
        ys: Sequence[Any],
        dtype: torch.dtype,
    ) -> list[Tensor]:
        """From what the cells returned, the last carries of all and then the sequences of the top one."""
        self._ys.append(_returned(self._layers[-1][0], ys))
        if first.shape[0] == 0:
            empty = [first.new_empty((0, *y.shape), dtype=y.dtype) for y in self._ys[-1]]
            return [state.clone() for state in states] + empty
        inputs = [
            sequence.float() if sequence.dtype == torch.bool else sequence for sequence in self._sequences
        ]
        remaining, layers = iter(carries), []
        for (trace, init), results in zip(self._layers, self._ys, strict=True):
            nexts = _returned(trace, [next(remaining) for _ in init])
            positions = [tuple([value.index for value in values]) for values in (nexts, results)]
            layers.append((tuple(trace.operations), *positions))
            inputs += trace.tensors
        if any(trace.has_dropout for trace, _ in self._layers):
            inputs.append(new_seed(first))
        outputs = call(("cells", tuple(layers)), inputs, dtype, autocast_dtype(first) or dtype)
        dtypes = [state.dtype for state in states] + [y.dtype for y in self._ys[-1]]
        return [
            it if it.dtype == wanted else it.to(wanted) for it, wanted in zip(outputs, dtypes, strict=True)
        ]


def _returned(trace: Trace, values: Sequence[Any]) -> list[Traced]:
    try:
        return [trace.batched(value) for value in values]
    except Refusal as refusal:
        raise unsupported("return", str(refusal)) from None


class RefuseRandomness(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A loop would draw anew at each step, but a cell is called only once."""

    def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in function.tags:
            reason = "every step would get the same numbers; draw them outside the cell, and pass them in xs"
            raise unsupported(function.overloadpacket.__name__, reason)
        return function(*args, **(kwargs or {}))
