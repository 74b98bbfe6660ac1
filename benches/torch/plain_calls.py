"""Modules of everyday sizes beside torch.nn's, called as a script would, with PyTorch's defaults."""

import contextlib
import copy
import multiprocessing
import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import torch
from pages import Section, mean_and_worst
from timing import Call, checked_errors, compile_all, exact_float32, queued_ms, seconds
from torch import Tensor

import wavefold


class Shape(NamedTuple):
    kind: str
    batch: int
    input: int
    hidden: int
    length: int
    layers: int
    is_bidirectional: bool = False

    def name(self) -> str:
        sizes = (self.batch, self.input, self.hidden, self.length, self.layers)
        return f"{self.kind}{', both ways' * self.is_bidirectional} [{', '.join(map(str, sizes))}]"

    def shrunk(self, factor: int) -> "Shape":
        sizes = (max(1, size // factor) for size in (self.batch, self.input, self.hidden, self.length))
        batch, input, hidden, length = sizes
        return self._replace(batch=batch, input=input, hidden=hidden, length=length)


SHAPES = [
    Shape("LSTM", 32, 10, 64, 20, 1),
    Shape("LSTM", 64, 8, 128, 96, 2),
    Shape("LSTM", 64, 300, 256, 200, 2, True),
    Shape("LSTM", 20, 650, 650, 35, 2),
    Shape("LSTM", 80, 400, 1150, 70, 3),
    Shape("LSTM", 256, 32, 256, 365, 1),
    Shape("GRU", 32, 512, 512, 300, 3, True),
    Shape("LSTM", 1024, 64, 128, 100, 1, True),
    Shape("GRU", 16, 512, 512, 128, 1),
    Shape("LSTM", 4096, 48, 256, 1, 1),
    Shape("GRU", 1, 256, 256, 1, 2),
]
# Its kernels take less time than their launches.
TINY = Shape("LSTM", 1, 64, 64, 1, 1)
# The model whose first calls are timed.
COLD = SHAPES[1]
# What tf32, PyTorch's default for these modules, and f16 promise, as relative errors in the L2 norm.
TOLERANCES = {"f32": 3e-3, "f16": 1e-2}


class Calls(NamedTuple):
    forward: Call
    # It gives the gradients of the input and the weights.
    training: Call


class Contest(NamedTuple):
    ours: Calls
    theirs: Calls
    # PyTorch's, without autocast.
    reference: Calls


def module_of(shape: Shape, device: str) -> Any:
    kind = getattr(torch.nn, shape.kind)
    return kind(shape.input, shape.hidden, shape.layers, bidirectional=shape.is_bidirectional, device=device)


def calls_of(module: Any, x: Tensor, seed: Tensor, is_autocast: bool = False) -> Calls:
    """`seed` is the gradient of the output."""
    # In training mode, cuDNN saves what a backward pass would need, even under no_grad.
    evaluated = copy.deepcopy(module).eval().to(x.device)
    sources = [x.clone().requires_grad_(), *module.parameters()]
    seed = seed.half() if is_autocast else seed

    def output(module: Any, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.float16) if is_autocast else contextlib.nullcontext():
            result = module(x)
        return result if isinstance(result, Tensor) else result[0]

    @torch.no_grad()
    def forward() -> list[Tensor]:
        return [output(evaluated, x)]

    return Calls(forward, lambda: torch.autograd.grad(output(module, sources[0]), sources, seed))


def contest_of(shape: Shape, device: str, precision: str = "f32") -> Contest:
    theirs = module_of(shape, device)
    ours = wavefold.convert(copy.deepcopy(theirs))
    x = torch.randn(shape.length, shape.batch, shape.input, device=device)
    seed = torch.randn(shape.length, shape.batch, shape.hidden * (1 + shape.is_bidirectional), device=device)
    is_autocast = precision == "f16"
    sides = calls_of(ours, x, seed, is_autocast), calls_of(theirs, x, seed, is_autocast)
    return Contest(*sides, calls_of(theirs, x, seed))


def report_shapes(precision: str, device: str, shrink: int) -> list[Section]:
    shapes = [shape.shrunk(shrink) for shape in SHAPES]
    contests = [contest_of(shape, device, precision) for shape in shapes]
    compile_all([call for contest in contests for call in contest.ours])
    speed_ups: dict[str, list[float]] = {"forward": [], "training": []}
    rows = []
    for shape, contest in zip(shapes, contests, strict=True):
        row = {"Module": shape.name()}
        for (mode, ratios), ours, theirs, reference in zip(speed_ups.items(), *contest, strict=True):
            with exact_float32():
                wanted = reference()
            errors = checked_errors(shape.name(), ours(), theirs(), wanted, TOLERANCES[precision])
            our_ms, their_ms = queued_ms([ours, theirs])
            ratios.append(their_ms / our_ms)
            row |= {
                mode.title(): f"{our_ms:.3f}",
                f"torch.nn's {mode}": f"{their_ms:.3f}",
                f"{mode.title()} speed-up": f"{ratios[-1]:.2f}",
                f"{mode.title()} errors": f"{errors[0]:.1e}, {errors[1]:.1e}",
            }
        rows.append(row)
    title = "f16 autocast" if precision == "f16" else "f32 with PyTorch's defaults"
    legend = "Sizes are [batch, input, hidden, length, layers]."
    remark = "\n".join(mean_and_worst(ratios, mode) for mode, ratios in speed_ups.items())
    return [Section(f"Calls queued back to back, {title}", rows, legend, remark)]


def report_host_time(device: str) -> list[Section]:
    contest, x = contest_of(TINY, device), torch.randn(TINY.batch, TINY.input, device=device)
    linear = calls_of(torch.nn.Linear(TINY.input, TINY.hidden, device=device), x, torch.randn_like(x))
    rows = []
    for name, *calls in zip(("Forward", "Training"), contest.ours, contest.theirs, linear, strict=True):
        ours, theirs, unit = queued_ms(calls, rounds=11)
        times = {"wavefold": f"{ours:.4f}", "torch.nn.LSTM": f"{theirs:.4f}", "Linear": f"{unit:.4f}"}
        rows.append({"Call": name, **times, "wavefold in Linear calls": f"{ours / unit:.2f}"})
    return [Section("Host time of a tiny call", rows, "One step of one row through an LSTM of 64 units.")]


def cold_seconds(shape: Shape, device: str, batches: list[int]) -> list[list[float]]:
    """Ours and PyTorch's, for a training call at each batch size, in a process that has made none."""
    # Starting the device and autograd is no part of either side.
    torch.nn.Linear(2, 2, device=device)(torch.ones(2, 2, device=device)).sum().backward()

    def timed(module: Any, batch: int) -> float:
        x = torch.randn(shape.length, batch, shape.input, device=device)
        return seconds(lambda: module(x)[0].sum().backward())

    modules = wavefold.convert(module_of(shape, device)), module_of(shape, device)
    return [[timed(module, batch) for batch in batches] for module in modules]


def report_first_calls(device: str, shrink: int, other_batches: int) -> list[Section]:
    shape = COLD.shrunk(shrink)
    others = random.Random(0).sample([size for size in range(1, 257) if size != shape.batch], other_batches)
    with (
        tempfile.TemporaryDirectory() as empty,
        # NVRTC and the driver have a cache of their own.
        mock.patch.dict(os.environ, WAVEFOLD_CACHE_DIR=empty, CUDA_CACHE_PATH=empty),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
    ):
        ours, theirs = fresh.submit(cold_seconds, shape, device, [shape.batch, *others]).result()
    rows = [{"Calls": "The first", "wavefold": f"{ours[0]:.2f}", "torch.nn": f"{theirs[0]:.2f}"}]
    if others:
        name = f"{len(others)} more batch sizes from 1 to 256"
        rows.append({"Calls": name, "wavefold": f"{sum(ours[1:]):.2f}", "torch.nn": f"{sum(theirs[1:]):.2f}"})
    model = f"An LSTM of {shape.layers} layers of {shape.hidden} units, in f32 with PyTorch's defaults."
    return [Section("Training calls with an empty cache, in seconds", rows, model)]
