"""`dim`, `reverse`, `length`, `lengths` and early exits."""

import dataclasses

import pytest
import torch
from support import assert_close, assert_same_function, loop, random
from test_any_cell import second_derivatives

import wavefold

STEPS, BATCH, WIDTH = 5, 3, 4


def example(device):
    w, init, xs = (
        random(*it, device=device) for it in [(WIDTH, WIDTH), (BATCH, WIDTH), (STEPS, BATCH, WIDTH)]
    )
    return lambda h, x: ((h @ w + x).tanh(), h * x), init, xs, [w, init, xs]


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2])
@pytest.mark.parametrize("reverse", [False, True])
def test_steps_lie_along_any_dimension_and_run_either_way(dim, reverse, device):
    cell, init, xs, sources = example(device)
    last, ys = loop(cell, init, xs.flip(0) if reverse else xs)
    wanted = last, (ys.flip(0) if reverse else ys).movedim(0, dim)
    assert_same_function(
        wavefold.scan(cell, init, xs.movedim(0, dim), dim=dim, reverse=reverse), sources, wanted
    )


def test_a_length_stands_for_xs(device):
    cell, init, xs, sources = example(device)
    got = wavefold.scan(lambda h, _: cell(h, h), init, None, length=STEPS)
    assert_same_function(got, sources, loop(lambda h, _: cell(h, h), init, xs))


def test_a_reversed_scan_needs_no_y(device):
    cell, init, xs, sources = example(device)
    got = wavefold.scan(lambda h, x: (cell(h, x)[0], None), init, xs, reverse=True)
    assert_same_function(got[0], sources, loop(cell, init, xs.flip(0))[0])


@dataclasses.dataclass(frozen=True)
class State:
    total: torch.Tensor
    count: int = 0
    time: float = 0.0


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_carry_may_be_a_dataclass_and_start_from_numbers(is_compiled):
    def cell(state, t):
        return State(0.5 * state.total + xs[t], state.count + 1, state.time + 0.1), state.count * xs[t]

    torch.compiler.reset()
    xs, scan = (
        random(STEPS, BATCH),
        torch.compile(wavefold.scan, backend="eager") if is_compiled else wavefold.scan,
    )
    for start in (1.0, 2.0, 3.0, torch.ones(BATCH)):
        (got, ys), (wanted, their_ys) = (run(cell, State(start), range(STEPS)) for run in (scan, loop_over))
        assert (got.count, got.time, got.total.dtype) == (wanted.count, wanted.time, torch.float32)
        assert_same_function((got.total, ys), [xs], (wanted.total, their_ys))


def loop_over(cell, carry, items):
    return loop(cell, carry, torch.tensor(items))


def test_no_steps_return_the_init():
    cell, init, xs, _ = example("cpu")
    last, ys = wavefold.scan(cell, init, xs[:0])
    assert torch.equal(last, init) and ys.shape == (0, BATCH, WIDTH)


def row_by_row(cell, init, xs, lengths, reverse=False):
    lasts, ys = [], torch.zeros_like(xs)
    for row, length in enumerate(lengths):
        h = init[row : row + 1]
        for step in reversed(range(length)) if reverse else range(length):
            h, ys[step, row] = cell(h, xs[step, row : row + 1])
        lasts.append(h)
    return torch.cat(lasts), ys


@pytest.mark.parametrize("reverse", [False, True])
def test_rows_end_at_their_lengths_whatever_their_padding(reverse, device):
    (cell, init, xs, sources), lengths = example(device), [2, 0, STEPS]
    is_padding = torch.arange(STEPS)[:, None, None] >= torch.tensor(lengths)[:, None]
    padded = xs + torch.where(is_padding, torch.nan, 0).to(device)
    got = wavefold.scan(cell, init, padded, lengths=lengths, reverse=reverse)
    assert_same_function(got, sources, row_by_row(cell, init, xs, lengths, reverse))


def test_padding_may_hold_any_index(device):
    table, tokens = torch.randn(4, WIDTH, device=device), torch.tensor([[1, 2], [3, 99]], device=device)
    ys = wavefold.scan(lambda _, x: (None, table[x]), None, tokens, lengths=[2, 1])[1]
    assert_close(ys, torch.stack([table[[1, 2]], torch.stack([table[3], table[0] * 0])]))


@pytest.mark.parametrize(
    ("lengths", "message"), [([1, 9, 1], "from 0 to"), ([1] * 7, "7 rows"), ([0.5], "integer")]
)
def test_wrong_lengths_are_named(lengths, message):
    with pytest.raises(ValueError, match=message):
        wavefold.scan(*example("cpu")[:3], lengths=lengths)


@pytest.mark.parametrize("is_transformed", [False, True])
def test_rows_that_could_be_several_dimensions_must_be_named(is_transformed):
    def last(lengths):
        scan = lambda xs: wavefold.scan(cell, torch.zeros(2, 2), xs, lengths=lengths)[0]  # noqa: E731
        return torch.func.vjp(scan, torch.ones(3, 2, 2))[0] if is_transformed else scan(torch.ones(3, 2, 2))

    cell, lengths = lambda h, x: (torch.eye(2) @ h + x, None), torch.tensor([3, 1])
    assert last(lengths[None, :]).tolist() == [[3, 1], [3, 1]]
    with pytest.raises(ValueError, match=r"lengths\[None, :\]"):
        last(lengths)


def test_a_compiled_cell_may_compute_with_its_batch_size():
    def scan(xs):
        return wavefold.scan(lambda h, x: (h + x / min(x.shape[0], 8), None), xs[0], xs)

    torch.compiler.reset()
    compiled = torch.compile(scan, backend="aot_eager", dynamic=True)
    for batch in (4, 9):
        assert_close(compiled(torch.ones(3, batch, 1)), scan(torch.ones(3, batch, 1)))


def test_each_row_ends_when_it_is_done(device):
    def collatz(n, _):
        return torch.where(n % 2 == 0, n // 2, 3 * n + 1), n

    starts = torch.tensor([6, 2, 27], device=device)
    last, ys, steps = wavefold.scan_until(collatz, starts, done=lambda n: n == 1, length=10)
    assert (last.tolist(), steps.tolist()) == ([1, 1, 214], [8, 1, 10])
    assert ys[:, 0].tolist() == [6, 3, 10, 5, 16, 8, 4, 2, 0, 0]


def test_one_boolean_ends_the_whole_loop(device):
    square = (random(BATCH, device=device).abs() + 1).detach().requires_grad_()
    newton = lambda root, _: ((root + square / root) / 2, None)  # noqa: E731
    is_close = lambda root: (root * root - square).abs().max() < 1e-2  # noqa: E731
    root, _, steps = wavefold.scan_until(newton, square, done=is_close, length=50)
    wanted, count = newton(square, None)[0], 1
    while not is_close(wanted):
        wanted, count = newton(wanted, None)[0], count + 1
    assert steps == count
    assert_same_function(root, [square], wanted)


def test_layers_take_the_same_options(device):
    (cell, init, xs, sources), lengths = example(device), [2, 4, STEPS]
    got = wavefold.scan_layers(
        [cell] * 2, [init] * 2, xs.transpose(0, 1), dim=1, reverse=True, lengths=lengths
    )
    first, between = row_by_row(cell, init, xs, lengths, True)
    second, ys = row_by_row(cell, init, between, lengths, True)
    assert_same_function(got, sources, ([first, second], ys.transpose(0, 1)))


def test_the_options_have_second_derivatives():
    (cell, init, xs, sources), lengths = example("cpu"), [2, 0, STEPS]
    last, ys = wavefold.scan(cell, init, xs.transpose(0, 1), dim=1, reverse=True, lengths=lengths)
    results = (last, ys.transpose(0, 1)), row_by_row(cell, init, xs, lengths, True)
    assert_close(*[second_derivatives(it, sources) for it in results], 2e-4)
    never = wavefold.scan_until(cell, init, xs, done=lambda h: h[:, 0] > 2)[:2]
    assert_close(*[second_derivatives(it, sources) for it in (never, loop(cell, init, xs))], 2e-4)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_the_options_compile_whole(is_dynamic):
    cell, init, xs, sources = example("cpu")

    def scans(init, xs, lengths):
        ragged = wavefold.scan(cell, init, xs.transpose(0, 1), dim=1, reverse=True, lengths=lengths)
        done = lambda h: h[:, 0] > 0  # noqa: E731
        return ragged, wavefold.scan_until(lambda h, _: cell(h, h), init, done=done, length=len(xs))

    torch.compiler.reset()
    arguments = init, xs, torch.tensor([2, 0, STEPS])
    got = torch.compile(scans, fullgraph=True, backend="aot_eager", dynamic=is_dynamic)(*arguments)
    assert_same_function(got, sources, scans(*arguments))


def test_an_exported_scan_serves_any_length_and_batch():
    class Model(torch.nn.Module):
        def forward(self, xs):
            return wavefold.scan(lambda h, x: (cell(x, h), h.view(-1, 2, 2)), xs[:, 0], xs, dim=1)

    cell, sizes = torch.nn.GRUCell(WIDTH, WIDTH), dict(enumerate(torch.export.dims("batch", "length", min=2)))
    exported = torch.export.export(Model(), (torch.randn(BATCH, STEPS, WIDTH),), dynamic_shapes=(sizes,))
    xs = torch.randn(7, 9, WIDTH)
    assert_close(exported.module()(xs), Model()(xs))
