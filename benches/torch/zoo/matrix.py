"""Loops with a matrix of state for each head."""

from typing import Any

import torch
import torch.nn.functional as F

from .parts import Loop, Maker, leaf


def _heads(real: bool, big: Any = (512, 8, 8, 64)) -> Any:
    return big if real else (10, 3, 2, 8)


def _qkv(m: Maker, T: Any, B: Any, N: Any, D: Any) -> Any:
    return (
        leaf(m.randn(T, B, N, D, scale=D**-0.5)),
        leaf(F.normalize(m.randn(T, B, N, D), dim=-1)),
        leaf(m.randn(T, B, N, D)),
    )


def mlstm(m: Maker, real: bool) -> Loop:
    T, B, N, D = _heads(real, (512, 8, 4, 128))

    def cell(state: Any, x: Any) -> Any:
        C, n, stab = state
        q, k, v, i, f = x
        logf = F.logsigmoid(f) + stab
        stab = torch.max(logf, i)
        f, i = torch.exp(logf - stab)[..., None], torch.exp(i - stab)[..., None]
        C = f[..., None] * C + i[..., None] * (k.unsqueeze(-1) @ v.unsqueeze(-2))
        n = f * n + i * k
        denominator = torch.maximum((q * n).sum(-1).abs(), torch.exp(-stab))
        return (C, n, stab), (q.unsqueeze(-2) @ C).squeeze(-2) / (denominator[..., None] + 1e-6)

    xs = (*_qkv(m, T, B, N, D), leaf(m.randn(T, B, N)), leaf(3 + m.randn(T, B, N)))
    return cell, (m.zeros(B, N, D, D), m.zeros(B, N, D), m.zeros(B, N)), xs, []


def deltanet(m: Maker, real: bool) -> Loop:
    T, B, N, D = _heads(real, (1024, 4, 8, 128))

    def cell(S: Any, x: Any) -> Any:
        q, k, v, beta = x
        error = v - torch.einsum("bhk,bhkv->bhv", k, S)
        S = S + torch.einsum("bhk,bhv->bhkv", k, beta[..., None] * error)
        return S, torch.einsum("bhk,bhkv->bhv", q, S)

    return cell, m.zeros(B, N, D, D), (*_qkv(m, T, B, N, D), leaf(m.rand(T, B, N))), []


def gated_deltanet(m: Maker, real: bool) -> Loop:
    T, B, N, D = _heads(real, (1024, 4, 8, 128))

    def cell(S: Any, x: Any) -> Any:
        q, k, v, beta, g = x
        S = S * g.exp()[..., None, None]
        delta = (v - (S * k[..., None]).sum(-2)) * beta[..., None]
        S = S + k[..., None] * delta[..., None, :]
        return S, (S * q[..., None]).sum(-2)

    xs = (*_qkv(m, T, B, N, D), leaf(m.rand(T, B, N)), leaf(-m.rand(T, B, N, hi=0.2)))
    return cell, m.zeros(B, N, D, D), xs, []


def rwkv7(m: Maker, real: bool) -> Loop:
    T, B, N, D = _heads(real, (1024, 8, 12, 64))

    def cell(S: Any, x: Any) -> Any:
        r, k, v, w, kk, a = x
        removal = (-kk).view(B, N, D, 1) @ (kk * a).view(B, N, 1, D)
        S = S * w.view(B, N, 1, D) + S @ removal + v.view(B, N, D, 1) @ k.view(B, N, 1, D)
        return S, (S @ r.view(B, N, D, 1)).view(B, N * D)

    xs = (
        *_qkv(m, T, B, N, D),
        leaf(m.rand(T, B, N, D, lo=0.6)),
        leaf(F.normalize(m.randn(T, B, N, D), dim=-1)),
        leaf(m.rand(T, B, N, D)),
    )
    return cell, m.zeros(B, N, D, D), xs, []


def gla(m: Maker, real: bool) -> Loop:
    T, B, N, D = _heads(real, (1024, 8, 4, 128))

    def cell(S: Any, x: Any) -> Any:
        q, k, v, g = x
        S = S * g.exp().unsqueeze(-1) + k.unsqueeze(-1) * v.unsqueeze(-2)
        return S, (q.unsqueeze(-1) * S).sum(-2)

    return cell, m.zeros(B, N, D, D), (*_qkv(m, T, B, N, D), leaf(F.logsigmoid(m.randn(T, B, N, D)) / 16)), []


def mamba2(m: Maker, real: bool) -> Loop:
    T, B, H, P, N = (512, 4, 24, 64, 128) if real else (10, 3, 2, 6, 4)
    A_log, dt_bias, skip = (
        m.param(m.rand(H, lo=1, hi=16).log()),
        m.param(torch.full((H,), -3.0)),
        m.param(torch.ones(H)),
    )

    def cell(h: Any, x: Any) -> Any:
        u, dt, b, c = x
        dt = F.softplus(dt + dt_bias)
        h = (
            h * torch.exp(-dt * A_log.exp())[:, :, None, None]
            + (dt[..., None] * u)[..., None] * b[:, None, None, :]
        )
        return h, torch.einsum("bhpn,bn->bhp", h, c) + skip[:, None] * u

    xs = tuple(map(leaf, (m.randn(T, B, H, P), m.randn(T, B, H), m.randn(T, B, N), m.randn(T, B, N))))
    return cell, m.zeros(B, H, P, N), xs, m.params


def matrix_rnn(m: Maker, real: bool) -> Loop:
    """A state that is not linear: each head's is multiplied by that head's weights, and then squashed."""
    T, B, N, D = _heads(real, (512, 8, 16, 64))
    w = m.weight(N, D, D, gain=0.9)

    def cell(S: Any, x: Any) -> Any:
        q, k, v, f = x
        f = torch.sigmoid(f)[..., None, None]
        S = f * S + (1 - f) * torch.tanh(S @ w + k.unsqueeze(-1) * v.unsqueeze(-2))
        return S, (q.unsqueeze(-2) @ S).squeeze(-2)

    return cell, m.zeros(B, N, D, D), (*_qkv(m, T, B, N, D), leaf(m.randn(T, B, N))), m.params


def ttt(m: Maker, real: bool) -> Loop:
    """Test-time training: each step trains a linear model under a layer norm on 16 tokens."""
    T, B, N, D = _heads(real, (128, 8, 16, 64))
    C = 16 if real else 4
    gain, bias = m.param(torch.ones(N, 1, D)), m.param(torch.zeros(N, 1, D))

    def cell(W: Any, x: Any) -> Any:
        q, k, v, rate = x
        z = k @ W
        spread = (z.var(-1, keepdim=True, unbiased=False) + 1e-2).sqrt()
        normed = (z - z.mean(-1, keepdim=True)) / spread
        d = (gain * normed + bias - (v - k)) * gain
        d = (d - d.mean(-1, keepdim=True) - normed * (d * normed).mean(-1, keepdim=True)) / spread
        W = W - (rate * k).mT @ d
        return W, q @ W

    qkv = [leaf(m.randn(T, B, N, C, D, scale=D**-0.5)) for _ in range(3)]
    xs = (*qkv, leaf(m.rand(T, B, N, C, 1, hi=0.002)))
    return cell, leaf(m.randn(B, N, D, D, scale=0.5 * D**-0.5)), xs, m.params


LOOPS = [mlstm, deltanet, gated_deltanet, rwkv7, gla, mamba2]
NONLINEAR = [matrix_rnn, ttt]
