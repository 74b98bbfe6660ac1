"""What a call leaves behind on a GPU: its results when it fails, and the thread's context."""

import ctypes

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import wavefold

pytestmark = pytest.mark.gpu


def ragged_call(dtype):
    """A call that fails on the device, as a timeout does, whenever a length exceeds the 5 steps."""
    lstm = wavefold.nn.LSTM(8, 16, 2, device="cuda", dtype=dtype)
    xs, lengths = torch.randn(5, 3, 8, device="cuda", dtype=dtype), torch.tensor([5.0, 2, 4], device="cuda")

    def call():
        # A PackedSequence cannot hold a bad length.
        output, states = lstm._run(xs, [None, None], False, lengths)
        return [output, *states]

    return lstm, lengths, call


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.no_grad()
def test_a_failed_call_returns_only_nan_and_the_next_says_why(dtype):
    _, lengths, call = ragged_call(dtype)
    good = call()
    lengths[1] = 9
    assert all(result.isnan().all() for result in call())
    lengths[1] = 2
    with pytest.raises(RuntimeError, match="an earlier call failed.*length"):
        call()
    assert all(torch.equal(again, first) for again, first in zip(call(), good, strict=True))


def test_the_backward_pass_of_a_failed_call_gives_only_nan_gradients():
    lstm, lengths, call = ragged_call(torch.float32)
    graph = torch.cuda.CUDAGraph()

    def gradients():
        return torch.autograd.grad(call()[0].sum(), list(lstm.parameters()))

    good = gradients()
    # In a graph, no call in between can report the failure.
    with torch.cuda.graph(graph):
        results = gradients()
    lengths[1] = 9
    graph.replay()
    assert all(result.isnan().all() for result in results)
    lengths[1] = 2
    with pytest.raises(RuntimeError, match="an earlier call failed"):
        gradients()
    assert all(map(torch.equal, gradients(), good))


@torch.no_grad()
def test_only_the_replay_that_failed_returns_nan():
    _, lengths, call = ragged_call(torch.float32)
    good, graph = call(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    lengths[1] = 9
    graph.replay()
    assert all(result.isnan().all() for result in results)
    lengths[1] = 2
    graph.replay()
    assert all(torch.equal(again, first) for again, first in zip(results, good, strict=True))
    with pytest.raises(RuntimeError, match="an earlier call failed"):
        call()


def test_a_loaded_model_leaves_the_threads_context_as_it_was(tmp_path):
    """A second context on the one GPU stands in for another rank's GPU."""
    driver, own, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    save_file(torch.nn.GRU(4, 8).state_dict(), tmp_path / "gru.safetensors")
    assert driver.cuInit(0) == 0 and driver.cuCtxCreate_v2(ctypes.byref(own), 0, 0) == 0
    try:
        xs = np.ones((3, 4))
        model = wavefold.load(tmp_path / "gru.safetensors", device="cuda", inputs_like={"input": xs})
        assert np.isfinite(model(input=xs)["output"]).all()
        del model
        assert driver.cuCtxGetCurrent(ctypes.byref(current)) == 0 and current.value == own.value
    finally:
        driver.cuCtxDestroy_v2(own)
