"""A compiled scan, and its calls on tensors."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd import call, new_seed
from .._graph import Input
from .._tape import Tape
from .._torch_internals import memory_of
from .._watch import Lines, ProgramCall, watcher
from .endings import HAS_ENDED, LENGTHS, STEPS_TAKEN
from .placement import Placement
from .prologue import Prologue
from .replay import Replay


class Options(NamedTuple):
    """What shapes a program, beside its cells."""

    # Of xs and ys: the dimension of their steps.
    dim: int
    reverse: bool
    # The shape of `lengths`, if there are any.
    lengths: tuple[int, ...] | None
    # The dtype of `torch.autocast`, if that is on.
    autocast: torch.dtype | None
    step_by_step: bool


class Feed(NamedTuple):
    """One input of the program."""

    # One of the graph's leaves, or "steps" for a tensor that only says how many steps and rows there are.
    kind: str
    source: Input
    placement: Placement
    # Whether the user's tensor is what the program takes.
    is_plain: bool


class Result(NamedTuple):
    """A last carry, or some `ys`."""

    # The position among the program's outputs of its one part, or of two if it is complex. Empty ones have
    # none.
    outputs: tuple[int, ...]
    placement: Placement
    dtype: torch.dtype
    is_plain: bool
    # That of its second part, which may hold the batch where the first does not.
    imaginary: Placement | None = None

    def parts(self) -> list[tuple[int, Placement]]:
        """Each of its outputs, with how that lies."""
        return list(zip(self.outputs, (self.placement, self.imaginary or self.placement), strict=False))


class Returned(NamedTuple):
    carries: list[Tensor]
    ys: list[Tensor]
    # For a loop that can end early.
    steps_taken: Tensor | None


def _moved(tensor: Tensor, source: int, target: int) -> Tensor:
    """Even a view that changes nothing costs a short call microseconds, in both passes."""
    return tensor if source == target else tensor.movedim(source, target)


@dataclasses.dataclass
class Compiled:
    """Two are equal if they differ at most in their batch size."""

    text: str
    lines: Lines = dataclasses.field(compare=False)
    options: Options = dataclasses.field(compare=False)
    # The batch size that it was traced at, which is 1 if the cells have no batch.
    rows: int = dataclasses.field(compare=False)
    is_batch_first: bool
    # The values of the tape that stand for xs, the inits and the captured objects.
    sequences: Sequence[int]
    inits: Sequence[int]
    captured: Sequence[int | None]
    prologue: Prologue = dataclasses.field(compare=False)
    feeds: list[Feed]
    # By the value that each starts from.
    carries: dict[int, Result]
    ys: list[Result]
    # The values from outside that the cells change, and all that may share no memory with another argument.
    changed: Sequence[int]
    written: Sequence[int]
    generators: Sequence[int | None]
    operands: torch.dtype
    # For second derivatives, if it can be run again.
    tape: Tape | None = dataclasses.field(compare=False)

    def run(
        self,
        xs: Sequence[Tensor],
        inits: Sequence[Tensor],
        captured: Sequence[Any],
        lengths: Tensor | None,
        steps: Any,
        device: torch.device,
        rows: Any = None,
    ) -> Returned:
        """`rows` is the batch size, where that is symbolic."""
        rows = self.rows if rows is None else rows
        tensors: dict[Any, Any] = dict(
            zip([*self.sequences, *self.inits, *self.captured], [*xs, *inits, *captured], strict=True)
        )
        if self.written:
            self._check_memories(tensors)
        originals = {value: tensors[value] for value in self.changed}
        # The backward pass needs their first values.
        tensors.update({value: tensor.clone() for value, tensor in originals.items()})
        if steps == 0 or not self.feeds:
            return self._without_work(tensors, steps, device, rows)
        if self.prologue:
            self.prologue.run(tensors, captured)
        tensors[LENGTHS.value] = lengths if lengths is None else lengths.flatten()
        inputs = [
            tensors[feed.source.value] if feed.is_plain else self._fed(feed, tensors, steps, device, rows)
            for feed in self.feeds
        ]
        if self.generators:
            inputs.append(self._seed(captured, inputs[0]))
        plain = None if self.tape is None else functools.partial(self._replayed, self.tape, steps, rows)
        if watch := watcher.get():
            watch(ProgramCall(self.text, inputs, torch.float32, self.operands, self.lines))
        outputs = call(self.text, inputs, torch.float32, self.operands, plain)
        lasts = {value: self._taken(it, outputs, None, rows) for value, it in self.carries.items()}
        for value, tensor in originals.items():
            if tensor.requires_grad:
                tensor.detach().copy_(lasts[value].detach())
            else:
                tensor.copy_(lasts[value])
        ys = [self._taken(it, outputs, steps, rows) for it in self.ys]
        return Returned([lasts[value] for value in self.inits], ys, lasts.get(STEPS_TAKEN.value))

    def with_prologue_of(self, tape: Tape) -> "Compiled":
        """For the same tape at other sizes."""
        return dataclasses.replace(self, prologue=Prologue(tape, [feed.source.value for feed in self.feeds]))

    def _fed(
        self, feed: Feed, tensors: dict[int, Tensor], steps: Any, device: torch.device, rows: Any
    ) -> Tensor:
        kind, (value, part), placement, _ = feed
        if kind == "steps":
            return torch.empty((steps, rows, 1), dtype=torch.bool, device=device)
        if feed.source in (HAS_ENDED, STEPS_TAKEN):
            return torch.zeros((rows, *placement.row), dtype=self.carries[value].dtype, device=device)
        tensor = tensors[value]
        if tensor.is_complex():
            tensor = tensor.imag if part else tensor.real
        # As in PyTorch, a scalar on the CPU goes with any device. So do lengths.
        if tensor.device != device and (tensor.dim() == 0 or feed.source == LENGTHS):
            tensor = tensor.to(device)
        if kind == "shared_x":
            return _moved(tensor, self.options.dim, 0).reshape(steps, *placement.row)
        if kind == "x":
            if self.is_batch_first:
                return tensor.reshape(rows, steps, *placement.row)
            return placement.to_rows(_moved(tensor, self.options.dim, 0), (steps,), rows)
        return (
            placement.to_rows(tensor, (), rows)
            if kind in ("carry", "row_input")
            else tensor.reshape(placement.row)
        )

    def _taken(self, result: Result, outputs: Sequence[Tensor], steps: Any, rows: Any) -> Tensor:
        """`steps` is None for a carry."""
        if result.is_plain:
            return outputs[result.outputs[0]]
        if not result.outputs:
            return self._empty(result, steps, outputs[0].device, rows)
        parts = [self._placed(outputs[at], placement, steps, rows) for at, placement in result.parts()]
        return torch.complex(*parts) if result.dtype.is_complex else parts[0]

    def _placed(self, tensor: Tensor, placement: Placement, steps: Any, rows: Any) -> Tensor:
        if steps is None:
            return placement.from_rows(tensor, (), rows).contiguous()
        tensor = tensor.transpose(0, 1) if self.is_batch_first else tensor
        return _moved(placement.from_rows(tensor, (steps,), rows), 0, self.options.dim).contiguous()

    def _replayed(self, tape: Tape, steps: int, rows: int, *inputs: Tensor) -> list[Tensor]:
        """What the program makes of these inputs, in PyTorch's own operators."""
        fed: dict[Input, Tensor] = {}
        for (kind, source, placement, _), tensor in zip(self.feeds, inputs, strict=True):
            leading: tuple[int, ...] = (steps,) if kind in ("x", "shared_x") else ()
            if kind in ("x", "carry", "row_input"):
                tensor = tensor.transpose(0, 1) if leading and self.is_batch_first else tensor
                fed[source] = placement.from_rows(tensor, leading, rows)
            elif kind != "steps":
                fed[source] = tensor.reshape((*leading, *placement.shape))
        given: dict[int, Any] = {}
        for (value, part), tensor in fed.items():
            tensor = tensor * 1j if part else tensor
            given[value] = given[value] + tensor if value in given else tensor
        lengths = given[LENGTHS.value].view(self.options.lengths) if self.options.lengths else None
        carries, ys = Replay(tape, given, inputs[0].device).run(steps, self.options.reverse, lengths)
        # The carries that an early exit adds have no gradient, so their inits will do.
        lasts = given | dict(zip(self.inits, carries, strict=True))
        results = [(result, lasts[value], ()) for value, result in self.carries.items()]
        outputs = {}
        for result, tensor, leading in [
            *results,
            *[(*pair, (steps,)) for pair in zip(self.ys, ys, strict=True)],
        ]:
            tensor = tensor.to(result.dtype)
            parts = (tensor.real, tensor.imag) if tensor.is_complex() else (tensor,)
            for (position, placement), real in zip(result.parts(), parts, strict=False):
                real = placement.to_rows(real, leading, rows)
                outputs[position] = real.transpose(0, 1) if leading and self.is_batch_first else real
        return [outputs[position] for position in sorted(outputs)]

    def _empty(self, result: Result, steps: Any, device: torch.device, rows: Any) -> Tensor:
        shape = result.placement.full_shape(rows)
        if steps is None:
            return torch.zeros(shape, dtype=result.dtype, device=device)
        return torch.zeros((steps, *shape), dtype=result.dtype, device=device).movedim(0, self.options.dim)

    def _without_work(
        self, tensors: dict[int, Tensor], steps: Any, device: torch.device, rows: Any
    ) -> Returned:
        carries = [tensors[value].to(self.carries[value].dtype, copy=True) for value in self.inits]
        taken = self.carries.get(STEPS_TAKEN.value)
        return Returned(
            carries,
            [self._empty(it, steps, device, rows) for it in self.ys],
            taken and self._empty(taken, None, device, rows),
        )

    def _seed(self, captured: Sequence[Any], like: Tensor) -> Tensor:
        """Each generator that the cells draw from moves on, and has a part in it."""
        seeds = []
        for position in self.generators:
            if position is None:
                seeds.append(new_seed(like))
            else:
                generator = captured[position]
                seeds.append(
                    torch.randint(1 << 62, (), generator=generator, device=generator.device).to(like.device)
                )
        return sum(seeds[1:], seeds[0])

    def _check_memories(self, tensors: dict[Any, Any]) -> None:
        """In the loop, a change would also show in any other tensor with that memory."""
        memories = [memory_of(it) for value, it in tensors.items() if value is not None and it.numel() > 0]
        for value in self.written:
            if tensors[value].numel() > 0 and memories.count(memory_of(tensors[value])) > 1:
                raise NotImplementedError(
                    "wavefold.scan cannot compile a cell that changes a tensor in place which shares its "
                    "memory with another of the scan's tensors; `clone()` it first"
                )
