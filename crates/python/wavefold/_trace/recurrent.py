"""torch's recurrent functions in plain operations. Left alone, they would call cuDNN or oneDNN."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

State = Sequence[Tensor]
# From the products of the input and of `h`, and the state: the next state.
Update = Callable[[Tensor, Tensor, State], State]


def _lstm(from_x: Tensor, from_h: Tensor, state: State) -> State:
    i, f, g, o = (from_x + from_h).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru(from_x: Tensor, from_h: Tensor, state: State) -> State:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = from_x.chunk(3, -1), from_h.chunk(3, -1)
    candidate = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (candidate + (x_update + h_update).sigmoid() * (state[0] - candidate),)


def _tanh(from_x: Tensor, from_h: Tensor, _: State) -> State:
    return ((from_x + from_h).tanh(),)


def _relu(from_x: Tensor, from_h: Tensor, _: State) -> State:
    return ((from_x + from_h).relu(),)


def _step(
    update: Update, x: Tensor, state: State, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> State:
    return update(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)


def _cell(update: Update, input: Tensor, hx: Any, *weights: Any, **named: Any) -> Any:
    state = _step(update, input, hx if update is _lstm else (hx,), *weights, **named)
    return state if update is _lstm else state[0]


def _layers(
    update: Update,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    starts, directions = hx if update is _lstm else (hx,), 2 if bidirectional else 1
    count, usual = len(params) // (num_layers * directions), 4 if has_biases else 2
    xs, ends = list(input.unbind(1 if batch_first else 0)), []
    for layer in range(num_layers):
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            weights, state, hs = params[at * count : (at + 1) * count], [it[at] for it in starts], []
            order = -1 if at % directions else 1
            for x in xs[::order]:
                h, *rest = _step(update, x, state, *weights[:usual])
                state = [F.linear(h, weights[-1]) if count > usual else h, *rest]
                hs.append(state[0])
            outputs.append(hs[::order])
            ends.append(state)
        xs = [torch.cat(parts, -1) for parts in zip(*outputs, strict=True)]
        xs = [F.dropout(x, dropout, train and layer + 1 < num_layers) for x in xs]
    return torch.stack(xs, 1 if batch_first else 0), *[torch.stack(it) for it in zip(*ends, strict=True)]


_UPDATES = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}
CELLS = {getattr(torch, name + "_cell"): functools.partial(_cell, it) for name, it in _UPDATES.items()}
LAYERS = {getattr(torch, name): functools.partial(_layers, it) for name, it in _UPDATES.items()}
