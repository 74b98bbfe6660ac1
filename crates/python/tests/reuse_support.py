"""A small tracer, with which `wavefold._reuse` is tested apart from the real one."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from wavefold._reuse import Attempt, traced


class StandIn(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def is_stand_in(value):
    return type(value) is StandIn


class Recorder(TorchFunctionMode):
    """Whatever is computed from a tensor is a stand-in."""

    def __init__(self):
        super().__init__()
        self.made, self.captured, self.operations, self.is_repeatable = [], [], [], True

    def stand_in(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        self.made.append(value.detach().as_subclass(StandIn))
        return self.made[-1]

    def name(self, value):
        if not isinstance(value, torch.Tensor | torch.Generator):
            return repr(value)
        known = self.made if is_stand_in(value) else self.captured
        if not any(value is it for it in known):
            if is_stand_in(value):
                raise NotImplementedError("a stand-in of an earlier trace")
            known.append(value)
        return is_stand_in(value), [value is it for it in known].index(True)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        inputs = tree_leaves((args, kwargs))
        self.is_repeatable &= function.__name__ not in ("item", "__bool__", "__float__", "tolist")
        if not all(
            any(isinstance(it, torch.Tensor) for it in tree_leaves(part)) for part in (inputs, result)
        ):
            return result
        self.operations.append((function.__name__, *map(self.name, inputs)))
        return tree_map(self.stand_in, result)


def record(cell):
    recorder = Recorder()
    h, x = (recorder.stand_in(torch.ones(2, 3)) for _ in range(2))
    with recorder:
        outputs = cell(h, x)
    operations = (*recorder.operations, *map(recorder.name, tree_leaves(outputs)))
    return Attempt(operations, recorder.captured, operations, recorder.captured, recorder.is_repeatable)


class Scans:
    """Its traces are its own."""

    def __init__(self):
        self.arguments, self.runs = object(), 0

    def __call__(self, cell):
        """Also counts the runs of the cell that this call took."""
        self.runs = 0

        def counted():
            self.runs += 1
            return record(cell)

        return traced([cell], self.arguments, counted, is_stand_in)

    def assert_right(self, cell):
        operations, captured = self(cell)
        wanted, wanted_captured = traced([cell], None, lambda: record(cell), is_stand_in)
        assert operations == wanted
        assert [*map(id, captured)] == [*map(id, wanted_captured)]
        return operations

    def assert_kept(self, make_cell, calls=1):
        for _ in range(calls):
            self(make_cell())
        operations = self.assert_right(make_cell())
        assert self.runs == 0
        return operations
