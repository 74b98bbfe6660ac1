"""The record of one step of a scan: PyTorch's own operations, in the order in which the cells called them.

A tape holds none of the user's objects. Each tensor is a numbered *value*. Values that are views of one
another share a *memory*, which has the number of the first of them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._problems import Line


@dataclass(frozen=True)
class Ref:
    """A value, among an operation's arguments."""

    value: int


@dataclass(frozen=True)
class GeneratorRef:
    """A `torch.Generator`, by its position among the captured objects."""

    position: int


class Meta(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    memory: int
    requires_grad: bool


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # One for each tensor that it returns. None where that is an argument, or absent.
    outputs: tuple[int | None, ...]
    # The values that it changes in place.
    writes: tuple[int, ...]
    has_gradient: bool
    # Whether it must run at every step even on the same arguments, as when it draws random numbers.
    is_forced: bool
    # Whether autocast inserted it, so that it only sets the precision of products.
    is_autocast: bool
    line: Line | None

    def by_value(self, results: Any) -> dict[int, Any]:
        """What its operator has returned, under the values that it defines."""
        pairs = zip(self.outputs, flat(results), strict=False)
        return {value: result for value, result in pairs if value is not None}


class Literal(NamedTuple):
    """A tensor that a cell made from Python's numbers."""

    output: int
    tensor: Tensor


class CustomGradient(NamedTuple):
    """`results` are the `values`, but their gradients are the `cotangents`, from which the calls before this
    computed the `gradients` of the `inputs`."""

    values: tuple[int, ...]
    results: tuple[int, ...]
    cotangents: tuple[int, ...]
    inputs: tuple[int, ...]
    gradients: tuple[int, ...]


class Enter(NamedTuple):
    """The start of a cell. Above the first, `xs` are the `ys` of the cell below."""

    xs: tuple[int, ...]
    carries: tuple[int, ...]


class Leave(NamedTuple):
    """What a cell returned."""

    carries: tuple[int, ...]
    ys: tuple[int, ...]
    # Whether this step is the last, for a loop that can end early.
    done: int | None


Step = Call | Literal | CustomGradient | Enter | Leave


@dataclass
class Tape:
    metas: list[Meta] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # For each object from outside the cells: its value, or None for a generator.
    captured: list[int | None] = field(default_factory=list)

    def calls(self) -> Iterator[Call]:
        return (step for step in self.steps if isinstance(step, Call))

    def written_memories(self) -> set[int]:
        return {self.metas[value].memory for call in self.calls() for value in call.writes}

    def changed_captures(self) -> list[int]:
        """The values from outside that a cell changes in place. They are carried from step to step."""
        written = self.written_memories()
        return [value for value in self.captured if value in written and value is not None]

    def differentiable(self) -> set[int]:
        """The values that may need a gradient. Autograd marks a result only after its operator was
        recorded."""
        found = {value for value, meta in enumerate(self.metas) if meta.requires_grad}
        written: set[int] = set()
        for call in self.calls():
            is_reached = any(it in found or self.metas[it].memory in written for it in reads(call))
            if is_reached and call.has_gradient and call.op is not torch.ops.aten.detach.default:
                found.update(it for it in call.outputs if it is not None)
                written.update(self.metas[it].memory for it in call.writes)
        found.update(value for value, meta in enumerate(self.metas) if meta.memory in written)
        dtypes = {value: self.metas[value].dtype for value in found}
        return {value for value, dtype in dtypes.items() if dtype.is_floating_point or dtype.is_complex}

    def key(self) -> str:
        """Equal exactly when two tapes are. Text tells 1 from 1.0 and True, and takes NaN for itself."""
        steps = [(it.output, it.tensor.tolist()) if isinstance(it, Literal) else it for it in self.steps]
        return repr((self.metas, steps, self.captured))

    def renumbered_key(self, steps: list[Step]) -> str:
        """The same for some of its steps, whatever numbers their values have."""
        numbers: dict[int, int] = {}

        def renumbered(value: Any) -> Any:
            if not isinstance(value, Ref):
                return value
            return numbers.setdefault(value.value, len(numbers)), self.metas[value.value][:2]

        def described(step: Step) -> Any:
            if isinstance(step, Call):
                return (
                    step.op,
                    step.has_gradient,
                    mapped(renumbered, [step.args, step.kwargs, _refs(step.outputs)]),
                )
            return type(step), mapped(renumbered, _refs(step))

        return repr([described(step) for step in steps])


def _refs(values: Any) -> Any:
    return mapped(lambda it: Ref(it) if isinstance(it, int) else it, values)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies a function to all that some arguments hold."""
    if isinstance(tree, tuple | list):
        return [mapped(function, part) for part in tree]
    if isinstance(tree, dict):
        return {key: mapped(function, part) for key, part in tree.items()}
    return function(tree)


def flat(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list | dict):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from flat(part)
    else:
        yield tree


def reads(step: Step) -> list[int]:
    """The values that a step takes."""
    match step:
        case Call():
            return [it.value for it in flat([step.args, step.kwargs]) if isinstance(it, Ref)]
        case CustomGradient():
            return [*step.values, *step.inputs, *step.gradients]
        case Leave():
            return [*step.carries, *step.ys, *([] if step.done is None else [step.done])]
    return []


class Variation:
    """Follows which memories can differ from step to step of the scan. Work on the others is *invariant*, and
    PyTorch does it once, before the loop."""

    def __init__(self, metas: list[Meta]) -> None:
        self._metas = metas
        self._varying: set[int] = set()
        # No invariant call may change these: the loop has read them, or they are from outside.
        self._pinned: set[int] = set()

    def varies(self, value: int) -> bool:
        return self._metas[value].memory in self._varying

    def vary(self, *values: int) -> None:
        self._varying.update(self._metas[value].memory for value in values)

    def pin(self, *values: int) -> None:
        self._pinned.update(self._metas[value].memory for value in values)

    def is_invariant(self, call: Call) -> bool:
        changes_pinned = any(self._metas[value].memory in self._pinned for value in call.writes)
        return not (call.is_forced or changes_pinned or any(map(self.varies, reads(call))))

    def follow(self, step: Step) -> None:
        """For a step that is not invariant."""
        self.pin(*reads(step))
        match step:
            case Call():
                self.vary(*step.writes, *[it for it in step.outputs if it is not None])
            case CustomGradient():
                self.vary(*step.results)
            case Enter():
                self.vary(*step.xs, *step.carries)


def repeated_values(tape: Tape) -> dict[int, int]:
    """For each result of an invariant call that repeats an earlier one, the earlier result."""
    written, first_calls = tape.written_memories(), dict[str, Call]()
    originals: dict[int, int] = {}

    def original(argument: Any) -> Any:
        return Ref(originals.get(argument.value, argument.value)) if isinstance(argument, Ref) else argument

    for call in (tape.steps[position] for position in sorted(invariant_steps(tape))):
        if not isinstance(call, Call):
            continue
        values = [*reads(call), *[it for it in call.outputs if it is not None]]
        if written.isdisjoint(tape.metas[it].memory for it in values):
            key = repr(
                (call.op, mapped(original, [call.args, call.kwargs]), call.has_gradient, call.is_autocast)
            )
            pairs = zip(call.outputs, first_calls.setdefault(key, call).outputs, strict=True)
            originals |= {
                own: first for own, first in pairs if own is not None and first is not None and own != first
            }
    return originals


def invariant_steps(tape: Tape) -> set[int]:
    """The positions of the calls and literals that need to run only once."""
    variation, found = Variation(tape.metas), set()
    variation.vary(*tape.changed_captures())
    variation.vary(*[it for step in tape.steps if isinstance(step, CustomGradient) for it in step.cotangents])
    for position, step in enumerate(tape.steps):
        if isinstance(step, Literal) or isinstance(step, Call) and variation.is_invariant(step):
            found.add(position)
        else:
            variation.follow(step)
    return found
