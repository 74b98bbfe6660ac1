"""The passes from a tape to a compiled scan."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from .._dtypes import DTYPE_NAMES, HALVES
from .._graph import Input, Layer, Node
from .._lower import Lowered, lower
from .._problems import Problem, refusal
from .._tape import Enter, Leave, Tape
from .._watch import Lines
from .batch import Batch, Ties
from .compiled import Compiled, Feed, Options, Result
from .description import LEAVES, describe, in_order
from .endings import HAS_ENDED, STEPS_TAKEN, masked
from .in_place import shared_changes, written_arguments
from .placement import Placement
from .prologue import Prologue
from .replay import can_replay
from .rows import for_one_row

_FROM_ANOTHER_CELL = "a cell uses a value that another cell made or changes; pass it on in `y`"


def problems_of(tape: Tape) -> list[Problem]:
    """Those that only lowering shows. The tape may be unfinished."""
    return lower(tape).problems


def compile_tape(tape: Tape, options: Options) -> Compiled:
    lowered = lower(tape)
    if problems := [*lowered.problems, *shared_changes(tape)]:
        raise refusal(problems)
    layers = [_without_empty_tensors(layer) for layer in lowered.layers]
    if any(
        node.op in ("x", "carry") and node not in layer.leaves() for layer in layers for node in layer.nodes()
    ):
        raise refusal([Problem("scan_layers", _FROM_ANOTHER_CELL, None)])
    has_work = any(layer.next_carries for layer in layers) or bool(layers[-1].ys)
    if has_work and (options.lengths is not None or lowered.done is not None):
        layers = masked(lowered.graph, layers, options.lengths, lowered.done)
    # For the same bits, a batch of one must get the program of larger ones, and not take its heads for rows.
    is_one_row = options.step_by_step and all(it.shape[:1] == (1,) for it in layers[0].carries)
    batch = (None if is_one_row else Ties(layers).independent_axis()) or Batch(1, {})
    return _Assembler(tape, options, lowered, batch).compiled(layers, has_work)


def result_dtypes(step: Sequence[Sequence[Any]], is_autocast: bool) -> list[torch.dtype]:
    """Of the last carries and the `ys`, from one step's xs, carries, next carries and ys.

    Autocast changes only the precision of products. It narrows no result, but the loop may widen one.
    """
    xs, inits, carries, ys = ([it.dtype for it in tensors] for tensors in step)
    if not is_autocast:
        return [*carries, *ys]
    alike = {*HALVES, torch.float32}
    kept = [
        torch.promote_types(start, end) if {start, end} <= alike else end
        for start, end in zip(inits, carries, strict=True)
    ]
    # Half inputs give what the cell makes of them.
    given = {*xs} & alike or {*kept} & alike
    own = given if len(given) == 1 else set()
    return [*kept, *[torch.float32 if it in alike - own else it for it in ys]]


def _without_empty_tensors(layer: Layer) -> Layer:
    return Layer(*[[node for node in nodes if node.size > 0] for nodes in vars(layer).values()])


class _Assembler:
    """Says where each input of the program comes from, and what becomes of each output."""

    def __init__(self, tape: Tape, options: Options, lowered: Lowered, batch: Batch) -> None:
        self._tape, self._options, self._lowered, self._batch = tape, options, lowered, batch
        self._enters = [step for step in tape.steps if isinstance(step, Enter)]
        self._leaves = [step for step in tape.steps if isinstance(step, Leave)]
        self._is_batch_first = False

    def compiled(self, layers: list[Layer], has_work: bool) -> Compiled:
        tape, bottom = self._tape, layers[0]
        # The program reads its sizes from its first input.
        bottom.xs.sort(key=lambda node: not self._has_rows(node))
        sequences = [
            Placement.of(node, self._batch) for node in (*filter(self._has_rows, bottom.xs), *layers[-1].ys)
        ]
        self._is_batch_first = self._options.dim == 1 and bool(bottom.xs) and self._has_rows(bottom.xs[0])
        is_one_row = self._options.step_by_step and self._batch.size == 1
        self._is_batch_first &= all(
            (is_one_row or it.axis == -len(it.shape)) and it.shape[:1] == (1,) for it in sequences
        )
        carries, ys = self._results(layers)
        descriptions, lines, feeds = self._descriptions(layers, carries, ys)
        settings = {
            "is_batch_first": self._is_batch_first,
            "is_reversed": self._options.reverse,
            **({"is_step_by_step": True} if self._options.step_by_step else {}),
            "layers": descriptions,
        }
        return Compiled(
            text=json.dumps(["graphs", settings], separators=(",", ":")),
            lines=lines,
            options=self._options,
            rows=self._batch.size,
            is_batch_first=self._is_batch_first,
            sequences=self._enters[0].xs,
            inits=[value for enter in self._enters for value in enter.carries],
            captured=tape.captured,
            prologue=Prologue(tape, [feed.source.value for feed in feeds]),
            feeds=feeds if has_work else [],
            carries=carries,
            ys=ys,
            changed=tape.changed_captures(),
            written=written_arguments(tape),
            generators=list(self._lowered.generators)
            if any(it["op"] == "random" for layer in descriptions for it in layer["operations"])
            else [],
            tape=tape if can_replay(tape) else None,
            operands=self._operands([*carries.values(), *ys]),
        )

    def _has_rows(self, node: Node) -> bool:
        return self._batch.size == 1 or node in self._batch.places

    def _results(self, layers: list[Layer]) -> tuple[dict[int, Result], list[Result]]:
        tape = self._tape
        dtypes = {HAS_ENDED.value: torch.bool, STEPS_TAKEN.value: torch.int64}
        dtypes |= {value: tape.metas[value].dtype for value in tape.changed_captures()}
        starts, ends = (
            [value for step in steps for value in step.carries] for steps in (self._enters, self._leaves)
        )
        tensors = self._enters[0].xs, starts, ends, self._leaves[-1].ys
        returned = result_dtypes(
            [[tape.metas[it] for it in values] for values in tensors], self._options.autocast is not None
        )
        dtypes |= dict(zip(starts, returned, strict=False))
        outputs = [node for layer in layers for node in layer.carries]
        carries = {}
        for value, dtype in dtypes.items():
            positions = [at for at, node in enumerate(outputs) if node.attributes[0].value == value]
            if positions or value >= 0:
                carries[value] = self._result(positions, outputs, value, dtype, is_carry=True)
        remaining, ys = iter(range(len(outputs), len(outputs) + len(layers[-1].ys))), []
        outputs += layers[-1].ys
        for value, dtype in zip(self._leaves[-1].ys, returned[len(starts) :], strict=True):
            positions = (
                [] if 0 in tape.metas[value].shape else [next(remaining) for _ in range(1 + dtype.is_complex)]
            )
            ys.append(self._result(positions, outputs, value, dtype, is_carry=False))
        return carries, ys

    def _result(
        self, positions: list[int], outputs: list[Node], value: int, dtype: torch.dtype, is_carry: bool
    ) -> Result:
        if not positions:
            return Result((), Placement(self._tape.metas[value].shape, None, 0, ()), dtype, False)
        placement = Placement.of(outputs[positions[0]], self._batch)
        is_plain = not dtype.is_complex and self._lies_plain(placement, is_sequence=not is_carry)
        imaginary = Placement.of(outputs[positions[1]], self._batch) if dtype.is_complex else None
        return Result(tuple(positions), placement, dtype, is_plain, imaginary)

    def _lies_plain(self, placement: Placement, is_sequence: bool) -> bool:
        if is_sequence and self._options.dim != int(self._is_batch_first):
            return False
        return placement.is_plain or self._batch.size == 1 and placement.shape == (1, *placement.row)

    def _descriptions(
        self, layers: list[Layer], carries: dict[int, Result], ys: list[Result]
    ) -> tuple[list[dict[str, Any]], Lines, list[Feed]]:
        descriptions, lines, feeds = [], [], []
        for layer in layers:
            rows = for_one_row(layer, self._batch, is_bottom=layer is layers[0])
            if layer is layers[0] and not (rows.xs and rows.xs[0].op == "x"):
                rows.xs.insert(0, Node(-1, "x", (), (1,), "bool", (None,), False, True, False))
            dtypes = [carries[node.attributes[0].value].dtype for node in layer.carries]
            dtypes += [it.dtype for it in ys for _ in it.outputs] if layer is layers[-1] else []
            names = [DTYPE_NAMES[it.to_real()] for it in dtypes]
            descriptions.append(
                describe(rows, names + [node.dtype for node in layer.ys[len(names) - len(layer.carries) :]])
            )
            lines.append([node.line for node in in_order(rows)])
            originals = {
                node.attributes[0]: node for node in layer.nodes() if node.op in ("x", "carry", "input")
            }
            fed = [
                node
                for node in in_order(rows)
                if node.op in LEAVES and (layer is layers[0] or node.op != "x")
            ]
            feeds += [self._feed(node, originals.get(node.attributes[0])) for node in fed]
        return descriptions, lines, feeds

    def _feed(self, leaf: Node, original: Node | None) -> Feed:
        if original is None:
            return Feed("steps", Input(0), Placement((), None, 0, ()), False)
        source, placement = leaf.attributes[0], Placement.of(original, self._batch)
        if leaf.op in ("x", "carry", "row_input"):
            is_plain = self._lies_plain(placement, is_sequence=leaf.op == "x")
        else:
            placement = placement._replace(row=leaf.shape[:: -1 if leaf.op == "transposed" else 1])
            is_plain = leaf.op != "shared_x" and placement.shape == placement.row
        return Feed(
            leaf.op,
            source,
            placement,
            is_plain and source.value >= 0 and not self._tape.metas[source.value].dtype.is_complex,
        )

    def _operands(self, results: Sequence[Result]) -> torch.dtype:
        """The dtype of all products, if they share a half one.

        Autocast misses products that are written as a multiplication and a sum, so there the inputs decide.
        """
        inputs = {self._tape.metas[it].dtype for it in self._enters[0].xs}
        returned = {it.dtype for it in results if it.dtype.is_floating_point}
        dtypes = (
            self._lowered.product_dtypes or {it for it in inputs if it == self._options.autocast} or returned
        )
        return next(iter(dtypes)) if len(dtypes) == 1 and dtypes <= {*HALVES} else torch.float32
