"""A program, with its copies of the weights, its workspace and its threads, dies with its weights."""

import gc
import weakref

import pytest
import torch
from support import LayerNormCell, assert_close, random

import wavefold
from wavefold._programs import Program, _on_gpus


@pytest.fixture
def programs(monkeypatch):
    """Weak references to those that the test builds."""
    built, build = [], Program.__init__

    def noting(program, *arguments):
        built.append(weakref.ref(program))
        build(program, *arguments)

    monkeypatch.setattr(Program, "__init__", noting)
    return built


def alive(programs):
    gc.collect()
    return sum(program() is not None for program in programs)


# Each gives a call that holds the only reference to its weights. No other test has these sizes.


def module():
    gru = wavefold.nn.GRU(3, 21, 2)
    return lambda xs: gru(xs)[0]


def exported_operator():
    w, u = (torch.nn.Parameter(torch.randn(22, width)) for width in (3, 22))
    text = '["stack",["rnn-tanh",[3,22,1,0],[false,false,false,false],0.0,["weight_ih_l0","weight_hh_l0"]]]'
    return lambda xs: torch.ops.wavefold.run(text, [xs, torch.zeros(1, 2, 22), w, u], xs.dtype, xs.dtype)[0]


def scan_of_a_module():
    cell, zeros = LayerNormCell(3, 23), torch.zeros(2, 23)
    return lambda xs: wavefold.scan(cell, (zeros, zeros), xs)[1]


def scan_of_a_new_function():
    w = random(24, 3)
    return lambda xs: wavefold.scan(lambda _, x: (None, x @ w.t()), None, xs)[1]


@pytest.mark.parametrize("make", [module, exported_operator, scan_of_a_module, scan_of_a_new_function])
def test_programs_live_as_long_as_any_of_their_weights(make, programs):
    calls = [make(), make()]
    for index in (0, 1, 0, 1):
        calls[index](torch.randn(4, 2, 3)).sum().backward()
    assert len(programs) == 2
    del calls[0]
    assert alive(programs) == 2
    del calls[0]
    assert alive(programs) == 0


def test_weights_that_are_computed_for_each_call_do_not_build_each_time(programs):
    w, xs = torch.randn(3, 25), torch.randn(4, 2, 3)
    for _ in range(6):
        wavefold.scan(lambda _, x: (None, x @ w.tanh()), None, xs)
        gc.collect()
    assert len(programs) == 2


@pytest.mark.gpu
def test_a_dead_modules_kernels_are_unloaded_unless_a_graph_has_captured_them(programs):
    x, graph = torch.randn(4, 2, 3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        captured, plain = (wavefold.nn.GRU(3, hidden, device="cuda") for hidden in (26, 27))
        wanted, _ = captured(x)[0], plain(x)
        with torch.cuda.graph(graph):
            got = captured(x)[0]
        # The graph reads this memory.
        memory = [weight.detach() for weight in captured.parameters()]
        del captured, plain
        assert (len(programs), alive(programs)) == (2, 0)
        wavefold.nn.GRU(3, 28, device="cuda")(x)
    loaded = [id(program) for _, program in _on_gpus.values()]
    assert [id(program) in loaded for program in programs[:2]] == [True, False]
    graph.replay()
    assert_close(got, wanted, 0)
    del memory


def test_a_large_state_that_is_saved_at_checkpoints_gives_the_same_gradient():
    def step(state, x):
        state = 0.9 * state + x.unsqueeze(-1) * x.tanh().unsqueeze(-2)
        return state, (x.unsqueeze(-1) * state).sum(-2)

    def gradient(xs):
        xs = xs.clone().requires_grad_()
        wavefold.scan(step, torch.zeros(xs.shape[1], 2, 128, 128), xs)[1].square().sum().backward()
        return xs.grad

    # The states of the whole batch are more than the CPU saves, and those of one row are not.
    xs = 0.1 * torch.randn(260, 8, 2, 128)
    assert_close(gradient(xs)[:, :1], gradient(xs[:, :1]))
