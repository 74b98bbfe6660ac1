"""What a recurrent module computes, apart from its weights, and the calls that it accepts."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

# The shape and the dtype of a tensor.
Signature = tuple[torch.Size, torch.dtype]


class Stack(NamedTuple):
    # "lstm", "layer-norm-lstm", "gru", "rnn-tanh" or "rnn-relu".
    cell: str
    input_size: int
    hidden_size: int
    num_layers: int
    proj_size: int
    bidirectional: bool
    bias: bool
    batch_first: bool
    # That of this call, so 0 in evaluation.
    dropout: float
    # Whether each row has a length of its own.
    is_ragged: bool

    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    def state_widths(self) -> list[int]:
        widths = [self.proj_size or self.hidden_size, self.hidden_size]
        return widths if self.cell.endswith("lstm") else widths[:1]

    def state_shapes(self, batch: int) -> list[tuple[int, int, int]]:
        return [(self.num_layers * self.directions(), batch, width) for width in self.state_widths()]

    def stems(self) -> list[str]:
        """The names of the weights of one pass, which is one direction of one layer."""
        stems = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
        if self.proj_size:
            stems += ["weight_hr"]
        if self.cell == "layer-norm-lstm":
            stems += ["gain_ih", "gain_hh", "gain_c", "bias_c"]
        return [stem for stem in stems if self.bias or not stem.startswith("bias")]

    def names_by_pass(self) -> list[list[str]]:
        suffixes = ["", "_reverse"][: self.directions()]
        passes = [f"_l{layer}{suffix}" for layer in range(self.num_layers) for suffix in suffixes]
        return [[stem + ending for stem in self.stems()] for ending in passes]

    def names(self) -> tuple[str, ...]:
        return tuple([name for names in self.names_by_pass() for name in names])

    def description(self) -> tuple[Any, ...]:
        """That of a program which takes the input, the states, any lengths, any seed, and the weights."""
        sizes = (int(self.input_size), int(self.hidden_size), int(self.num_layers), int(self.proj_size))
        flags = (bool(self.bidirectional), self.is_ragged, bool(self.bias), bool(self.batch_first))
        return "stack", (self.cell, sizes, flags, self.dropout, self.names())

    @staticmethod
    def described_by(text: str) -> "Stack | None":
        """Undoes `description`, once that is text. None for another kind of program."""
        kind, details = json.loads(text)
        if kind != "stack":
            return None
        cell, sizes, (bidirectional, is_ragged, bias, batch_first), dropout, _ = details
        return Stack._make([cell, *sizes, bidirectional, bias, batch_first, dropout, is_ragged])

    def check_call(
        self,
        autocast: torch.dtype | None,
        of_weights: torch.dtype,
        input: Signature,
        states: Sequence[Signature | None],
    ) -> torch.dtype:
        """Raises the kinds of error that `torch.nn` does, or returns the dtype of the results."""
        shape, dtype = input
        # Autocast leaves float64 alone.
        if autocast is not None and torch.float64 not in (dtype, of_weights):
            dtype = autocast
        else:
            if of_weights != dtype:
                raise ValueError(f"the input is {dtype}, but the weights are {of_weights}")
            for state in states:
                if state is not None and state[1] != dtype:
                    raise RuntimeError(f"the input is {dtype}, but a state is {state[1]}")
        if len(shape) != 3 or shape[2] != self.input_size:
            raise RuntimeError(
                f"each step must have {self.input_size} numbers, but has shape {list(shape[2:])}"
            )
        if shape[1 if self.batch_first else 0] == 0:
            raise RuntimeError("the sequence must have at least one step")
        self.check_states([it if it is None else it[0] for it in states], shape[0 if self.batch_first else 1])
        return dtype

    def check_states(self, shapes: Sequence[torch.Size | None], batch: int) -> None:
        for name, shape, wanted in zip(("h_0", "c_0"), shapes, self.state_shapes(batch), strict=False):
            if shape is not None and shape != wanted:
                raise RuntimeError(f"{name} must have shape {list(wanted)}, but has {list(shape)}")
