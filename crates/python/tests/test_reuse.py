"""A trace is used again whenever the cell can read only the same things, and never otherwise."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import io
import logging
import math
import operator
import os
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reuse_support import Scans, is_stand_in, record
from torch import nn

from wavefold import _reuse
from wavefold._reuse import Attempt, cache, traced

SCALE = 2.0
LOGGER = logging.getLogger(__name__)
helpers = types.ModuleType("helpers")
helpers.gain = 2.0
Pair = collections.namedtuple("Pair", "gain bias")


class Kind(enum.IntEnum):
    SLOW = 1
    FAST = 2


@dataclasses.dataclass
class Config:
    gain: float = 2.0
    kind: Kind = Kind.SLOW
    step: int = 0


class Slotted:
    __slots__ = ("gain", "unset")

    def __init__(self):
        self.gain = 2.0

    def __call__(self, h, x):
        return h * self.gain + getattr(self, "unset", 0), x


class Spike(torch.autograd.Function):
    width = 2.0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * Spike.width

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Cell(nn.Module):
    gain = 2.0

    def __init__(self):
        super().__init__()
        self.input, self.norm, self.drop = (nn.Linear(3, 3), nn.LayerNorm(3), nn.Dropout(0.5))
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.SiLU(), nn.Tanh())
        self.register_buffer("mask", torch.ones(3))
        self.config = Config()

    @property
    def doubled(self):
        return 2 * self.config.gain

    def forward(self, h, x):
        h = self.layers(self.drop(self.norm(self.input(x) + h.tanh()))) * self.mask
        return h * self.gain + self.doubled, h


class OtherCell(Cell):
    def forward(self, h, x):
        return super().forward(h, -x)


def step(w, h, x, gain=1.0, *, bias=0.0):
    return (h @ w + x) * gain * SCALE + bias, None


def closure(w, u=None):
    u = torch.ones(3) if u is None else u
    return lambda h, x: (h * w + x * u, None)


def fresh():
    return torch.randn(3, 3)


def with_distributions():
    scale = torch.ones(3)
    return lambda h, x: (h, torch.distributions.Normal(h, scale, validate_args=False).log_prob(x))


def with_a_distribution_from_outside():
    prior = torch.distributions.Normal(torch.zeros(3), torch.ones(3), validate_args=False)
    return lambda h, x: (h, prior.log_prob(x))


def with_imports(h, x):
    import math

    from torch.nn import functional

    return functional.relu(h) * math.pi, x


def with_messages(h, x):
    print("shape", h.shape)
    LOGGER.warning("step of %s", h.shape)
    return h, x


@contextlib.contextmanager
def scaled():
    yield SCALE


@torch.no_grad()
def with_contexts(h, x):
    with scaled() as scale, torch.enable_grad():
        return h * scale, x


def with_constants():
    config, pair, table = Config(), Pair(1.0, torch.ones(3)), np.arange(3.0)
    return lambda h, x: (
        h * config.gain * config.kind.value * pair.gain + pair.bias,
        x * float(np.sqrt(table.sum())) * math.log(2) * np.float32(2).item() * torch.finfo(x.dtype).eps,
    )


def with_torch_cells():
    gru, lstm, layers = (nn.GRUCell(3, 3), nn.LSTM(3, 3), nn.ModuleList([nn.Linear(3, 3), nn.GELU()]))
    weights = nn.ParameterList([fresh(), fresh()])
    return lambda h, x: (gru(layers[1](layers[0](x)), h) @ weights[1], lstm(x[None], (h[None], h[None]))[0])


def with_a_parametrization():
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    return lambda: lambda h, x: (linear(h), x)


def with_hooks():
    cell = Cell()
    cell.input.register_forward_hook(lambda module, inputs, output: output * 2)
    return lambda: cell


def with_a_generator():
    generator = torch.Generator()
    return lambda h, x: (torch.bernoulli(h, generator=generator), x)


NEW_EACH_TIME = {
    "closure": lambda: closure(torch.ones(3)),
    "partial": lambda: functools.partial(step, fresh(), gain=3.0),
    "module": Cell,
    "method": lambda: OtherCell().forward,
    "slots": Slotted,
    "function": lambda: lambda h, x: (Spike.apply(h), x),
    "distributions": with_distributions,
    "outside distribution": with_a_distribution_from_outside,
    "imports": lambda: with_imports,
    "messages": lambda: with_messages,
    "contexts": lambda: with_contexts,
    "constants": with_constants,
    "torch cells": with_torch_cells,
    "parametrization": with_a_parametrization(),
    "hooks": with_hooks(),
    "generator": with_a_generator,
    "operators": lambda: lambda h, x: (functools.reduce(operator.add, [h, x]), torch.ops.aten.tanh(x)),
}


@pytest.mark.parametrize("name", NEW_EACH_TIME)
def test_a_cell_like_an_earlier_one_is_not_run(name):
    Scans().assert_kept(NEW_EACH_TIME[name])


def patching(owner, name, value):
    return lambda cell, patch: patch.setattr(owner, name, value, raising=False)


MODULE_CHANGES = {
    "F.silu": patching(F, "silu", lambda x, inplace=False: x.sin()),
    "F.linear": patching(F, "linear", lambda x, w, b: x @ w + b),
    "torch.tanh": patching(torch, "tanh", torch.sin),
    "Tanh.forward": patching(nn.Tanh, "forward", lambda self, x: x.sin()),
    "Tanh.__call__": patching(nn.Tanh, "__call__", lambda self, x: x.sin()),
    "Module.__call__": patching(nn.Module, "__call__", lambda self, *xs: xs[0].sin()),
    "Tensor.tanh": patching(torch.Tensor, "tanh", torch.Tensor.sin),
    "Tensor.__add__": patching(torch.Tensor, "__add__", torch.Tensor.sub),
    "code": patching(Cell.forward, "__code__", (lambda self, h, x: (x, h)).__code__),
    "class attribute": patching(Cell, "gain", 3.0),
    "property": patching(Cell, "doubled", 3.0),
    "shadowing": lambda cell, _: setattr(cell, "gain", 3.0),
    "own forward": lambda cell, _: setattr(cell.norm, "forward", torch.sin),
    "__class__": lambda cell, _: setattr(cell, "__class__", OtherCell),
    "inner __class__": lambda cell, _: setattr(cell.layers[2], "__class__", nn.Sigmoid),
    "training": lambda cell, _: cell.eval(),
    "eps": lambda cell, _: setattr(cell.norm, "eps", 0.1),
    "config": lambda cell, _: setattr(cell.config, "gain", 3.0),
    "bias": lambda cell, _: setattr(cell.input, "bias", None),
    "tied": lambda cell, _: setattr(cell.input, "weight", cell.layers[0].weight),
    "layer": lambda cell, _: cell.layers.append(nn.ReLU()),
    "order": lambda cell, _: cell.layers._modules.update({"1": cell.layers._modules.pop("1")}),
    "hook": lambda cell, _: cell.input.register_forward_hook(lambda module, inputs, output: -output),
    "pre-hook": lambda cell, _: cell.register_forward_pre_hook(lambda module, inputs: inputs[::-1]),
    "global hook": lambda cell, patch: patch.setitem(
        nn.modules.module._global_forward_hooks,
        -1,
        lambda module, inputs, output: None if module is cell else -output,
    ),
}


@pytest.mark.parametrize("name", MODULE_CHANGES)
def test_a_change_to_a_module_is_noticed(name, monkeypatch):
    scans, cell = Scans(), Cell()
    before = scans.assert_kept(lambda: cell)
    MODULE_CHANGES[name](cell, monkeypatch)
    assert scans.assert_kept(lambda: cell) != before


@functools.cache
def settings():
    return {"gain": 2.0}


def matched(config):
    match config:
        case Config(gain):
            return gain


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def reads():
    """For each name, a way to read a number and a way to change it."""
    config, slotted, array, table = Config(), Slotted(), np.zeros(20_000), {"a": [1.0]}
    wrapper, reference, name, weight = (Forwarding(config), weakref.ref(config), "ga", torch.ones(3))
    weight.gain, local, configs, index = 2.0, threading.local(), [config], -1

    def same(value):
        return value

    def gain(patch):
        config.gain = 3.0

    def default_dtype(patch):
        torch.set_default_dtype(torch.float64)

    return {
        "global": (lambda: SCALE, lambda patch: patch.setitem(globals(), "SCALE", 3.0)),
        "builtin": (lambda: abs(-2), lambda patch: patch.setitem(globals(), "abs", float)),
        "module": (lambda: helpers.gain, lambda patch: patch.setattr(helpers, "gain", 3.0)),
        "math": (lambda: math.pi, lambda patch: patch.setattr(math, "pi", 3.0)),
        "default": (
            lambda: step(np.ones(1), np.ones(1), 0)[0].item(),
            lambda patch: patch.setitem(step.__kwdefaults__, "bias", 1.0),
        ),
        "cudnn": (
            lambda: torch.backends.cudnn.benchmark,
            lambda patch: patch.setattr(torch.backends.cudnn, "benchmark", True),
        ),
        "matmul": (
            lambda: torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
            lambda _: setattr(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
        ),
        "dtype": (lambda: torch.get_default_dtype().itemsize, default_dtype),
        "threads": (lambda: torch.get_num_threads(), lambda _: torch.set_num_threads(1)),
        "environ": (lambda: int(os.environ.get("GAIN", 2)), lambda patch: patch.setenv("GAIN", "3")),
        "getenv": (lambda: int(os.getenv("GAIN", 2)), lambda patch: patch.setenv("GAIN", "3")),
        "array": (lambda: float(array.sum()), lambda _: array.put(12_345, 1.0)),
        "nested": (lambda: table["a"][-1], lambda _: table["a"].append(2.0)),
        "key": (lambda: table.get("b", 0), lambda _: table.update(b=1)),
        "slot": (lambda: slotted.gain, lambda _: setattr(slotted, "gain", 3.0)),
        "unset slot": (lambda: hasattr(slotted, "unset"), lambda _: setattr(slotted, "unset", 1)),
        "absent": (lambda: getattr(config, "bias", 0), lambda _: setattr(config, "bias", 1)),
        "enum": (lambda: config.kind is Kind.SLOW, lambda _: setattr(config, "kind", Kind.FAST)),
        "of a tensor": (lambda: weight.gain, lambda _: setattr(weight, "gain", 3.0)),
        "gradient": (lambda: weight.grad is None, lambda _: setattr(weight, "grad", torch.ones(3))),
        "thread-local": (lambda: getattr(local, "gain", 2), lambda _: setattr(local, "gain", 3)),
        "cached": (lambda: settings()["gain"], lambda patch: patch.setitem(settings(), "gain", 3.0)),
        "function": (lambda: Spike.width, lambda patch: patch.setattr(Spike, "width", 3.0)),
        "computed name": (lambda: getattr(config, name + "in"), gain),
        "computed object": (lambda: getattr([config][0], name + "in"), gain),
        "returned object": (lambda: getattr(same(config), name + "in"), gain),
        "indexed object": (lambda: getattr(configs[index + 1], "gain", None), gain),
        "vars": (lambda: next(iter(vars(config).values())), gain),
        "__dict__": (lambda: config.__dict__["gain"], gain),
        "__getattribute__": (lambda: object.__getattribute__(config, "gain"), gain),
        "attrgetter": (lambda: operator.attrgetter("gain")(config), gain),
        "astuple": (lambda: dataclasses.astuple(config)[0], gain),
        "copy": (lambda: copy.deepcopy([config])[0].gain, gain),
        "match": (lambda: matched(config), gain),
        "__getattr__": (lambda: wrapper.gain, gain),
        "weakref": (lambda: reference().gain, gain),
    }


@pytest.mark.parametrize("name", reads())
@pytest.mark.usefixtures("backend_flags")
def test_a_change_to_what_a_cell_reads_is_noticed(name, monkeypatch):
    scans, (read, change) = Scans(), reads()[name]
    try:
        before = scans.assert_kept(lambda: lambda h, x: (h * read(), x), calls=2)
        change(monkeypatch)
        assert scans.assert_kept(lambda: lambda h, x: (h * read(), x), calls=2) != before
    finally:
        torch.set_default_dtype(torch.float32)


def test_constants_differ_by_type_and_by_sign():
    scans, numbers = Scans(), [1, 1.0, True, 0.0, -0.0, math.nan, np.float64(1), 1j]
    for runs in (1, 0):
        for number in numbers:
            scans.assert_right(closure(number * 1 if type(number) is float else number))
            assert scans.runs == runs


def test_tensors_differ_by_all_but_their_numbers():
    scans, u = Scans(), torch.ones(3)
    tensors = [torch.ones(3), u, torch.ones(1), torch.ones(6)[::2], torch.ones(3).double()]
    for runs in (1, 0):
        for w in [*tensors, torch.ones(3, requires_grad=True), nn.Parameter(torch.ones(3))]:
            scans.assert_right(closure(w, u))
            assert scans.runs == runs


def test_what_a_cell_does_not_name_is_not_looked_at():
    class Model(Cell):
        def cell(self):
            def cell(h, x):
                self.scratch = self.layers(x) + self.helper(h)
                return self.scratch * self.config.gain + getattr(self, "bias", 0), h

            return cell

        @torch.no_grad()
        def helper(self, h):
            return h.to(next(self.parameters()).dtype)

        def forward(self):
            return self.backbone, self.log, self.step, self.config.step

    scans, model = Scans(), Model()
    model.backbone, model.log = (nn.Sequential(*[nn.Linear(3, 3) for _ in range(5)]), sys.stderr)
    scans(model.cell())
    model.step = model.config.step = 1
    model.backbone.append(nn.ReLU())
    scans.assert_right(model.cell())
    assert scans.runs == 0


def test_a_file_that_a_cell_names_stays_open():
    class Log(io.TextIOWrapper):
        pass

    log = Log(io.BytesIO())
    Scans()(lambda h, x: (h * log.writable(), x))
    gc.collect()
    assert not log.closed


def unseen(tmp_path):
    path, weight, stream = tmp_path / "gain", torch.ones(3), memoryview(b"2")
    path.write_text("2")
    return {
        "clock": lambda h, x: (h * (time.time() > 0), x),
        "path": lambda h, x: (h * int(path.read_text()), x),
        "native": lambda h, x: (h * stream[0], x),
        "numbers": lambda h, x: (h * weight[0].item(), x),
        "globals": lambda h, x: (h * globals()["SCALE"], x),
        "__globals__": lambda h, x: (h * fresh.__globals__["SCALE"], x),
        "sys.modules": lambda h, x: (h * sys.modules[__name__].SCALE, x),
        "new tensor": lambda h, x: (h * torch.ones(3), x),
    }


@pytest.mark.parametrize(
    "name", ["clock", "path", "native", "numbers", "globals", "__globals__", "sys.modules", "new tensor"]
)
def test_a_cell_that_reads_what_may_change_unseen_is_run_once_in_each_call(name, tmp_path):
    scans, cell = Scans(), unseen(tmp_path)[name]
    for _ in range(3):
        scans(cell)
    assert scans.runs == 1


def test_a_change_to_what_an_inner_cell_reads_is_noticed():
    scans, config = Scans(), Config()

    def inner(h, x):
        return h * config.gain, x

    def recorded(h, x):
        gains = traced([inner], "inner", lambda: Attempt(inner(1, 1)[0], [], (), [], True), is_stand_in)
        return h * gains[0], x

    recorded(1, 1)
    before = scans.assert_right(recorded)
    config.gain = 3.0
    assert scans.assert_right(recorded) != before


def test_nothing_is_kept_without_arguments():
    scans = Scans()
    scans.arguments = None
    for _ in range(2):
        scans(with_imports)
        assert scans.runs == 1


def test_a_kept_trace_holds_nothing_of_the_users():
    def scan():
        weight = torch.ones(3)

        class Local(Cell):
            def forward(self, h, x):
                return super().forward(h * weight, x)

        cell = Local()
        scans.assert_kept(lambda: cell)
        return [weakref.ref(it) for it in (weight, Local, cell, cell.input.weight)]

    scans = Scans()
    references = scan()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_TRACES", 6)
    monkeypatch.setattr(cache, "MOST_TRACES_PER_KEY", 4)
    monkeypatch.setattr(_reuse, "_cache", cache.Cache())
    first, second = Scans(), Scans()
    for scans, number, runs in [*[(first, it, 1) for it in range(5)], (first, 1, 0), (first, 0, 1)]:
        scans(closure(number))
        assert scans.runs == runs
    for number in range(3):
        second(closure(number))
    first(closure(0))
    assert first.runs == 1


def test_a_long_chain_of_objects_is_no_trouble():
    chain = None
    for _ in range(30_000):
        chain = [chain]
    Scans().assert_right(lambda h, x: (h * len(chain), x))


def test_threads_get_their_own_tensors():
    def scan(index):
        w, number = torch.ones(3), index % 5
        cell = closure(w, number)
        operations, captured = traced([cell], "threads", lambda: record(cell), is_stand_in)
        return operations == record(cell).operations and captured[0] is w

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(scan, range(200)))


def test_a_debugger_still_sees_the_cell():
    seen, outer = [], sys.gettrace()

    def debugger(frame, event, argument):
        seen.append(frame.f_code)

    sys.settrace(debugger)
    try:
        Scans().assert_kept(lambda: with_imports)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(outer)
    assert with_imports.__code__ in seen
