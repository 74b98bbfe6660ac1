"""Times `wavefold.scan` on the loops of `zoo`, beside the best that PyTorch alone offers, and prints a table.

wavefold is called plainly, so its host time counts. The peer is the cell under `torch.compile` with the whole
loop replayed as a CUDA graph, or the eager loop where that is faster. A loop's time is linear in its length,
so the peer runs at most 128 steps and is scaled. The loops compile side by side, each in a process of its
own, and are then timed one at a time. Without a GPU, tiny loops are timed beside the eager loop.
"""

import argparse
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import zoo
from timing import Call, exact_float32, seconds
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

import wavefold

PEER_STEPS = 128
TOLERANCE = 2e-4
# In a family's mean, no loop counts for more.
LARGEST_SPEED_UP = 50
MODES = ("forward", "train")


class Timing(NamedTuple):
    ms: float
    peer_ms: float
    mebibytes: int
    error: float


def plain_loop(cell: Callable[[Any, Any], Any], carry: Any, xs: Any) -> Any:
    ys = []
    for step in zip(*(leaf.unbind(0) for leaf in tree_leaves(xs)), strict=True):
        remaining = list(step)
        carry, y = cell(carry, tree_map(lambda _: remaining.pop(0), xs))  # noqa: B023
        ys.append(y)
    return carry, tree_map(lambda *steps: torch.stack(steps), *ys)


def calls(scan: Callable[..., Any], loop: zoo.parts.Loop, steps: int) -> dict[str, Call]:
    """The forward call and, if anything has a gradient, the training call, on the first steps."""
    cell, init, xs, parameters = loop
    xs = tree_map(lambda x: x[:steps].detach().requires_grad_(x.requires_grad), xs)
    leaves = [*parameters, *(x for x in tree_leaves((init, xs)) if x.requires_grad)]
    cotangents: dict[int, Tensor] = {}

    def cotangent(index: int, like: Tensor) -> Tensor:
        if index not in cotangents:
            generator = torch.Generator(like.device).manual_seed(index)
            cotangents[index] = torch.randn(
                like.shape, dtype=like.dtype, device=like.device, generator=generator
            )
        return cotangents[index]

    def forward() -> Sequence[Tensor]:
        with torch.no_grad():
            return tree_leaves(scan(cell, init, xs))

    def train() -> Sequence[Tensor]:
        results = {at: it for at, it in enumerate(tree_leaves(scan(cell, init, xs))) if it.requires_grad}
        seeds = [cotangent(*it) for it in results.items()]
        found = torch.autograd.grad([*results.values()], leaves, seeds, allow_unused=True)
        return [it for it in found if it is not None]

    return {"forward": forward, "train": train} if leaves else {"forward": forward}


def relative_error(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """The worst. A result that cancels to almost nothing is measured against 1e-4 of the largest."""
    pairs = [[it.to(torch.complex128) for it in pair] for pair in zip(got, wanted, strict=True)]
    floor = 1e-4 * max(1e-8, *(float(b.norm()) for _, b in pairs))
    errors = [float((a - b).norm()) / max(float(b.norm()), floor) for a, b in pairs]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def queued_ms(call: Callable[[], object]) -> float:
    """The median of four rounds of up to 10 ms of queued calls."""
    count = max(1, min(20, int(0.01 / seconds(call))))
    return 1e3 * statistics.median(seconds(call, count) / count for _ in range(4))


def graphed(call: Call) -> Callable[[], object]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call()
    return graph.replay


def measure(name: str, has_peer: bool, all_warm: Any, turn: Any) -> dict[str, Timing]:
    is_gpu = torch.cuda.is_available()
    torch.set_num_threads(1)
    try:
        if is_gpu:
            torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
        loop = zoo.build(name, "cuda" if is_gpu else "cpu", is_real=is_gpu)
        compiled = (torch.compile(loop[0], dynamic=False), *loop[1:]) if is_gpu and has_peer else loop
        for call in [*calls(wavefold.scan, loop, 8).values(), *calls(plain_loop, compiled, 8).values()]:
            call()
    finally:
        all_warm.wait()

    length = len(tree_leaves(loop[2])[0])
    steps, timings = min(length, PEER_STEPS), {}
    with turn:
        short, eager = calls(wavefold.scan, loop, steps), calls(plain_loop, loop, steps)
        for mode, call in calls(wavefold.scan, loop, length).items():
            # By default, convolutions and `nn.LSTM` use tf32, which the tolerance leaves no room for.
            with exact_float32():
                error = relative_error(short[mode](), eager[mode]())
            if name not in zoo.INEXACT and not error < TOLERANCE:
                raise ValueError(f"{name} is off by {error:.1e} in {mode}")
            if is_gpu:
                torch.cuda.reset_peak_memory_stats()
            call()
            ms, mebibytes = queued_ms(call), torch.cuda.max_memory_allocated() >> 20 if is_gpu else 0
            peer_ms = 1e3 * seconds(eager[mode]) if has_peer else math.nan
            if compiled is not loop:
                peer_ms = min(peer_ms, queued_ms(graphed(calls(plain_loop, compiled, steps)[mode])))
            timings[mode] = Timing(ms, peer_ms * length / steps, mebibytes, error)
        torch.cuda.empty_cache()
    return timings


def print_table(rows: dict[str, dict[str, Timing]]) -> None:
    print(
        "| Loop | Family | Forward: peer, ms | wavefold | Speed-up "
        "| With backward: peer, ms | wavefold | Speed-up | MiB | Error |"
    )
    print("|---" * 10 + "|")
    for name, timings in rows.items():
        cells = [f"{it.peer_ms:.3g} | {it.ms:.3g} | {it.peer_ms / it.ms:.1f}" for it in timings.values()]
        cells += [" | | "] * (len(MODES) - len(cells))
        mebibytes, error = (
            max(it.mebibytes for it in timings.values()),
            max(it.error for it in timings.values()),
        )
        print(f"| {name} | {zoo.FAMILY[name]} | {' | '.join(cells)} | {mebibytes} | {error:.0e} |")
    print("\n| Family | Mode | Geometric mean | Least |\n|---|---|---|---|")
    for family in dict.fromkeys(zoo.FAMILY[name] for name in rows):
        for mode in MODES:
            own = [it[mode] for name, it in rows.items() if zoo.FAMILY[name] == family and mode in it]
            gains = [min(it.peer_ms / it.ms, LARGEST_SPEED_UP) for it in own if not math.isnan(it.peer_ms)]
            if gains:
                print(f"| {family} | {mode} | {statistics.geometric_mean(gains):.1f} | {min(gains):.1f} |")
    for mode in MODES:
        times = [it[mode].ms for name, it in rows.items() if zoo.FAMILY[name] == "spellings"]
        if len(times) > 1:
            print(f"\nThe slowest spelling over the fastest, {mode}: {max(times) / min(times):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*zoo.FAMILY, *dict.fromkeys(zoo.FAMILY.values())]
    parser.add_argument("wanted", nargs="+", choices=choices, metavar="LOOP_OR_FAMILY")
    parser.add_argument("--alone", action="store_true", help="leave the peer out")
    arguments = parser.parse_args()
    names = [name for name, family in zoo.FAMILY.items() if {name, family} & {*arguments.wanted}]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        all_warm, turn = manager.Barrier(len(names)), manager.Lock()
        jobs = {name: pool.submit(measure, name, not arguments.alone, all_warm, turn) for name in names}
        failures = {name: job.exception() for name, job in jobs.items() if job.exception()}
        print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", end="\n\n")
        print_table({name: job.result() for name, job in jobs.items() if name not in failures})
    if failures:
        raise SystemExit("\n".join(f"{name}: {problem}" for name, problem in failures.items()))


if __name__ == "__main__":
    main()
