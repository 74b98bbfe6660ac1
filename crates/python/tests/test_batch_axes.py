"""Random chains of views, indexing and reductions, with the batch on any axis, against the plain loop."""

import random

import pytest
import torch
from support import assert_same_function, loop

import wavefold
from wavefold._compile import batch

# No other dimension is a multiple of it, so that a test can tell where it is.
BATCH = 5
MOST_ELEMENTS = 2000


def _some_dim(shape, rng, spares_batch):
    dims = [at for at, length in enumerate(shape) if not (spares_batch and length % BATCH == 0)]
    return rng.choice(dims) if dims else None


def _assigned(x, dim, where, factor):
    x = x.clone()
    x[(slice(None),) * dim + (where,)] *= factor
    return x


def _link(shape, rng, spares_batch):
    """A function of a tensor of this shape, and a name for it. It may mix the rows unless it spares them."""
    rank, dim = len(shape), _some_dim(shape, rng, spares_batch)
    order, anywhere, factor = rng.sample(range(rank), rank), rng.randrange(rank + 1), rng.uniform(1, 2)
    links = {
        f"permute {order}": lambda x: x.permute(order),
        f"expand {anywhere}": lambda x: x.unsqueeze(anywhere).expand(*shape[:anywhere], 2, *shape[anywhere:]),
        f"stack {anywhere}": lambda x: torch.stack([x, x.sin()], anywhere),
        "sin": torch.sin,
    }
    if rank > 1:
        first = rng.randrange(rank - 1)
        links[f"flatten {first}"] = lambda x: x.flatten(first, first + 1)
    if dim is not None:
        length = shape[dim]
        start, step, size = rng.randrange(length), rng.randint(1, 2), rng.randint(1, min(length, 3))
        divisor = rng.choice([it for it in range(1, length + 1) if length % it == 0])
        where, before = slice(start, None, step), (slice(None),) * dim
        index = torch.tensor([rng.randrange(length) for _ in range(3)])
        links |= {
            f"unflatten {dim} {divisor}": lambda x: x.unflatten(dim, (divisor, -1)),
            f"slice {dim} {where}": lambda x: x[(*before, where)],
            f"select {dim} {start}": lambda x: x.select(dim, start),
            f"unfold {dim} {size} {step}": lambda x: x.unfold(dim, size, step),
            f"assign {dim} {where}": lambda x: _assigned(x, dim, where, factor),
            f"cat {dim}": lambda x: torch.cat([x, x.cos()], dim),
            f"flip {dim}": lambda x: x.flip(dim),
            f"roll {dim}": lambda x: x.roll(1, dim),
            f"sum {dim}": lambda x: x.sum(dim),
            f"cumsum {dim}": lambda x: x.cumsum(dim),
            f"softmax {dim}": lambda x: x.softmax(dim),
            f"index {dim}": lambda x: x[(*before, index.to(x.device))],
            f"gather {dim}": lambda x: x.gather(dim, (x.detach() > 0.1).long() * start),
            f"scatter {dim}": lambda x: x.scatter_add(dim, (x.detach() > 0.1).long() * start, x * factor),
            f"count {dim}": lambda x: x * torch.arange(1, length + 1).view(-1, *[1] * (rank - 1 - dim)),
        }
    name = rng.choice(list(links))
    return links[name], name


def _chain(shape, rng, spares_batch):
    links, names, x = [], [], torch.zeros(shape)
    while len(links) < 6 and x.dim() > 0:
        link, name = _link(tuple(x.shape), rng, spares_batch)
        others = link(x).numel() // BATCH
        if link(x).numel() <= MOST_ELEMENTS and not (spares_batch and others % BATCH == 0):
            links, names, x = [*links, link], [*names, name], link(x)
    return links, names


@pytest.mark.parametrize("spares_batch", [True, False])
@pytest.mark.parametrize("seed", range(40))
def test_a_random_chain_is_right_and_keeps_its_batch(seed, spares_batch, monkeypatch):
    rng = random.Random(f"{seed} {spares_batch}")
    shape = [rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(1, 3))]
    shape.insert(rng.randrange(len(shape) + 1), BATCH)
    links, names = _chain(shape, rng, spares_batch)
    print(shape, names)

    def cell(h, x):
        y = h = (h + x).tanh()
        for link in links:
            y = link(y)
        return h, y

    ties = []
    monkeypatch.setattr(
        "wavefold._compile.passes.Ties", lambda *args: ties.append(batch.Ties(*args)) or ties[-1]
    )
    init, xs = torch.randn(shape, requires_grad=True), torch.randn(2, *shape, requires_grad=True)
    got, wanted = wavefold.scan(cell, init, xs), loop(cell, init, xs)
    assert_same_function(got, [init, xs], wanted, tolerance=1e-4)
    if spares_batch:
        x = next(it for it in ties[0]._nodes if it.op == "x")
        assert ties[0].are_independent(x, shape.index(BATCH) - len(shape))
