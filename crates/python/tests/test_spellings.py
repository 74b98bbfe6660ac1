"""However a cell is spelled, its loop is the same."""

import collections
import re
import sys
from pathlib import Path

import pytest
import torch
from support import assert_same_function, loop, random

import wavefold

sys.path.insert(0, str(Path(__file__).parents[3] / "benches" / "torch"))
import zoo  # noqa: E402

SPELLINGS = [builder.__name__ for builder in zoo.spellings.LOOPS]


def recurrences(cell, init, xs):
    """For each nest with carries, forward and backward: its layers, and how often it has each operation."""
    nests = wavefold.explain(cell, init, xs).stage("nests").split("\n\n")
    return [
        (
            re.findall(r"i\d < (\d+)", nest),
            collections.Counter(re.findall(r"^  v\d+: (\S+) = ([a-z_]+) ", nest, re.MULTILINE)),
        )
        for nest in nests
        if "\n  carry " in nest
    ]


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_of_an_lstm_is_right_and_has_the_same_loops(name):
    cell, init, xs, parameters = zoo.build(name, "cpu", is_real=False)
    assert_same_function(wavefold.scan(cell, init, xs), [xs, *parameters], loop(cell, init, xs))
    wanted = recurrences(*zoo.build("chunked", "cpu", is_real=False)[:3])
    assert len(wanted) == 2
    assert recurrences(cell, init, xs) == wanted


@pytest.mark.parametrize("largest", [lambda g: g.max(-1).values, lambda g: g.amax(-1), lambda g: -g.amin(2)])
def test_maxout_is_resident_and_treats_ties_as_pytorch_does(largest, device):
    weight = random(64, 3 * 64, device=device)

    def cell(h, x):
        h = torch.tanh(largest((h @ weight / 8 + x).view(4, 64, 3)))
        return h, h

    # The first step's pieces are whole numbers, many of them equal.
    init, xs = torch.zeros(4, 64, device=device), random(5, 4, 3 * 64, device=device).detach().round()
    xs.requires_grad_()
    assert_same_function(wavefold.scan(cell, init, xs), [xs, weight], loop(cell, init, xs))
    assert "Not resident" not in str(wavefold.explain(cell, init, xs))


def test_scores_by_a_linear_of_one_output_are_a_sum_of_products():
    keys, score = random(4, 20, 32), torch.nn.Linear(32, 1, bias=False)

    def attending(scores):
        def cell(h, x):
            h = (scores(torch.tanh(keys + h[:, None])).softmax(-1)[..., None] * keys).sum(1) + x
            return h, h

        return cell, random(4, 32), random(5, 4, 32)

    by_module = attending(lambda it: score(it)[..., 0])
    by_sum = attending(lambda it: (it * score.weight[0]).sum(-1))
    assert_same_function(wavefold.scan(*by_module), [keys, score.weight], loop(*by_module))
    assert recurrences(*by_module) == recurrences(*by_sum)


def test_a_module_of_several_layers_on_one_step_becomes_a_wavefront(device):
    torch.manual_seed(0)
    gru, head = torch.nn.GRU(32, 32, 3, device=device), torch.nn.Linear(32, 5, device=device)

    def cell(state, step):
        x, done = step
        y, state = gru(x[None], state * (1 - done)[:, None])
        return state, head(y[0])

    init = random(3, 4, 32, device=device)
    xs = random(6, 4, 32, device=device), (torch.rand(6, 4, device=device) < 0.3).float()
    with torch.backends.cudnn.flags(enabled=False):
        sources = [init, xs[0], *gru.parameters(), *head.parameters()]
        assert_same_function(wavefold.scan(cell, init, xs), sources, loop(cell, init, xs))
    with torch.no_grad():
        ((layers, operations),) = recurrences(cell, init, xs)
    assert layers == ["3"]
    assert operations["[96]", "matmul"] == 2
    assert not any(shape == "[5]" for shape, _ in operations)


def test_nan_beyond_a_length_reaches_no_gradient_of_layers_that_were_taken_apart():
    torch.manual_seed(0)
    encoder = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.LayerNorm(32))
    lstm, head = torch.nn.LSTM(32, 32, 2), torch.nn.Linear(32, 3)

    def cell(state, x):
        y, state = lstm(encoder(x)[None], state)
        return state, head(y[0])

    init, xs, lengths = (torch.zeros(2, 3, 32),) * 2, torch.randn(5, 3, 16), torch.tensor([5, 2, 0])
    padded = xs.masked_fill((torch.arange(5)[:, None] >= lengths)[..., None], torch.nan)
    got, wanted = (wavefold.scan(cell, init, it, lengths=lengths) for it in (padded, xs))
    assert_same_function(got, [*encoder.parameters(), *lstm.parameters(), *head.parameters()], wanted)
