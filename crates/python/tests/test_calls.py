"""How calls run: what the forward pass saves, which tensors are read where they lie, and warm calls."""

import copy

import pytest
import torch
from support import TOLERANCE, assert_close, assert_same_function, gradients, loop, random
from torch.utils.checkpoint import checkpoint

import wavefold

LENGTH, BATCH, WIDTH = 9, 5, 16


def pair(device, kind="LSTM", width=WIDTH, layers=2, **options):
    theirs = getattr(torch.nn, kind)(width, width, layers, device=device, **options)
    return wavefold.convert(copy.deepcopy(theirs)), theirs


def compare(ours, theirs, x, tolerance=TOLERANCE[torch.float32]):
    assert_same_function(ours(x), [x, *ours.parameters()], theirs(x), [x, *theirs.parameters()], tolerance)


@pytest.fixture
def poisoned():
    """`torch.empty` then fills floats with NaN, and bytes with 255."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def test_a_retained_graph_gives_the_same_gradients_again(device):
    ours, x = pair(device)[0], random(LENGTH, BATCH, WIDTH, device=device)
    loss, sources = ours(x)[0].square().sum(), [x, *ours.parameters()]
    first = torch.autograd.grad(loss, sources, retain_graph=True)
    assert_close(torch.autograd.grad(loss, sources), first, 0)


def test_a_result_may_be_changed_in_place_before_the_backward_pass(device):
    (ours, theirs), x = pair(device), random(LENGTH, BATCH, WIDTH, device=device)
    assert_same_function(
        ours(x)[0].relu_(), [x, *ours.parameters()], theirs(x)[0].relu(), [x, *theirs.parameters()]
    )


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoints(is_reentrant, device):
    (ours, theirs), x = pair(device), random(LENGTH, BATCH, WIDTH, device=device)
    checkpoint(lambda x: ours(ours(x)[0])[1][0], x, use_reentrant=is_reentrant).square().sum().backward()
    theirs(theirs(x)[0])[1][0].square().sum().backward()
    assert_close([it.grad for it in ours.parameters()], [it.grad for it in theirs.parameters()], 6e-5)


def test_saved_tensors_may_wait_on_the_cpu(device):
    (ours, theirs), x = pair(device), random(LENGTH, BATCH, WIDTH, device=device)
    with torch.autograd.graph.save_on_cpu():
        results = ours(x)
    assert_same_function(results, [x, *ours.parameters()], theirs(x), [x, *theirs.parameters()])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_backward_pass_reads_the_gates_and_states_that_were_saved(is_compiled, device):
    torch.compiler.reset()
    ours, saved = pair(device, width=64, dtype=torch.float16)[0], []
    bytes_per_unit = {"cpu": 24, "cuda": 14}[device]
    call = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True) if is_compiled else ours
    for length in (40, 50):
        x = torch.randn(length, 32, 64, device=device, dtype=torch.float16)
        with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
            loss = call(x)[0].sum()
        (memory,) = [it for it in saved if it.dtype == torch.uint8]
        assert 0 <= len(memory) / (2 * x.numel()) - bytes_per_unit < 0.1
        assert torch.autograd.grad(loss, ours.weight_hh_l0, retain_graph=True)[0].any()
        memory.data.zero_()
        assert not torch.autograd.grad(loss, ours.weight_hh_l0)[0].any()
        saved.clear()


def matrix_state(S, x):
    q, k, v = x
    S = torch.tanh(0.9 * S + k[..., None] * v[..., None, :])
    return S, (q[..., None] * S).sum(-2)


def test_a_compiled_call_on_a_gpu_saves_only_some_of_its_large_states(device):
    torch.compiler.reset()
    start, saved = torch.zeros(8, 4, 64, 64, device=device), []

    def run(xs):
        return wavefold.scan(matrix_state, start, xs)[1]

    call = torch.compile(run, fullgraph=True, backend="aot_eager")
    xs = tuple((0.1 * torch.randn(70, 8, 4, 64, device=device)).requires_grad_() for _ in range(3))
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        loss = call(xs).square().sum()
    (memory,) = [it for it in saved if it.dtype == torch.uint8]
    assert len(memory) / (70 * start.nbytes) < {"cpu": 1.1, "cuda": 0.35}[device]
    wanted = torch.autograd.grad(loop(matrix_state, start, xs)[1].square().sum(), xs)
    torch.testing.assert_close(torch.autograd.grad(loss, xs, retain_graph=True), wanted, atol=1e-4, rtol=1e-3)
    # With too little room the backward pass would run the forward pass again, and not notice this.
    memory.data.zero_()
    assert not torch.allclose(torch.autograd.grad(loss, xs)[0], wanted[0], atol=1e-4, rtol=1e-3)


def test_an_unused_result_with_an_infinite_slope_spoils_no_gradient(device):
    w, start = random(4, 4, device=device), torch.zeros(3, 4, device=device)
    xs = torch.randn(6, 3, 4, device=device)

    def cell(h, x):
        h = torch.relu(h @ w + x)
        return h, (h * h).sqrt()

    assert_same_function(wavefold.scan(cell, start, xs)[0], [w], loop(cell, start, xs)[0])


VIEWS = {
    "batch first": lambda make: make(BATCH, LENGTH, WIDTH).transpose(0, 1),
    "channels first": lambda make: make(BATCH, WIDTH, LENGTH).permute(2, 0, 1),
    "transposed": lambda make: make(WIDTH, LENGTH, BATCH).permute(1, 2, 0),
    "some columns": lambda make: make(LENGTH, BATCH, 2 * WIDTH + 1)[..., 1::2],
    "expanded": lambda make: make(1, BATCH, WIDTH).expand(LENGTH, -1, -1),
    "unaligned": lambda make: make(LENGTH * BATCH * WIDTH + 1)[1:].view(LENGTH, BATCH, WIDTH),
}


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_views_give_what_their_copies_do(dtype, device):
    ours = pair(device, "GRU", layers=1, dtype=dtype)[0]
    ours.weight_hh_l0.data = ours.weight_hh_l0.data.t().contiguous().t()
    for name, view in VIEWS.items():
        x, seed = (view(lambda *shape: torch.randn(shape, device=device, dtype=dtype)) for _ in range(2))
        results = []
        for input, gradient in ((x, seed), (x.contiguous().clone(), seed.contiguous().clone())):
            output = ours(input.requires_grad_())[0]
            results.append([output, *torch.autograd.grad(output, [input, *ours.parameters()], gradient)])
        assert all(map(torch.equal, *results)), name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_sequences_through_an_elementwise_cell(dtype, device, poisoned):
    def cell(h, x):
        h = torch.sigmoid(x[0]) * h + x[1]
        return h, h

    exact = [random(70, BATCH, 24, device=device).to(dtype).float() for _ in range(2)]
    xs, start = [it.to(dtype) for it in exact], torch.zeros(BATCH, 24, device=device)
    got = wavefold.scan(cell, start.to(dtype), xs)
    assert got[1].dtype == dtype
    assert_same_function(got, xs, loop(cell, start, exact), exact, TOLERANCE[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["f32", "tf32", "f16"])
@pytest.mark.parametrize(
    ("kind", "width", "options"), [("LSTM", 198, {}), ("GRU", 256, {"bidirectional": True})]
)
def test_no_kernel_reads_what_the_allocator_left(kind, width, options, precision, poisoned):
    (ours, theirs), x = pair("cuda", kind, width, **options), random(21, 37, width, device="cuda")
    wanted = theirs(x)
    wanted_gradients = gradients(wanted, [x, *theirs.parameters()])
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    with torch.autocast("cuda", enabled=precision == "f16"):
        got = ours(x)
    tolerance = {"f32": 2e-5, "tf32": 3e-3, "f16": 1e-2}[precision]
    assert_close(got, wanted, tolerance)
    assert_close(gradients(got, [x, *ours.parameters()]), wanted_gradients, 3 * tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "length"), [(WIDTH, LENGTH), (1040, 300)], ids=["resident", "stepped"])
def test_calls_that_are_replayed_see_every_update(width, length):
    (ours, theirs), x = pair("cuda", "GRU", width, 1), random(length, 2, width, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(8):
            compare(ours, theirs, x)
            for tensor in (x, *ours.parameters(), *theirs.parameters()):
                tensor.data *= 0.9


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["compile", "checkpoint"])
def test_the_precision_may_change_between_the_passes(how, poisoned):
    (ours, theirs), x = pair("cuda", "GRU", 72, 1), random(LENGTH, BATCH, 72, device="cuda")
    wanted = gradients(theirs(x), [x, *theirs.parameters()])
    torch.compiler.reset()
    run = torch.compile(ours, backend="aot_eager")
    for is_tf32 in (True, False):
        torch.backends.cudnn.allow_tf32 = is_tf32
        got = run(x) if how == "compile" else torch.utils.checkpoint.checkpoint(ours, x, use_reentrant=False)
        torch.backends.cudnn.allow_tf32 = not is_tf32
        assert_close(gradients(got, [x, *ours.parameters()]), wanted, 1e-2)


@pytest.mark.gpu
def test_batch_sizes_share_their_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVEFOLD_CACHE_DIR", str(tmp_path))
    ours, theirs = pair("cuda", "RNN", 40, 1)
    compare(ours, theirs, random(LENGTH, 256, 40, device="cuda"))
    compiled = sorted(tmp_path.rglob("*"))
    for batch in (129, 150, 201, 255):
        compare(ours, theirs, random(LENGTH, batch, 40, device="cuda"))
    assert compiled and sorted(tmp_path.rglob("*")) == compiled


@pytest.mark.gpu
@pytest.mark.parametrize("is_warmed_with_gradients", [False, True])
def test_a_call_may_be_captured_in_another_grad_mode(is_warmed_with_gradients):
    width, graph = 30 + is_warmed_with_gradients, torch.cuda.CUDAGraph()
    ours, x = pair("cuda", "RNN", width, 1)[0], torch.randn(LENGTH, BATCH, width, device="cuda")
    with torch.set_grad_enabled(is_warmed_with_gradients):
        wanted = ours(x)
    with torch.set_grad_enabled(not is_warmed_with_gradients), torch.cuda.graph(graph):
        got = ours(x)
    graph.replay()
    assert_close(got, wanted, 0)
