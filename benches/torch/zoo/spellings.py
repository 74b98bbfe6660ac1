"""One LSTM, in many of the ways that people write it. All should take the same time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from .parts import Loop, Maker, leaf


class Sizes(NamedTuple):
    batch: int
    inputs: int
    hidden: int


# Gives a cell and its first carry.
Spelling = Callable[[Maker, Sizes], tuple[Callable[[Any, Any], Any], Any]]
LOOPS: list[Callable[[Maker, bool], Loop]] = []


def _spelling(spell: Spelling) -> Spelling:
    @functools.wraps(spell)
    def build(m: Maker, real: bool) -> Loop:
        steps, sizes = (256, Sizes(64, 128, 256)) if real else (6, Sizes(3, 24, 16))
        cell, init = spell(m, sizes)
        return cell, init, leaf(m.randn(steps, sizes.batch, sizes.inputs)), m.params

    LOOPS.append(build)
    return spell


def _update(gates: Any, c: Any, sigmoid: Callable[[Any], Any] = torch.sigmoid) -> Any:
    i, f, g, o = gates
    c = sigmoid(f) * c + sigmoid(i) * torch.tanh(g)
    return sigmoid(o) * torch.tanh(c), c


def _with_gates(m: Maker, sizes: Sizes, gates: Callable[[Any, Any], Any], **options: Any) -> Any:
    def cell(state: Any, x: Any) -> Any:
        h, c = _update(gates(x, state[0]), state[1], **options)
        return (h, c), h

    return cell, (m.zeros(sizes.batch, sizes.hidden), m.zeros(sizes.batch, sizes.hidden))


def _linears(m: Maker, sizes: Sizes) -> Callable[[Any, Any], Any]:
    ih, hh = (m.module(nn.Linear(width, 4 * sizes.hidden)) for width in sizes[1:])
    return lambda x, h: ih(x) + hh(h)


def _matrices(m: Maker, sizes: Sizes, *shape: int) -> Any:
    """Those of the input and the state, with their widths last, and a bias."""
    scaled = (m.param(torch.randn(*shape, width) / width**0.5) for width in sizes[1:])
    return *scaled, m.param(torch.randn(*shape) / 4)


@_spelling
def chunked(m: Maker, sizes: Sizes) -> Any:
    gates = _linears(m, sizes)
    return _with_gates(m, sizes, lambda x, h: gates(x, h).chunk(4, -1))


@_spelling
def unbound(m: Maker, sizes: Sizes) -> Any:
    gates = _linears(m, sizes)
    return _with_gates(m, sizes, lambda x, h: gates(x, h).view(-1, 4, sizes.hidden).unbind(1))


@_spelling
def interleaved(m: Maker, sizes: Sizes) -> Any:
    gates = _linears(m, sizes)
    return _with_gates(m, sizes, lambda x, h: gates(x, h).view(-1, sizes.hidden, 4).unbind(-1))


@_spelling
def separate_linears(m: Maker, sizes: Sizes) -> Any:
    pairs = [[m.module(nn.Linear(width, sizes.hidden)) for width in sizes[1:]] for _ in range(4)]
    return _with_gates(m, sizes, lambda x, h: [ih(x) + hh(h) for ih, hh in pairs])


@_spelling
def joined_operand(m: Maker, sizes: Sizes) -> Any:
    linear = m.module(nn.Linear(sizes.inputs + sizes.hidden, 4 * sizes.hidden))
    return _with_gates(m, sizes, lambda x, h: linear(torch.cat([x, h], 1)).split(sizes.hidden, 1))


@_spelling
def joined_for_each_gate(m: Maker, sizes: Sizes) -> Any:
    linears = [m.module(nn.Linear(sizes.inputs + sizes.hidden, sizes.hidden)) for _ in range(4)]
    return _with_gates(m, sizes, lambda x, h: [linear(torch.cat([h, x], 1)) for linear in linears])


@_spelling
def einsum(m: Maker, sizes: Sizes) -> Any:
    w, u, b = _matrices(m, sizes, 4, sizes.hidden)
    times = functools.partial(torch.einsum, "bk,ghk->gbh")
    return _with_gates(m, sizes, lambda x, h: times(x, w) + times(h, u) + b[:, None])


@_spelling
def batched_matmuls(m: Maker, sizes: Sizes) -> Any:
    w, u, b = _matrices(m, sizes, 4, sizes.hidden)
    return _with_gates(m, sizes, lambda x, h: torch.baddbmm(b[:, None] + x @ w.mT, h.expand(4, -1, -1), u.mT))


@_spelling
def multiplied_and_summed(m: Maker, sizes: Sizes) -> Any:
    w, u, b = _matrices(m, sizes, 4 * sizes.hidden)
    return _with_gates(
        m, sizes, lambda x, h: ((x[:, None] * w).sum(-1) + (h[:, None] * u).sum(-1) + b).chunk(4, 1)
    )


@_spelling
def convolution(m: Maker, sizes: Sizes) -> Any:
    conv = m.module(nn.Conv1d(sizes.inputs + sizes.hidden, 4 * sizes.hidden, 1))
    return _with_gates(m, sizes, lambda x, h: conv(torch.cat([x, h], 1)[..., None])[..., 0].chunk(4, 1))


@_spelling
def exponentials(m: Maker, sizes: Sizes) -> Any:
    gates = _linears(m, sizes)
    return _with_gates(
        m, sizes, lambda x, h: gates(x, h).chunk(4, -1), sigmoid=lambda z: 1 / (1 + (-z).exp())
    )


@_spelling
def columns(m: Maker, sizes: Sizes) -> Any:
    w, u, b = _matrices(m, sizes, 4 * sizes.hidden)

    def cell(state: Any, x: Any) -> Any:
        h, c = _update((w @ x.T + u @ state[0] + b[:, None]).chunk(4, 0), state[1])
        return (h, c), h.T

    return cell, (m.zeros(sizes.hidden, sizes.batch), m.zeros(sizes.hidden, sizes.batch))


@_spelling
def joined_state(m: Maker, sizes: Sizes) -> Any:
    gates = _linears(m, sizes)

    def cell(state: Any, x: Any) -> Any:
        h, c = _update(gates(x, state[:, : sizes.hidden]).chunk(4, -1), state[:, sizes.hidden :])
        return torch.cat([h, c], 1), h

    return cell, m.zeros(sizes.batch, 2 * sizes.hidden)


@_spelling
def stacked_state(m: Maker, sizes: Sizes) -> Any:
    gates = _linears(m, sizes)

    def cell(state: Any, x: Any) -> Any:
        state = torch.stack(_update(gates(x, state[0]).chunk(4, -1), state[1]))
        return state, state[0]

    return cell, m.zeros(2, sizes.batch, sizes.hidden)


@_spelling
def cell_module(m: Maker, sizes: Sizes) -> Any:
    lstm = m.module(nn.LSTMCell(sizes.inputs, sizes.hidden))

    def cell(state: Any, x: Any) -> Any:
        state = lstm(x, state)
        return state, state[0]

    return cell, (m.zeros(sizes.batch, sizes.hidden), m.zeros(sizes.batch, sizes.hidden))


@_spelling
def module_on_one_step(m: Maker, sizes: Sizes) -> Any:
    lstm = m.module(nn.LSTM(sizes.inputs, sizes.hidden))

    def cell(state: Any, x: Any) -> Any:
        y, state = lstm(x[None], state)
        return state, y[0]

    return cell, (m.zeros(1, sizes.batch, sizes.hidden), m.zeros(1, sizes.batch, sizes.hidden))
