"""What cannot work is refused with the user's line, the cause and a rewrite."""

import inspect

import pytest
import torch

import wavefold


def scan(body):
    return wavefold.scan(lambda _, x: (None, body(x)), None, torch.zeros(3, 4, 4))


@pytest.mark.parametrize(
    ("reason", "body"),
    [
        ("`item`: .*torch.where", lambda x: x if x.sum() > 0 else -x),
        ("`item`: .*index a tensor", lambda x: x * int(x[0, 0])),
        ("`tolist`", lambda x: x * x.tolist()[0][0]),
        ("`numpy`: only torch's", lambda x: torch.from_numpy(x.detach().numpy())),
        ("`nonzero`: the shape .*mask", lambda x: x.nonzero()),
        ("the shape .*mask", lambda x: x[x > 0].sort()[0]),
        ("`linalg_eig`: .*outside the cell", lambda x: torch.linalg.eig(x)[0]),
        ("`backward`: .*torch.autograd.grad", lambda x: x.sum().backward()),
    ],
)
def test_what_cannot_be_compiled_is_named_with_its_line(reason, body):
    with pytest.raises(NotImplementedError, match=reason) as refusal:
        scan(body)
    assert f"{__file__}:{inspect.getsourcelines(body)[1]}:" in str(refusal.value)


def test_all_problems_are_named_at_once():
    def body(x):
        if x.sum() > 0:
            x = -x
        x = torch.linalg.eig(x)[1].real
        return x * float(x.max())

    with pytest.raises(NotImplementedError) as refusal:
        scan(body)
    for offset in (1, 3, 4):
        assert f"{__file__}:{body.__code__.co_firstlineno + offset}:" in str(refusal.value)


def test_a_step_has_a_longest_length(monkeypatch):
    monkeypatch.setattr("wavefold._trace.values._MOST_STEPS", 100)
    with pytest.raises(NotImplementedError, match="unrolled"):
        scan(lambda x: wavefold.scan(lambda h, _: (h.sin(), None), x, None, length=10**9)[0])


def test_a_stand_in_lends_no_memory():
    with pytest.raises((BufferError, RuntimeError), match="data pointer"):
        scan(torch.utils.dlpack.to_dlpack)


def test_state_beside_the_carry_is_refused():
    total = 0

    def body(x):
        nonlocal total
        total = total + x
        return total

    with pytest.raises(NotImplementedError, match="`total`.* in the carry"):
        scan(body)
    assert total == 0


def test_so_is_a_counter_in_python():
    class Alternating(torch.nn.Module):
        t = 0

        def forward(self, x):
            self.t += 1
            return x if self.t % 2 else -x

    with pytest.raises(NotImplementedError, match=r"changes `body\.t`"):
        scan(Alternating())


@pytest.mark.parametrize(
    ("cell", "init", "xs", "kind", "message"),
    [
        (lambda h, x: h + x, torch.zeros(2, 4), torch.zeros(3, 2, 4), TypeError, r"return \(carry, y\)"),
        (lambda h, x: (x, x), torch.zeros(2, 1), torch.zeros(3, 2, 4), ValueError, "keep its form"),
        (lambda h, x: (h.long(), x), torch.zeros(2), torch.zeros(3, 2), ValueError, "keep its dtype"),
        (lambda h, x: (h, h), "0", torch.zeros(3, 2, 4), TypeError, "holds `str`"),
        (torch.nn.GRUCell(4, 4), torch.zeros(2, 4), torch.zeros(3, 2, 4), TypeError, r"takes \(x, h\)"),
        (lambda h, x: (h, h), torch.zeros(2), None, ValueError, "`length` must say"),
        (lambda h, x: (h, x), None, (torch.zeros(3), torch.zeros(4)), ValueError, "must have 3 steps"),
        (
            lambda h, x: (h, x + torch.ones(5)),
            None,
            torch.zeros(3, 2, 4),
            RuntimeError,
            "broadcast|must match",
        ),
        (lambda h, x: (h, x.narrow(1, 1, 4)), None, torch.zeros(3, 2, 4), RuntimeError, "exceeds dimension"),
    ],
)
def test_mistakes_are_named(cell, init, xs, kind, message):
    with pytest.raises(kind, match=message):
        wavefold.scan(cell, init, xs)
