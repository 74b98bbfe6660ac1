"""Loops with several large products, and attention, sampling or convolution between them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .parts import Loop, Maker, leaf


def _memory(m: Maker, B: Any, L: Any, E: Any) -> Any:
    lengths = torch.randint(L // 2, L + 1, (B,))
    return m.param(m.randn(B, L, E)), (torch.arange(L) >= lengths[:, None]).to(m.device)


def _decoder(m: Maker, real: bool) -> Any:
    T, B, V, E, H = (256, 64, 256, 128, 512) if real else (8, 3, 11, 6, 12)
    embed, rnn, head = (
        nn.Embedding(V, E).to(m.device),
        nn.GRUCell(E, H).to(m.device),
        nn.Linear(H, V).to(m.device),
    )
    for part in (embed, rnn, head):
        part.requires_grad_(False)
    return T, B, V, H, embed, rnn, head


def rssm(m: Maker, real: bool) -> Loop:
    """Dreamer's observe step."""
    T, B, D, S, K, A, E = (64, 16, 512, 32, 32, 6, 1024) if real else (8, 3, 16, 4, 5, 3, 12)

    def mlp(i: Any, o: Any) -> Any:
        return m.module(
            nn.Sequential(
                nn.Linear(i, D, bias=False), nn.LayerNorm(D), nn.SiLU(), *([nn.Linear(D, o)] if o else [])
            )
        )

    inp, prior_net, post_net = mlp(S * K + A, 0), mlp(D, S * K), mlp(D + E, S * K)
    gru = m.module(nn.Sequential(nn.Linear(2 * D, 3 * D, bias=False), nn.LayerNorm(3 * D)))

    def cell(state: Any, x: Any) -> Any:
        deter, stoch = state
        action, embed, first, gumbel = x
        keep = 1.0 - first[:, None]
        deter, stoch, action = deter * keep, stoch * keep[..., None], action * keep
        hidden = inp(torch.cat([stoch.flatten(1), action], -1))
        reset, cand, update = gru(torch.cat([hidden, deter], -1)).chunk(3, -1)
        update = torch.sigmoid(update - 1)
        deter = update * torch.tanh(torch.sigmoid(reset) * cand) + (1 - update) * deter
        prior = prior_net(deter).reshape(-1, S, K)
        post = post_net(torch.cat([deter, embed], -1)).reshape(-1, S, K)
        probs = 0.99 * post.softmax(-1) + 0.01 / K
        stoch = F.one_hot((probs.log() + gumbel).argmax(-1), K).float() + probs - probs.detach()
        return (deter, stoch), (deter, stoch, prior, post)

    gumbel = -(-m.rand(T, B, S, K, lo=1e-6, hi=1 - 1e-6).log()).log()
    xs = (m.randn(T, B, A), leaf(m.randn(T, B, E)), (m.rand(T, B) < 0.05).float(), gumbel)
    return cell, (m.zeros(B, D), m.zeros(B, S, K)), xs, m.params


def mc_lstm(m: Maker, real: bool) -> Loop:
    """Mass-conserving LSTM; each row's state is scaled by its own L1 norm."""
    T, B, A, H = (365, 256, 31, 64) if real else (10, 4, 5, 8)
    n = 1 + A + H
    to_in, to_out, to_move = (
        m.module(nn.Linear(n, H)),
        m.module(nn.Linear(n, H)),
        m.module(nn.Linear(n, H * H)),
    )

    def cell(c: Any, x: Any) -> Any:
        mass, aux = x
        feats = torch.cat([mass, aux, c / (c.norm(p=1, dim=-1, keepdim=True) + 1e-5)], -1)
        i = F.normalize(torch.sigmoid(to_in(feats)).view(-1, 1, H), p=1, dim=-1)
        r = F.normalize(torch.relu(to_move(feats)).view(-1, H, H), p=1, dim=-1)
        o = torch.sigmoid(to_out(feats))
        total = torch.matmul(mass.unsqueeze(-2), i).squeeze(-2) + torch.matmul(c.unsqueeze(-2), r).squeeze(-2)
        return (1 - o) * total, o * total

    return cell, m.zeros(B, H), (m.rand(T, B, 1), m.randn(T, B, A)), m.params


def on_lstm(m: Maker, real: bool) -> Loop:
    T, B, X, N, C = (70, 20, 400, 115, 10) if real else (8, 3, 6, 4, 3)
    H = N * C
    ih, hh = m.module(nn.Linear(X, 4 * H + 2 * N)), m.module(nn.Linear(H, 4 * H + 2 * N))

    def cell(state: Any, x: Any) -> Any:
        h, c = state
        gates = ih(x) + hh(h)
        master_i, master_f = gates[:, : 2 * N].chunk(2, 1)
        o, g, i, f = gates[:, 2 * N :].view(-1, 4 * N, C).chunk(4, 1)
        master_i = (1 - F.softmax(master_i, -1).cumsum(-1))[:, :, None]
        master_f = F.softmax(master_f, -1).cumsum(-1)[:, :, None]
        both = master_i * master_f
        c = (f.sigmoid() * both + master_f - both) * c + (i.sigmoid() * both + master_i - both) * g.tanh()
        h = (o.sigmoid() * c.tanh()).view(-1, H)
        return (h, c), h

    return cell, (m.zeros(B, H), m.zeros(B, N, C)), m.randn(T, B, X), m.params


def bahdanau(m: Maker, real: bool) -> Loop:
    """A teacher-forced GRU decoder with additive attention over a padded memory."""
    T, B, L, E, H = (50, 80, 50, 1024, 512) if real else (6, 3, 7, 10, 8)
    memory, pad = _memory(m, B, L, E)
    keys = m.param(m.randn(B, L, H))
    query, score, gru = (
        m.module(nn.Linear(H, H)),
        m.module(nn.Linear(H, 1, bias=False)),
        m.module(nn.GRUCell(H + E, H)),
    )

    def cell(h: Any, word: Any) -> Any:
        energy = score(torch.tanh(query(h).unsqueeze(1) + keys)).squeeze(-1)
        weights = F.softmax(energy.masked_fill(pad, float("-inf")), dim=1)
        context = torch.bmm(weights.unsqueeze(1), memory).squeeze(1)
        h = gru(torch.cat([word, context], 1), h)
        return h, (h, weights)

    return cell, m.zeros(B, H), m.randn(T, B, H), m.params


def tacotron(m: Maker, real: bool) -> Loop:
    """Tacotron 2's decoder, with location-sensitive attention."""
    T, B, L, E, H, A, P, C, K = (
        (400, 32, 150, 512, 1024, 128, 256, 32, 31) if real else (6, 3, 9, 10, 12, 8, 6, 4, 3)
    )
    memory, pad = _memory(m, B, L, E)
    keys = m.param(m.randn(B, L, A))
    att_rnn, dec_rnn = m.module(nn.LSTMCell(P + E, H)), m.module(nn.LSTMCell(H + E, H))
    conv = m.module(nn.Conv1d(2, C, K, padding=K // 2, bias=False))
    query, place, score, out = (
        m.module(nn.Linear(i, o, bias=False)) for i, o in ((H, A), (C, A), (A, 1), (H + E, 80))
    )

    def cell(state: Any, frame: Any) -> Any:
        att, dec, weights, total, context = state
        att = att_rnn(torch.cat([frame, context], -1), att)
        location = place(conv(torch.stack([weights, total], 1)).transpose(1, 2))
        energy = score(torch.tanh(query(att[0]).unsqueeze(1) + location + keys)).squeeze(-1)
        weights = F.softmax(energy.masked_fill(pad, float("-inf")), dim=1)
        context = torch.bmm(weights.unsqueeze(1), memory).squeeze(1)
        dec = dec_rnn(torch.cat([att[0], context], -1), dec)
        return (att, dec, weights, total + weights, context), (out(torch.cat([dec[0], context], 1)), weights)

    init = (
        (m.zeros(B, H), m.zeros(B, H)),
        (m.zeros(B, H), m.zeros(B, H)),
        m.zeros(B, L),
        m.zeros(B, L),
        m.zeros(B, E),
    )
    return cell, init, m.randn(T, B, P), m.params


def sample_greedy(m: Maker, real: bool) -> Loop:
    """Generation has no inputs: xs only gives the length."""
    T, B, V, H, embed, rnn, head = _decoder(m, real)

    def cell(state: Any, _: Any) -> Any:
        h, token = state
        h = rnn(embed(token), h)
        token = head(h).argmax(-1)
        return (h, token), token

    return cell, (m.randn(B, H), m.zeros(B, dtype=torch.long)), m.zeros(T, B, 1), []


def sample_multinomial(m: Maker, real: bool) -> Loop:
    T, B, V, H, embed, rnn, head = _decoder(m, real)

    def cell(state: Any, _: Any) -> Any:
        h, token = state
        h = rnn(embed(token), h)
        token = torch.multinomial(F.softmax(head(h) / 0.8, -1), 1).squeeze(1)
        return (h, token), token

    return cell, (m.randn(B, H), m.zeros(B, dtype=torch.long)), m.zeros(T, B, 1), []


def conv_lstm(m: Maker, real: bool) -> Loop:
    T, B, C, H, S = (20, 16, 16, 64, 32) if real else (4, 2, 2, 3, 5)
    conv = m.module(nn.Conv2d(C + H, 4 * H, 3, padding=1))

    def cell(state: Any, frame: Any) -> Any:
        h, c = state
        i, f, o, g = torch.split(conv(torch.cat([frame, h], 1)), H, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return (h, c), h

    return cell, (m.zeros(B, H, S, S), m.zeros(B, H, S, S)), m.randn(T, B, C, S, S), m.params


def dcrnn(m: Maker, real: bool) -> Loop:
    """A GRU whose products are two-hop diffusions both ways along a road graph (dense supports)."""
    T, B, N, X, H = (12, 64, 207, 2, 64) if real else (5, 3, 7, 2, 4)
    adj = (m.rand(N, N) < 0.1).float() + torch.eye(N, device=m.device)
    supports = [a / a.sum(1, keepdim=True) for a in (adj, adj.t())]
    gates, candidate = m.module(nn.Linear(5 * (X + H), 2 * H)), m.module(nn.Linear(5 * (X + H), H))

    def diffuse(x: Any) -> Any:
        terms = [x]
        for a in supports:
            one = torch.einsum("nm,bmc->bnc", a, x)
            terms += [one, 2 * torch.einsum("nm,bmc->bnc", a, one) - x]
        return torch.cat(terms, -1)

    def cell(h: Any, x: Any) -> Any:
        r, u = torch.sigmoid(gates(diffuse(torch.cat([x, h], -1)))).chunk(2, -1)
        h = u * h + (1 - u) * torch.tanh(candidate(diffuse(torch.cat([x, r * h], -1))))
        return h, h

    return cell, m.zeros(B, N, H), m.randn(T, B, N, X), m.params


LOOPS = [rssm, mc_lstm, on_lstm, bahdanau, tacotron, sample_greedy, sample_multinomial, conv_lstm, dcrnn]
