"""torch.compile, torch.export, streams and CUDA graphs."""

import pytest
import torch
from support import (
    LayerNormCell,
    assert_close,
    assert_same_function,
    gradients,
    leaves,
    loop,
    loop_layers,
    random,
)
from test_nn import BATCH, HIDDEN, LENGTH, pair
from test_operations import FAMILIES
from test_scan import CELLS, WIDTH, example, mixed_dtypes

import wavefold


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def test_a_module_compiles_whole_for_any_size(device):
    ours, theirs = pair("LSTM", device, num_layers=3, input_size=HIDDEN)
    # Inductor needs a C++ compiler for the CPU, and takes long with it.
    module = compiled(ours, "inductor" if device == "cuda" else "aot_eager", dynamic=True)
    for length in (LENGTH, 9):
        x = random(length, BATCH, HIDDEN, device=device)
        assert_same_function(module(x), [x, *ours.parameters()], theirs(x), [x, *theirs.parameters()])


def test_a_module_exports():
    ours, theirs = pair("GRU")
    x = torch.randn(LENGTH, BATCH, 7)
    assert_close(torch.export.export(ours, (x,)).module()(x), theirs(x))


def test_the_descriptions_in_exported_files_keep_their_meaning():
    """Each is as a release wrote it."""
    x, h, w, u = torch.randn(3, 2, 4), torch.randn(1, 2, 4), torch.randn(4, 4), torch.randn(4, 4)
    wanted = loop(lambda h, x: ((x @ w.T + h @ u.T).tanh(),) * 2, h[0], x)[1]
    stack = '["stack",["rnn-tanh",[4,4,1,0],[false,false,false,false],0.0,["weight_ih_l0","weight_hh_l0"]]]'
    cells = (
        '["cells",[[[["x",[],[4],0.0],["carry",[],[4],0.0],["transposed",[],[4,4],0.0],["matmul",[0,2],[],0.0],'
        '["weight",[],[4,4],0.0],["matmul",[1,4],[],0.0],["add",[3,5],[],0.0],["tanh",[6],[],0.0]],[7],[7]]]]'
    )

    def run(text, *inputs):
        return torch.ops.wavefold.run(text, inputs, torch.float32, torch.float32)

    assert_close([run(stack, x, h, w, u)[0], run(cells, x, h[0], w, u.T)[1]], [wanted, wanted])
    for text, message in [('["loops",[]]', "a later wavefold"), (cells.replace("[6]", "[7]"), "damaged")]:
        with pytest.raises(ValueError, match=message):
            run(text, x)


@pytest.mark.parametrize("make", CELLS)
def test_a_scan_compiles_whole(make):
    cell, init, xs, sources = example(make, "cpu")
    scan = lambda init, xs: wavefold.scan(cell, init, xs)  # noqa: E731
    assert_same_function(compiled(scan)(init, xs), sources, scan(init, xs))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_operation_compiles(family):
    xs, w = torch.randn(3, BATCH, WIDTH), torch.randn(WIDTH)
    scan = lambda: wavefold.scan(lambda _, x: (None, tuple(family(x, w))), None, xs)  # noqa: E731
    assert_close(compiled(scan, "eager")(), scan(), 0)


def test_a_compiled_scan_sees_new_numbers_and_draws_at_each_step():
    def scan(rate, noise):
        return wavefold.scan(lambda h, x: (h * rate + x + noise(2, 4), h), xs[0], xs)

    xs, function = torch.randn(3, 2, 4), compiled(scan)
    for rate in (0.5, 0.25, 0.125):
        assert_close(function(rate, torch.ones), scan(rate, torch.ones))
    last, ys = function(0.0, torch.rand)
    assert not torch.allclose(last - xs[2], ys[2] - xs[1], atol=1e-3)


def test_a_compiled_scan_has_the_same_dtypes_and_ignores_unused_outputs():
    arguments = mixed_dtypes("cpu")
    got, wanted = leaves(compiled(lambda: wavefold.scan(*arguments))()), leaves(wavefold.scan(*arguments))
    assert [it.dtype for it in got] == [it.dtype for it in wanted]
    assert_close(got, wanted, 0)
    xs = torch.zeros(3, 2, 4, requires_grad=True)
    compiled(
        lambda: wavefold.scan(lambda h, x: (h + x, x.sqrt()), torch.zeros(2, 4), xs)[0].sum()
    )().backward()
    assert torch.equal(xs.grad, torch.ones_like(xs))


def test_a_cell_that_breaks_the_graph_still_runs():
    def cell(h, x):
        torch._dynamo.graph_break()
        return h + x, h

    xs = torch.randn(3, 2, 4)
    scan = torch.compile(lambda: wavefold.scan(cell, xs[0], xs), backend="aot_eager")
    assert_close(scan()[0], xs[0] + xs.sum(0))


def test_layers_compile_whole_for_any_size(device):
    cells = torch.nn.ModuleList(LayerNormCell(HIDDEN, HIDDEN) for _ in range(2)).to(device)

    def run(scan_layers, xs):
        zeros = xs.new_zeros(xs.shape[1:])
        return scan_layers(cells, [(zeros, zeros)] * 2, xs)

    function = compiled(lambda xs: run(wavefold.scan_layers, xs), dynamic=True)
    for length, batch in ((LENGTH, BATCH), (4, 3)):
        xs = random(length, batch, HIDDEN, device=device)
        assert_same_function(function(xs), [xs, *cells.parameters()], run(loop_layers, xs))


@pytest.mark.gpu
def test_a_captured_step_follows_its_inputs_and_weights():
    ours, theirs = pair("LSTM", "cuda", num_layers=3, input_size=HIDDEN)
    cell, init, xs, sources = example(CELLS[0], "cuda")
    x = random(LENGTH, BATCH, HIDDEN, device="cuda")

    def step(module):
        output = module(x)[0], wavefold.scan(cell, init, xs)[1]
        return [it.detach() for it in output], gradients(output, [x, *module.parameters(), *sources])

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(ours)
    with torch.cuda.graph(graph, stream=side):
        captured = step(ours)
    for _ in range(3):
        for tensor in (x, xs, *ours.parameters(), *cell.parameters()):
            tensor.data += 0.05 * torch.randn_like(tensor)
        theirs.load_state_dict(ours.state_dict())
        # A call of another size must not disturb the graph.
        ours(torch.zeros(40, BATCH, HIDDEN, device="cuda"))
        graph.replay()
        assert_close(captured, step(theirs), 6e-5)


@pytest.mark.gpu
def test_calls_queue_on_the_current_stream_without_waiting():
    ours, theirs = pair("LSTM", "cuda", num_layers=3, input_size=HIDDEN)
    inputs = torch.randn(2, LENGTH, BATCH, HIDDEN, device="cuda")
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    # The first round compiles, and fills the allocator's pools.
    for cycles in (1, 1_000_000_000):
        results.clear()
        torch.cuda.synchronize()
        for stream, x in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(cycles)
                output = ours(x * cycles**0.05)[0]
                results.append((output.detach(), gradients(output, ours.parameters())))
                del output
    assert not any(stream.query() for stream in streams)
    torch.cuda.synchronize()
    for result, x in zip(results, inputs, strict=True):
        output = theirs(x * cycles**0.05)[0]
        assert_close(result, (output, gradients(output, theirs.parameters())), 6e-5)
