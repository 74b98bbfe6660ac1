"""Rules for a matrix of state, in many spellings. Each is a cell with the inputs that it takes."""

import torch
import torch.nn.functional as F


def read(q, S):
    return torch.einsum("bhk,bhkv->bhv", q.float(), S)


def outer(k, v):
    return k.float()[..., None] * v.float()[..., None, :]


class Inputs:
    """Sequences that lie as [batch, length, heads, ...]."""

    def __init__(self, rows, steps, heads, keys, values, dtype=torch.bfloat16, device="cpu"):
        self.shape, self.keys, self.values = (rows, steps, heads), keys, values
        self.dtype, self.device = dtype, device
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *tail):
        return torch.randn(*self.shape, *tail, generator=self._generator)

    def unit(self, *tail):
        return F.normalize(self.normal(*tail, self.keys), dim=-1)

    def qkv(self):
        return self.unit(), self.unit(), self.normal(self.values)

    def log_decay(self, *tail):
        return F.logsigmoid(self.normal(*tail)) / 8

    def strength(self, *tail):
        return self.normal(*tail).sigmoid()

    def state(self, *tail):
        rows, _, heads = self.shape
        state = torch.randn(rows, heads, *(tail or (self.keys, self.values)), generator=self._generator)
        return (0.2 * state).to(self.device).requires_grad_()

    def sequences(self, *xs):
        cast = [x.to(self.device, self.dtype if x.is_floating_point() else x.dtype) for x in xs]
        return tuple(x.requires_grad_(x.is_floating_point()) for x in cast)


def delta_step(S, q, k, v, beta):
    S = S + outer(k, beta[..., None] * (v.float() - read(k, S)))
    return S, read(q, S).to(v.dtype)


def gated_delta_cell(S, x):
    *rest, g = x
    return delta_step(S * g.float().exp()[..., None, None], *rest)


def gated_delta(m):
    return gated_delta_cell, m.state(), m.sequences(*m.qkv(), m.strength(), m.log_decay())


def per_key_delta_cell(S, x):
    *rest, g = x
    return delta_step(S * g.float().exp()[..., None], *rest)


def per_key_delta(m):
    return per_key_delta_cell, m.state(), m.sequences(*m.qkv(), m.strength(), m.log_decay(m.keys))


def linear_attention(m):
    def cell(S, x):
        q, k, v = x
        S = S + outer(F.elu(k.float()) / 4, v)
        return S, read(q, S) * m.keys**-0.5

    return cell, m.state(), m.sequences(*m.qkv())


def per_key_decay(m):
    def cell(S, x):
        q, k, v, g = x
        S = S * g.float().exp()[..., None] + outer(k, v)
        return S, read(q, S).to(v.dtype)

    return cell, m.state(), m.sequences(*m.qkv(), m.log_decay(m.keys))


def multiplied_and_summed(m):
    """With nothing that autocast knows as a product."""

    def cell(S, x):
        q, k, v, beta = (it.float() for it in x)
        S = S + k[..., None] * (beta[..., None] * (v - (S * k[..., None]).sum(-2)))[..., None, :]
        return S, (S * q[..., None]).sum(-2)

    return cell, m.state(), m.sequences(*m.qkv(), m.strength())


def masked_writes(m):
    def cell(S, x):
        q, k, v, g, is_valid = x
        S = S * g.float().exp()[..., None, None] + torch.where(is_valid[:, None, None, None], outer(k, v), 0)
        return S, read(q, S)

    return cell, m.state(), m.sequences(*m.qkv(), m.log_decay(), m.normal()[..., 0] < 1)


def low_rank_transposed(m):
    """As RWKV-7's authors write it, with a matrix of keys by keys and a decay that is a factor."""

    def cell(S, x):
        r, k, v, w, z, rate = (it.float() for it in x)
        removal = (-z)[..., None] @ (z * rate)[..., None, :]
        S = S * w[..., None, :] + S @ removal + v[..., None] @ k[..., None, :]
        return S, (S @ r[..., None]).flatten(1)

    xs = m.sequences(*m.qkv(), m.log_decay(m.keys).exp(), m.unit(), m.strength(m.keys))
    return cell, m.state(m.values, m.keys), xs


def norms_and_gates(m):
    def cell(S, x):
        q, k, v, beta, g, gate = (it.float() for it in x)
        q, k = F.normalize(q, dim=-1), k * torch.rsqrt((k * k).sum(-1, keepdim=True) + 1e-6)
        S, o = delta_step(S * torch.exp(-F.softplus(g - 3))[..., None, None], q, k, v, beta.sigmoid())
        return S, (o * torch.rsqrt((o * o).mean(-1, keepdim=True) + 1e-6) * F.silu(gate)).to(m.dtype)

    q, k, v = m.qkv()
    return cell, m.state(), m.sequences(3 * q, 2 * k, v, m.normal(), m.normal(), m.normal(m.values))


def stabilised(m):
    """With a normaliser and a stabiliser, as in an mLSTM."""

    def cell(state, x):
        S, n, largest = state
        q, k, v, i, f = (it.float() for it in x)
        f = F.logsigmoid(f) + largest
        largest = torch.max(f, i)
        f, i = torch.exp(f - largest)[..., None], torch.exp(i - largest)[..., None]
        S, n = f[..., None] * S + i[..., None] * outer(k, v), f * n + i * k
        return (S, n, largest), read(q, S) / ((q * n).sum(-1, keepdim=True).abs() + 1)

    init = m.state(), m.state(m.keys), m.state(1).detach().squeeze(-1)
    return cell, init, m.sequences(*m.qkv(), m.normal(), 3 + m.normal())


def normaliser_column(m):
    def cell(S, x):
        q, k, v = x
        S = 0.9 * S + outer(k.abs(), torch.cat([v, torch.ones_like(v[..., :1])], -1))
        o = read(q.abs(), S)
        return S, o[..., :-1] / (o[..., -1:].abs() + 1)

    return cell, m.state(m.keys, m.values + 1), m.sequences(*m.qkv())


def shared_keys(m):
    """As in Mamba-2."""
    # With one rate far below the others, their gradient would be nearly a single sum, which may cancel.
    rate = torch.linspace(0.5, 1, m.shape[2], device=m.device).requires_grad_()

    def cell(S, x):
        c, b, u, dt = (it.float() for it in x)
        dt = F.softplus(dt - 2)
        S = S * torch.exp(-dt * rate)[..., None, None] + (dt[..., None] * u)[..., None] * b[:, None, None, :]
        return S, torch.einsum("bhpn,bn->bhp", S, c) + u

    q, k, v = m.qkv()
    return (
        cell,
        m.state(m.values, m.keys),
        m.sequences(q[:, :, 0].contiguous(), k[:, :, 0].contiguous(), v, m.normal()),
        rate,
    )


def read_first_with_bonus(m):
    """As in RWKV-6."""
    bonus = m.unit()[0, 0].to(m.device).requires_grad_()

    def cell(S, x):
        r, k, v, w = x
        written = outer(k, v)
        return S * w.float().exp()[..., None] + written, read(r, S + bonus[..., None] * written)

    return cell, m.state(), m.sequences(*m.qkv(), m.log_decay(m.keys)), bonus


def sub_steps(m):
    """As in DeltaProduct."""

    def cell(S, x):
        q, k, v, beta, g = x
        S = S * g.float().exp()[..., None, None]
        for at in range(2):
            S, o = delta_step(S, q, k[:, :, at], v[:, :, at], 2 * beta[:, :, at].float())
        return S, o

    return (
        cell,
        m.state(),
        m.sequences(m.unit(), m.unit(2), m.normal(2, m.values), m.strength(2), m.log_decay()),
    )


def erases_then_decays(m):
    """Its strengths of erasing and of writing differ, and it leaks by subtraction."""

    def cell(S, x):
        q, k, v, erasing, writing, leak = x
        S = S - erasing.float()[..., None, None] * outer(k, read(k, S))
        S = S - leak.float()[..., None, None] * S + outer(k, writing[..., None] * v.float())
        return S, read(q, S)

    return cell, m.state(), m.sequences(*m.qkv(), m.strength(), m.strength(), m.strength() / 8)


def packed_sequences(m):
    def cell(S, x):
        *rest, is_first = x
        return gated_delta_cell(torch.where(is_first[:, None, None, None], 0, S), rest)

    return cell, m.state(), m.sequences(*m.qkv(), m.strength(), m.log_decay(), m.normal()[..., 0] > 1.5)


def two_states(m):
    def cell(state, x):
        q, k, v, beta, g = x
        fast, o = delta_step(state[0], q, k, v, beta)
        slow = state[1] * g.float().exp()[..., None, None] + outer(k, o)
        return (fast, slow), read(q, slow)

    return cell, (m.state(), m.state()), m.sequences(*m.qkv(), m.strength(), m.log_decay())


def signed_factors(m, *tail):
    """Decays of which some are exactly 0, and some negative."""
    kinds = m.normal(*tail)
    return m.log_decay(*tail).exp() * torch.where(kinds > 1.6, 0, torch.where(kinds < -1, -1, 1))


def signed_decay(m):
    def cell(S, x):
        *rest, factor = x
        return delta_step(S * factor.float()[..., None, None], *rest)

    return cell, m.state(), m.sequences(*m.qkv(), m.strength(), signed_factors(m))


def signed_decay_per_key(m):
    def cell(S, x):
        q, k, v, factor = x
        S = S * factor.float()[..., None] + outer(k, v)
        return S, read(q, S)

    return cell, m.state(), m.sequences(*m.qkv(), signed_factors(m, m.keys))


def nearly_equal_keys(m):
    """With strengths near 1 and no decay, this breaks inverses that are sums of powers."""
    q, k, v = m.qkv()
    k = F.normalize(k[:, :1] + 0.2 * k, dim=-1)
    return lambda S, x: delta_step(S, *x), m.state(), m.sequences(q, k, v, 1 - m.strength() / 64)


def strong_decay(m):
    """Over a chunk, the decays of some keys pass the range of f32."""
    g = m.log_decay(m.keys) * torch.logspace(0, 3, m.keys)
    return per_key_delta_cell, m.state(), m.sequences(*m.qkv(), m.strength(), g)


def slow_decay(m):
    """The same at every step, so that all pieces of a long sequence round it the same way."""

    def cell(S, x):
        q, k, v = x
        S = S * 0.9998 + outer(k, v)
        return S, read(q, S)

    return cell, m.state(), m.sequences(*m.qkv())


def infinite_decay(m):
    g = torch.where(m.normal() > 1.3, -torch.inf, 40 * m.log_decay())
    return gated_delta_cell, m.state(), m.sequences(*m.qkv(), m.strength(), g)


RULES = [
    gated_delta,
    per_key_delta,
    linear_attention,
    per_key_decay,
    multiplied_and_summed,
    masked_writes,
    low_rank_transposed,
    norms_and_gates,
    stabilised,
    normaliser_column,
    shared_keys,
    read_first_with_bonus,
    sub_steps,
    erases_then_decays,
    packed_sequences,
    two_states,
    signed_decay,
    signed_decay_per_key,
    nearly_equal_keys,
    strong_decay,
    infinite_decay,
]
