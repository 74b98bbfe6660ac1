"""Loops without large shared weights: neurons, filters, bucket models, CRFs and selective scans."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .parts import Loop, Maker, leaf, spike


def _crf_parts(m: Maker, real: bool) -> Any:
    T, B, K = (128, 32, 37) if real else (9, 4, 5)
    mask = (torch.arange(T)[:, None] < torch.randint(T // 2, T + 1, (B,))).to(m.device)
    return m.randn(K, K, scale=0.3), m.randn(B, K), m.randn(T, B, K), mask


def gae(m: Maker, real: bool) -> Loop:
    """Advantages, from the last step to the first, so xs is flipped."""
    T, B = (2048, 64) if real else (20, 4)
    gamma, lam = 0.99, 0.95

    def cell(carry: Any, x: Any) -> Any:
        adv, next_value = carry
        reward, value, done = x
        alive = 1.0 - done.float()
        delta = reward + gamma * next_value * alive - value
        adv = delta + gamma * lam * alive * adv
        return (adv, value), adv

    xs = (m.randn(T, B), m.randn(T, B), m.rand(T, B) < 0.05)
    return cell, (m.zeros(B), m.randn(B)), tuple(x.flip(0) for x in xs), []


def hbv(m: Maker, real: bool) -> Loop:
    """Snow, soil and two groundwater buckets; basins x 16 components, each with learned parameters."""
    T, B, N = (730, 2048, 16) if real else (20, 6, 2)
    ranges = dict(
        tt=(-2, 2),
        melt=(1, 6),
        refreeze=(0.01, 0.1),
        hold=(0.01, 0.2),
        fc=(100, 600),
        beta=(1, 4),
        lp=(0.3, 1),
        perc=(0.5, 5),
        uzl=(1, 60),
        k0=(0.05, 0.5),
        k1=(0.02, 0.3),
        k2=(0.002, 0.1),
    )
    p = {k: m.param(m.rand(B, N, lo=lo, hi=hi)) for k, (lo, hi) in ranges.items()}

    def cell(state: Any, forcing: Any) -> Any:
        snow, water, soil, upper, lower = state
        rain, temp, pet = forcing[:, 0:1], forcing[:, 1:2], forcing[:, 2:3]
        warm = (temp >= p["tt"]).float()
        snow = snow + rain * (1 - warm)
        melt = torch.min(torch.clamp(p["melt"] * (temp - p["tt"]), min=0.0), snow)
        snow, water = snow - melt, water + melt
        frozen = torch.min(torch.clamp(p["refreeze"] * p["melt"] * (p["tt"] - temp), min=0.0), water)
        snow, water = snow + frozen, water - frozen
        drip = torch.clamp(water - p["hold"] * snow, min=0.0)
        water = water - drip
        inflow = rain * warm + drip
        recharge = inflow * torch.clamp((soil / p["fc"]) ** p["beta"], 0.0, 1.0)
        soil = soil + inflow - recharge
        spill = torch.clamp(soil - p["fc"], min=0.0)
        soil = soil - spill
        evap = torch.min(soil, pet * torch.clamp(soil / (p["lp"] * p["fc"]), 0.0, 1.0))
        soil = torch.clamp(soil - evap, min=1e-5)
        upper = upper + recharge + spill
        down = torch.min(upper, p["perc"])
        upper = upper - down
        q0 = p["k0"] * torch.clamp(upper - p["uzl"], min=0.0)
        q1 = p["k1"] * (upper - q0)
        q2 = p["k2"] * (lower + down)
        return (snow, water, soil, upper - q0 - q1, lower + down - q2), (q0 + q1 + q2).mean(-1)

    forcing = torch.stack(
        [m.rand(T, B, hi=20) * (m.rand(T, B) < 0.4), 3 + m.randn(T, B, scale=6), m.rand(T, B, hi=4)], -1
    )
    init = tuple(m.zeros(B, N) + v for v in (0.001, 0.001, 50.0, 0.001, 0.001))
    return cell, init, forcing, m.params


def lif(m: Maker, real: bool) -> Loop:
    """Leaky integrate-and-fire with an arctangent surrogate gradient."""
    T, B, H = (100, 128, 1024) if real else (15, 4, 16)
    beta = m.param(m.rand(H, lo=0.8, hi=0.95))

    def cell(v: Any, current: Any) -> Any:
        v = beta.clamp(0, 1) * v + current
        s = spike(v - 1.0)
        return v - s.detach(), s

    return cell, m.zeros(B, H), leaf(0.2 + m.randn(T, B, H, scale=0.5)), m.params


def ltc(m: Maker, real: bool) -> Loop:
    """Liquid time constants: a sigmoid on every synapse, six semi-implicit Euler steps."""
    T, B, X, H = (128, 64, 16, 64) if real else (6, 4, 3, 8)

    def synapses(n: Any) -> Any:
        return (
            m.param(m.rand(n, H, lo=0.01)),
            m.param(m.rand(n, H, lo=0.3, hi=0.8)),
            m.param(m.rand(n, H, lo=3, hi=8)),
            m.param(m.randn(n, H).sign()),
        )

    sensory, inner = synapses(X), synapses(H)
    gleak, vleak, cm = (
        m.param(m.rand(H, lo=0.01)),
        m.param(m.rand(H, lo=-0.2, hi=0.2)),
        m.param(m.rand(H, lo=0.4, hi=0.6)),
    )

    def currents(pre: Any, w: Any, mu: Any, sigma: Any, reversal: Any) -> Any:
        g = F.softplus(w) * torch.sigmoid(sigma * (pre.unsqueeze(-1) - mu))
        return (g * reversal).sum(1), g.sum(1)

    def cell(v: Any, x: Any) -> Any:
        num_s, den_s = currents(x, *sensory)
        c, leak = F.softplus(cm) * 6, F.softplus(gleak)
        for _ in range(6):
            num, den = currents(v, *inner)
            v = (c * v + leak * vleak + num + num_s) / (c + leak + den + den_s + 1e-8)
        return v, v

    return cell, m.zeros(B, H), m.randn(T, B, X), m.params


def mamba1(m: Maker, real: bool) -> Loop:
    T, B, D, N = (1024, 8, 1536, 16) if real else (10, 3, 12, 4)
    A_log, skip = m.param(torch.arange(1.0, N + 1).log().repeat(D, 1)), m.param(torch.ones(D))

    def cell(h: Any, x: Any) -> Any:
        u, dt, b, c = x
        dt = F.softplus(dt)
        h = torch.exp(torch.einsum("bd,dn->bdn", dt, -A_log.exp())) * h + torch.einsum(
            "bd,bn,bd->bdn", dt, b, u
        )
        return h, torch.einsum("bdn,bn->bd", h, c) + skip * u

    xs = tuple(map(leaf, (m.randn(T, B, D), m.randn(T, B, D) - 3, m.randn(T, B, N), m.randn(T, B, N))))
    return cell, m.zeros(B, D, N), xs, m.params


def rg_lru(m: Maker, real: bool) -> Loop:
    T, B, D = (1024, 8, 2560) if real else (10, 3, 16)
    lam = m.param(m.rand(D, lo=-6, hi=-3))

    def cell(h: Any, inp: Any) -> Any:
        x, gate_a, gate_x, reset = inp
        log_a = -8.0 * torch.sigmoid(gate_a) * F.softplus(lam)
        scale = torch.where(reset[:, None], 1.0, torch.sqrt(1 - torch.exp(2 * log_a)))
        h = torch.exp(log_a) * ~reset[:, None] * h + scale * torch.sigmoid(gate_x) * x
        return h, h

    return cell, m.zeros(B, D), (*(leaf(m.randn(T, B, D)) for _ in range(3)), m.rand(T, B) < 0.05), m.params


def crf_forward(m: Maker, real: bool) -> Loop:
    trans, start, emissions, mask = _crf_parts(m, real)
    trans = m.param(trans)

    def cell(alpha: Any, x: Any) -> Any:
        emit, valid = x
        new = torch.logsumexp(alpha.unsqueeze(2) + trans + emit.unsqueeze(1), dim=1)
        alpha = torch.where(valid.unsqueeze(1), new, alpha)
        return alpha, alpha

    return cell, leaf(start), (leaf(emissions), mask), m.params


def viterbi(m: Maker, real: bool) -> Loop:
    trans, start, emissions, mask = _crf_parts(m, real)

    def cell(score: Any, x: Any) -> Any:
        emit, valid = x
        best, back = (score.unsqueeze(2) + trans).max(dim=1)
        return torch.where(valid.unsqueeze(1), best + emit, score), back

    return cell, start, (emissions, mask), []


def kalman(m: Maker, real: bool) -> Loop:
    T, B, S, Z = (300, 256, 6, 2) if real else (8, 3, 4, 2)
    eye = torch.eye(S, device=m.device)
    A, C = m.param(0.9 * eye + m.randn(S, S, scale=0.02)), m.param(m.randn(Z, S, scale=0.5))
    log_q, log_r = m.param(torch.full((S,), -2.0)), m.param(torch.zeros(Z))

    def cell(state: Any, z: Any) -> Any:
        mean, P = state
        mean, P = mean @ A.T, A @ P @ A.T + torch.diag(log_q.exp())
        innovation = C @ P @ C.T + torch.diag(log_r.exp())
        gain = torch.linalg.solve(innovation, C @ P).mT
        mean = mean + (gain @ (z - mean @ C.T).unsqueeze(-1)).squeeze(-1)
        J = eye - gain @ C
        P = J @ P @ J.mT + gain @ torch.diag(log_r.exp()) @ gain.mT
        return (mean, P), mean

    return cell, (m.zeros(B, S), eye.expand(B, S, S)), m.randn(T, B, Z), m.params


def biquad(m: Maker, real: bool) -> Loop:
    """Transposed direct form II, with a filter for each row, as a network would predict them."""
    T, B = (2048, 32) if real else (30, 4)
    radius, angle = m.rand(B, lo=0.5, hi=0.95), m.rand(B, lo=0.2, hi=3.0)
    a, b = m.param(torch.stack([-2 * radius * angle.cos(), radius**2], 1)), m.param(m.randn(B, 3, scale=0.3))

    def cell(state: Any, x: Any) -> Any:
        s1, s2 = state
        y = b[:, 0] * x + s1
        return (b[:, 1] * x - a[:, 0] * y + s2, b[:, 2] * x - a[:, 1] * y), y

    return cell, (m.zeros(B), m.zeros(B)), leaf(m.randn(T, B)), m.params


def allpole(m: Maker, real: bool) -> Loop:
    """Linear-prediction synthesis, with coefficients that change at every sample."""
    T, B, P = (4096, 32, 22) if real else (30, 4, 6)

    def cell(past: Any, x: Any) -> Any:
        excitation, a = x
        y = excitation - (a * past).sum(-1)
        return torch.cat([y[:, None], past[:, :-1]], 1), y

    return cell, m.zeros(B, P), (leaf(m.randn(T, B)), leaf(m.rand(T, B, P, lo=-0.9 / P, hi=0.9 / P))), []


def pendulum(m: Maker, real: bool) -> Loop:
    """Backpropagation through a simulator with a policy in the loop."""
    T, B, H = (200, 1024, 64) if real else (10, 4, 8)
    policy = m.module(nn.Sequential(nn.Linear(3, H), nn.Tanh(), nn.Linear(H, 1)))

    def cell(state: Any, push: Any) -> Any:
        angle, speed = state
        torque = policy(torch.stack([angle.cos(), angle.sin(), speed], -1)).squeeze(-1)
        speed = speed + 0.02 * (-9.8 * angle.sin() - 0.5 * speed + torque + push)
        angle = angle + 0.02 * speed
        return (angle, speed), angle**2 + 0.1 * speed**2

    return cell, (m.randn(B, scale=0.5), m.zeros(B)), m.randn(T, B), m.params


LOOPS = [gae, hbv, lif, ltc, mamba1, rg_lru, crf_forward, viterbi, kalman, biquad, allpole, pendulum]
