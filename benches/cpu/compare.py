"""Times wavefold, ONNX Runtime and PyTorch in turn, on the same weights, inputs and number of threads."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

Arrays = dict[str, Any]
# A call that gives `output`.
Call = Callable[[], Any]
# Gives the median milliseconds of a few calls.
Timer = Callable[[], float]

# Both sides round in f32, and a deep stack amplifies that.
TOLERANCE = 1e-4
# The peers' idle threads spin for a while, which must not slow the next contestant.
PAUSE_SECONDS = 0.25
# Where each of ONNX's gates lies among PyTorch's.
ONNX_GATES = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}
CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str
    shape: tuple[int, int, int, int]
    input_width: int
    flag: str | None = None

    @property
    def suffixes(self) -> list[str]:
        return ["", "_reverse"] if self.flag == "bidirectional" else [""]


DEPTH_SHAPES = [(64, 64, 50), (64, 128, 50), (128, 128, 30), (64, 256, 30)]
WORKLOADS = [
    Workload("narrow/vad", "lstm", (1, 128, 1000, 1), 128),
    Workload("narrow/speaker", "lstm", (32, 256, 160, 3), 40),
    Workload("narrow/hydrology", "lstm", (256, 128, 365, 1), 31),
    Workload("narrow/trading", "lstm", (1, 160, 96, 3), 192),
    Workload("narrow/amp", "lstm", (1, 18, 65536, 3), 1),
    Workload("narrow/denoise", "gru", (1, 256, 1000, 2), 256),
    Workload("narrow/policy", "gru", (128, 256, 128, 1), 256, "resets"),
    Workload("narrow/diarize", "lstm", (32, 128, 589, 4), 60, "bidirectional"),
    Workload("narrow/speech", "lstm", (1, 256, 200, 1), 640, "bidirectional"),
    *(
        Workload(f"depth/{b}x{h}x{t}x{depth}", "lstm", (b, h, t, depth), h)
        for b, h, t in DEPTH_SHAPES
        for depth in (1, 5, 20)
    ),
    Workload("streaming/vad", "lstm", (1, 128, 1, 1), 128, "streaming"),
    Workload("layer-norm/64x128x50x20", "layer-norm-lstm", (64, 128, 50, 20), 128),
    Workload("layer-norm/64x256x100x4", "layer-norm-lstm", (64, 256, 100, 4), 256),
]


def pin(process: int, threads: int) -> None:
    """Keeps a process's other threads off its first one's core, where a busy system may leave them."""
    if not CORES:
        return
    own, *others = CORES[:threads]
    for task in map(int, os.listdir(f"/proc/{process}/task")):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(task, others if others and task != process else [own])


@contextmanager
def wavefold(work: Workload, folder: Path, flags: argparse.Namespace) -> Iterator[Timer]:
    """Starts timer.rs, which leaves its weights, inputs and outputs in `folder`."""
    words = [flags.timer, folder, work.kind, *work.shape, work.input_width, "--threads", flags.threads]
    command = [str(word) for word in words] + ([f"--{work.flag}"] if work.flag else [])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        requests, answers = process.stdin, process.stdout
        if not requests or not answers or answers.readline() != "ready\n":
            raise SystemExit(f"{work.name}: wavefold failed")
        if flags.pin:
            pin(process.pid, flags.threads)

        def timer() -> float:
            print(file=requests, flush=True)
            return float(answers.readline())

        yield timer


def pytorch(work: Workload, weights: Arrays, inputs: Arrays) -> list[Call]:
    _, hidden, _, depth = work.shape
    cell = torch.nn.LSTM if work.kind == "lstm" else torch.nn.GRU
    module = cell(work.input_width, hidden, depth, bidirectional=len(work.suffixes) == 2).eval()
    module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    given = {name: torch.from_numpy(array) for name, array in inputs.items()}
    state = (given["h_0"], given["c_0"]) if work.kind == "lstm" else given["h_0"]
    return [lambda: module(given["input"], state)[0]]


def onnx_model(work: Workload, weights: Arrays, inputs: Arrays) -> tuple[bytes, Arrays]:
    """One LSTM or GRU operator per layer, and the inputs of that graph."""
    batch, hidden, length, depth = work.shape
    gates, directions = ONNX_GATES[work.kind], len(work.suffixes)
    states = ["h", "c"] if work.kind == "lstm" else ["h"]
    attributes: dict[str, Any] = {"linear_before_reset": 1} if work.kind == "gru" else {}
    attributes |= {"hidden_size": hidden, "direction": "bidirectional" if directions == 2 else "forward"}

    def weight(stem: str, layer: int) -> Any:
        parts = (np.split(weights[f"{stem}_l{layer}{suffix}"], len(gates)) for suffix in work.suffixes)
        return np.stack([np.concatenate([part[gate] for gate in gates]) for part in parts])

    feeds, outputs, nodes = {"x0": inputs["input"]}, [f"x{depth}"], []
    constants = {"shape": np.array([length, batch, directions * hidden], np.int64)}
    for layer in range(depth):
        bias = np.concatenate([weight("bias_ih", layer), weight("bias_hh", layer)], axis=1)
        own = {f"w{layer}": weight("weight_ih", layer), f"r{layer}": weight("weight_hh", layer)}
        own[f"b{layer}"] = bias
        rows = slice(layer * directions, (layer + 1) * directions)
        starts = {f"{state}_0{layer}": inputs[f"{state}_0"][rows] for state in states}
        ends, y = [f"{state}_n{layer}" for state in states], f"y{layer}"
        arguments = [f"x{layer}", *own, "", *starts]
        nodes.append(helper.make_node(work.kind.upper(), arguments, [y, *ends], **attributes))
        if directions == 2:
            nodes.append(helper.make_node("Transpose", [y], [y + "t"], perm=[0, 2, 1, 3]))
            y += "t"
        nodes.append(helper.make_node("Reshape", [y, "shape"], [f"x{layer + 1}"]))
        constants |= own
        feeds |= starts
        outputs += ends
    graph = helper.make_graph(
        nodes,
        work.name,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in feeds.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString(), feeds


def onnx_runtime(work: Workload, weights: Arrays, inputs: Arrays, threads: int) -> list[Call]:
    """A plain call, and one with its arrays bound ahead, which spares most of Python's overhead."""
    model, feeds = onnx_model(work, weights, inputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding, results = session.io_binding(), [np.zeros_like(x) for x in session.run(None, feeds)]
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for output, array in zip(session.get_outputs(), results, strict=True):
        binding.bind_output(output.name, "cpu", 0, np.float32, array.shape, array.ctypes.data)

    def bound() -> Any:
        session.run_with_iobinding(binding)
        return results[0]

    return [lambda: session.run(None, feeds)[0], bound]


def median_ms(call: Call) -> float:
    """As `Runner::median_ms` samples: a warm-up, then 3 to 41 calls within a quarter of a second."""
    call()
    samples: list[float] = []
    while len(samples) < 3 or (len(samples) < 41 and sum(samples) < 0.25):
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e3


def peer(name: str, calls: list[Call], expected: Any) -> Timer:
    """Checks a peer's values. Its time is that of its fastest way to be called."""
    for call in calls:
        error = np.linalg.norm(np.asarray(call()) - expected) / np.linalg.norm(expected)
        if not error < TOLERANCE:
            raise SystemExit(f"{name} and wavefold differ by {error:.1e}")
    return lambda: min(median_ms(call) for call in calls)


def alternate(timers: list[Timer], rounds: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        for timer, own in zip(timers, samples, strict=True):
            time.sleep(PAUSE_SECONDS)
            own.append(timer())
    return [statistics.median(own) for own in samples]


def measure(work: Workload, folder: Path, flags: argparse.Namespace) -> list[float]:
    """wavefold's time, then the peers'. A cell that they lack is set against wavefold's plain LSTM."""
    if CORES:
        # The peers and wavefold must start out seeing every core.
        os.sched_setaffinity(0, CORES)
    with wavefold(work, folder, flags) as ours:
        if work.kind not in ONNX_GATES:
            with wavefold(Workload(work.name, "lstm", work.shape, work.input_width), folder, flags) as plain:
                return alternate([ours, plain], flags.rounds)
        weights, inputs, outputs = (
            load_file(folder / f"{name}.safetensors") for name in ("weights", "inputs", "outputs")
        )
        peers = [
            peer("ONNX Runtime", onnx_runtime(work, weights, inputs, flags.threads), outputs["output"]),
            peer("PyTorch", pytorch(work, weights, inputs), outputs["output"]),
        ]
        if flags.pin:
            pin(os.getpid(), flags.threads)
        return alternate([ours, *peers], flags.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression over the names")
    parser.add_argument("--timer", required=True, help="the program built from timer.rs")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pin", action="store_true", help="pin every contestant's threads, on Linux")
    flags = parser.parse_args()
    chosen = [work for work in WORKLOADS if re.search(flags.filter, work.name)]
    if not chosen or flags.threads < 1 or flags.rounds < 1:
        parser.error("the filter must match a workload, and --threads and --rounds must be at least 1")
    torch.set_num_threads(flags.threads)

    print(f"ONNX Runtime {onnxruntime.__version__}, PyTorch {torch.__version__}, {flags.threads} threads\n")
    print("| Workload | wavefold, ms | ONNX Runtime | PyTorch | Speed-up |\n|---|---|---|---|---|")
    speedups: dict[str, list[float]] = {}
    notes = []
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        for work in chosen:
            times = measure(work, Path(folder), flags)
            if work.kind not in ONNX_GATES:
                notes.append(f"{work.name}: {times[0]:.4g} ms, {times[0] / times[1]:.2f} times a plain LSTM")
                continue
            speedup = min(times[1:]) / times[0]
            speedups.setdefault(work.name.split("/")[0], []).append(speedup)
            print(f"| {work.name} | {' | '.join(f'{ms:.4g}' for ms in times)} | {speedup:.2f} |", flush=True)
    for name, own in speedups.items():
        notes.append(f"{name}: geometric mean {statistics.geometric_mean(own):.2f}, least {min(own):.2f}")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
