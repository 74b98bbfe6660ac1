import inspect

import pytest
import torch
import torch.nn.functional as F

import wavefold


class Spike(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x > 0).float())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Recomputing(Reversal):
    forward = staticmethod(torch.enable_grad()(lambda ctx, x: x * 1))


HOOKED = torch.nn.Tanh()
HOOKED.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))


@pytest.mark.parametrize(
    "body", [Spike.apply, Reversal.apply, Recomputing.apply, HOOKED, torch.no_grad()(lambda x: x.clone())]
)
def test_a_gradient_of_the_cells_own_is_refused(body):
    with pytest.raises(NotImplementedError, match="use detach"):
        wavefold.scan(lambda _, x: (None, body(x)), None, torch.zeros(3, 2, 4))


def test_a_stand_in_lends_no_memory():
    with pytest.raises((BufferError, RuntimeError), match="meta"):
        wavefold.scan(lambda _, x: (None, torch.utils.dlpack.to_dlpack(x)), None, torch.zeros(3, 2, 4))


def test_state_beside_the_carry_is_refused():
    total = 0

    def cell(h, x):
        nonlocal total
        total = total + x
        return h, total

    with pytest.raises(NotImplementedError, match="return it in the carry"):
        wavefold.scan(cell, None, torch.zeros(3, 2, 4))


COUNT, STATISTICS = torch.zeros(()), torch.ones(2, 4).unbind()


@pytest.mark.parametrize(
    ("name", "reason", "body"),
    [
        ("cumsum", "lists the operations", lambda x: torch.cumsum(x, 1)),
        ("data", "lists the operations", lambda x: x.data),
        ("batch_norm", "lists the operations", lambda x: F.batch_norm(x, None, None, training=True)),
        ("mean", "mix the rows", lambda x: x - x.mean(0)),
        ("sum", "mix the rows", lambda x: x / x.sum()),
        ("__mul__", "mix the rows", lambda x: x * x.sum(1)),
        ("__getitem__", "mix the rows", lambda x: x[0]),
        ("view", "mix the rows", lambda x: x.view(-1, 2)),
        ("cat", "mix the rows", lambda x: torch.cat([x, x])),
        ("matmul", "mix the rows", lambda x: torch.matmul(torch.eye(4), x)),
        ("__bool__", "torch.where", lambda x: x if x > 0 else -x),
        ("sigmoid_", "not in place", lambda x: (x + 1).chunk(2, 1)[0].sigmoid_()),
        ("div", "these arguments", lambda x: torch.div(x, 2, rounding_mode="floor")),
        ("var", "these arguments", lambda x: x.var(True)),
        ("einsum", "mix the rows", lambda x: torch.einsum("ai,bi->ab", x, x)),
        ("randn", "same numbers", lambda x: x + torch.randn(4, 4)),
        ("rand", "same numbers", lambda x: x + torch.rand(4, generator=torch.Generator())),
        ("mul_", "was used already", lambda x: x * (gain := torch.ones(4)) + gain.mul_(2)),
        (
            "native_batch_norm",
            "from outside",
            lambda x: x * F.batch_norm(torch.eye(4), *STATISTICS, training=True),
        ),
        ("scan", "another scan", lambda x: wavefold.scan(lambda h, y: (h, y), x, torch.zeros(1, 4, 4))),
        ("add_", "from outside the cell", lambda x: x * COUNT.add_(1)),
    ],
)
def test_what_cannot_be_compiled_is_named_with_its_line(name, reason, body):
    with pytest.raises(NotImplementedError, match=f"`{name}`: .*{reason}") as refusal:
        wavefold.scan(lambda _, x: (None, body(x)), None, torch.zeros(3, 4, 4))
    assert f"{__file__}:{inspect.getsourcelines(body)[1]}:" in str(refusal.value)


@pytest.mark.parametrize(
    ("cell", "init", "xs", "kind", "message"),
    [
        (lambda h, x: h + x, torch.zeros(2, 4), torch.zeros(3, 2, 4), TypeError, r"return \(carry, y\)"),
        (lambda h, x: (x, x), torch.zeros(2, 1), torch.zeros(3, 2, 4), ValueError, "keep its form"),
        (lambda h, x: (h, h), torch.zeros(4), torch.zeros(3, 2, 4), ValueError, "the batch of 2"),
        (lambda h, x: (h, h), 0.0, torch.zeros(3, 2, 4), TypeError, "holds a float"),
        (lambda h, x: (h, x), None, torch.zeros(3), ValueError, r"\[length, batch\]"),
        (lambda h, x: (h, x), None, torch.zeros(3, 2).long(), TypeError, "got torch.int64"),
        (lambda h, x: (h, x + torch.ones(5)), None, torch.zeros(3, 2, 4), RuntimeError, "do not broadcast"),
        (lambda h, x: (h, x.narrow(1, 1, 4)), None, torch.zeros(3, 2, 4), IndexError, "exceed a dimension"),
    ],
)
def test_mistakes_are_named(cell, init, xs, kind, message):
    with pytest.raises(kind, match=message):
        wavefold.scan(cell, init, xs)
