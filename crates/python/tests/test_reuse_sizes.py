"""A kept trace depends on only those sizes of a tensor that its cell can learn."""

import inspect
import types

import pytest
import torch
from reuse_support import Scans


def asking(read):
    """Makes cells whose variable `key` is a given tensor, and whose trace shows what `read` gives."""
    names = {"torch": torch}
    exec(f"def closing_over(key): return lambda h, x: (h * hash(str({read})), x)", names)
    exec(f"def with_a_global(h, x): return h * hash(str({read})), x", names)

    def with_a_global(key):
        names["key"] = key
        return names["with_a_global"]

    return {"closure": names["closing_over"], "global": with_a_global}


# Each with a tensor that answers otherwise than one of [2, 5, 4] in float32.
QUESTIONS = {
    "key.dtype": torch.ones(2, 5, 4).double(),
    "key.is_floating_point()": torch.ones(2, 5, 4).long(),
    "key.device": torch.ones(2, 5, 4, device="meta"),
    "key.ndim": torch.ones(2, 5, 4, 1),
    "key.dim()": torch.ones(2, 5),
    "key.shape[0]": torch.ones(3, 5, 4),
    "key.shape[-1]": torch.ones(2, 5, 4, 3),
    "key.size(2)": torch.ones(2, 5, 3),
    "[key.size(0) * key.shape[2] for _ in 'ab']": torch.ones(2, 5, 3),
    "key.shape[7] if key.ndim > 7 else 0": torch.ones([1] * 8),
}


@pytest.mark.parametrize("way", ["closure", "global"])
@pytest.mark.parametrize("read", QUESTIONS)
def test_of_a_tensor_that_is_only_asked_about_only_the_answers_count(read, way):
    scans, make = Scans(), asking(read)[way]
    before = scans.assert_kept(lambda: make(torch.ones(2, 5, 4)))
    scans.assert_right(make(torch.ones(2, 6, 4)))
    assert scans.runs == 0
    assert scans.assert_right(make(QUESTIONS[read])) != before


@pytest.mark.parametrize("way", ["closure", "global"])
@pytest.mark.parametrize(
    "read",
    [
        "key.shape",
        "key.shape[1]",
        "key.shape[-2]",
        "key.shape[1:]",
        "key.shape[0 if key.ndim < 2 else 1]",
        "key.shape[2 - key.is_cpu]",
        "key.size()",
        "key.size(1)",
        "key.size(dim=1)",
        "key.size(0 + key.is_cpu)",
        "key.stride(0)",
        "key.numel()",
        "torch.numel(key)",
        "(key.dtype, [key.shape[1] for _ in 'a'])",
        "(key.dtype, [key][0].shape[1])",
        "(key if key.is_cpu else h).shape[1]",
        "(lambda size, _: size(1))(key.size, 0)",
    ],
)
def test_every_way_to_read_a_length_is_noticed(read, way):
    scans, make = Scans(), asking(read)[way]
    before = scans.assert_kept(lambda: make(torch.ones(2, 5, 4)))
    assert scans.assert_right(make(torch.ones(2, 6, 4))) != before


def second_ways(key):
    """Cells that ask `key` for its dtype, and learn its length in another way."""
    holder, listed, size = types.SimpleNamespace(key=key), [key], key.size

    def length():
        return key.shape[0]

    def dtype():
        return key.dtype

    def by_default(h, x, same=key):
        return h.to(key.dtype) * len(same), x

    def by_reflection(h, x):
        return h.to(key.dtype) * len(vars()["key"]), x

    return {
        "attribute": lambda h, x: (h.to(key.dtype) * len(holder.key), x),
        "list": lambda h, x: (h.to(key.dtype) * len(listed[0]), x),
        "method": lambda h, x: (h.to(key.dtype) * size(0), x),
        "function": lambda h, x: (h.to(key.dtype) * length(), x),
        "closure": lambda h, x: (h.to(key.dtype) * len(length.__closure__[0].cell_contents), x),
        "inspect": lambda h, x: (h.to(dtype()) * len(inspect.getclosurevars(dtype).nonlocals["key"]), x),
        "default": by_default,
        "reflection": by_reflection,
    }


@pytest.mark.parametrize("name", second_ways(torch.ones(1)))
def test_a_length_that_is_read_in_a_second_way_is_noticed(name):
    scans = Scans()
    first, second = (scans.assert_right(second_ways(torch.ones(length))[name]) for length in (5, 6))
    assert first != second


def test_a_tensor_with_answers_of_its_own_is_checked_whole():
    class Flat(torch.Tensor):
        def size(self, _):
            return self.numel()

    def cell_of(key):
        return lambda h, x: (h * key.size(0), x)

    scans = Scans()
    first, second = (scans.assert_right(cell_of(torch.ones(2, it).as_subclass(Flat))) for it in (5, 6))
    assert first != second
