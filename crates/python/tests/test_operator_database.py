"""The samples of PyTorch's operator database inside a cell: values, dtypes and gradients.

It takes a few seeded samples of each operator. `WAVEFOLD_SAMPLES=20` takes up to 20 for each dtype, and
`WAVEFOLD_SAMPLES=all` takes all.
"""

import contextlib
import itertools
import os
import random

import pytest
import torch
from operator_lists import NO_DENSE_TENSORS, REFUSED, REFUSED_BY_VERSION, REFUSED_FOR_COMPLEX, UNFIXED_NUMBERS
from operator_samples import DTYPES, OPERATORS, cases, compare

# Samples share a cell, to save compilations.
PER_CELL = 8
IS_REFUSED = {name for names in REFUSED.values() for name in names}
RIGHT = [name for name in OPERATORS if name not in {*IS_REFUSED, *NO_DENSE_TENSORS, *UNFIXED_NUMBERS}]


def known(names):
    """Each version of PyTorch has other operators."""
    return [name for name in OPERATORS if name in names]


def chosen(name, dtypes=DTYPES, keeps=lambda case: True):
    setting = os.environ.get("WAVEFOLD_SAMPLES")
    for dtype in dtypes:
        count = None if setting == "all" else int(setting or 1 + (dtype == torch.float32))
        yield from itertools.islice(filter(keeps, cases(name, dtype)), count)


def compare_all(some):
    assert some
    for start in range(0, len(some), PER_CELL):
        compare(some[start : start + PER_CELL])


def is_refused(case):
    """Otherwise it is right."""
    try:
        compare([case])
    except NotImplementedError:
        return True
    return False


def assert_refuses_some(name, dtypes):
    refusals = [is_refused(case) for case in chosen(name, dtypes)]
    others = (case for dtype in dtypes for case in cases(name, dtype))
    assert any(refusals) or any(map(is_refused, others)), "it works now, so take it off the list"


@pytest.mark.parametrize("name", RIGHT)
def test_right(name):
    dtypes = [it for it in DTYPES if not (it.is_complex and name in REFUSED_FOR_COMPLEX)]
    compare_all(list(chosen(name, dtypes, lambda case: case.has_fixed_numbers)))


@pytest.mark.parametrize("name", known(UNFIXED_NUMBERS))
def test_only_shapes_can_be_compared(name):
    compare_all(list(chosen(name)))


@pytest.mark.parametrize("name", known(IS_REFUSED - {*REFUSED_BY_VERSION}))
def test_refused(name):
    assert_refuses_some(name, DTYPES)


@pytest.mark.parametrize("name", known(REFUSED_BY_VERSION))
def test_refused_or_right(name):
    for case in chosen(name):
        with contextlib.suppress(NotImplementedError):
            compare([case])


@pytest.mark.parametrize("name", known(REFUSED_FOR_COMPLEX))
def test_only_real_numbers_work(name):
    assert_refuses_some(name, [torch.complex64])


@pytest.mark.parametrize("name", known(NO_DENSE_TENSORS))
def test_nothing_can_be_compared(name):
    assert not list(chosen(name))


def is_small_and_movable(case):
    names_device = "device" in case.sample.kwargs or case.info.name == "to"
    sizes = [it.numel() for it in (*case.xs, *case.weights, *case.wanted[0])]
    return case.has_fixed_numbers and not names_device and 2 < max(sizes) <= 1000 and min(sizes) > 0


@pytest.mark.parametrize("seed", range(5))
def test_unlike_operators_share_a_cell(device, seed):
    names = random.Random(seed).sample(sorted(RIGHT), PER_CELL)
    firsts = [next(filter(is_small_and_movable, cases(name, torch.float32)), None) for name in names]
    compare([case for case in firsts if case is not None], device)
