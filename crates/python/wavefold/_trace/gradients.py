"""Finds the backward passes that a cell brings along, and traces them too.

No mode is told of an `autograd.Function`. But its forward half runs without gradients, and afterwards its
results have it as their `grad_fn`. That node knows its inputs, and can be called on stand-ins.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .. import _torch_internals as internals
from .._tape import Call, CustomGradient, Enter, reads
from .stand_in import Geometry, StandIn
from .values import Values

NODE_HOOK = (
    "a module's backward hook, or one on a `grad_fn`, cannot be seen from here; "
    "use `tensor.register_hook` or an autograd.Function"
)
_SHARED_HOOK = (
    "the tensor is also used outside this step, so the hook would see only a part of its gradient; "
    "register it on a `clone()`, or outside the cell"
)


class Gradients:
    def __init__(
        self, values: Values, for_users_code: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> None:
        self._values, self._for_users_code = values, for_users_code
        # Made without gradients since the last look.
        self._suspects: list[Tensor] = []
        self._traced: set[Any] = set()
        # By its id, what each result of `detach` was made from.
        self._origins: dict[int, Tensor] = {}
        # While a backward half runs, the first of its own values.
        self.first_of_backward: int | None = None

    def note_result(self, op: Any, args: Any, result: Tensor, has_gradient: bool) -> None:
        if op is torch.ops.aten.detach.default:
            self._origins[id(result)] = self._origins.get(id(args[0]), args[0])
        if not has_gradient:
            self._suspects.append(result)

    def original(self, tensor: Tensor) -> Tensor:
        """Autograd detaches what it saves, and gives it back its `grad_fn` when `autograd.grad` needs it."""
        origin = self._origins.get(id(tensor))
        if origin is None or not tensor.requires_grad or (node := tensor.grad_fn) is None:
            return tensor
        return origin if _node_of(origin) is node else tensor

    def trace_new_functions(self, tracing: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        """Call it before any use of a gradient. Inside `tracing`, operators are recorded."""
        suspects, self._suspects = self._suspects, []
        for tensor in suspects:
            node = _node_of(tensor)
            if isinstance(node, BackwardCFunction) and node not in self._traced:
                self._traced.add(node)
                outputs = {it.output_nr: it for it in reversed(suspects) if _node_of(it) is node}
                with tracing():
                    self._trace_function(node, outputs)

    def _trace_function(self, node: Any, outputs: dict[int, Tensor]) -> None:
        name = node.name().removesuffix("Backward")
        if name == "BackwardHookFunction":
            return self._values.complain("register_full_backward_hook", NODE_HOOK)
        inputs = [self._input_at(name, *edge) for edge in node.next_functions]
        values = [self._values.of(it) for it in outputs.values()]
        with self._backward_half():
            cotangents = {at: self._cotangent(it) for at, it in outputs.items()}
            given = [cotangents.get(at) for at in range(internals.output_count(node))]
            try:
                with self._for_users_code():
                    returned = node.apply(*given)
            except NotImplementedError as error:
                return self._values.complain(name, f"its backward pass fails: {error}")
            returned = returned if isinstance(returned, tuple | list) else (returned,)
            # It returns a gradient for each argument, but has an edge only for each tensor.
            wanted = [it for it, needs in zip(returned, node.needs_input_grad, strict=False) if needs]
            sources = [it for it in inputs if it is not None]
            if len(wanted) != len(sources):
                raise RuntimeError(f"{name}.backward must return a gradient for each argument of forward")
            pairs = [(it, _fitted(gradient, it)) for it, gradient in zip(sources, wanted, strict=True)]
        self._values.add(self._step(list(outputs.values()), values, list(cotangents.values()), pairs))

    def _input_at(self, name: str, node: Any, position: int) -> Tensor | None:
        if node is None:
            return None
        if hasattr(node, "variable"):
            leaf: Tensor = node.variable
            return leaf
        for tensor in reversed(self._values.tensors):
            if _node_of(tensor) is node and tensor.output_nr == position:
                return self.original(tensor)
        reason = (
            "its forward half changes an argument in place, or ignores a tensor from outside the cell; "
            "return a new tensor, and pass one from outside as `tensor.view_as(tensor)`"
        )
        raise self._values.stop(name, reason)

    def trace_hook(self, tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> None:
        """A hook sees the gradient from all uses of its tensor, so those before it are recorded after it."""
        values, steps = self._values, self._values.tape.steps
        value = values.of(tensor)
        arguments = [it for step in steps if isinstance(step, Enter) for it in (*step.xs, *step.carries)]
        if value in values.tape.captured or value in arguments:
            return values.complain("register_hook", _SHARED_HOOK)
        made = [at for at, it in enumerate(steps) if _makes(it, value, values)]
        later, known = steps[made[-1] + 1 :], len(values.tensors)
        del steps[made[-1] + 1 :]
        with self._backward_half():
            cotangent = self._cotangent(tensor)
            with self._for_users_code():
                replacement = hook(cotangent)
        gradient = cotangent if replacement is None else replacement
        step = self._step([], [value], [cotangent], [(tensor, gradient)])
        if any(
            value < it < known and it not in values.tape.captured
            for at in steps[made[-1] + 1 :]
            for it in reads(at)
        ):
            values.complain(
                "register_hook", "the hook uses a tensor made after its own; use an autograd.Function"
            )
        values.add(step._replace(results=(value,)))
        steps += later

    @contextlib.contextmanager
    def _backward_half(self) -> Iterator[None]:
        outer, self.first_of_backward = self.first_of_backward, len(self._values.tensors)
        try:
            with torch.no_grad():
                yield
        finally:
            self.first_of_backward = outer

    def _cotangent(self, output: Tensor) -> Tensor:
        cotangent = StandIn(Geometry.dense(tuple(output.shape), output.dtype), output.device)
        self._values.variation.vary(self._values.define(cotangent))
        return cotangent

    def _step(
        self,
        outputs: Sequence[Tensor],
        values: Sequence[int],
        cotangents: Sequence[Tensor],
        gradients: Sequence[tuple[Tensor, Tensor | None]],
    ) -> CustomGradient:
        of = self._values.of
        given = [(of(input), of(gradient)) for input, gradient in gradients if gradient is not None]
        return CustomGradient(
            values=tuple(values),
            results=tuple([self._values.define(it) for it in outputs]),
            cotangents=tuple(map(of, cotangents)),
            inputs=tuple([input for input, _ in given]),
            gradients=tuple([gradient for _, gradient in given]),
        )


def _makes(step: Any, value: int, values: Values) -> bool:
    """Whether a step defines a value, or changes it."""
    if isinstance(step, Call):
        return value in step.outputs or values.memory(value) in map(values.memory, step.writes)
    return (
        value in step.results if isinstance(step, CustomGradient) else getattr(step, "output", None) == value
    )


def _node_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:
        # Autograd will not speak of a view that was made without it, once the base has changed.
        return None


def _fitted(gradient: Tensor | None, input: Tensor) -> Tensor | None:
    """As autograd would pass it on."""
    if gradient is None:
        return None
    if gradient.is_complex() and not input.is_complex():
        gradient = gradient.real
    return gradient.sum_to_size(input.shape).to(input.dtype)
