"""No autograd node or hook between a closed-over view and its base is bypassed."""

import pytest
import torch
from support import assert_close, loop, random

import wavefold


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        return w.view_as(w)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(tensor):
    tensor.register_hook(lambda gradient: 3 * gradient)
    return tensor


def hooked_node(tensor):
    tensor.grad_fn.register_prehook(lambda gradients: (3 * gradients[0],))
    return tensor


def unrecorded(w):
    with torch.no_grad():
        return w.t()


VIEWS = [
    lambda w: Reverse.apply(w).t(),
    lambda w: Reverse.apply(w.t()),
    lambda w: hooked(w.t()),
    lambda w: hooked(w.view_as(w)).T,
    lambda w: hooked_node(w.t()),
    lambda w: unrecorded(w).detach(),
]


def gradient_of_weight(run, cell, w):
    xs = torch.arange(24.0).sin().view(3, 2, 4).requires_grad_()
    loss = run(cell, xs[0], xs)[0].sum()
    return torch.autograd.grad(loss, w, retain_graph=True, materialize_grads=True)


# In a cell, the others are refused.
@pytest.mark.parametrize(("view", "is_made_in_cell"), [*[(it, False) for it in VIEWS], (VIEWS[-1], True)])
def test_a_view_keeps_its_backward_pass(view, is_made_in_cell):
    w = random(4, 4)
    wt = view(w)
    # Both reach `w`, so that a trace which used it could be kept.
    inside = lambda h, x: ((h @ view(w) + x).tanh(), None)  # noqa: E731
    outside = lambda h, x, w=w: ((h @ wt + x).tanh(), None)  # noqa: E731
    cell = inside if is_made_in_cell else outside
    for _ in range(4):
        assert_close(gradient_of_weight(wavefold.scan, cell, w), gradient_of_weight(loop, cell, w))


def test_a_view_may_get_a_hook_later_and_has_a_gradient_of_its_own():
    w, xs = random(4, 4), torch.randn(3, 2, 4)
    wt = w.t()
    cell = lambda h, x, w=w: ((h @ wt + x).tanh(), None)  # noqa: E731
    for _ in range(4):
        loss = wavefold.scan(cell, xs[0], xs)[0].sum()
    (plain,) = torch.autograd.grad(loop(cell, xs[0], xs)[0].sum(), wt)
    assert_close(torch.autograd.grad(loss, wt, retain_graph=True), plain)
    hooked(wt).retain_grad()
    loss.backward()
    assert_close([wt.grad, w.grad], [3 * plain, 3 * plain.t()])


def test_a_compiled_scan_keeps_the_backward_pass_of_a_view():
    w = random(4, 4)
    wt = hooked(Reverse.apply(w).t())
    cell = lambda h, x: ((h @ wt + x).tanh(), None)  # noqa: E731
    torch.compiler.reset()
    scan = torch.compile(wavefold.scan, fullgraph=True, backend="eager")
    assert_close(gradient_of_weight(scan, cell, w), gradient_of_weight(loop, cell, w))


class Clip(torch.autograd.Function):
    forward = staticmethod(lambda ctx, w: w.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.1, 0.1))


def test_a_function_is_fine_in_a_cell_where_no_gradient_passes_it():
    w, xs = random(4, 4), torch.randn(3, 2, 4)
    cell = lambda h, x: ((h @ w + x @ Clip.apply(w.detach())).tanh(), None)  # noqa: E731
    assert_close(gradient_of_weight(wavefold.scan, cell, w), gradient_of_weight(loop, cell, w))
    with torch.no_grad():
        cell = lambda h, x: ((h @ Clip.apply(w) + x).tanh(), None)  # noqa: E731
        assert_close(wavefold.scan(cell, xs[0], xs), loop(cell, xs[0], xs))


def test_a_scan_may_run_within_a_function():
    class Slope(torch.autograd.Function):
        @staticmethod
        @torch.enable_grad()
        def forward(ctx, w):
            return gradient_of_weight(wavefold.scan, cell, w)[0]

    w = random(4, 4)
    cell = lambda h, x: ((h @ (w * 2) + x).tanh(), None)  # noqa: E731
    assert_close(Slope.apply(w), gradient_of_weight(loop, cell, w))


@pytest.mark.parametrize("name", ["weight_norm", "orthogonal"])
def test_a_parametrization_of_plain_operations_trains(name):
    linear = getattr(torch.nn.utils.parametrizations, name)(torch.nn.Linear(4, 4))
    cell, weights = lambda h, x: ((linear(h) + x).tanh(), None), list(linear.parameters())
    for _ in range(3):
        got, wanted = (gradient_of_weight(run, cell, weights) for run in (wavefold.scan, loop))
        assert_close(got, wanted, 6e-5)
