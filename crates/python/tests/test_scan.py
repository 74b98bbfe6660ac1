import gc
import weakref
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from support import (
    TOLERANCE,
    LayerNormCell,
    assert_close,
    assert_same_function,
    leaves,
    loop,
    loop_layers,
    random,
)

import wavefold

LENGTH, BATCH, WIDTH, HIDDEN = 6, 5, 8, 16

# Each of the next five gives a cell, its init and xs, and the other tensors that need gradients.


def layer_norm_lstm(new, device):
    cell = LayerNormCell(WIDTH, HIDDEN).to(device)
    return (cell, (new(BATCH, HIDDEN), new(BATCH, HIDDEN)), new(LENGTH, BATCH, WIDTH), [*cell.parameters()])


def minimal_gru(new, device):
    w, b = new(2 * HIDDEN, WIDTH, scale=0.3), new(2 * HIDDEN)

    def cell(h, x):
        gate, candidate = F.linear(x, w, b).split(HIDDEN, dim=1)
        h = torch.lerp(h, candidate, gate.sigmoid())
        return h, h

    return cell, new(BATCH, HIDDEN), new(LENGTH, BATCH, WIDTH), [w, b]


def exponential_gates(new, device):
    w, u = new(WIDTH, 4 * HIDDEN, scale=0.3), new(4 * HIDDEN, HIDDEN, scale=0.2)

    def cell(state, x):
        gates = x @ w
        gates += state["h"] @ u.t()
        i, f, z, o = gates.chunk(4, -1)
        f = F.logsigmoid(f) + state["m"]
        m = torch.maximum(f, i)
        i, f = (i - m).exp(), (f - m).exp()
        c, n = f * state["c"] + i * z.tanh(), f * state["n"] + i
        h = o.sigmoid() * c / n
        return {"m": m, "n": n, "c": c, "h": h}, h

    init = {name: new(BATCH, HIDDEN) for name in "hcm"} | {"n": torch.ones(BATCH, HIDDEN, device=device)}
    return cell, init, new(LENGTH, BATCH, WIDTH), [w, u]


def masked_with_context(new, device):
    gru, context, rate = (torch.nn.GRUCell(WIDTH + 8, HIDDEN, device=device), new(BATCH, 8), new(HIDDEN))

    def cell(h, step):
        x, is_valid = step
        h = torch.where(is_valid[:, None], gru(torch.cat([x, context], 1), h * rate.sigmoid()), h)
        return h, (h, h.mean(-1))

    xs = new(LENGTH, BATCH, WIDTH), torch.rand(LENGTH, BATCH, device=device) < 0.7
    return cell, new(BATCH, HIDDEN), xs, [context, rate, *gru.parameters()]


def attending_decoder(new, device):
    lstm, memory = (torch.nn.LSTMCell(WIDTH + HIDDEN, HIDDEN, device=device), new(BATCH, 4, HIDDEN))

    def cell(state, x):
        weights = (memory * state[0].unsqueeze(1)).sum(-1).softmax(-1)
        read = torch.bmm(weights.unsqueeze(1), memory).squeeze(1)
        return lstm(torch.cat((x, read), dim=-1), state), weights

    init = new(BATCH, HIDDEN), new(BATCH, HIDDEN)
    return cell, init, new(LENGTH, BATCH, WIDTH), [memory, *lstm.parameters()]


CELLS = [layer_norm_lstm, minimal_gru, exponential_gates, masked_with_context, attending_decoder]


def example(make, device):
    cell, init, xs, others = make(lambda *shape, **scale: random(*shape, device=device, **scale), device)
    return (cell, init, xs, [tensor for tensor in leaves([init, xs, others]) if tensor.requires_grad])


@pytest.mark.parametrize("make", CELLS)
def test_a_cell_is_its_loop(make, device):
    cell, init, xs, sources = example(make, device)
    assert_same_function(wavefold.scan(cell, init, xs), sources, loop(cell, init, xs))


@pytest.mark.parametrize("width", [HIDDEN, WIDTH])
def test_layers_are_their_loops(width, device):
    cells = torch.nn.ModuleList(LayerNormCell(inputs, HIDDEN) for inputs in (width, HIDDEN, HIDDEN)).to(
        device
    )
    inits = [(random(BATCH, HIDDEN, device=device), random(BATCH, HIDDEN, device=device)) for _ in cells]
    xs = random(LENGTH, BATCH, width, device=device)
    got, wanted = wavefold.scan_layers(cells, inits, xs), loop_layers(cells, inits, xs)
    assert_same_function(got, [xs, inits, *cells.parameters()], wanted)


def test_a_trace_follows_its_tensors_numbers_and_sizes():
    State = namedtuple("State", ["h"])
    settings = {"rate": 0.5, "w": torch.randn(4, 4)}

    def cell(state, x):
        h = (settings["rate"] * state.h @ settings["w"] + x).tanh()
        return State(h), h

    for change, length, batch in [
        ({}, 3, 4),
        ({"rate": 0.25}, 3, 4),
        ({"w": torch.eye(4)}, 5, 1),
        ({}, 1, 0),
    ]:
        settings.update(change)
        init, xs = State(torch.randn(batch, 4)), torch.randn(length, batch, 4)
        got = wavefold.scan(cell, init, xs)
        assert isinstance(got[0], State)
        assert_close(got, loop(cell, init, xs))
    last, ys = wavefold.scan(cell, init := State(torch.randn(2, 4)), torch.zeros(0, 2, 4))
    assert torch.equal(last.h, init.h) and ys.shape == (0, 2, 4)


RATE = 0.5


class Changeable(torch.nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.linear, self.gains, self.switch = torch.nn.Linear(4, 4), [1.0], None

    def forward(self, h, x):
        h = (RATE * self.linear(h) * self.gains[-1] + x + self.offset).tanh()
        return h, -h if self.switch is not None and self.switch else h


@pytest.mark.parametrize(
    "change",
    [
        lambda cell, patch: patch.setitem(globals(), "RATE", 0.25),
        lambda cell, patch: patch.setattr(Changeable, "offset", 1.0),
        lambda cell, patch: setattr(cell, "offset", 1.0),
        lambda cell, patch: patch.setattr(Changeable.forward, "__code__", (lambda _, h, x: (h, x)).__code__),
        lambda cell, patch: cell.gains.append(2.0),
        lambda cell, patch: setattr(cell.linear, "weight", torch.nn.Parameter(torch.eye(4))),
        lambda cell, patch: setattr(cell.linear.weight, "data", torch.eye(4)),
        lambda cell, patch: setattr(cell.linear, "bias", None),
        lambda cell, patch: setattr(cell, "linear", torch.nn.Tanh()),
        lambda cell, patch: cell.linear.register_forward_hook(lambda module, inputs, output: -output),
    ],
)
def test_a_kept_trace_sees_each_change(change, monkeypatch):
    cell, arguments = Changeable(), (torch.randn(2, 4), torch.randn(3, 2, 4))
    for _ in range(2):
        wavefold.scan(cell, *arguments)
    with monkeypatch.context() as patch:
        # By now the cell is not traced any more.
        patch.delattr("wavefold._eager.Recording")
        before = wavefold.scan(cell, *arguments)
    assert_same_function(before, cell.parameters(), loop(cell, *arguments), [*cell.parameters()])
    change(cell, monkeypatch)
    after = wavefold.scan(cell, *arguments)
    assert_close(after, loop(cell, *arguments))
    assert not torch.equal(before[1], after[1])


def test_a_kept_trace_follows_a_transposed_weight(monkeypatch):
    w, init, xs = random(4, 4), torch.randn(2, 4), torch.randn(3, 2, 4)
    cell = lambda h, x: ((h @ w.t() + x @ w.T).tanh(), h)  # noqa: E731
    for _ in range(2):
        wavefold.scan(cell, init, xs)
    monkeypatch.delattr("wavefold._eager.Recording")
    w.data = torch.randn(4, 4)
    assert_same_function(wavefold.scan(cell, init, xs), [w], loop(cell, init, xs))


def test_no_trace_is_kept_of_a_cell_that_reads_a_value():
    module, init, xs = Changeable(), torch.randn(2, 4), torch.randn(1, 2, 4)
    module.switch = torch.tensor(False)
    for call in range(4):
        module.switch.fill_(call == 3)
        assert_close(wavefold.scan(module, init, xs), loop(module, init, xs))


@pytest.mark.parametrize("refers_to_itself", [False, True])
def test_a_kept_trace_does_not_keep_its_cell_alive(refers_to_itself):
    cell = Changeable()
    cell.method = cell.forward if refers_to_itself else None
    for _ in range(3):
        wavefold.scan(cell, torch.zeros(2, 4), torch.zeros(3, 2, 4))
    weight = weakref.ref(cell.linear.weight)
    del cell
    gc.collect()
    assert weight() is None


def test_dropout_differs_by_layer_step_and_row():
    dropout, xs = torch.nn.Dropout(0.5), torch.ones(20, 8, 64, requires_grad=True)
    cells = [lambda _, x: (None, dropout(x))] * 2
    _, ys = wavefold.scan_layers(cells, [None, None], xs)
    assert ys.unique().tolist() == [0, 4] and abs(ys.mean() - 1) < 0.1
    assert len(ys.flatten(0, 1).unique(dim=0)) == 20 * 8
    assert torch.equal(torch.autograd.grad(ys.sum(), xs)[0], ys)
    dropout.eval()
    assert torch.equal(wavefold.scan_layers(cells, [None, None], xs)[1], xs)


def test_autocast_leaves_a_carry_in_float32_where_the_loop_does(device):
    cell, init, xs, sources = example(layer_norm_lstm, device)
    with torch.autocast(device, torch.float16):
        got = wavefold.scan(cell, init, xs)
    assert got[0][1].dtype == torch.float32
    assert_same_function(got, sources, loop(cell, init, xs), tolerance=1e-2)


def test_an_unused_output_spoils_no_gradient(device):
    cell, xs = (lambda h, x: (h + x, x.sqrt()), torch.zeros(3, 2, 4, device=device, requires_grad=True))
    (gradient,) = torch.autograd.grad(wavefold.scan(cell, xs[0].detach(), xs)[0].sum(), xs)
    assert torch.equal(gradient, torch.ones_like(xs))


def mixed_dtypes(device):
    """Each result would overflow in float16, except those that stay so."""
    gain, w = torch.full((4,), 1000.0, device=device), torch.eye(4, device=device)

    def cell(h, x):
        narrow = (x.float().square().sqrt().type_as(x), x.sign(), x * gain[0] ** -1, x > 0)
        return h + x * gain, (x * gain, x.float().square() @ w, x.softmax(1, torch.float32), *narrow)

    xs = torch.full((3, 2, 4), 300.0, device=device).half()
    return cell, xs[0], xs


def test_results_have_the_dtypes_of_the_loop(device):
    got, wanted = (leaves(run(*mixed_dtypes(device))) for run in (wavefold.scan, loop))
    assert [it.dtype for it in got] == [it.dtype for it in wanted]
    assert_close(got, wanted, 1e-3)


def widening(device):
    """As in Mamba. In bfloat16, the state would soon stop growing."""

    def cell(h, x):
        h = 0.999 * h + x
        return h, h.bfloat16()

    xs = torch.rand(300, BATCH, WIDTH, device=device)
    return cell, torch.zeros_like(xs[0], dtype=torch.bfloat16), xs


def narrowing(device):
    linear = torch.nn.Linear(2 * WIDTH, WIDTH, device=device)

    def cell(h, x):
        h = linear(torch.cat([h, x], -1)).tanh()
        return h, (h, h.float())

    xs = torch.randn(LENGTH, BATCH, WIDTH, device=device)
    return cell, torch.zeros_like(xs[0]), xs


def halves_with_a_wide_result(device):
    xs = torch.rand(LENGTH, BATCH, WIDTH, device=device).bfloat16()
    return lambda h, x: (torch.maximum(h, x), x.float().exp()), xs[0], xs


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("make", [widening, narrowing, halves_with_a_wide_result])
def test_results_under_autocast_are_no_narrower_than_the_inputs_or_the_loops(make, is_compiled, device):
    cell, init, xs = make(device)
    torch.compiler.reset()

    def scan():
        results = leaves(wavefold.scan(cell, init, xs))
        return results, [it.dtype for it in results]

    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        got, seen = (torch.compile(scan, backend="aot_eager", fullgraph=True) if is_compiled else scan)()
        wanted = leaves(loop(cell, init, xs))
    assert [it.dtype for it in got] == seen == [torch.promote_types(it.dtype, xs.dtype) for it in wanted]
    for ours, theirs in zip(got, wanted, strict=True):
        is_rounded = make is narrowing or theirs.dtype == torch.bfloat16
        assert_close(ours, theirs, TOLERANCE[torch.bfloat16 if is_rounded else torch.float32])


def test_a_cell_that_asks_its_xs_for_their_dtype_and_width_is_traced_once_for_all_lengths(capsys):
    def run(scan, key):
        def cell(h, x):
            print("traced")
            h = 0.9 * h + x.float() / key.shape[-1]
            return h, h.to(key.device, key.dtype)

        return scan(cell, torch.zeros(key.shape[1:]), key)

    for length, dtype, traces in (
        (5, torch.half, 1),
        (6, torch.half, 0),
        (6, torch.float, 1),
        (7, torch.half, 0),
    ):
        key = torch.randn(length, BATCH, WIDTH).to(dtype)
        wanted = run(loop, key)
        capsys.readouterr()
        got = run(wavefold.scan, key)
        assert capsys.readouterr().out.count("traced") == traces
        assert got[1].dtype == dtype
        assert_close(got, wanted, 1e-3)


def test_a_cell_that_reads_the_length_of_its_xs_follows_it():
    def last(key):
        return wavefold.scan(lambda h, x: (h + x / key.size(0), None), torch.zeros(2, 4), key)[0]

    for length in 2, 4, 8:
        assert last(torch.ones(length, 2, 4)).eq(1).all()


def test_the_buffer_of_a_cloned_init_may_take_the_last_carry_before_the_backward_pass():
    def cell(h, x):
        h = torch.tanh(0.9 * h + x)
        return h, h

    xs, buffer = random(LENGTH, BATCH, WIDTH), torch.randn(BATCH, WIDTH)
    wanted = loop(cell, buffer, xs)
    got, without_clone = (wavefold.scan(cell, init, xs) for init in (buffer.clone(), buffer))
    buffer.copy_(got[0].detach())
    assert_same_function(got, [xs], wanted)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        without_clone[1].sum().backward()


def test_a_weight_may_pass_through_dropout_that_is_off():
    w, dropout, arguments = (torch.randn(4, 4), torch.nn.Dropout().eval(), (None, torch.randn(3, 2, 4)))
    cell = lambda _, x: (None, x @ dropout(w))  # noqa: E731
    with torch.inference_mode():
        assert_close(wavefold.scan(cell, *arguments), loop(cell, *arguments))


def test_a_cell_may_change_what_it_has_just_made():
    cell = lambda h, x: (h + x * torch.tensor([1.0, 2.0]).mul_(2) * torch.ones(2).add_(1), h)  # noqa: E731
    arguments = torch.zeros(3, 2), torch.randn(4, 3, 2)
    assert_close(wavefold.scan(cell, *arguments), loop(cell, *arguments))


def test_an_inner_loop_computes_a_function_of_a_weight_once():
    weight = torch.randn(4, requires_grad=True)

    def cell(h, x):
        for _ in range(3):
            h = torch.tanh(h * F.softplus(weight).sqrt() + x)
        return h, h

    init, xs = torch.zeros(2, 4), torch.randn(5, 2, 4)
    results = [scan(cell, init, xs)[1] for scan in (wavefold.scan, loop)]
    assert_close(*results)
    assert_close(*[torch.autograd.grad(it.sum(), weight, retain_graph=True)[0] for it in results])
    nodes, waiting = set(), [results[0].grad_fn]
    while waiting:
        nodes.add(node := waiting.pop())
        waiting += [it for it, _ in node.next_functions if it is not None]
    assert sum("Softplus" in node.name() for node in nodes) == 1
