"""The modules' recurrences in ordinary torch operations, which PyTorch can differentiate, map and trace.

PyTorch's own recurrent operators would not do: they have no rules for `vmap`, and cuDNN's and oneDNN's have
no forward-mode derivatives.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._autograd import autocast_dtype
from ._masks import dropped
from ._stack import Stack

# Those of one pass, by their stems.
Weights = dict[str, Tensor]
# `h`, and `c` if the cell has one.
State = list[Tensor]
# From a layer's weights and first states, one for each direction, and its input: each direction's outputs
# `[length, batch, width]` and last state.
RunLayer = Callable[[Stack, list[Weights], list[State], Tensor], tuple[list[Tensor], list[State]]]


def run_as_program(stack: Stack, dtype: torch.dtype, input: Tensor, *others: Any) -> list[Tensor]:
    """Takes and returns what the stack's compiled program does."""
    remaining = iter(others)
    states = [next(remaining) for _ in stack.state_widths()]
    lengths = next(remaining) if stack.is_ragged else None
    seed = next(remaining) if stack.dropout > 0 else None
    return run(stack, dtype, input, states, list(remaining), lengths, seed)


def run(
    stack: Stack,
    dtype: torch.dtype,
    input: Tensor,
    states: Sequence[Tensor | None],
    weights: Sequence[Tensor],
    lengths: Tensor | None,
    seed: Tensor | None = None,
) -> list[Tensor]:
    """The output and the last states, in `dtype`. Without a seed, PyTorch draws the masks of dropout."""
    run_layer = functools.partial(_run_layer, lengths)
    # As in the kernels, sums and carried state are at least float32.
    exact = torch.float64 if dtype == torch.float64 else torch.float32
    is_autocast = autocast_dtype(input) is not None
    with torch.autocast(input.device.type, enabled=False) if is_autocast else contextlib.nullcontext():
        states = [state if state is None else state.to(exact) for state in states]
        results = run_layers(
            stack, run_layer, input.to(exact), states, [it.to(exact) for it in weights], seed
        )
    return [result.to(dtype) for result in results]


def run_layers(
    stack: Stack,
    run_layer: RunLayer,
    input: Tensor,
    states: Sequence[Tensor | None],
    weights: Sequence[Tensor],
    seed: Tensor | None = None,
) -> list[Tensor]:
    """The output and the last states of a stack whose layers `run_layer` runs."""
    xs = input.transpose(0, 1) if stack.batch_first else input
    shapes = stack.state_shapes(xs.shape[1])
    starts = [xs.new_zeros(shapes[at]) if state is None else state for at, state in enumerate(states)]
    remaining = iter(weights)
    ends: list[State] = []
    for layer in range(stack.num_layers):
        passes = range(layer * stack.directions(), (layer + 1) * stack.directions())
        its_weights = [{stem: next(remaining) for stem in stack.stems()} for _ in passes]
        outputs, its_ends = run_layer(stack, its_weights, [[it[at] for it in starts] for at in passes], xs)
        ends += its_ends
        if stack.dropout > 0 and layer + 1 < stack.num_layers:
            outputs = [
                F.dropout(hs, stack.dropout) if seed is None else dropped(hs, stack.dropout, seed, at)
                for at, hs in zip(passes, outputs, strict=True)
            ]
        xs = torch.cat(outputs, -1) if stack.bidirectional else outputs[0]
    output = xs.transpose(0, 1).contiguous() if stack.batch_first else xs
    return [output, *[torch.stack(parts) for parts in zip(*ends, strict=True)]]


def _run_layer(
    lengths: Tensor | None, stack: Stack, weights: list[Weights], starts: list[State], xs: Tensor
) -> tuple[list[Tensor], list[State]]:
    passes = [_run_pass(stack, weights[at], starts[at], xs, lengths, at == 1) for at in range(len(starts))]
    return [hs for hs, _ in passes], [end for _, end in passes]


def _run_pass(
    stack: Stack, weights: Weights, state: State, xs: Tensor, lengths: Tensor | None, is_reverse: bool
) -> tuple[Tensor, State]:
    from_inputs = _product(xs, weights, "ih").unbind(0)
    steps = range(len(from_inputs))
    outputs = []
    for step in reversed(steps) if is_reverse else steps:
        new = _step(stack.cell, weights, state, from_inputs[step])
        if lengths is None:
            state = new
            outputs.append(new[0])
        else:
            is_held = (lengths > step)[:, None]
            state = [torch.where(is_held, after, before) for after, before in zip(new, state, strict=True)]
            outputs.append(torch.where(is_held, new[0], 0))
    return torch.stack(outputs[::-1] if is_reverse else outputs), state


def _step(cell: str, weights: Weights, state: State, from_input: Tensor) -> State:
    from_state = _product(state[0], weights, "hh")
    if cell == "rnn-tanh":
        return [(from_input + from_state).tanh()]
    if cell == "rnn-relu":
        return [(from_input + from_state).relu()]
    if cell == "gru":
        (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
            from_input.chunk(3, 1),
            from_state.chunk(3, 1),
        )
        candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        return [candidate + (x_update + h_update).sigmoid() * (state[0] - candidate)]
    i, f, g, o = (from_input + from_state).chunk(4, 1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    shown = _normalised(c, weights["gain_c"], weights.get("bias_c")) if "gain_c" in weights else c
    h = o.sigmoid() * shown.tanh()
    return [F.linear(h, weights["weight_hr"]) if "weight_hr" in weights else h, c]


def _product(x: Tensor, weights: Weights, side: str) -> Tensor:
    matrix, bias, gain = weights["weight_" + side], weights.get("bias_" + side), weights.get("gain_" + side)
    return F.linear(x, matrix, bias) if gain is None else _normalised(F.linear(x, matrix), gain, bias)


def _normalised(x: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
    # Written out, it has derivatives of every order in every mode.
    centred = x - x.mean(-1, keepdim=True)
    scaled = centred * ((centred * centred).mean(-1, keepdim=True) + 1e-5).rsqrt() * gain
    return scaled if bias is None else scaled + bias
