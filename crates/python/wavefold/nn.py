"""Recurrent modules with the constructors, calls and state dicts of `torch.nn`'s."""

import numbers
import operator
import warnings
from collections.abc import Sequence
from typing import Any, Literal, Never, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.types import Device

from ._autograd import autocast_dtype, call, describe, is_traced, new_seed

__all__ = ["GRU", "LSTM", "RNN", "LayerNormLSTM"]

_Sequences = TypeVar("_Sequences", Tensor, PackedSequence)


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, but is a {type(value).__name__}")
    return operator.index(value)


# torch.compile refuses every subclass of torch.nn.LSTM, GRU or RNN, so these are none.
class _Stack(torch.nn.Module):
    _gates: int
    _cell: str
    mode: str
    proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **others: Never,
    ) -> None:
        super().__init__()
        if "proj_size" in others:
            raise ValueError(f"only an LSTM has a proj_size, and a {type(self).__name__} does not")
        if others:
            raise TypeError(f"{type(self).__name__} takes no argument {next(iter(others))!r}")
        # The kinds of error are torch.nn's.
        self.dropout = float(dropout)
        if not isinstance(dropout, numbers.Number) or isinstance(dropout, bool) or not 0 <= self.dropout <= 1:
            raise ValueError(f"dropout must be a probability from 0 to 1, but is {dropout!r}")
        for name, flag in (("bias", bias), ("batch_first", batch_first), ("bidirectional", bidirectional)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be a bool, but is a {type(flag).__name__}")
        for name, size in (("input_size", input_size), ("hidden_size", hidden_size)):
            if not isinstance(size, int):
                raise TypeError(f"{name} must be an int, but is a {type(size).__name__}")
            if size < 1:
                raise ValueError(f"{name} must be at least 1, but is {size}")
        if num_layers <= 0:
            raise ValueError(f"num_layers must be at least 1, but is {num_layers}")
        if self.proj_size < 0 or self.proj_size >= hidden_size:
            raise ValueError(f"proj_size must be at least 0 and below hidden_size, but is {self.proj_size}")
        self.input_size, self.hidden_size = int(input_size), int(hidden_size)
        self.num_layers = _count("num_layers", num_layers)
        self.proj_size = _count("proj_size", self.proj_size) if self.proj_size else 0
        self.bias, self.batch_first, self.bidirectional = bias, batch_first, bidirectional
        if dropout > 0 and num_layers == 1:
            warnings.warn(
                "dropout acts between layers, so it does nothing when num_layers is 1", stacklevel=2
            )

        names, suffixes = [], ["", "_reverse"] if bidirectional else [""]
        for layer in range(num_layers):
            width = (self.proj_size or hidden_size) * len(suffixes) if layer else input_size
            for suffix in suffixes:
                for stem, shape in self._shapes(width).items():
                    if bias or not stem.startswith("bias"):
                        names.append(f"{stem}_l{layer}{suffix}")
                        weight = torch.empty(shape, device=device, dtype=dtype)
                        self.register_parameter(names[-1], torch.nn.Parameter(weight))
        self._names = tuple(names)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weights as `torch.nn` does, so that one seed gives both the same."""
        bound = self.hidden_size**-0.5
        for name, weight in self.named_parameters():
            if name.startswith(("gain", "bias_c")):
                torch.nn.init.constant_(weight, 1.0 if name.startswith("gain") else 0.0)
            else:
                torch.nn.init.uniform_(weight, -bound, bound)

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """Those of each layer and direction."""
        weights = [getattr(self, name) for name in self._names]
        count = len(weights) // self._passes()
        return [weights[start : start + count] for start in range(0, len(weights), count)]

    def flatten_parameters(self) -> None:
        """Does nothing, since the weights may lie anywhere."""

    def extra_repr(self) -> str:
        defaults = {"proj_size": 0, "num_layers": 1, "bias": True, "batch_first": False, "dropout": 0}
        defaults["bidirectional"] = False
        changed = [
            f"{name}={getattr(self, name)}" for name in defaults if getattr(self, name) != defaults[name]
        ]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])

    def _passes(self) -> int:
        return self.num_layers * (2 if self.bidirectional else 1)

    def _shapes(self, input_width: int) -> dict[str, tuple[int, ...]]:
        gates = self._gates * self.hidden_size
        matrices = {
            "weight_ih": (gates, input_width),
            "weight_hh": (gates, self.proj_size or self.hidden_size),
        }
        projection = {"weight_hr": (self.proj_size, self.hidden_size)} if self.proj_size else {}
        return {**matrices, "bias_ih": (gates,), "bias_hh": (gates,), **projection}

    def _forward(self, input: Any, states: Sequence[Tensor | None]) -> tuple[Any, Sequence[Tensor]]:
        for state in states:
            if state is not None and not isinstance(state, Tensor):
                raise TypeError(f"a state must be a tensor, but is a {type(state).__name__}")
        if isinstance(input, PackedSequence):
            return self._run_packed(input, states)
        if input.dim() == 3:
            return self._run(input, states, self.batch_first, None)
        if input.dim() != 2:
            raise ValueError(f"the input must have 2 or 3 dimensions, but has {input.dim()}")
        if any(state is not None and state.dim() != 2 for state in states):
            raise RuntimeError("the states of an input without a batch must have 2 dimensions")
        states = [state if state is None else state.unsqueeze(1) for state in states]
        output, last = self._run(input.unsqueeze(1), states, False, None)
        return output.squeeze(1), [state.squeeze(1) for state in last]

    def _run_packed(
        self, packed: PackedSequence, states: Sequence[Tensor | None]
    ) -> tuple[PackedSequence, Sequence[Tensor]]:
        data, batch_sizes, sorting, unsorting = packed
        length, batch = len(batch_sizes), int(batch_sizes[0])
        # PyTorch keeps the batch sizes on the CPU, so none of this waits for a GPU.
        is_held = torch.arange(batch, device="cpu") < batch_sizes[:, None]
        places = is_held.flatten().nonzero().squeeze(1).to(data.device, non_blocking=True)
        lengths = is_held.sum(0, dtype=torch.float32).to(data.device, non_blocking=True)
        padded = data.new_zeros(length * batch, *data.shape[1:]).index_copy_(0, places, data)
        self._check_states(states, batch)
        if sorting is not None:
            states = [state if state is None else state.index_select(1, sorting) for state in states]
        output, last = self._run(padded.view(length, batch, *data.shape[1:]), states, False, lengths)
        if unsorting is not None:
            last = [state.index_select(1, unsorting) for state in last]
        return PackedSequence(
            output.flatten(0, 1).index_select(0, places), batch_sizes, sorting, unsorting
        ), last

    def _check_states(self, states: Sequence[Tensor | None], batch: int) -> list[tuple[int, int, int]]:
        """Returns the shapes that they must have."""
        passes = self._passes()
        shapes = [(passes, batch, self.proj_size or self.hidden_size), (passes, batch, self.hidden_size)]
        for name, state, shape in zip(("h_0", "c_0"), states, shapes, strict=False):
            if state is not None and state.shape != shape:
                raise RuntimeError(f"{name} must have shape {list(shape)}, but has {list(state.shape)}")
        return shapes

    def _run(
        self, input: Tensor, states: Sequence[Tensor | None], batch_first: bool, lengths: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        # A weight that is pruned or parametrised is an attribute, which is slower to find.
        own = self._parameters
        weights = [own[name] if name in own else getattr(self, name) for name in self._names]
        dtype = autocast_dtype(input)
        if dtype is None:
            dtype = input.dtype
            if weights[0] is not None and weights[0].dtype != dtype:
                raise ValueError(f"the input is {dtype}, but the weights are {weights[0].dtype}")
            for state in states:
                if state is not None and state.dtype != dtype:
                    raise RuntimeError(f"the input is {dtype}, but a state is {state.dtype}")
        if input.dim() != 3 or input.shape[2] != self.input_size:
            raise RuntimeError(
                f"each step must have {self.input_size} numbers, but has shape {list(input.shape[2:])}"
            )
        if input.shape[1 if batch_first else 0] == 0:
            raise RuntimeError("the sequence must have at least one step")
        shapes = self._check_states(states, input.shape[0 if batch_first else 1])
        if is_traced(input):
            states = [
                input.new_zeros(shapes[at]) if state is None else state for at, state in enumerate(states)
            ]

        dropout = self.dropout if self.training and self.num_layers > 1 else 0.0
        extras = ([] if lengths is None else [lengths]) + ([new_seed(input)] if dropout > 0 else [])
        sizes = (self.input_size, self.hidden_size, self.num_layers, self.proj_size)
        flags = (self.bidirectional, lengths is not None, self.bias, batch_first)
        description = ("stack", (self._cell, sizes, flags, dropout, self._names))
        outputs = call(describe(description), [input, *states, *extras, *weights], dtype, dtype)
        return outputs[0], outputs[1:]


class _OneState(_Stack):
    def forward(self, input: _Sequences, hx: Tensor | None = None) -> tuple[_Sequences, Tensor]:
        """Returns `output, h_n`."""
        output, last = self._forward(input, [hx])
        return output, last[0]


class _TwoStates(_Stack):
    _gates = 4
    mode = "LSTM"

    def forward(
        self, input: _Sequences, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[_Sequences, tuple[Tensor, Tensor]]:
        """Returns `output, (h_n, c_n)`."""
        if hx is not None and not (isinstance(hx, tuple | list) and all(it is not None for it in hx)):
            raise TypeError("hx must be None, or a tuple of the two tensors h_0 and c_0")
        if hx is not None and len(hx) != 2:
            raise RuntimeError(f"hx must be (h_0, c_0), but has {len(hx)} parts")
        output, last = self._forward(input, [None, None] if hx is None else [hx[0], hx[1]])
        return output, (last[0], last[1])


class LSTM(_TwoStates):
    """`torch.nn.LSTM`, with all layers and steps fused."""

    _cell = "lstm"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.proj_size = proj_size
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device, dtype
        )


class LayerNormLSTM(_TwoStates):
    """An `LSTM` that normalises both of its products, and `c` before its tanh.

    Each layer also has the parameters `gain_ih`, `gain_hh`, `gain_c` and, unless `bias` is false, `bias_c`.
    """

    _cell = "layer-norm-lstm"

    def _shapes(self, input_width: int) -> dict[str, tuple[int, ...]]:
        gates, state = (self._gates * self.hidden_size,), (self.hidden_size,)
        return {
            **super()._shapes(input_width),
            "gain_ih": gates,
            "gain_hh": gates,
            "gain_c": state,
            "bias_c": state,
        }


class GRU(_OneState):
    """`torch.nn.GRU`, with all layers and steps fused."""

    _gates = 3
    _cell = "gru"
    mode = "GRU"


class RNN(_OneState):
    """`torch.nn.RNN`, with all layers and steps fused."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **others: Never,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', but is {nonlinearity!r}")
        self.nonlinearity, self._cell = nonlinearity, f"rnn-{nonlinearity}"
        self.mode = f"RNN_{nonlinearity.upper()}"
        super().__init__(
            input_size,
            hidden_size,
            num_layers,
            bias,
            batch_first,
            dropout,
            bidirectional,
            device,
            dtype,
            **others,
        )
