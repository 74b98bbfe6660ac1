"""Layers as ONNX's LSTM, GRU and RNN operators, for the exporter that is built on `torch.export`.

Left to itself, that exporter unrolls a plain RNN, and so fixes its length.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._plain import State, Weights
from ._stack import Stack


class _Operator(NamedTuple):
    name: str
    # For each of ONNX's gates, its place among PyTorch's.
    gates: tuple[int, ...]


_OPERATORS = {
    "lstm": _Operator("LSTM", (0, 3, 1, 2)),
    "gru": _Operator("GRU", (1, 0, 2)),
    "rnn-tanh": _Operator("RNN", (0,)),
    "rnn-relu": _Operator("RNN", (0,)),
}


def has_operator(stack: Stack) -> bool:
    return stack.cell in _OPERATORS and not stack.proj_size


def run_layer(
    stack: Stack, weights: list[Weights], starts: list[State], xs: Tensor
) -> tuple[list[Tensor], list[State]]:
    operator, directions = _OPERATORS[stack.cell], stack.directions()

    def reordered(stem: str) -> Tensor:
        gates = torch.stack([it[stem] for it in weights]).chunk(len(operator.gates), 1)
        return torch.cat([gates[at] for at in operator.gates], 1)

    attributes: dict[str, Any] = {
        "hidden_size": stack.hidden_size,
        "direction": "bidirectional" if stack.bidirectional else "forward",
    }
    if stack.cell == "gru":
        attributes["linear_before_reset"] = 1
    if stack.cell == "rnn-relu":
        attributes["activations"] = ["Relu"] * directions
    biases = torch.cat([reordered("bias_ih"), reordered("bias_hh")], 1) if stack.bias else None
    states = [torch.stack(parts) for parts in zip(*starts, strict=True)]
    hs, *ends = torch.onnx.ops.symbolic_multi_out(
        operator.name,
        [xs, reordered("weight_ih"), reordered("weight_hh"), biases, None, *states],
        attributes,
        dtypes=[xs.dtype] * (1 + len(states)),
        shapes=[(xs.shape[0], *states[0].shape), *[state.shape for state in states]],
    )
    return [hs[:, at] for at in range(directions)], [[end[at] for end in ends] for at in range(directions)]
