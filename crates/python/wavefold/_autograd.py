"""Programs as differentiable operations: directly when eager, and as operators when PyTorch traces."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from . import _operators
from ._cache import program_of
from ._operators import mark_outputs, spread
from ._programs import Program, are_given
from ._torch_internals import (
    is_batched_gradient,
    is_functorch_active,
    is_jit_tracing,
    is_transformed,
    may_have_tangents,
)

# Nested tuples of names and numbers, as the native module reads them.
Description = tuple[Any, ...]
# What a program computes, in PyTorch's own operations: from the same inputs, the same outputs.
Plain = Callable[..., Sequence[Tensor]]

_PLAIN_TYPES = Tensor, torch.nn.Parameter


def call(
    text: str,
    inputs: Sequence[Tensor | None],
    dtype: torch.dtype,
    operands: torch.dtype,
    plain: Plain | None = None,
) -> Sequence[Tensor]:
    """Runs a program, with products of `operands`. An output that has no dtype of its own is of `dtype`.

    An input may be None for zeros unless `is_traced`. A backward pass that is itself differentiated or
    mapped goes through `plain`, and without it a second derivative is an error.
    """
    assert inputs[0] is not None
    if is_functorch_active():
        raise NotImplementedError("a compiled wavefold call does not support the transforms of torch.func")
    if is_traced(inputs[0]):
        return _operators.call(text, cast(list[Tensor], list(inputs)), dtype, operands)
    return call_eagerly(text, inputs, dtype, operands, plain)


def call_eagerly(
    text: str, inputs: Sequence[Tensor | None], dtype: torch.dtype, operands: torch.dtype, plain: Plain | None
) -> Sequence[Tensor]:
    """The same for a call that is known to be neither traced nor under `torch.func`."""
    program = program_of(text, inputs)
    if not torch.is_grad_enabled() and not may_have_tangents():
        return program.run(inputs, dtype, operands)
    outputs: Sequence[Tensor] = _Eager.apply(program, dtype, operands, plain, *inputs)  # type: ignore[no-untyped-call]
    return outputs


def is_traced(tensor: Tensor) -> bool:
    """Whether the call must be one that PyTorch's dispatcher sees."""
    is_plain = torch.compiler.is_compiling() is False and type(tensor) in _PLAIN_TYPES
    return not is_plain or tensor.is_meta or is_jit_tracing()


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


def new_seed(like: Tensor) -> Tensor:
    """What decides a call's random numbers, drawn by PyTorch's generator. 0 would turn dropout off."""
    return torch.randint(1, (1 << 63) - 1, (), dtype=torch.int64, device=like.device)


def describe(description: Description) -> str:
    """The text that names a program."""
    if torch.compiler.is_compiling():
        return _text(description)
    try:
        return _remembered_text(description)
    except TypeError:
        # A symbolic size has no hash.
        return _text(description)


def _text(item: Any) -> str:
    """JSON, written in a way that torch.compile folds into a constant."""
    if isinstance(item, tuple):
        return "[" + ",".join([_text(part) for part in item]) + "]"
    if isinstance(item, str):
        return '"' + item + '"'
    if isinstance(item, bool):
        return "true" if item else "false"
    if torch.compiler.is_dynamo_compiling() or isinstance(item, torch.SymInt | torch.SymFloat):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        item = guard_scalar(item)
    return str(item)


_remembered_text = functools.lru_cache(256)(_text)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        program: Program,
        dtype: torch.dtype,
        operands: torch.dtype,
        plain: Plain | None,
        *inputs: Tensor | None,
    ) -> tuple[Tensor, ...]:
        wanted = ctx.needs_input_grad[4:]
        outputs, saved = program.run_saving(inputs, wanted, dtype, operands)
        ctx.call = program, dtype, operands, plain, saved and saved.host
        ctx.save_for_backward(saved and saved.memory, *inputs)
        mark_outputs(ctx, program.reach(wanted), outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        program, dtype, operands, plain, host = ctx.call
        wanted, (memory, *inputs) = ctx.needs_input_grad[4:], ctx.saved_tensors
        reached = program.reach(wanted, are_given(gradients)).inputs
        if not any(reached):
            return (None,) * len(ctx.needs_input_grad)
        if plain is not None and _needs_plain(gradients):
            return None, None, None, None, *_plain_gradients(plain, inputs, gradients, reached)
        saved = host and program.found_saved(memory, wanted, operands, host)
        run = functools.partial(program.run_gradient, inputs, gradients, wanted, dtype, operands, saved)
        results = _Final.apply(run, *inputs, *gradients) if torch.is_grad_enabled() else run()  # type: ignore[no-untyped-call]
        return None, None, None, None, *spread(results, reached)


def _needs_plain(gradients: Sequence[Tensor | None]) -> bool:
    """Whether this backward pass runs with `create_graph`, or under a transform."""
    if torch.is_grad_enabled() or is_transformed():
        return True
    return any(gradient is not None and is_batched_gradient(gradient) for gradient in gradients)


def _plain_gradients(
    plain: Plain, inputs: Sequence[Tensor | None], gradients: Sequence[Tensor | None], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """One for each input, which PyTorch can differentiate again."""
    with torch.enable_grad():
        # An input that is given twice, or computed from another, would otherwise be counted twice.
        aliases = [tensor if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        outputs = plain(*aliases)
    used = [at for at, it in enumerate(gradients) if it is not None and outputs[at].requires_grad]
    results = torch.autograd.grad(
        [outputs[at] for at in used],
        [alias for alias, wants in zip(aliases, wanted, strict=True) if wants and alias is not None],
        [cast(Tensor, gradients[at]) for at in used],
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )
    return spread(results, wanted)


class _Final(torch.autograd.Function):
    """Ties gradients to what they were made from, so that a second derivative fails rather than being 0."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], list[Tensor]], *sources: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise NotImplementedError(
            "wavefold cannot differentiate twice a cell that draws random numbers, has a gradient of its own "
            "or changes a tensor from outside; use the plain loop"
        )
