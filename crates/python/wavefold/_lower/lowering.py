"""Runs a tape on symbolic tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _schemas as schemas
from .. import _torch_internals as internals
from .._dtypes import HALVES
from .._graph import Custom, Graph, Input, Layer, Node
from .._problems import Problem, Unsupported
from .._tape import (
    Call,
    CustomGradient,
    Enter,
    GeneratorRef,
    Leave,
    Literal,
    Ref,
    Tape,
    flat,
    invariant_steps,
    mapped,
    reads,
    repeated_values,
)
from .dispatch import Dispatch, literal
from .symbolic import Context, Symbolic, current, held_as, name_of, nodes_of, wrap

aten = torch.ops.aten

# Invariant calls that cost the program nothing, and would cost PyTorch a launch or a copy for each row.
_FREE = {aten.clone, aten._unsafe_view, aten.arange, aten.scalar_tensor} | {
    getattr(aten, name)
    for stem in ("zeros", "ones", "full", "empty")
    for name in (stem, f"{stem}_like", f"new_{stem}")
}
# Those that the program does sooner than PyTorch can launch them, if they are on a vector of parameters.
_CHEAP = {
    getattr(aten, name)
    for name in "abs add clamp clamp_max clamp_min exp mul neg relu rsub sigmoid softplus sub tanh".split()
}
# Any other number may change from call to call, as a temperature does, and the program would change with it.
_LASTING_NUMBERS = (-1, 0, 1)


@dataclass
class Lowered:
    graph: Graph
    # Their carries include the tensors from outside that their cells change.
    layers: list[Layer] = field(default_factory=list)
    # Whether the loop ends after this step.
    done: Node | None = None
    # The dtype that PyTorch would give each product.
    product_dtypes: set[torch.dtype] = field(default_factory=set)
    # Those that are drawn from, by their positions among the captured objects. None is PyTorch's own.
    generators: dict[int | None, None] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def lower(tape: Tape) -> Lowered:
    context = Context()
    token = current.set(context)
    try:
        # Without autograd, an operator arrives whole even if PyTorch defines it by others.
        with (
            internals.on_its_own(is_traced=True),
            torch.inference_mode(),
            internals.without_autocast(),
            Dispatch(),
        ):
            return _Lowering(tape, context).run()
    finally:
        current.reset(token)


class _Lowering:
    def __init__(self, tape: Tape, context: Context) -> None:
        self._tape, self._context = tape, context
        self._result = Lowered(context.graph)
        self._invariant, self._written = invariant_steps(tape), tape.written_memories()
        self._originals = repeated_values(tape)
        self._active = tape.differentiable()
        self._values: dict[int, Symbolic] = {}
        # The invariant step that makes each value. It is lowered only if the loop needs it.
        self._makers: dict[int, Call | Literal] = {}
        self._changed_ahead: set[int] = set()
        self._leaves: dict[int, list[Node]] = {}
        # Those from outside that the cells change, and which of them the present cell has used.
        self._changed = tape.changed_captures()
        self._carried: list[int] = []

    def run(self) -> Lowered:
        for position, step in enumerate(self._tape.steps):
            match step:
                case Call() if position in self._invariant:
                    self._makers.update({it: step for it in step.outputs if it is not None})
                    self._changed_ahead.update(self._tape.metas[it].memory for it in step.writes)
                case Literal():
                    self._makers[step.output] = step
                case Call():
                    self._call_or_complain(step)
                case CustomGradient():
                    self._custom_gradient(step)
                case Enter():
                    self._enter(step)
                case Leave():
                    self._leave(step)
        return self._result

    def _leaf(self, kind: str, value: int) -> list[Node]:
        meta, graph = self._tape.metas[value], self._context.graph
        parts = range(2 if meta.dtype.is_complex else 1)
        self._leaves[value] = [
            graph.add(
                kind, [], meta.shape, held_as(meta.dtype), Input(value, part), is_active=value in self._active
            )
            for part in parts
        ]
        # An empty tensor needs no memory, and the program could not hold one.
        nodes = [it if it.size else graph.constant(0, it.dtype, it.shape) for it in self._leaves[value]]
        self._values[value] = wrap(meta.dtype, *nodes)
        return self._leaves[value]

    def _nodes(self, values: Any) -> list[Node]:
        return [node for value in values for node in nodes_of(self._value(value))]

    def _value(self, value: int) -> Symbolic:
        value = self._originals.get(value, value)
        if value not in self._values:
            maker = self._makers.get(value)
            if value in self._changed:
                self._carried.append(value)
                self._leaf("carry", value)
            elif maker is None or not self._is_free(maker, value):
                is_cotangent = value not in self._makers and value not in self._tape.captured
                self._leaf("cotangent" if is_cotangent else "input", value)
            elif isinstance(maker, Literal):
                with internals.without_dispatch_modes():
                    self._values[value] = literal(maker.tensor)
            else:
                self._call_or_complain(maker)
        return self._values[value]

    def _is_free(self, maker: Call | Literal, value: int) -> bool:
        metas = self._tape.metas
        if isinstance(maker, Call) and maker.op.is_view:
            return maker.op not in (aten.as_strided.default, aten.view.dtype)
        if metas[value].memory in self._changed_ahead:
            return False
        if isinstance(maker, Literal):
            return maker.tensor.numel() == 1
        is_free = maker.is_autocast or maker.op.overloadpacket in _FREE or self._is_cheap(maker)
        return is_free and not any(metas[it].memory in self._written for it in reads(maker))

    def _is_cheap(self, call: Call) -> bool:
        metas = [self._tape.metas[it] for it in (*reads(call), *_present(call.outputs))]
        numbers = [it for it in flat([call.args, call.kwargs]) if isinstance(it, int | float)]
        return (
            call.op.overloadpacket in _CHEAP
            and all(meta.dtype == torch.float32 and len(meta.shape) == 1 for meta in metas)
            and all(number in _LASTING_NUMBERS for number in numbers)
        )

    def _call_or_complain(self, call: Call) -> None:
        line, self._context.graph.line = self._context.graph.line, call.line
        try:
            self._call(call)
        except Unsupported as reason:
            self._result.problems.append(Problem(schemas.name_of(call.op), str(reason), call.line))
            self._bind_zeros(call)
        self._context.graph.line = line

    def _bind_zeros(self, call: Call) -> None:
        for value in _present(call.outputs):
            shape, dtype = self._tape.metas[value][:2]
            is_known = dtype.to_real() in (torch.float32, torch.float64) or not dtype.is_floating_point
            self._values[value] = torch.zeros(
                shape, dtype=dtype if is_known or dtype in HALVES else torch.float32
            )  # type: ignore[assignment]

    def _call(self, call: Call) -> None:
        metas, outputs = self._tape.metas, list(_present(call.outputs))
        if (outputs or call.writes) and all(0 in metas[it].shape for it in (*outputs, *call.writes)):
            return self._bind_zeros(call)
        args, kwargs = mapped(lambda it: self._argument(it, call), [call.args, call.kwargs])
        if not call.is_autocast and call.op in (aten._to_copy.default, aten.copy_.default):
            dtype = metas[(*outputs, *call.writes)[0]].dtype
            args[len(call.writes)] = self._rounded(args[len(call.writes)], dtype)
        products, draws = self._context.products, self._context.draws
        results = flat(call.op(*args, **kwargs))
        for at, (value, result) in enumerate(zip(call.outputs, results, strict=False)):
            if value is not None:
                self._values[value] = self._as_recorded(result, value, is_first=at == 0)
        if self._context.draws > draws:
            arguments = flat([call.args, call.kwargs])
            given: list[int | None] = [it.position for it in arguments if isinstance(it, GeneratorRef)]
            self._result.generators.update(dict.fromkeys(given or [None]))
        if self._context.products > products:
            self._result.product_dtypes.add(metas[(*outputs, *call.writes)[0]].dtype)

    def _argument(self, argument: Any, call: Call) -> Any:
        if isinstance(argument, Ref):
            value = self._value(argument.value)
            return value if call.has_gradient else value.detach()
        if isinstance(argument, torch.device):
            return torch.device("cpu")
        if isinstance(argument, GeneratorRef):
            return None
        return argument

    def _rounded(self, source: Any, dtype: torch.dtype) -> Any:
        """A cast that the user wrote rounds. Those inside PyTorch's definitions do not."""
        if dtype not in HALVES or not isinstance(source, Symbolic) or source.dtype == dtype:
            return source
        return wrap(dtype, self._context.graph.cast(nodes_of(source)[0], name_of(dtype)))

    def _as_recorded(self, result: Any, value: int, is_first: bool) -> Symbolic:
        """What an operator returns only for its own backward pass may be missing, or differ by device."""
        shape, dtype = self._tape.metas[value][:2]
        if 0 in shape or not is_first and (result is None or result.numel() != torch.Size(shape).numel()):
            result = torch.zeros(shape, dtype=dtype)
        result = result if result.dtype == dtype else result.to(dtype)
        fitted: Symbolic = result if result.shape == shape else result.view(shape)
        return fitted

    def _custom_gradient(self, step: CustomGradient) -> None:
        graph = self._context.graph
        pairs = zip(self._nodes(step.inputs), self._nodes(step.gradients), strict=True)
        wanted = [(input, gradient) for input, gradient in pairs if input.is_active and input.size > 0]
        values = [graph.detach(it) for it in self._nodes(step.values)]
        custom = Custom(
            values, self._nodes(step.cotangents), [it for it, _ in wanted], [it for _, it in wanted]
        )
        results = iter(graph.custom(custom) if wanted else values)
        for before, value in zip(step.values, step.results, strict=True):
            self._values[value] = wrap(
                self._tape.metas[value].dtype, *[next(results) for _ in self._values[before].slots]
            )

    def _enter(self, step: Enter) -> None:
        xs = [node for value in step.xs for node in self._leaf("x", value)]
        carries = [node for value in step.carries for node in self._leaf("carry", value)]
        self._result.layers.append(Layer(xs, carries, [], [], []))

    def _leave(self, step: Leave) -> None:
        layer, graph = self._result.layers[-1], self._context.graph
        layer.ys, returned = self._nodes(step.ys), self._nodes(step.carries)
        layer.carries += [node for value in self._carried for node in self._leaves[value]]
        ends = zip([*returned, *self._nodes(self._carried)], layer.carries, strict=True)
        layer.next_carries, self._carried = [graph.cast(end, start.dtype) for end, start in ends], []
        layer.checks, self._context.checks = list(dict.fromkeys(self._context.checks)), []
        if step.done is not None:
            (self._result.done,) = self._nodes([step.done])


def _present(values: tuple[int | None, ...]) -> Iterator[int]:
    return (value for value in values if value is not None)
