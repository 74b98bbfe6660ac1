"""Samples of PyTorch's operator database as cells of two steps, and their comparison with the plain loop."""

import functools
import random
import warnings
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import wavefold

# Importing it would forbid every other test to set a flag of `torch.backends`.
with mock.patch.object(torch.backends, "disable_global_flags"):
    from torch.testing._internal import common_methods_invocations as database

DTYPES = (torch.float32, torch.int64, torch.bool, torch.complex64)
# Of each element's error, relative to its own size plus the mean size in its tensor.
TOLERANCE = 1e-4

# PyTorch does not say which of several equal elements these give the index of.
_UNORDERED_TIES = {"topk", "kthvalue", "mode"}
# PyTorch gives a gradient even to the triangle of the factor that these do not read.
_READS_TRIANGLE = {"cholesky_solve": 1, "cholesky_inverse": 0}
# Their later results serve only their own backward pass, and differ between devices.
_PRIVATE_RESULTS = {"native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"}
# PyTorch's own gradient fails its `gradcheck`.
_WRONG_GRADIENTS = {"as_strided_scatter"}


def name_of(info):
    return f"{info.name}.{info.variant_test_name}".rstrip(".")


OPERATORS = {
    name_of(info): info
    for info in database.op_db
    if info.supported_dtypes("cpu") and "jiterator" not in info.name
}


@dataclass
class Case:
    """One sample. Its first tensors are sequences, and the cell closes over any others."""

    info: Any
    dtype: torch.dtype
    position: int
    sample: Any
    xs: list[torch.Tensor]
    weights: list[torch.Tensor]
    wanted: list[torch.Tensor]
    # Of random or uninitialised results, only the shapes and dtypes can be compared.
    has_fixed_numbers: bool = True

    def __str__(self):
        which = f"{self.dtype} sample {self.position} of {name_of(self.info)}"
        return f"{which}, with {len(self.weights)} weights: {self.sample.summary()}"

    @property
    def sources(self):
        """The tensors whose gradients are compared."""
        tensors = [] if self.info.name in _WRONG_GRADIENTS else [*self.xs, *self.weights]
        return [it for it in tensors if it.requires_grad]

    def step(self, tensors):
        """The results, and then those whose gradients mean something."""
        parts, tree = _arguments(self.sample)
        # Some operators change their arguments.
        copies = [it.clone() for it in tensors]
        if (at := _READS_TRIANGLE.get(self.info.name)) is not None:
            copies[at] = copies[at].triu() if self.sample.kwargs.get("upper") else copies[at].tril()
        first, args, kwargs = tree.unflatten([copies.pop(0) if torch.is_tensor(it) else it for it in parts])
        # PyTorch's sort of a long vector puts equal elements in any order.
        if self.info.name in ("sort", "argsort") and not args:
            kwargs = {**kwargs, "stable": True}
        # The database reseeds before an operator that may draw, which no cell would do.
        with mock.patch.object(database, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs)):
            results = self.info(first, *args, **kwargs)
        results = results[0] if self.info.name in _PRIVATE_RESULTS else results
        # What a mask takes is refused only once it is used.
        kept = [it if torch.is_tensor(it) else it.contiguous() for it in _tensors(results)]
        if self.info.name in _UNORDERED_TIES and (self.info.name == "mode" or not _is_inexact(first)):
            kept = kept[:1]
        if not self.sources:
            return kept, []
        return kept, [it for it in _tensors(self.sample.output_process_fn_grad(results)) if _is_inexact(it)]

    def loop(self):
        steps = [self.step([it[step] for it in self.xs] + self.weights) for step in range(2)]
        return pytree.tree_map(lambda *both: torch.stack(both), *steps)


def _arguments(sample):
    return pytree.tree_flatten((sample.input, sample.args, sample.kwargs))


def _tensors(tree):
    return [it for it in pytree.tree_leaves(tree) if torch.overrides.is_tensor_like(it)]


def _is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def _second_step(tensor, is_first):
    """Scaling keeps ties, signs and definiteness. Integers after the first argument are often indices."""
    if _is_inexact(tensor):
        return tensor * 0.875
    return tensor.flatten().roll(1).view(tensor.shape) if is_first else tensor


def _case(info, dtype, position, sample, has_weights):
    """None if there is no dense tensor to put into xs, or none comes out."""
    tensors = _tensors(_arguments(sample)[0])
    if not tensors or any(it.layout != torch.strided for it in tensors):
        return None
    count = 1 if has_weights else len(tensors)
    weights = [it.detach().requires_grad_(it.requires_grad) for it in tensors[count:]]
    for next_step in (_second_step, lambda tensor, _: tensor):
        xs = [
            torch.stack([it, next_step(it, at == 0 and info.name != "searchsorted")])
            .detach()
            .requires_grad_(it.requires_grad)
            for at, it in enumerate(tensors[:count])
        ]
        case, state = Case(info, dtype, position, sample, xs, weights, []), torch.get_rng_state()
        try:
            case.wanted = case.loop()
        except (RuntimeError, ValueError, IndexError):
            continue
        case.has_fixed_numbers = torch.equal(state, torch.get_rng_state()) and "empty" not in info.name
        return case if case.wanted[0] and all(it.layout == torch.strided for it in case.wanted[0]) else None
    return None


def cases(name, dtype):
    """In a seeded order. In every second one, only the first tensor differs from step to step."""
    info = OPERATORS[name]
    if dtype not in info.supported_dtypes("cpu"):
        return
    has_gradients = dtype in info.supported_backward_dtypes("cpu") and info.supports_autograd
    torch.manual_seed(0)
    random.seed(0)
    wants_gradients = has_gradients and (dtype.is_floating_point or dtype.is_complex)
    with warnings.catch_warnings(action="ignore"):
        samples = list(enumerate(info.sample_inputs_func(info, "cpu", dtype, wants_gradients)))
    random.Random(f"{name} {dtype}").shuffle(samples)
    for turn, (position, sample) in enumerate(samples):
        with warnings.catch_warnings(action="ignore"):
            case = _case(info, dtype, position, sample, has_weights=turn % 2 == 1)
        if case is not None:
            yield case


def _gradients(results, sources):
    """Of a loss that weighs each number differently."""
    results = [it for it in results if it.requires_grad]
    if not results or not sources:
        return [torch.zeros_like(it) for it in sources]
    return torch.autograd.grad(
        results, sources, [_cotangent(it) for it in results], retain_graph=True, materialize_grads=True
    )


def _cotangent(like):
    angles = torch.arange(1.0, like.numel() + 1).view(like.shape)
    return ((angles * 1j).exp() if like.is_complex() else angles.sin()).to(like.dtype)


def _assert_close(got, wanted, tolerance, rounding, what):
    """`rounding` gives PyTorch's own error. Where a sample is ill-conditioned, ours may be of that size."""
    if not _is_inexact(wanted):
        return torch.testing.assert_close(got, wanted, msg=lambda text: f"{what}: {text}")
    tolerance = max(tolerance, 2 * torch.finfo(wanted.dtype).eps)
    size = float(wanted[wanted.isfinite()].detach().cdouble().abs().mean().nan_to_num())
    limits = {"rtol": tolerance, "atol": tolerance * max(size, 0.1), "equal_nan": True}
    if got.dtype != wanted.dtype or got.shape != wanted.shape or not torch.allclose(got, wanted, **limits):
        limits["atol"] += 4 * rounding()
        torch.testing.assert_close(got, wanted, **limits, msg=lambda text: f"{what}: {text}")


def _rounding(case, is_gradient, at):
    """The largest change in one of PyTorch's results or gradients when it computes with twice the digits."""
    wider = {torch.float32: torch.float64, torch.complex64: torch.complex128}
    xs, weights = ([it.to(wider.get(it.dtype, it.dtype)) for it in part] for part in (case.xs, case.weights))
    exact = replace(case, xs=xs, weights=weights)
    both = []
    for it in (case, exact):
        results, smooth = it.loop()
        both.append(_gradients(smooth, it.sources)[at] if is_gradient else results[at])
    return float((both[0] - both[1]).detach().abs().nan_to_num(0, 0).max())


def _traced_once(cells, arguments, record, is_stand_in):
    """In place of the watch on a cell's Python state, which takes seconds to walk the whole database."""
    attempt = record()
    return attempt.result, attempt.captured


def compare(together, device="cpu"):
    """Runs some cases in one cell. It raises NotImplementedError if any is refused."""

    weights = [[it.to(device) for it in case.weights] for case in together]

    def cell(carry, x):
        return carry, [case.step([*x[at], *weights[at]]) for at, case in enumerate(together)]

    with warnings.catch_warnings(action="ignore"):
        with mock.patch("wavefold._eager.traced", _traced_once):
            _, ys = wavefold.scan(cell, (), [[it.to(device) for it in case.xs] for case in together])
        ys = pytree.tree_map(torch.Tensor.cpu, ys)
        for case, (results, _) in zip(together, ys, strict=True):
            kinds = [[(it.shape, it.dtype) for it in side] for side in (results, case.wanted[0])]
            assert kinds[0] == kinds[1], f"{kinds[0]} for {kinds[1]} in {case}"
        fixed = [(case, y) for case, y in zip(together, ys, strict=True) if case.has_fixed_numbers]
        sources = [it for case, _ in fixed for it in case.sources]
        gradients = iter(_gradients([it for _, (_, smooth) in fixed for it in smooth], sources))
        for case, (results, _) in fixed:
            for at, (got, wanted) in enumerate(zip(results, case.wanted[0], strict=True)):
                # A complex number that is not finite has no one form.
                got = torch.where(wanted.isfinite(), got, wanted) if wanted.is_complex() else got
                rounding = functools.partial(_rounding, case, False, at)
                _assert_close(got, wanted, TOLERANCE, rounding, f"result {at} of {case}")
            for at, wanted in enumerate(_gradients(case.wanted[1], case.sources)):
                # Where PyTorch finds no finite slope, any will do.
                got = torch.where(wanted.isfinite(), next(gradients), wanted)
                rounding = functools.partial(_rounding, case, True, at)
                _assert_close(got, wanted, 3 * TOLERANCE, rounding, f"gradient {at} of {case}")
