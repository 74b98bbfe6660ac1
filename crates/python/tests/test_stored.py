"""Modules and exported programs as a release stored them. make_stored.py wrote the files."""

import pickle
from pathlib import Path

import pytest
import torch
from support import assert_close, gradients, leaves

import wavefold.nn

FOLDER = Path(__file__).parents[3] / "tests/stored/pytorch-1"
EXPECTED = torch.load(FOLDER / "expected.pt")


def check(results, sources, expected):
    assert [it.dtype for it in leaves(results)] == [it.dtype for it in expected["results"]]
    assert_close(results, expected["results"])
    assert_close(gradients(results, sources), expected["gradients"], 6e-5)


def check_masks(run, expected):
    """Masks differ between releases. So the stored results must only be like those of any seed."""
    draws = []
    for seed in [1, *range(1, 30)]:
        torch.manual_seed(seed)
        draws.append(torch.cat([it.detach().float().flatten().cpu() for it in leaves(run(seed))]))
    assert torch.equal(draws[0], draws[1])
    mean, stored = (
        torch.stack(draws).mean(0),
        torch.cat([it.float().flatten() for it in expected["results"]]),
    )
    distances = (torch.stack(draws) - mean).norm(dim=1)
    assert 0.5 * distances.min() < (stored - mean).norm() < 1.5 * distances.max()


def moved(tensor, device):
    return tensor.detach().to(device).requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("name", EXPECTED["modules"])
def test_pickled_modules(name, device):
    module = torch.load(FOLDER / "modules.pt", weights_only=False)[name].to(device)
    xs = moved(EXPECTED["xs"], device)
    check(module(xs), [xs, *module.parameters()], EXPECTED["modules"][name])


def test_pickled_modules_become_like_new_ones():
    model = pickle.loads(pickle.dumps(torch.load(FOLDER / "modules.pt", weights_only=False)))
    new = {
        "lstm": wavefold.nn.LSTM(6, 4, 2, bidirectional=True, proj_size=2),
        "gru": wavefold.nn.GRU(6, 3, 2, batch_first=True, dropout=0.5).eval(),
        "rnn": wavefold.nn.RNN(6, 3, 2, "relu", bias=False),
        "layer_norm": wavefold.nn.LayerNormLSTM(6, 3, bidirectional=True),
    }
    for name, module in new.items():
        assert list(model[name].state_dict()) == list(module.state_dict())
        # Each version of PyTorch has its own tables of hooks.
        settings = {key: it for key, it in vars(module).items() if not isinstance(it, dict)}
        assert {key: getattr(model[name], key) for key in settings} == settings


@pytest.mark.skipif(torch.__version__ < EXPECTED["torch"], reason="a later PyTorch wrote the archives")
@pytest.mark.parametrize("name", EXPECTED["programs"])
def test_exported_programs(name):
    module, xs = torch.export.load(FOLDER / f"{name}.pt2").module(), EXPECTED["xs"]
    weights = [weight for _, weight in sorted(module.named_parameters())]
    if name.endswith("dropout"):
        return check_masks(lambda _: module(xs), EXPECTED["programs"][name])
    check(module(xs), [xs, *weights], EXPECTED["programs"][name])


@pytest.mark.parametrize("name", EXPECTED["programs"])
def test_the_operator_calls_of_exported_programs(name, device):
    expected = EXPECTED["programs"][name]["operator"]
    text, inputs, *dtypes = expected["arguments"]
    inputs = [moved(tensor, device) for tensor in inputs]
    run = torch.ops.wavefold.run
    if name.endswith("dropout"):
        return check_masks(lambda seed: run(text, [*inputs[:-1], inputs[-1] * 0 + seed], *dtypes), expected)
    # When they were stored, even the results that no input reaches were part of the loss.
    results = [it if it.requires_grad else it.requires_grad_() for it in run(text, inputs, *dtypes)]
    check(results, [it for it in inputs if it.requires_grad], expected)
