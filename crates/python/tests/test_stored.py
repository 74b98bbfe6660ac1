"""Modules and exported programs as a release stored them. make_stored.py wrote the files."""

from pathlib import Path

import pytest
import torch
from support import assert_close, gradients, leaves

import wavefold.nn  # noqa: F401

FOLDER = Path(__file__).parents[3] / "tests/stored/pytorch-1"
EXPECTED = torch.load(FOLDER / "expected.pt")


def check(results, sources, expected):
    assert [it.dtype for it in leaves(results)] == [it.dtype for it in expected["results"]]
    assert_close(results, expected["results"])
    assert_close(gradients(results, sources), expected["gradients"], 6e-5)


def moved(tensor, device):
    return tensor.detach().to(device).requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("name", EXPECTED["modules"])
def test_pickled_modules(name, device):
    module = torch.load(FOLDER / "modules.pt", weights_only=False)[name].to(device)
    xs = moved(EXPECTED["xs"], device)
    check(module(xs), [xs, *module.parameters()], EXPECTED["modules"][name])


@pytest.mark.skipif(torch.__version__ < EXPECTED["torch"], reason="a later PyTorch wrote the archives")
@pytest.mark.parametrize("name", EXPECTED["programs"])
def test_exported_programs(name):
    module, xs = torch.export.load(FOLDER / f"{name}.pt2").module(), EXPECTED["xs"]
    weights = [weight for _, weight in sorted(module.named_parameters())]
    torch.manual_seed(1)
    check(module(xs), [xs, *weights], EXPECTED["programs"][name])


@pytest.mark.parametrize("name", EXPECTED["programs"])
def test_the_operator_calls_of_exported_programs(name, device):
    expected = EXPECTED["programs"][name]["operator"]
    text, inputs, *dtypes = expected["arguments"]
    inputs = [moved(tensor, device) for tensor in inputs]
    check(torch.ops.wavefold.run(text, inputs, *dtypes), [it for it in inputs if it.requires_grad], expected)
