"""An `autograd.Function` or a hook inside a cell works at each step, as in the loop."""

import inspect

import pytest
import torch
from support import assert_same_function, loop, random

import wavefold


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.slope * ctx.saved_tensors[0].abs()) ** 2, None


class Clip(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.1, 0.1))


class Unchanged(Clip):
    forward = staticmethod(lambda ctx, x: x)


class Recomputing(Clip):
    forward = staticmethod(torch.enable_grad()(lambda ctx, x: x * 1))


class Pair(torch.autograd.Function):
    forward = staticmethod(lambda ctx, a, b: (a + b, (a * b).sum(-1, keepdim=True)))
    backward = staticmethod(lambda ctx, first, second: (first * second, first - second))


def hooked(x):
    y = x * 2
    y.register_hook(torch.sin)
    return y


CHANGES = [
    lambda x: Spike.apply(x, 3.0),
    Clip.apply,
    lambda x: Unchanged.apply(x * 2).tanh(),
    Recomputing.apply,
    lambda x: torch.mul(*Pair.apply(x, x.cos())),
    hooked,
    lambda x: Spike.apply(x - Spike.apply(x, 1.0), 2.0),
]


def example(change, is_of_weight, device):
    w, xs = random(4, 4, device=device, scale=0.5), random(3, 2, 4, device=device)

    def cell(h, x):
        return (h @ change(w) + x if is_of_weight else change(h @ w + x)).tanh(), h

    return (cell, xs[0], xs), [w, xs]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_of_weight", [False, True])
def test_a_gradient_of_the_cells_own_is_the_loops(change, is_of_weight, device):
    arguments, sources = example(change, is_of_weight, device)
    for _ in range(3):
        assert_same_function(wavefold.scan(*arguments), sources, loop(*arguments))


@pytest.mark.parametrize("change", [CHANGES[at] for at in (0, 1, 4, 5)])
@pytest.mark.parametrize("is_of_weight", [False, True])
def test_also_in_a_compiled_scan(change, is_of_weight):
    arguments, sources = example(change, is_of_weight, "cpu")
    torch.compiler.reset()
    got = torch.compile(wavefold.scan, backend="aot_eager")(*arguments)
    assert_same_function(got, sources, loop(*arguments))


def hooked_module(register):
    module = torch.nn.Tanh()
    getattr(module, register)(lambda *_: None)
    return module


FULL, BEFORE, PLAIN = map(
    hooked_module,
    ["register_full_backward_hook", "register_full_backward_pre_hook", "register_backward_hook"],
)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: (w, w.register_hook(torch.sign))[0],
        lambda w: ((v := w.t()), v.grad_fn.register_prehook(lambda gradients: None))[0],
        lambda w: FULL(w),
        lambda w: BEFORE(w),
        lambda w: PLAIN(w),
    ],
)
def test_a_hook_that_cannot_be_followed_is_refused(change):
    with pytest.raises(NotImplementedError, match="hook") as refusal:
        wavefold.scan(*example(change, True, "cpu")[0])
    assert f"{__file__}:{inspect.getsourcelines(change)[1]}:" in str(refusal.value)
