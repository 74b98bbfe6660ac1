"""Random numbers inside a cell."""

import random as python_random

import numpy as np
import pytest
import torch
from support import assert_close

import wavefold


def draws(function, device, steps=50):
    return wavefold.scan(lambda _, x: (None, function(x)), None, torch.zeros(steps, 8, 50, device=device))[1]


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        torch.randn_like,
        lambda x: torch.normal(x + 1, 2.0),
        lambda x: torch.bernoulli(x + 0.3),
        lambda x: torch.randint(3, 9, x.shape, device=x.device),
        lambda x: torch.empty_like(x).exponential_(2),
        lambda x: torch.multinomial((x + torch.arange(50, device=x.device)) ** 2, 50, replacement=True),
        lambda x: torch.multinomial(x + torch.arange(1, 51, device=x.device), 25),
        lambda x: torch.distributions.Binomial(8, x + 0.3).sample(),
        lambda x: torch.distributions.Binomial(500, x + 0.7).sample(),
        lambda x: torch.poisson(x + torch.linspace(0, 50, 50, device=x.device)),
        lambda x: torch.distributions.Beta(x + 0.5, x + 2).sample(),
        lambda x: torch.distributions.Normal(x, 3).rsample(),
        lambda x: torch.distributions.Categorical(logits=x[..., None] + x.new_tensor([0, 1, 2])).sample(),
        lambda x: torch.nn.functional.gumbel_softmax(x, hard=True).cumsum(-1),
    ],
)
def test_draws_have_pytorchs_distribution(draw, device):
    got = draws(draw, device)
    wanted = torch.stack([draw(torch.zeros(8, 50, device=device)) for _ in range(50)])
    assert got.dtype == wanted.dtype
    got, wanted = got.double(), wanted.double()
    assert abs(got.mean() - wanted.mean()) < 0.15 * wanted.std() and abs(got.std() / wanted.std() - 1) < 0.05


def test_they_differ_by_step_row_and_use_and_follow_the_seed(device):
    def seeded(seed):
        torch.manual_seed(seed)
        return torch.stack(draws(lambda x: (torch.rand_like(x), torch.rand_like(x)), device))

    assert len(seeded(1).flatten(0, 2).unique(dim=0)) == 2 * 50 * 8
    assert torch.equal(seeded(1), seeded(1)) and not torch.equal(seeded(1), seeded(2))
    assert not torch.equal(draws(torch.rand_like, device), draws(torch.rand_like, device))


def test_rows_share_a_draw_that_has_no_batch(device):
    ys = draws(lambda x: x + torch.randn(50, device=device), device, steps=3)
    assert len(ys.flatten(0, 1).unique(dim=0)) == 3


def test_a_generator_of_ones_own_decides(device):
    generator = torch.Generator(device)
    draw = lambda x: torch.rand(x.shape, generator=generator, device=device)  # noqa: E731
    first, second = ((generator.manual_seed(5), torch.seed(), draws(draw, device))[2] for _ in range(2))
    assert torch.equal(first, second) and not torch.equal(first, draws(draw, device))


def test_the_backward_pass_sees_the_same_numbers(device):
    xs = torch.ones(5, 3, 4, device=device, requires_grad=True)
    ys = wavefold.scan(lambda _, x: (None, x * torch.randn_like(x)), None, xs)[1]
    assert_close(torch.autograd.grad(ys.sum(), xs)[0], ys)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew():
    draws(torch.randn_like, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ys = draws(torch.randn_like, "cuda")
    first, second = ((graph.replay(), ys.clone())[1] for _ in range(2))
    assert not torch.equal(first, second) and abs(second.std() - 1) < 0.05


@pytest.mark.parametrize("draw", [lambda: python_random.random(), lambda: np.random.rand()])
def test_other_generators_are_refused(draw):
    with pytest.raises(NotImplementedError, match="not at each step"):
        wavefold.scan(lambda h, x: (x if draw() < 0.5 else h, h), torch.zeros(2), torch.ones(3, 2))


@pytest.mark.parametrize(
    "generator",
    [lambda: torch.manual_seed(0), lambda: torch.Generator().manual_seed(1), lambda: torch.Generator()],
)
def test_so_is_a_generator_that_starts_again_at_each_step(generator):
    with pytest.raises(NotImplementedError, match="each step would draw the same"):
        draws(lambda x: torch.rand(x.shape, generator=generator()), "cpu")


def test_also_by_a_compiled_scan():
    torch.compiler.reset()
    scan = torch.compile(wavefold.scan, backend="aot_eager")
    with pytest.raises(Exception, match="wavefold.scan cannot compile"):
        scan(lambda h, x: (h + x * python_random.random(), h), torch.zeros(2), torch.ones(3, 2))
