"""Loops with shared weights that fit on chip."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .parts import Loop, Maker, leaf, spike


def _lru_parts(m: Maker, real: bool) -> Any:
    T, B, D, N = (1024, 32, 128, 256) if real else (10, 3, 6, 8)
    nu, theta = (
        m.param((-m.rand(N, lo=0.9, hi=0.999).log()).log()),
        m.param(m.rand(N, lo=0.01, hi=6.28).log()),
    )
    return (
        B,
        N,
        nu,
        theta,
        m.weight(D, N),
        m.weight(D, N),
        m.weight(N, D),
        m.weight(N, D),
        leaf(m.randn(T, B, D)),
    )


def ppo_lstm(m: Maker, real: bool) -> Loop:
    """An nn.LSTM called a step at a time, its state cleared where an episode ended."""
    T, B, X, H = (128, 8, 512, 128) if real else (12, 4, 10, 16)
    lstm = m.module(nn.LSTM(X, H))

    def cell(state: Any, inp: Any) -> Any:
        feat, done = inp
        keep = (1.0 - done).view(1, -1, 1)
        out, state = lstm(feat.unsqueeze(0), (keep * state[0], keep * state[1]))
        return state, out.squeeze(0)

    return (
        cell,
        (m.zeros(1, B, H), m.zeros(1, B, H)),
        (leaf(m.randn(T, B, X)), (m.rand(T, B) < 0.1).float()),
        m.params,
    )


def ea_lstm(m: Maker, real: bool) -> Loop:
    """The input gate depends only on each basin's static attributes."""
    T, B, X, S, H = (365, 256, 5, 27, 256) if real else (12, 4, 5, 7, 16)
    static, gate = m.randn(B, S), m.module(nn.Linear(S, H))
    w_x, w_h, b = m.weight(X, 3 * H), m.weight(H, 3 * H, gain=0.5), m.param(torch.zeros(3 * H))

    def cell(state: Any, x: Any) -> Any:
        h, c = state
        i = torch.sigmoid(gate(static))
        f, o, g = (h @ w_h + x @ w_x + b).chunk(3, 1)
        c = torch.sigmoid(f) * c + i * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return (h, c), h

    return cell, (m.zeros(B, H), m.zeros(B, H)), m.randn(T, B, X), m.params


def alif(m: Maker, real: bool) -> Loop:
    """Recurrent LIF with an adaptive threshold."""
    T, B, X, H = (250, 128, 700, 256) if real else (15, 4, 20, 16)
    w_in, w_rec = m.weight(X, H, gain=8.0), m.weight(H, H, gain=0.3)
    tau_v, tau_a = m.param(m.rand(H, lo=5, hi=20)), m.param(m.rand(H, lo=50, hi=200))
    no_self = 1 - torch.eye(H, device=m.device)

    def cell(state: Any, x: Any) -> Any:
        v, a, s = state
        alpha, rho = torch.exp(-1 / tau_v), torch.exp(-1 / tau_a)
        a = rho * a + (1 - rho) * s
        threshold = 0.3 + 1.8 * a
        v = alpha * v + (1 - alpha) * (x @ w_in + s @ (w_rec * no_self)) - threshold * s.detach()
        s = spike(v - threshold)
        return (v, a, s), s

    return cell, tuple(m.zeros(B, H) for _ in range(3)), (m.rand(T, B, X) < 0.1).float(), m.params


def noisy_rate_rnn(m: Maker, real: bool) -> Loop:
    """Excitatory and inhibitory rate units with private noise."""
    T, B, X, H = (300, 64, 32, 256) if real else (12, 4, 5, 16)
    w_in, w = m.weight(X, H), m.weight(H, H, gain=0.4)
    sign = torch.where(torch.arange(H) < 0.8 * H, 1.0, -4.0).to(m.device)[:, None]

    def cell(v: Any, u: Any) -> Any:
        r = torch.tanh(F.relu(v))
        v = v + 0.2 * (-v + r @ (w.abs() * sign) + u @ w_in) + 0.05 * torch.randn_like(v)
        return v, r

    return cell, m.zeros(B, H), m.randn(T, B, X), m.params


def cfc(m: Maker, real: bool) -> Loop:
    T, B, X, H, U = (256, 128, 32, 128, 128) if real else (10, 4, 5, 16, 12)
    backbone = m.module(nn.Linear(X + H, U))
    f1, f2, ta, tb = (m.module(nn.Linear(U, H)) for _ in range(4))

    def cell(h: Any, inp: Any) -> Any:
        x, dt = inp
        z = 1.7159 * torch.tanh(0.666 * backbone(torch.cat([x, h], 1)))
        mix = torch.sigmoid(ta(z) * dt.unsqueeze(1) + tb(z))
        h = torch.tanh(f1(z)) * (1.0 - mix) + mix * torch.tanh(f2(z))
        return h, h

    return cell, m.zeros(B, H), (m.randn(T, B, X), m.rand(T, B)), m.params


def lem(m: Maker, real: bool) -> Loop:
    T, B, X, H = (784, 128, 1, 128) if real else (12, 4, 3, 16)
    from_x, from_y, from_z = (
        m.module(nn.Linear(X, 4 * H)),
        m.module(nn.Linear(H, 3 * H)),
        m.module(nn.Linear(H, H)),
    )

    def cell(state: Any, x: Any) -> Any:
        y, z = state
        x1, x2, xz, xy = from_x(x).chunk(4, 1)
        y1, y2, yz = from_y(y).chunk(3, 1)
        dt_z, dt_y = 0.2 * torch.sigmoid(x1 + y1), 0.2 * torch.sigmoid(x2 + y2)
        z = (1.0 - dt_z) * z + dt_z * torch.tanh(xz + yz)
        y = (1.0 - dt_y) * y + dt_y * torch.tanh(from_z(z) + xy)
        return (y, z), y

    return cell, (m.zeros(B, H), m.zeros(B, H)), m.randn(T, B, X), m.params


def cornn(m: Maker, real: bool) -> Loop:
    T, B, X, H = (784, 120, 1, 256) if real else (12, 4, 3, 16)
    drive = m.module(nn.Linear(X + 2 * H, H))

    def cell(state: Any, x: Any) -> Any:
        y, z = state
        z = z + 0.042 * (torch.tanh(drive(torch.cat((x, z, y), 1))) - 2.7 * y - 4.7 * z)
        y = y + 0.042 * z
        return (y, z), y

    return cell, (m.zeros(B, H), m.zeros(B, H)), m.randn(T, B, X), m.params


def slstm(m: Maker, real: bool) -> Loop:
    """Exponential gates with a stabiliser, and block-diagonal recurrent weights."""
    T, B, N, D = (512, 16, 4, 192) if real else (10, 3, 2, 8)
    R, b = m.weight(N, D, 4 * D, gain=0.5), m.param(torch.zeros(N, 4 * D))

    def cell(state: Any, wx: Any) -> Any:
        h, c, n, stab = state
        i, f, z, o = (wx + torch.einsum("bnd,nde->bne", h, R) + b).chunk(4, -1)
        logf = F.logsigmoid(f) + stab
        stab = torch.maximum(i, logf)
        i, f = torch.exp(i - stab), torch.exp(logf - stab)
        c, n = f * c + i * torch.tanh(z), f * n + i
        h = torch.sigmoid(o) * c / n
        return (h, c, n, stab), h

    return cell, tuple(m.zeros(B, N, D) for _ in range(4)), leaf(m.randn(T, B, N, 4 * D)), m.params


def lru(m: Maker, real: bool) -> Loop:
    """A diagonal complex recurrence."""
    B, N, nu, theta, b_re, b_im, c_re, c_im, xs = _lru_parts(m, real)

    def cell(h: Any, u: Any) -> Any:
        lam = torch.exp(torch.complex(-nu.exp(), theta.exp()))
        h = lam * h + torch.sqrt(1 - lam.abs() ** 2) * (u.to(torch.cfloat) @ torch.complex(b_re, b_im))
        return h, (h @ torch.complex(c_re, c_im)).real

    return cell, m.zeros(B, N, dtype=torch.cfloat), xs, m.params


def ligru(m: Maker, real: bool) -> Loop:
    """xs is the batch-normalised input projection; one dropout mask serves the whole sequence."""
    T, B, H = (500, 16, 512) if real else (12, 4, 16)
    u, mask = m.module(nn.Linear(H, 2 * H, bias=False)), (m.rand(B, H) > 0.15) / 0.85

    def cell(h: Any, wx: Any) -> Any:
        a, z = (wx + u(h)).chunk(2, 1)
        z = torch.sigmoid(z)
        h = z * h + (1 - z) * F.relu(a) * mask
        return h, h

    return cell, m.zeros(B, H), leaf(m.randn(T, B, 2 * H)), m.params


LOOPS = [ppo_lstm, ea_lstm, alif, noisy_rate_rnn, cfc, lem, cornn, slstm, lru, ligru]
