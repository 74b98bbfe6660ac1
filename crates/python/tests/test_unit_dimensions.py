"""Seeded random cells over shapes that are full of ones, against PyTorch's values and gradients."""

import random as chance

import pytest
import torch
import torch.nn.functional as F
from support import gradients, loop, random

import wavefold

# Each takes a value, one that broadcasts against it, and a dimension of its rows. No choice is at 0,
# where the sum of a normalised row would fall to either side by rounding.
OPERATIONS = [
    lambda a, b, dim: a + b,
    lambda a, b, dim: b - a,
    lambda a, b, dim: a * b,
    lambda a, b, dim: b / (a * a + 1),
    lambda a, b, dim: (a * a + 0.5) ** b.tanh(),
    lambda a, b, dim: torch.maximum(a, b + 0.01),
    lambda a, b, dim: torch.where(b > 0.1, a, 0.5),
    lambda a, b, dim: torch.where(a > 0.1, b, a),
    lambda a, b, dim: torch.where(a.sum(dim, keepdim=True) > 0.1, b, a),
    lambda a, b, dim: a.masked_fill(a.flatten(1)[:, 0].view(-1, *[1] * (a.dim() - 1)) > 0.1, 2.0),
    lambda a, b, dim: F.leaky_relu(a) + F.softplus(b),
    lambda a, b, dim: F.elu(a).clamp(max=1.0),
    lambda a, b, dim: F.normalize(a + 3, dim=dim) * b,
    lambda a, b, dim: a.norm(dim=dim, keepdim=True) * b,
    lambda a, b, dim: a.norm(dim=dim).unsqueeze(-1),
    lambda a, b, dim: a.sum(dim).unsqueeze(1),
    lambda a, b, dim: a.mean(dim, keepdim=True) + b,
    lambda a, b, dim: a.amax(dim, keepdim=True),
    lambda a, b, dim: a.var(dim, keepdim=True, correction=0) + a,
    lambda a, b, dim: a.std(dim, keepdim=True, correction=0) + a,
    lambda a, b, dim: a.logsumexp(dim, keepdim=True),
    lambda a, b, dim: a.softmax(dim) + a.log_softmax(dim),
    lambda a, b, dim: F.layer_norm(a, a.shape[dim:], eps=0.1),
    lambda a, b, dim: F.rms_norm(a, a.shape[dim:], eps=0.1),
    lambda a, b, dim: a.transpose(dim, -1),
    lambda a, b, dim: a.narrow(dim, -1, 1),
    lambda a, b, dim: a.unbind(dim)[0].unsqueeze(1),
    lambda a, b, dim: torch.cat([a, a.tanh()], dim),
    lambda a, b, dim: torch.stack([a, a.tanh()], dim).mean(-1),
    lambda a, b, dim: a.expand(-1, *[2 if size == 1 else size for size in a.shape[1:]]),
    lambda a, b, dim: (a.unsqueeze(-1) @ a.unsqueeze(-2)).tanh().sum(dim),
    lambda a, b, dim: (a.unsqueeze(-2) @ a.unsqueeze(-1)).tanh()[..., 0],
    lambda a, b, dim: a @ torch.linspace(-1, 2, a.shape[-1], device=a.device)[:, None],
]


def random_cell(seed, device):
    """A cell, its init and xs, and all that needs gradients."""
    pick, sources = chance.Random(seed).choice, []

    def new(*shape):
        sources.append(random(*shape, device=device))
        return sources[-1]

    batch, row = pick([1, 2]), [pick([1, 1, 2, 4]) for _ in range(pick([1, 2, 2, 3]))]
    init, xs, steps = new(batch, *row), new(pick([1, 3]), batch, *row), []
    value = init
    for _ in range(3):
        shape = [pick([1, size]) if size > 1 else pick([1, 1, 3]) for size in value.shape[1:]]
        # A weight may lack leading dimensions, which a tensor with a row for each of the batch cannot.
        other = pick([[batch, *shape], shape[pick(range(len(shape) + 1)) :]])
        steps.append((pick(OPERATIONS), new(*other), pick(range(1, value.dim()))))
        value = steps[-1][0](value, *steps[-1][1:])

    def cell(h, x):
        y = h + x
        for operation, *arguments in steps:
            y = operation(y, *arguments)
        return (x + y.flatten(1).mean(1).view(-1, *[1] * len(row))).tanh(), y

    return cell, init, xs, sources


def check(cell, init, xs, sources):
    results = wavefold.scan(cell, init, xs), loop(cell, init, xs)
    got, wanted = ((result, gradients(result, sources)) for result in results)
    # Many of these gradients are sums that cancel, so no relative error alone would do.
    torch.testing.assert_close(got, wanted, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("seed", range(150))
def test_a_random_cell_is_its_loop(seed):
    torch.manual_seed(seed)
    check(*random_cell(seed, "cpu"))


def test_one_norm_or_mask_may_stand_for_several_rows(device):
    xs = random(3, 2, 4, 1, device=device)
    check(lambda _, x: (None, F.normalize(x, dim=1)), None, xs, [xs])
    check(lambda _, x: (None, torch.where(x[:, :1] > 0, x, x * x)), None, xs, [xs])
