import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_same_function, gradients, loop, random

import wavefold

BATCH, WIDTH = 5, 8


def functions(x, w):
    positive = x * x + 0.5
    yield from (
        -x,
        abs(x),
        x.exp(),
        x.expm1(),
        x.erf(),
        x.floor(),
        x.square(),
        x**2,
        2**x,
        1 - x,
        3 / positive,
    )
    yield from (f(positive) for f in (torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal))
    yield from (f(x) for f in (F.relu, F.leaky_relu, F.elu, F.hardtanh, F.hardsigmoid, F.silu, F.gelu))
    yield from (f(x * 4) for f in (F.relu6, F.hardswish, F.selu, F.mish, F.softsign, torch.sign))
    yield from (x + (x.floor() - x).detach(), np.sqrt(0.5) * x, x if torch.is_tensor(x) else -x)
    yield from (F.gelu(x, approximate="tanh"), F.softplus(x * 30), F.softplus(x * 0), F.softplus(x, 2.0, 1.0))
    yield from (positive**w, w - x, w / positive, torch.sub(x, w, alpha=2), torch.addcmul(w, x, x, value=3))
    yield from (
        x.clamp(-0.5, 0.5),
        x.clamp(max=0.1),
        torch.min(x, w),
        (x * 0).clamp(min=0),
        x.clone().tanh_(),
    )


def choices(x, w):
    yield from (x < w, x <= 0, x.floor() >= 0, x.floor() == 0, x.floor() != 0, ~(x > 0), x.floor().bool())
    yield from ((x > 0) & (w > 0), (w > 0) | (x > 0), (x > 0) ^ (x > 1), (x > 0).to(x.dtype) * x)
    yield from (x.where(x > 0, w), w.where(x > 0, x), torch.where(x > 0, 1.0, x), torch.ones_like(x) - x)
    yield from (
        x.masked_fill(w > 0, float("-inf")).softmax(1),
        x + x.new_ones(x.size(0), 1, dtype=x.dtype) + torch.zeros_like(x, device=x.device),
        w.type_as(x) * x,
    )


def shapes(x, w):
    grid = x.view(len(x), 2, -1)
    yield from (grid.transpose(1, 2).flatten(1), x.unflatten(1, (2, 2, 2)).permute(0, 3, 1, 2), x[..., -3:])
    yield from (
        grid[:, 1],
        grid[:, :1, None, 2],
        *grid.unbind(2)[:2],
        *x.split([3, 5], 1),
        x.narrow(1, -4, 2),
    )
    yield from (
        torch.stack([x, -x], 1),
        torch.cat([grid, grid * 2], 1),
        x[:, :1].expand(-1, 3),
        x.reshape(-1, 4, 2),
    )


def reductions(x, w):
    grid = x.reshape(-1, 2, 4)
    yield from (
        grid.sum(1),
        grid.mean((1, 2), keepdim=True),
        x.amax(1),
        grid.amin(-1),
        x.var(1),
        x.std(1, False),
    )
    yield from (F.softmax(grid, 1), x.log_softmax(-1), F.layer_norm(grid, (2, 4)), F.rms_norm(x, (WIDTH,), w))
    yield from (F.glu(x), x @ w, grid @ w.view(4, 2), torch.addmm(w, x, w.outer(w)))
    yield from (cell(x, x, w.outer(w), w.diag()) for cell in (torch.rnn_tanh_cell, torch.rnn_relu_cell))


def norms(x, w):
    grid, total = x.reshape(-1, 4, 2), x.sum(axis=1, keepdims=True)
    total += 1
    yield from (total, x.norm(dim=1), x.norm(1, 1, True), torch.linalg.vector_norm(grid, dim=(1, 2)))
    yield from (F.normalize(x), (x * 0).norm(dim=1), (x * 0).std(1), grid.logsumexp(1))
    yield from (F.group_norm(x, 2, w, w), F.group_norm(grid, 2, w[:4], w[4:]))


def products(x, w):
    heads, cube = x.view(-1, 2, 4), x.view(-1, 2, 2, 2)
    matrices = w.outer(w.cos())
    yield from (cube @ cube.mT, matrices @ x[..., None], w @ x[..., None], cube @ w.view(2, 2, 2))
    yield from (x[:, None] @ matrices[None], torch.addmm(x, w.expand(len(x), -1), matrices))
    yield torch.einsum("bhi,hij->bhj", heads, matrices[:4].view(2, 4, 4))
    yield torch.einsum("oi,bi->bo", matrices, x)
    yield torch.einsum("bhi,bhj->bjih", heads, heads.tanh())
    yield torch.einsum("...hij,...hj->...ih", [cube, heads[..., :2]])
    yield torch.einsum("bi,bi->b", x, x.sigmoid())


FAMILIES = [functions, choices, shapes, reductions, norms, products]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_operation_is_pytorchs(family, device):
    xs, w = random(3, BATCH, WIDTH, device=device), random(WIDTH, device=device)
    cell = lambda _, x: (None, tuple(family(x, w)))  # noqa: E731
    got, wanted = wavefold.scan(cell, None, xs), loop(cell, None, xs)
    assert [y.dtype for y in got[1]] == [y.dtype for y in wanted[1]]
    assert_same_function(got, [xs, w], wanted)


def test_a_subnormal_keeps_a_logarithm_finite(device):
    xs = torch.tensor([[[1.0, 0.0]]], device=device)
    entropy = lambda p: -(p * (p + 1e-45).log()).sum(-1)  # noqa: E731
    last, ys = wavefold.scan(lambda h, p: (h + entropy(p), entropy(p)), xs.new_zeros(1), xs)
    assert last.item() == ys.item() == 0


@pytest.mark.parametrize("scale", [1e-12, 1e13, 1e15, 1e17])
@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_a_norm_has_its_gradient_at_any_scale(norm, scale, device):
    xs = random(3, BATCH, WIDTH, device=device, scale=scale)
    exact = xs.detach().double().requires_grad_()
    cell = lambda _, x: (None, norm(x, (WIDTH,), eps=1e-30))  # noqa: E731
    assert_same_function(wavefold.scan(cell, None, xs), [xs], loop(cell, None, exact), [exact])


@pytest.mark.parametrize("scale", [1e-34, 1e-25, 1e19, 1e25, 1e36])
def test_a_deviation_and_a_norm_are_right_at_any_scale(scale, device):
    def cell(_, x):
        grid = x.view(-1, 2, 4)
        roots = x.std(-1), grid.std((1, 2), False, True), x.norm(dim=1), torch.linalg.vector_norm(grid, dim=1)
        return None, roots

    xs = random(3, BATCH, WIDTH, device=device, scale=scale)
    exact = xs.detach().double().requires_grad_()
    got, wanted = wavefold.scan(cell, None, xs)[1], loop(cell, None, exact)[1]
    assert_close([it.double() / scale for it in got], [it / scale for it in wanted])
    assert_close(gradients(got, [xs]), gradients(wanted, [exact]), 6e-5)


@pytest.mark.parametrize(("scale", "seed"), [(1e12, 1e12), (1e13, 1e20), (1e-13, 1e-17)])
def test_the_gradient_of_a_norm_is_right_at_any_scale_of_its_own(scale, seed, device):
    cell = lambda _, x: (None, x.norm(dim=-1) + x.std(-1))  # noqa: E731
    xs = random(3, BATCH, WIDTH, device=device, scale=scale)
    exact = xs.detach().double().requires_grad_()
    (got,) = torch.autograd.grad(wavefold.scan(cell, None, xs)[1].sum() * seed, xs)
    (wanted,) = torch.autograd.grad(loop(cell, None, exact)[1].sum(), exact)
    assert_close([got.double() / seed], [wanted])


def test_a_variance_overflows_only_if_its_value_does(device):
    xs = torch.tensor([[[1.5e19, -1.5e19] * 4]], device=device)
    cell = lambda _, x: (None, (x.var(-1), F.normalize(x)))  # noqa: E731
    assert_close(wavefold.scan(cell, None, xs), loop(cell, None, xs.double()))


@pytest.mark.parametrize("norm", [lambda x: F.layer_norm(x, (4,)), lambda x: F.group_norm(x, 1)])
def test_a_norm_whose_variance_overflows_is_nan(norm, device):
    xs = torch.tensor([[[1e20, 2e20, 3e20, -4e20], [1, 2, 3, -4]]], device=device)
    ys = wavefold.scan(lambda _, x: (None, norm(x)), None, xs)[1]
    assert ys[0, 0].isnan().all()
    assert_close(ys[0, 1], norm(xs[0])[1])
