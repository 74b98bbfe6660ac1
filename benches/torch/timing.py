"""Checks and clocks for whole calls."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

Call = Callable[[], Sequence[Tensor]]


def seconds(call: Callable[[], object], count: int = 1) -> float:
    """For calls queued back to back, from an idle GPU until it is idle again, on the host's clock."""
    _wait()
    began = time.perf_counter()
    for _ in range(count):
        call()
    _wait()
    return time.perf_counter() - began


def _wait() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


def median_ms(call: Callable[[], object]) -> float:
    """Of single calls: 5 to 41, after 2 that warm up."""
    samples: list[float] = []
    while len(samples) < 7 or (len(samples) < 43 and sum(samples[2:]) < 0.05):
        samples.append(seconds(call))
    return 1e3 * statistics.median(samples[2:])


def queued_ms(calls: Sequence[Call], rounds: int = 3) -> list[float]:
    """For each, the median over rounds of about 20 ms of queued calls. They take turns, since hosts drift."""
    for call in calls:
        call()
    counts = [max(2, round(0.02 / seconds(call))) for call in calls]
    samples = [[seconds(call, n) / n for call, n in zip(calls, counts, strict=True)] for _ in range(rounds)]
    return [1e3 * statistics.median(times) for times in zip(*samples, strict=True)]


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def checked_errors(
    name: str, ours: Sequence[Tensor], theirs: Sequence[Tensor], wanted: Sequence[Tensor], tolerance: float
) -> tuple[float, float]:
    """Ours and PyTorch's. Ends the run if ours is too large."""

    def error(got: Sequence[Tensor]) -> float:
        # A weight that meets only the zeros of a first state has a gradient of 0.
        errors = [
            (a.float() - b).norm() / b.norm().clamp_min(1e-30) for a, b in zip(got, wanted, strict=True)
        ]
        return float(torch.stack(errors).max())

    our_error, their_error = error(ours), error(theirs)
    # A deep stack amplifies rounding past the promise.
    if not our_error <= max(tolerance, 3 * their_error):
        raise SystemExit(f"{name}: the error is {our_error:.1e}, and PyTorch's own is {their_error:.1e}")
    return our_error, their_error


def compile_all(calls: Sequence[Call]) -> None:
    """Makes each call once, side by side, since compiling releases Python's lock."""

    def make(call: Call) -> None:
        # Otherwise autograd would run all backward passes of a GPU on one thread.
        with torch.autograd.set_multithreading_enabled(False):
            call()

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(make, calls))
