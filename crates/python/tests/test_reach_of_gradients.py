"""Which results need gradients and which tensors get them: the same as in the plain loop."""

import pytest
import torch
from support import assert_close, loop, random

import wavefold


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_only_what_depends_on_a_weight_needs_a_gradient(device, wrap):
    used, gate = random(4, 4, device=device), random(4, device=device)
    xs, start = torch.randn(5, 3, 4, device=device), torch.zeros(3, 4, device=device)

    def cell(h, x):
        h = torch.tanh(h @ used + x) * (x > gate)
        return h, x * 2

    last, ys = wrap(lambda: wavefold.scan(cell, start, xs))()
    assert last.requires_grad and not ys.requires_grad
    got = torch.autograd.grad(last.sum(), [used, gate], allow_unused=True)
    assert got[1] is None
    assert_close(got[0], torch.autograd.grad(loop(cell, start, xs)[0].sum(), used))


def test_a_weight_of_an_unused_result_gets_no_gradient(device):
    used, head = random(4, 4, device=device), random(4, 2, device=device)

    def cell(h, x):
        h = torch.tanh(h @ used + x)
        return h, h @ head

    last, _ = wavefold.scan(cell, torch.zeros(3, 4, device=device), torch.randn(5, 3, 4, device=device))
    last.sum().backward()
    assert used.grad is not None and head.grad is None
