"""Programs as differentiable operations: directly when eager, and as custom operators when PyTorch traces."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ._cache import program_of
from ._programs import Program
from ._torch_internals import is_batched_gradient, is_transformed

# Nested tuples of names and numbers, as the native module reads them.
Description = tuple[Any, ...]
# What a program computes, in PyTorch's own operations: from the same inputs, the same outputs.
Plain = Callable[..., Sequence[Tensor]]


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
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("wavefold does not support the transforms of torch.func, such as vmap")
    if is_traced(inputs[0]):
        outputs: list[Tensor] = torch.ops.wavefold.run(text, list(inputs), dtype, operands)
        return outputs
    program = program_of(text, inputs)
    dtypes = program.output_dtypes(dtype)
    if not torch.is_grad_enabled() and torch.autograd.forward_ad._current_level < 0:
        return program.run(inputs, dtypes, operands)
    outputs = _Eager.apply(program, dtypes, operands, plain, *inputs)  # type: ignore[no-untyped-call]
    return outputs


def is_traced(tensor: Tensor) -> bool:
    """Whether the call must be one that PyTorch's dispatcher sees."""
    is_plain = torch.compiler.is_compiling() is False and type(tensor) in (Tensor, torch.nn.Parameter)
    return not is_plain or tensor.is_meta or torch._C._is_tracing()


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    kind = tensor.device.type
    is_enabled = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_enabled else None


def new_seed(like: Tensor) -> Tensor:
    """What decides a call's random numbers, drawn by PyTorch's generator for the device. 0 would turn dropout off."""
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
    if isinstance(item, Tensor):
        raise NotImplementedError("wavefold.scan does not support torch.jit.trace; use torch.export")
    if torch.compiler.is_dynamo_compiling() or isinstance(item, torch.SymInt | torch.SymFloat):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        item = guard_scalar(item)
    return str(item)


_remembered_text = functools.lru_cache(256)(_text)


def _spread(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if wants else None for wants in wanted]


def _mark_constants(ctx: Any, program: Program, wanted: Sequence[bool], outputs: Sequence[Tensor]) -> None:
    pairs = zip(outputs, program.are_differentiable(wanted), strict=True)
    ctx.mark_non_differentiable(*[output for output, is_differentiable in pairs if not is_differentiable])


class _Eager(torch.autograd.Function):
    """Saves only the inputs, since the derived program runs the forward pass again."""

    @staticmethod
    def forward(
        ctx: Any,
        program: Program,
        dtypes: tuple[torch.dtype, ...],
        operands: torch.dtype,
        plain: Plain | None,
        *inputs: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.program, ctx.operands, ctx.plain = program, operands, plain
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        outputs = program.run(inputs, dtypes, operands)
        _mark_constants(ctx, program, ctx.needs_input_grad[4:], outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted, inputs = ctx.program.reached(ctx.needs_input_grad[4:], gradients), ctx.saved_tensors
        if not any(wanted):
            return (None,) * len(ctx.needs_input_grad)
        if ctx.plain is not None and _needs_plain(gradients):
            return None, None, None, None, *_plain_gradients(ctx.plain, inputs, gradients, wanted)
        run = functools.partial(ctx.program.run_gradient, inputs, gradients, wanted, ctx.operands)
        results = _Final.apply(run, *inputs, *gradients) if torch.is_grad_enabled() else run()  # type: ignore[no-untyped-call]
        return None, None, None, None, *_spread(results, wanted)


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
    return _spread(results, wanted)


class _Final(torch.autograd.Function):
    """Ties gradients to what they were made from, so that a second derivative fails rather than being 0."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], list[Tensor]], *sources: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise NotImplementedError("wavefold cannot differentiate twice")


@torch.library.custom_op("wavefold::run", mutates_args=())
def _run(text: str, inputs: list[Tensor], dtype: torch.dtype, operands: torch.dtype) -> list[Tensor]:
    program = program_of(text, inputs)
    return program.run(inputs, program.output_dtypes(dtype), operands)


@torch.library.custom_op("wavefold::run_gradient", mutates_args=())
def _run_gradient(
    text: str, inputs: list[Tensor], gradients: list[Tensor | None], wanted: list[bool], operands: torch.dtype
) -> list[Tensor]:
    return program_of(text).run_gradient(inputs, gradients, tuple(wanted), operands)


@_run.register_fake
def _(text: str, inputs: list[Tensor], dtype: torch.dtype, operands: torch.dtype) -> list[Tensor]:
    program = program_of(text)
    shaped = zip(program.output_shapes(inputs[0]), program.output_dtypes(dtype), strict=True)
    return [inputs[0].new_empty(shape, dtype=its_dtype) for shape, its_dtype in shaped]


@_run_gradient.register_fake
def _(
    text: str, inputs: list[Tensor], gradients: list[Tensor | None], wanted: list[bool], operands: torch.dtype
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, wants in zip(inputs, wanted, strict=True) if wants]


def _save(ctx: Any, inputs: tuple[str, list[Tensor], torch.dtype, torch.dtype], output: list[Tensor]) -> None:
    ctx.text, tensors, _, ctx.operands = inputs
    ctx.wanted = [tensor.requires_grad for tensor in tensors]
    _mark_constants(ctx, program_of(ctx.text), ctx.wanted, output)
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradients: list[Tensor | None]) -> tuple[None, list[Tensor | None], None, None]:
    wanted = list(program_of(ctx.text).reached(ctx.wanted, gradients))
    if not any(wanted):
        return None, [None] * len(wanted), None, None
    results = _run_gradient(ctx.text, list(ctx.saved_tensors), gradients, wanted, ctx.operands)
    return None, _spread(results, wanted), None, None


_run.register_autograd(_backward, setup_context=_save)
