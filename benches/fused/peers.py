"""Times the programs of examples/fused beside PyTorch on a GPU, and writes the page fused.md."""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

sys.path.insert(0, str(Path(__file__).parents[1] / "torch"))
import pages

INTRODUCTION = """\
# Fused programs

`python benches/fused/peers.py --out docs/tables` writes this page, after
`cargo build --release --example fused`.
[Benchmarks](../benchmarks.md#fused-programs) describes the programs and their peers.

Times are in ms. The error is relative to the f64 interpreter, in the L2 norm.
"""
SAMPLES = 41
SPIN_CLOCKS = 1_000_000
Timings = dict[str, float]


def median_ms(work: Callable[[], object]) -> float:
    """The faster of calling it and replaying it as a graph, each call between two events."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    def sample(call: Callable[[], object]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # While the GPU spins, Python gets ahead of it, so that the peer is not charged for Python's time.
        torch.cuda._sleep(SPIN_CLOCKS)
        start.record()
        call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    return min(statistics.median(sample(call) for _ in range(SAMPLES)) for call in (work, graph.replay))


def noise(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device="cuda", dtype=torch.float16) * 4 - 2


def back_to_back() -> Timings:
    a, b, c = noise(8192, 64), noise(64, 256), noise(256, 64)
    return {"two cuBLAS calls": median_ms(lambda: a @ b @ c)}


def attention(*shape: int) -> Timings:
    work = partial(torch.nn.functional.scaled_dot_product_attention, *(noise(*shape) for _ in "qkv"))
    timings = {}
    for name, backend in [("Flash", SDPBackend.FLASH_ATTENTION), ("cuDNN", SDPBackend.CUDNN_ATTENTION)]:
        with sdpa_kernel(backend):
            timings[f"PyTorch's fused attention ({name})"] = median_ms(work)
    return timings


def big_bird() -> Timings:
    batch, blocks, block, width = 32, 64, 64, 512
    keys, values = noise(batch, blocks, block, width), noise(batch, blocks, block, width)
    queries = noise(batch, blocks - 4, block, width) / width**0.5
    seen = [other for own in range(2, blocks - 2) for other in (0, blocks - 1, own - 1, own, own + 1)]
    index = torch.tensor(seen, device="cuda")

    def gather(all_blocks: torch.Tensor) -> torch.Tensor:
        # PyTorch copies element by element, so wide elements are much faster.
        gathered = all_blocks.view(torch.complex128)[:, index].contiguous().view(torch.float16)
        return gathered.view(batch, blocks - 4, 5 * block, width)

    def work() -> torch.Tensor:
        return (queries @ gather(keys).mT).softmax(-1) @ gather(values)

    return {"blocks gathered for cuBLAS": median_ms(work)}


PEERS: dict[str, Callable[[], Timings]] = {
    "back-to-back": back_to_back,
    "attention-197": partial(attention, 32, 12, 197, 64),
    "attention-1024": partial(attention, 32, 8, 1024, 128),
    "big-bird": big_bird,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--example", default="target/release/examples/fused", help="the built example")
    pages.add_out_option(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    page = pages.Page(arguments.out / "fused.md", INTRODUCTION)
    lines = subprocess.run([arguments.example], check=True, stdout=subprocess.PIPE, text=True)
    rows = []
    for line in lines.stdout.splitlines():
        name, ours, *_, error = line.split()
        peer, theirs = min(PEERS[name]().items(), key=lambda timing: timing[1])
        times = {"wavefold": ours, "Peer": f"{theirs:.4f}", "Speed-up": f"{theirs / float(ours):.2f}"}
        rows.append({"Program": name, **times, "Error": error, "The fastest peer is": peer})
    page.update(pages.Section("Against PyTorch (f16)", rows, f"{pages.machine()}."))


if __name__ == "__main__":
    main()
