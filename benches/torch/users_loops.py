"""Times `wavefold.scan` on the loops of `zoo`, beside the best that PyTorch alone offers, and writes a page.

wavefold is called plainly, so its host time counts. The peer is the cell under `torch.compile` with the whole
loop replayed as a CUDA graph, or the eager loop where that is faster. A loop's time is linear in its length,
so the peer runs at most 128 steps and is scaled. The loops compile side by side, each in a process of its
own, and are then timed one at a time. Without a GPU, tiny loops are timed beside the eager loop.
With no loop or family, it only makes the summary and the plot again from the tables on the page.
"""

import argparse
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import loops_page
import pages
import torch
import zoo
from timing import Call, exact_float32, seconds
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

import wavefold

PEER_STEPS = 128
TOLERANCE = 2e-4
# The names of the calls, with those of their columns.
MODES = {"forward": "Forward", "train": "Training"}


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


def row_of(name: str, timings: dict[str, Timing]) -> pages.Row:
    """A loop without timings has failed."""
    if not timings:
        return {"Loop": name, "Forward": "failed"}
    row = {"Loop": name}
    for mode, column in MODES.items():
        ms, peer_ms = timings[mode][:2] if mode in timings else (math.nan, math.nan)
        cells = {
            column: f"{ms:.3g}",
            f"Peer's {column.lower()}": f"{peer_ms:.3g}",
            f"{column} speed-up": f"{peer_ms / ms:.2f}",
        }
        row |= {title: "" if cell == "nan" else cell for title, cell in cells.items()}
    row["MiB"] = str(max(it.mebibytes for it in timings.values()))
    error = max(it.error for it in timings.values())
    return row | {"Error": f"{error:.0e}" + " (not checked)" * (name in zoo.INEXACT)}


def section_of(family: str, timings: dict[str, dict[str, Timing]], has_peer: bool) -> pages.Section:
    is_gpu = torch.cuda.is_available()
    own = {name: it for name, it in timings.items() if zoo.FAMILY[name] == family}
    spreads = []
    for mode, column in MODES.items():
        times = [it[mode].ms for it in own.values() if mode in it]
        if family == "spellings" and len(times) > 1:
            spreads.append(f"{column}: the slowest takes {max(times) / min(times):.2f} times the fastest.")
    # Other kinds of run get sections of their own, which the summary and the plot leave out.
    heading = loops_page.heading(family) + " (without the peer)" * (not has_peer) + " (cpu)" * (not is_gpu)
    rows = [row_of(name, it) for name, it in own.items()]
    return pages.Section(heading, rows, f"{pages.machine(is_gpu)}, f32.", "\n".join(spreads))


def measure_all(names: Sequence[str], has_peer: bool, page: pages.Page) -> list[str]:
    """Puts each family on the page, and returns the failures."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        all_warm, turn = manager.Barrier(len(names)), manager.Lock()
        jobs = {name: pool.submit(measure, name, has_peer, all_warm, turn) for name in names}
        timings = {name: {} if job.exception() else job.result() for name, job in jobs.items()}
        for family in dict.fromkeys(zoo.FAMILY[name] for name in names):
            page.update(section_of(family, timings, has_peer))
    return [f"{name}: {job.exception()}" for name, job in jobs.items() if job.exception()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    families = list(dict.fromkeys(zoo.FAMILY.values()))
    parser.add_argument("wanted", nargs="*", metavar="LOOP_OR_FAMILY", help=f"among {', '.join(families)}")
    parser.add_argument("--alone", action="store_true", help="leave the peer out")
    pages.add_out_option(parser)
    arguments = parser.parse_args()
    if unknown := {*arguments.wanted} - {*zoo.FAMILY, *families}:
        parser.error(f"{', '.join(unknown)}: choose from {', '.join([*families, *zoo.FAMILY])}")
    page = loops_page.inside(arguments.out)
    names = [name for name, family in zoo.FAMILY.items() if {name, family} & {*arguments.wanted}]
    if not names and not page.path.exists():
        parser.error(f"name a loop or a family, since there is no {page.path} to summarise")
    failures = measure_all(names, not arguments.alone, page) if names else []
    # The spellings are all one LSTM.
    loops_page.summarise(page, [family for family in families if family != "spellings"])
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
