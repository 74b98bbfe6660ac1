"""Programs as custom operators, for calls that PyTorch traces.

Exported programs hold `run`, and maybe `run_gradient`, so those two keep their schemas and their meaning.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ._cache import program_of
from ._programs import Reach, are_given
from ._torch_internals import is_exporting, is_jit_tracing


def call(text: str, inputs: list[Tensor], dtype: torch.dtype, operands: torch.dtype) -> list[Tensor]:
    wanted = [tensor.requires_grad for tensor in inputs]
    may_be_stored = is_exporting() or not torch.compiler.is_compiling() and is_jit_tracing()
    if torch.is_grad_enabled() and any(wanted) and not may_be_stored:
        return list(torch.ops.wavefold.run_saving(text, inputs, wanted, dtype, operands)[:-1])
    return list(torch.ops.wavefold.run(text, inputs, dtype, operands))


def spread(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """One for each input, from one for each that is wanted."""
    remaining = iter(gradients)
    return [next(remaining) if wants else None for wants in wanted]


def mark_outputs(ctx: Any, reach: Reach, outputs: Sequence[Tensor]) -> None:
    """Those beyond its reach need no gradient, and an unused one gets None."""
    ctx.set_materialize_grads(False)
    if not all(reach.outputs):
        ctx.mark_non_differentiable(*compress(outputs, [not is_reached for is_reached in reach.outputs]))


@torch.library.custom_op("wavefold::run", mutates_args=())
def _run(text: str, inputs: list[Tensor], dtype: torch.dtype, operands: torch.dtype) -> list[Tensor]:
    return program_of(text, inputs).run(inputs, dtype, operands)


@_run.register_fake
def _empty_outputs(
    text: str, inputs: list[Tensor], dtype: torch.dtype, operands: torch.dtype
) -> list[Tensor]:
    program = program_of(text)
    shaped = zip(program.output_shapes(inputs[0]), program.output_dtypes(dtype), strict=True)
    return [inputs[0].new_empty(shape, dtype=its_dtype) for shape, its_dtype in shaped]


@torch.library.custom_op("wavefold::run_gradient", mutates_args=())
def _run_gradient(
    text: str, inputs: list[Tensor], gradients: list[Tensor | None], wanted: list[bool], operands: torch.dtype
) -> list[Tensor]:
    """It runs the forward pass again."""
    program = program_of(text)
    reached = program.reach(tuple(wanted), are_given(gradients)).inputs
    results = []
    if any(reached):
        results = program.run_gradient(inputs, gradients, reached, torch.float32, operands, None)
    pairs = compress(zip(spread(results, reached), inputs, strict=True), wanted)
    return [tensor.new_zeros(tensor.shape) if result is None else result for result, tensor in pairs]


@_run_gradient.register_fake
def _(
    text: str, inputs: list[Tensor], gradients: list[Tensor | None], wanted: list[bool], operands: torch.dtype
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in compress(inputs, wanted)]


def _remember(
    ctx: Any, inputs: tuple[str, list[Tensor], torch.dtype, torch.dtype], output: list[Tensor]
) -> None:
    ctx.text, tensors, _, ctx.operands = inputs
    ctx.wanted = tuple([tensor.requires_grad for tensor in tensors])
    mark_outputs(ctx, program_of(ctx.text).reach(ctx.wanted), output)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[None, list[Tensor | None], None, None]:
    reached, results = program_of(ctx.text).reach(ctx.wanted, are_given(gradients)).inputs, []
    if any(reached):
        results = _run_gradient(ctx.text, list(ctx.saved_tensors), gradients, list(reached), ctx.operands)
    return None, spread(results, reached), None, None


_run.register_autograd(_backward, setup_context=_remember)


@torch.library.custom_op("wavefold::run_saving", mutates_args=())
def _run_saving(
    text: str, inputs: list[Tensor], wanted: list[bool], dtype: torch.dtype, operands: torch.dtype
) -> list[Tensor]:
    """The outputs, and then the bytes that are saved for the gradients of the inputs `wanted`."""
    program = program_of(text, inputs)
    room = program.room(inputs[0], tuple(wanted), operands)
    outputs, saved = program.run_saving(inputs, tuple(wanted), dtype, operands, room)
    return [*outputs, inputs[0].new_empty(0, dtype=torch.uint8) if saved is None else saved.memory]


@_run_saving.register_fake
def _(
    text: str, inputs: list[Tensor], wanted: list[bool], dtype: torch.dtype, operands: torch.dtype
) -> list[Tensor]:
    room = program_of(text).room(inputs[0], tuple(wanted), operands)
    return [*_empty_outputs(text, inputs, dtype, operands), inputs[0].new_empty(room, dtype=torch.uint8)]


@torch.library.custom_op("wavefold::run_backward", mutates_args=())
def _run_backward(
    text: str,
    inputs: list[Tensor],
    saved: Tensor,
    gradients: list[Tensor | None],
    wanted: list[bool],
    dtype: torch.dtype,
    operands: torch.dtype,
) -> list[Tensor]:
    """The gradients of those of the inputs `wanted` that are reached."""
    program = program_of(text)
    found = program.found_saved(saved, tuple(wanted), operands)
    return program.run_gradient(inputs, gradients, tuple(wanted), dtype, operands, found)


@_run_backward.register_fake
def _(
    text: str,
    inputs: list[Tensor],
    saved: Tensor,
    gradients: list[Tensor | None],
    wanted: list[bool],
    dtype: torch.dtype,
    operands: torch.dtype,
) -> list[Tensor]:
    reached = program_of(text).reach(tuple(wanted), are_given(gradients)).inputs
    return [tensor.new_empty(tensor.shape) for tensor in compress(inputs, reached)]


def _remember_saved(
    ctx: Any, inputs: tuple[str, list[Tensor], list[bool], torch.dtype, torch.dtype], output: list[Tensor]
) -> None:
    ctx.text, tensors, ctx.wanted, *ctx.dtypes = inputs
    mark_outputs(ctx, program_of(ctx.text).reach(tuple(ctx.wanted)), output)
    ctx.save_for_backward(output[-1], *tensors)


def _backward_from_saved(
    ctx: Any, gradients: list[Tensor | None]
) -> tuple[None, list[Tensor | None], None, None, None]:
    (saved, *inputs), gradients = ctx.saved_tensors, gradients[:-1]
    reached, results = program_of(ctx.text).reach(tuple(ctx.wanted), are_given(gradients)).inputs, []
    if any(reached):
        results = _run_backward(ctx.text, inputs, saved, gradients, ctx.wanted, *ctx.dtypes)
    return None, spread(results, reached), None, None, None


_run_saving.register_autograd(_backward_from_saved, setup_context=_remember_saved)


def _refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError(
        "a compiled or exported wavefold call has no second derivative; call it directly"
    )


_run_gradient.register_autograd(_refuse_second_derivative)
_run_backward.register_autograd(_refuse_second_derivative)
