"""Cells as their authors wrote them, against the plain loop."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import as_real, assert_close, assert_same_function, gradients, leaves, loop, random
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import wavefold
from wavefold import _eager

STEPS, BATCH, WIDTH = 4, 3, 6
CELLS = []


def case(make):
    """`make(new, to)` gives a cell, its init and its xs. `new` makes a tensor, and `to` adopts a module."""
    CELLS.append(make)
    return make


def usual(new):
    return new(BATCH, WIDTH), new(STEPS, BATCH, WIDTH)


def built(make, device):
    sources = []

    def new(*shape):
        sources.append(random(*shape, device=device, scale=0.5))
        return sources[-1]

    def to(module):
        sources.extend(module.to(device).parameters())
        return module

    return *make(new, to), sources


@case
def no_grad_and_data(new, to):
    def cell(h, x):
        with torch.no_grad():
            scale = h.abs().amax(-1, keepdim=True) + 1
        return (h / scale + x * x.data).tanh(), h

    return cell, *usual(new)


@case
def weights_that_are_computed_and_detached(new, to):
    w = new(WIDTH)

    def cell(h, x):
        gain, shifted = w.double().exp().to(x.dtype), torch.ones_like(w).add_(w)
        with torch.no_grad():
            offset = x * gain * shifted
        return torch.max(h * gain.detach(), gain * x) * shifted.detach() + offset, h

    return cell, *usual(new)


@case
def distributions(new, to):
    def cell(h, x):
        prior, posterior = (torch.distributions.Normal(it, F.softplus(it) + 0.1) for it in (h, x))
        choice = torch.distributions.Categorical(logits=h)
        terms = torch.distributions.kl_divergence(posterior, prior), prior.log_prob(x), choice.entropy()
        return (h + x).tanh(), (*terms, choice.log_prob(x.argmax(-1)))

    return cell, *usual(new)


@case
def greedy_decoder(new, to):
    table, head = to(nn.Embedding(9, WIDTH, padding_idx=2)), to(nn.Linear(WIDTH, 9))

    def cell(carry, x):
        h = (carry[0] + table(carry[1]) + x).tanh()
        return (h, head(h).argmax(-1)), head(h)

    h, xs = usual(new)
    return cell, (h, torch.tensor([0, 2, 8], device=h.device)), xs


@case
def complex_rotation(new, to):
    rate, angle = new(WIDTH), new(WIDTH)

    def cell(h, x):
        h = torch.exp(torch.complex(-rate.exp(), angle + x)) * h + x
        return h, (h.real, h.abs(), (h * h.conj()).imag + h.angle())

    return cell, torch.view_as_complex(new(BATCH, WIDTH, 2)), new(STEPS, BATCH, WIDTH)


@case
def convolutions(new, to):
    down, up = to(nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=2)), to(nn.ConvTranspose2d(4, 2, 2, 2))

    def cell(h, x):
        h = up(down(torch.cat([h, x], 1)).tanh())
        return h, F.max_pool2d(h, 2) + F.avg_pool2d(x, 2)

    return cell, new(BATCH, 2, 4, 4), new(STEPS, BATCH, 2, 4, 4)


@case
def attention_with_merged_heads(new, to):
    memory, attention = new(BATCH, 2, 5, 3), to(nn.MultiheadAttention(WIDTH, 2, batch_first=True))

    def cell(h, x):
        read = F.scaled_dot_product_attention(h.view(BATCH, 2, 1, 3), memory, memory).flatten(1)
        both = torch.stack([read, x], 1)
        return attention(both, both, both)[0].mean(1), read

    return cell, *usual(new)


@case
def assignment_to_slices(new, to):
    def cell(h, x):
        shifted = torch.zeros_like(h)
        shifted[:, 1:] = h[:, :-1]
        shifted[:, 0] = x.sum(-1)
        shifted[:, ::2] *= 0.5
        shifted[x > 0.3] = 0.0
        shifted.narrow(1, 0, 3).add_(x[:, 3:])
        return shifted, shifted

    return cell, *usual(new)


@case
def einsum_of_four(new, to):
    w = new(WIDTH, WIDTH, 2)
    return lambda h, x: (torch.einsum("bi,ijk,bj,bl->bl", h, w, x, x).tanh(), h), *usual(new)


def module_on_one_step(kind, new, to):
    module = to(kind(WIDTH, 4, 2))

    def cell(state, x):
        y, state = module(x[None], state)
        return state, y[0]

    state = new(2, BATCH, 4)
    return cell, (state, new(2, BATCH, 4)) if issubclass(kind, nn.LSTM) else state, new(STEPS, BATCH, WIDTH)


@case
def torchs_lstm(new, to):
    return module_on_one_step(nn.LSTM, new, to)


@case
def our_gru(new, to):
    return module_on_one_step(wavefold.nn.GRU, new, to)


@case
def another_scan(new, to):
    w = new(WIDTH, WIDTH)

    def cell(h, x):
        h, inner = wavefold.scan(lambda h, scale: ((h @ w * scale + x).tanh(), h), h, x.t()[:3, :, None])
        return h, inner.sum(0)

    return cell, *usual(new)


@case
def batch_last(new, to):
    w = new(WIDTH, WIDTH)
    return lambda h, x: ((w @ h + x.t()).tanh(), h), new(WIDTH, BATCH), new(STEPS, BATCH, WIDTH)


@case
def batch_merged_with_heads(new, to):
    def cell(state, x):
        key = x.view(BATCH * 2, 3, 1)
        state = 0.9 * state + torch.bmm(key, key.mT)
        return state, torch.bmm(state, key).view(BATCH, WIDTH)

    return cell, new(BATCH * 2, 3, 3), new(STEPS, BATCH, WIDTH)


@case
def batches_end_to_end(new, to):
    shared = to(nn.Linear(WIDTH, WIDTH))
    return lambda h, x: shared(torch.cat([h, x])).tanh().chunk(2), *usual(new)


@case
def counter_and_times(new, to):
    def cell(carry, inputs):
        (h, count), (x, time) = carry, inputs
        return (h + (x - h) / (count + 1) * torch.sin(time), count + 1), (h, count % 3, time * 2)

    h, xs = usual(new)
    return cell, (h, torch.tensor(0, device=h.device)), (xs, new(STEPS))


@case
def no_batch(new, to):
    w = new(WIDTH, WIDTH)
    return lambda h, x: ((w @ h + x).tanh(), h.sum()), new(WIDTH), new(STEPS)


@case
def rows_that_mix(new, to):
    def cell(h, x):
        h = F.batch_norm(h + x, None, None, training=True, eps=0.1) + h.roll(1, 0) / x.abs().sum()
        return h, h @ x.t()

    return cell, *usual(new)


@case
def kalman_filter(new, to):
    noise = new(2, 2)

    def cell(carry, x):
        mean, covariance = carry
        innovation = covariance + noise @ noise.t() + torch.eye(2, device=x.device)
        gain = torch.linalg.solve(innovation, covariance).mT
        mean = mean + (gain @ (x - mean)[..., None])[..., 0]
        covariance = covariance - gain @ covariance
        return (mean, covariance), (torch.logdet(innovation), torch.linalg.inv(innovation))

    mean = new(BATCH, 2)
    return cell, (mean, torch.eye(2, device=mean.device).repeat(BATCH, 1, 1)), new(STEPS, BATCH, 2)


@case
def stack_with_a_pointer(new, to):
    def cell(carry, x):
        stack, top = carry
        top = (top + torch.where(x[:, 0] > 0, 1, -1)) % 5
        rows = torch.arange(BATCH, device=x.device)
        stack = stack.index_put((rows, top), x)
        return (stack, top), stack[rows, top - 1] + stack.sort(1).values[:, 0] + x.cumsum(-1)

    stack = new(BATCH, 5, WIDTH)
    return cell, (stack, torch.zeros(BATCH, dtype=torch.int64, device=stack.device)), new(STEPS, BATCH, WIDTH)


@case
def views_at_a_counter(new, to):
    table = new(9, 9)

    def cell(carry, x):
        h, t = carry[0].clone(), carry[1]
        seen = h[:, t]
        h[:, t][1:] += x[1:, 0]
        h.narrow(1, t, 2).add_(table[t : t + 2, 2 * t : 2 * (t + 1)].sum(0))
        h[..., t - 6 : t - 4] = x[:, :2] * table[t][t + 1 : t + 3]
        return (h, t + 1), (seen, seen * 2)

    h, xs = usual(new)
    return cell, (h, torch.tensor(0, device=h.device)), xs


@case
def scratch_on_self(new, to):
    class Cell(nn.Module):
        def forward(self, h, x):
            self.gate = x.sigmoid()
            return h * self.gate + x, self.gate

    return Cell(), *usual(new)


@case
def a_force_from_autograd(new, to):
    energy = to(nn.Sequential(nn.Linear(WIDTH, 4), nn.Tanh(), nn.Linear(4, 1)))

    def cell(h, x):
        (force,) = torch.autograd.grad(energy(h).sum(), h, create_graph=True)
        return h - 0.1 * force + x, force

    return cell, *usual(new)


@case
def a_carry_that_widens(new, to):
    xs = new(STEPS, BATCH, WIDTH)
    return lambda h, x: (h + x, x), torch.zeros(BATCH, WIDTH, dtype=torch.int64, device=xs.device), xs


@pytest.mark.parametrize("make", CELLS)
def test_a_cell_means_its_loop(make, device):
    cell, init, xs, sources = built(make, device)
    got, wanted = wavefold.scan(cell, init, xs), loop(cell, init, xs)
    assert [it.dtype for it in leaves(got)] == [it.dtype for it in leaves(wanted)]
    assert_same_function(got, sources, wanted)


@pytest.mark.parametrize(
    "make",
    [
        it
        for it in CELLS
        if it not in (scratch_on_self, views_at_a_counter, torchs_lstm, a_force_from_autograd)
    ],
)
def test_it_also_compiles_whole(make):
    """Dynamo breaks its graph at the others, also in a plain loop."""
    cell, init, xs, sources = built(make, "cpu")
    # Dynamo cannot trace the first `kl_divergence` of two types, which finds their formula.
    wanted = loop(cell, init, xs)
    torch.compiler.reset()
    got = torch.compile(lambda: wavefold.scan(cell, init, xs), fullgraph=True, backend="aot_eager")()
    assert_same_function(got, sources, wanted)


def second_derivatives(results, sources):
    loss = sum(as_real(it).sin().sum() for it in leaves(results) if it.requires_grad)
    slopes = torch.autograd.grad(loss, sources, create_graph=True, materialize_grads=True)
    return gradients(list(slopes), sources)


@pytest.mark.parametrize("make", CELLS)
def test_it_has_second_derivatives(make):
    cell, init, xs, sources = built(make, "cpu")
    with sdpa_kernel(SDPBackend.MATH):
        got, wanted = (second_derivatives(run(cell, init, xs), sources) for run in (wavefold.scan, loop))
    assert_close(got, wanted, 2e-4)


@pytest.mark.parametrize(
    "make", [it for it in CELLS if it not in (no_batch, rows_that_mix, views_at_a_counter)]
)
def test_the_batch_is_found(make, monkeypatch):
    attempts, record = [], _eager.record
    monkeypatch.setattr(_eager, "record", lambda *it: attempts.append(record(*it)) or attempts[-1])
    monkeypatch.setattr(_eager, "traced", lambda cells, key, record, _: record()[:2])
    wavefold.scan(*built(make, "cpu")[:3])
    assert attempts[0].result.compiled.rows == BATCH


def test_batch_normalisation_keeps_its_statistics(device):
    ours, theirs = (nn.BatchNorm1d(WIDTH).to(device) for _ in range(2))
    xs = random(STEPS, BATCH, WIDTH, device=device)
    for _ in range(3):
        got = wavefold.scan(lambda h, x: (ours(h + x).tanh(), h), xs[0], xs)
        wanted = loop(lambda h, x: (theirs(h + x).tanh(), h), xs[0], xs)
        assert_close((got, ours.state_dict()), (wanted, theirs.state_dict()), 1e-4)
    assert ours.num_batches_tracked == 3 * STEPS


def of_each_step(function, xs):
    return wavefold.scan(lambda _, x: (None, function(x)), None, xs)[1]


@pytest.mark.parametrize("extreme", [torch.min, torch.max])
def test_a_tie_shares_its_gradient(extreme, device):
    h, xs = (torch.ones(shape, device=device, requires_grad=True) for shape in [(2, 4), (1, 2, 4)])
    wavefold.scan(lambda h, x: (extreme(h, x), None), h, xs)[0].sum().backward()
    assert h.grad.unique().tolist() == xs.grad.unique().tolist() == [0.5]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8, torch.bool])
def test_a_cast_rounds(dtype, device):
    xs = torch.randn(STEPS, BATCH, WIDTH, device=device) * 20
    assert torch.equal(of_each_step(lambda x: x.to(dtype).float(), xs), xs.to(dtype).float())


def test_a_half_that_widens_is_not_rounded_again():
    cell = lambda h, x: (h.float() + x.type_as(h), None)  # noqa: E731
    last, _ = wavefold.scan(cell, torch.zeros(1).bfloat16(), torch.full((100, 1), 1.003))
    assert abs(last.item() - 100.3) < 0.01


def test_new_data_leaves_old_views_alone():
    def cell(h, x):
        total = h + x
        view, total.data = total.view(-1), total.data * 2
        return total, view + 0

    xs = torch.randn(STEPS, BATCH, WIDTH)
    assert_close(wavefold.scan(cell, xs[0], xs), loop(cell, xs[0], xs))


def test_integers_are_exact(device):
    def integers(x):
        large = (x * 10).long() * 123456789012345 + 7
        bytes_ = (x * 10).abs().to(torch.uint8) - 10
        return torch.where(x > 0, 2, 3) & 1, (x > 0).sum(-1), large % 5003, large // 11, large >> 3, bytes_

    xs = torch.randn(STEPS, BATCH, WIDTH, device=device)
    for got, wanted in zip(of_each_step(integers, xs), integers(xs), strict=True):
        assert got.dtype == wanted.dtype and torch.equal(got, wanted)


def test_float64_keeps_its_digits(device):
    w, xs = (random(*it, device=device).double() for it in [(WIDTH, WIDTH), (STEPS, BATCH, WIDTH)])
    cell = lambda h, x: (torch.sin(h @ w * math.pi / 10 + x), h)  # noqa: E731
    got, wanted = (run(cell, xs[0], xs)[0] for run in (wavefold.scan, loop))
    assert_close(
        [got, torch.autograd.grad(got.sum(), w)], [wanted, torch.autograd.grad(wanted.sum(), w)], 1e-13
    )


def test_a_bad_index_is_an_error_with_its_line():
    table = nn.Embedding(5, WIDTH)
    with pytest.raises(Exception, match=f"(?s)out of range.*{__file__}"):
        of_each_step(lambda x: table(x), torch.tensor([[0, 5]]))


def test_a_kept_trace_sees_patches(monkeypatch):
    class Doubled(nn.Tanh):
        def forward(self, x):
            return 2 * x

    activation, xs = nn.Tanh(), torch.randn(STEPS, BATCH, WIDTH)

    def cell(h, x):
        return activation(F.silu(h) + x) * (2 if torch.backends.cudnn.benchmark else 1), h

    for change in [
        (F, "silu", torch.sin),
        (nn.Tanh, "forward", lambda _, x: x.cos()),
        (torch.backends.cudnn, "benchmark", True),
        (activation, "__class__", Doubled),
    ]:
        for _ in range(3):
            assert_close(wavefold.scan(cell, xs[0], xs), loop(cell, xs[0], xs))
        monkeypatch.setattr(*change)
    assert_close(wavefold.scan(cell, xs[0], xs), loop(cell, xs[0], xs))


def test_torch_func_runs_the_loop():
    w, xs = torch.randn(WIDTH, WIDTH), torch.randn(STEPS, BATCH, WIDTH)

    def loss(run, w):
        return run(lambda h, x: ((h @ w + x).tanh(), h), xs[0], xs)[1].sum()

    got, wanted = (torch.func.grad(loss, argnums=1)(run, w) for run in (wavefold.scan, loop))
    assert_close(got, wanted)


def test_second_derivatives_where_only_an_imaginary_part_has_the_batch():
    w, xs = random(WIDTH), random(STEPS, BATCH, WIDTH)
    cell = lambda h, x: (h + x, torch.complex(w.expand(2 * BATCH, WIDTH), torch.cat([h, x])))  # noqa: E731
    got, wanted = (second_derivatives(run(cell, xs[0], xs), [w, xs]) for run in (wavefold.scan, loop))
    assert_close(got, wanted, 2e-4)
