"""A cell's Python runs once: what would differ from step to step is refused, and the rest is accepted."""

import collections
import functools
import itertools
import random
import time
import types
import warnings

import numpy as np
import pytest
import torch
from reuse_support import Scans, is_stand_in
from torch import nn

COUNT = 0


def refused(cell, *words):
    scans = Scans()
    for _ in range(2):
        with pytest.raises(NotImplementedError, match="^wavefold.scan cannot compile") as error:
            scans(cell)
        for word in words:
            assert word in str(error.value)


def line(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def draws():
    own, legacy, modern = random.Random(0), np.random.RandomState(0), np.random.default_rng(0)
    return {
        "random": (lambda: random.random(), random.random),
        "gauss": (lambda: random.gauss(0, 1), random.random),
        "unused": (lambda: random.random() < 2, random.random),
        "numpy": (lambda: np.random.normal(), np.random.rand),
        "Random": (lambda: own.choice([1, 1]), own.random),
        "RandomState": (lambda: legacy.rand(), legacy.rand),
        "Generator": (lambda: modern.normal(), modern.random),
    }


@pytest.mark.parametrize("name", draws())
def test_a_draw_is_refused_and_undone(name):
    def seeded():
        random.seed(0)
        np.random.seed(0)
        return draws()[name]

    wanted = seeded()[1]()
    draw, sample = seeded()
    refused(lambda h, x: (h * draw(), x), "random generator", __file__, "pass the numbers in xs")
    assert sample() == wanted


def test_a_generator_that_is_named_but_not_drawn_from_is_harmless():
    scans, is_noisy = Scans(), False
    for _ in range(2):
        random.random()
        scans(lambda h, x: (h * random.random() * np.random.rand() if is_noisy else h, x))
    assert scans.runs == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter([1] * 9),
        itertools.count,
        lambda: (1 for _ in range(9)),
        lambda: map(abs, [1] * 9),
        lambda: itertools.cycle([1, 2]),
    ],
)
def test_advancing_an_iterator_is_refused(make):
    numbers = make()
    refused(lambda h, x: (h * next(numbers), x), "iterator", "xs")


def test_an_iterator_over_a_list_is_wound_back():
    numbers = iter([1, 2, 3])
    refused(lambda h, x: (h * next(numbers), x), "`numbers`")
    assert [*numbers] == [1, 2, 3]


@pytest.mark.parametrize(
    "read",
    [
        lambda: time.perf_counter(),
        lambda: np.random.default_rng().normal(),
        lambda: random.Random().random(),
        lambda: torch.tensor(np.random.default_rng().normal(size=3)),
    ],
)
def test_what_differs_in_each_run_is_refused(read):
    refused(lambda h, x: (h * read(), x), "two runs")


def test_a_clock_is_refused_once_it_is_switched_on():
    options = {"is_timed": False}

    def cell(h, x):
        return h * (time.perf_counter() if options["is_timed"] else 1), x

    Scans()(cell)
    options["is_timed"] = True
    refused(cell, "two runs")


class Stateful(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.t, self.first, self.v, self.table, self.lazy = 0, True, torch.zeros(2, 3), {}, None
        self.a, self.b = torch.ones(3), torch.ones(3)
        self.register_buffer("mem", torch.zeros(0))

    def counts(self, h, x):
        self.t += 1
        return h, x

    def counts_on_its_class(self, h, x):
        type(self).calls += 1
        return h, x

    def counts_by_name(self, h, x, name="t"):
        setattr(self, name, getattr(self, name) + 1)
        return h, x

    def integrates(self, h, x):
        self.v = 0.9 * self.v + x
        return h, self.v

    def integrates_in_a_buffer(self, h, x):
        self.mem = self.mem + x if self.mem.shape == x.shape else x
        return h, self.mem

    def starts_otherwise(self, h, x):
        if self.first:
            self.first = False
            return x, x
        return h + x, x

    def starts_with_another_weight(self, h, x):
        weight, self.first = self.a if self.first else self.b, False
        return h * weight, x

    def swaps(self, h, x):
        self.a, self.b = self.b, self.a
        return h, x

    def fails(self, h, x):
        self.t, self.v, self.mem, self.new, self.table["h"] = 1, h, h, h, h
        raise KeyError("the user's own")

    def keeps_scratch(self, h, x):
        self.v = h + x
        self.new = [{"v": self.v}]
        self.table["h"] = types.SimpleNamespace(h=self.v * 2)
        return self.table["h"].h, self.new[0]["v"]

    def keeps_a_scratch_buffer(self, h, x):
        self.mem = h
        if self.mem.shape != x.shape:
            self.mem = torch.zeros_like(x)
        self.mem = 0.9 * self.mem + x
        return self.mem, x

    def initialises(self, h, x):
        if self.lazy is None:
            self.lazy = torch.rand(3)
        if x.shape not in self.table:
            self.table[x.shape] = random.random()
        return h * self.lazy, x * self.table[x.shape]

    @functools.cached_property
    def ones(self):
        return torch.ones(3)

    def caches(self, h, x):
        return h * self.ones * cached_ones(3), x

    def sets_the_same(self, h, x):
        self.first, self.t, self.sizes = False, x.shape[1] * 1000.0, [*x.shape]
        return h * self.t, x


@functools.lru_cache
def cached_ones(size):
    return torch.ones(size)


def state(module):
    entries = {**vars(module), **module._buffers, **module.table, "calls": Stateful.calls}
    return {name: id(value) for name, value in entries.items()}


@pytest.mark.parametrize(
    ("method", "name", "offset"),
    [
        (Stateful.counts, "self.t", 1),
        (Stateful.counts_on_its_class, "Stateful.calls", 1),
        (Stateful.counts_by_name, "self.t", None),
        (Stateful.integrates, "self.v", 1),
        (Stateful.integrates_in_a_buffer, "self.mem", 1),
        (Stateful.starts_otherwise, "self.first", 2),
        (Stateful.starts_with_another_weight, "self.first", 1),
        (Stateful.swaps, "self.a", 1),
    ],
)
def test_a_change_of_an_attribute_is_refused_and_undone(method, name, offset):
    module = Stateful()
    before = state(module)
    refused(method.__get__(module), f"`{name}`", "carry", line(method, offset) if offset else "")
    assert state(module) == before


def test_all_problems_are_in_one_message():
    n, outputs, recent, array, counts = 0, [], collections.deque(maxlen=4), np.zeros(1), collections.Counter()

    def cell(h, x):
        global COUNT
        nonlocal n
        n += 1
        COUNT += 1
        outputs.append(h)
        recent.append(1)
        array[0] += 1
        counts["steps"] += 1
        return h * random.random(), x

    names = ["`n`", "`COUNT`", "`outputs`", "`recent`", "`array`", "`counts['steps']`", "random generator"]
    refused(cell, *names, line(cell, 3), line(cell, 5))
    assert (n, COUNT, outputs, [*recent], array[0], dict(counts)) == (0, 0, [], [], 0, {})


def test_a_hook_that_collects_is_refused():
    linear, outputs = nn.Linear(3, 3), []
    linear.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    refused(lambda h, x: (linear(h), x), "`outputs`")
    assert outputs == []


def test_a_cell_that_fails_leaves_nothing_behind():
    module = Stateful()
    before = state(module)
    with pytest.raises(KeyError, match="own"):
        Scans()(module.fails)
    assert state(module) == before


@pytest.mark.parametrize("name", ["keeps_scratch", "keeps_a_scratch_buffer"])
def test_scratch_tensors_are_accepted_and_taken_away(name):
    module = Stateful()
    before = state(module)
    Scans().assert_kept(lambda: getattr(module, name))
    assert state(module) == before


@pytest.mark.parametrize("name", ["initialises", "caches", "sets_the_same"])
def test_what_settles_after_one_run_is_accepted(name):
    scans, module, other = Scans(), Stateful(), Stateful()
    scans.assert_kept(lambda: getattr(module, name), calls=2)
    scans(getattr(other, name))
    assert scans.runs == 2
    assert vars(other).keys() == vars(module).keys()


def test_a_variable_that_is_set_and_set_back_is_harmless():
    gain = 1

    def scaled(h):
        return h * gain

    def cell(h, x):
        nonlocal gain
        gain = 2
        h = scaled(h)
        gain = 1
        return h, x

    Scans().assert_kept(lambda: cell)


def test_a_change_to_what_only_later_steps_read_is_noticed():
    scans, module, options = Scans(), Stateful(), types.SimpleNamespace(gain=1)

    def later_gain():
        return options.gain

    def cell(h, x):
        module.lazy = h * (1 if module.lazy is None else later_gain())
        return module.lazy, x

    scans(cell)
    options.gain = 2
    with pytest.raises(NotImplementedError, match="module.lazy"):
        scans(cell)


def test_weight_norm_may_assign_its_weight():
    with warnings.catch_warnings(action="ignore"):
        linear = nn.utils.weight_norm(nn.Linear(3, 3))
    Scans().assert_kept(lambda: lambda h, x: (linear(h), x))
    assert not is_stand_in(linear.weight)


def test_an_lstm_may_renew_its_flat_weights():
    lstm = nn.LSTM(3, 3)
    lstm._parameters["weight_hh_l0"] = nn.Parameter(torch.zeros(12, 3))
    Scans().assert_kept(lambda: lambda h, x: (h, lstm(x[None], (h[None], h[None]))[0]), calls=2)
