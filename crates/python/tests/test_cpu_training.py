"""Training on the CPU: its threads, its reloading of weights, and the gradients that it rewrites."""

import copy
import subprocess
import sys
import threading

import pytest
import torch
from support import assert_close, assert_same_function, loop, random

import wavefold

FORKING = """
import os, pathlib, signal, torch

def own_threads():
    return [it.read_text() for it in pathlib.Path("/proc/self/task").glob("*/comm")].count("wavefold\\n")

def loss():
    import wavefold
    torch.manual_seed(0)
    x = torch.randn(4, 24, 256, requires_grad=True)
    return x, wavefold.nn.LSTM(256, 256).requires_grad_(False)(x)[0].sum()

def gradient(x, loss):
    return torch.autograd.grad(loss, x, retain_graph=True)[0].tolist()

def in_a_fork(graph, expected=None):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        kept = graph()
        found = gradient(*kept)
        os._exit(0 if expected in (None, found) and own_threads() > 0 else 1)
    assert os.waitpid(child, 0)[1] == 0

torch.set_num_threads(2)
torch.ones(1 << 20).sum()
in_a_fork(loss)
begun = loss()
expected = gradient(*begun)
assert own_threads() == 0
in_a_fork(lambda: begun, expected)
in_a_fork(loss, expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it finds threads in /proc")
def test_a_call_starts_no_threads_beside_pytorchs_unless_its_process_was_forked():
    """The forks come before the import, between two passes, and before a call."""
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=300)


def test_training_gives_the_same_bits_on_any_number_of_threads():
    lstm, x, results = wavefold.nn.LSTM(200, 264, 2), torch.randn(6, 26, 200), []
    seed, start = torch.randn(6, 26, 264), copy.deepcopy(lstm.state_dict())
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        lstm.load_state_dict({name: -weight for name, weight in start.items()})
        lstm(x)
        lstm.load_state_dict(start)
        y = lstm(x)[0]
        results.append([y, *torch.autograd.grad(y, list(lstm.parameters()), seed)])
    assert_close(results[1:], [results[0]] * 2, 0)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"bidirectional": True}, {"proj_size": 7}])
def test_nothing_remains_of_earlier_weights(options):
    theirs, x = torch.nn.LSTM(20, 20, 2, **options), torch.randn(5, 3, 20, requires_grad=True)
    ours = wavefold.convert(copy.deepcopy(theirs))
    for poison in (torch.inf, torch.nan, -torch.inf):
        ours.load_state_dict({name: torch.full_like(it, poison) for name, it in theirs.state_dict().items()})
        ours(x)[0].sum().backward()
    ours.load_state_dict(theirs.state_dict())
    assert_same_function(ours(x), [x, *ours.parameters()], theirs(x), [x, *theirs.parameters()])


def test_a_weight_that_changed_during_a_call_is_right_in_the_next():
    """As in Hogwild training."""
    theirs, x = torch.nn.LSTM(64, 256, 2).requires_grad_(False), torch.randn(2, 4, 64)
    ours = wavefold.nn.LSTM(64, 256, 2).requires_grad_(False)

    def update():
        for weight in list(ours.parameters()) * 4:
            weight.data.add_(torch.randn_like(weight), alpha=2e-3)

    for _ in range(25):
        (writer := threading.Thread(target=update)).start()
        while writer.is_alive():
            ours(x)
        theirs.load_state_dict(ours.state_dict())
        assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("is_state_first", [False, True])
@pytest.mark.parametrize("starts", [(0, 3, 6), (6, 0, 3), (0, 6, 6), (0, 2, 5)])
def test_a_convolutional_cell_whose_frames_need_no_gradient(starts, is_state_first):
    """Its gates may fill the convolution's channels, leave a gap between them, or overlap."""
    conv, h, frames = torch.nn.Conv2d(5, 9, 3, padding=1), random(2, 3, 14, 15), torch.randn(3, 2, 2, 14, 15)

    def cell(h, frame):
        gates = conv(torch.cat([h, frame] if is_state_first else [frame, h], 1))
        keep, write, candidate = (gates.narrow(1, start, 3) for start in starts)
        h = keep.sigmoid() * h + write.sigmoid() * candidate.tanh()
        return h, h

    assert_same_function(wavefold.scan(cell, h, frames), [h, *conv.parameters()], loop(cell, h, frames))
