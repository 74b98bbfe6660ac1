"""Cells under torch.compile.

Dynamo cannot follow stand-ins. So it traces one step on tensors, between operators that only mark where each
cell begins and ends. The parts of that graph between the marks are then the cells of an ordinary scan.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from . import _torch_internals as internals
from ._autograd import autocast_dtype
from ._compile import result_dtypes
from ._eager import run_eagerly
from ._plain import run_as_program
from ._problems import Problem, refusal
from ._request import Request, Results, checked
from ._stack import Stack
from ._step import first_starts, settled, step
from ._trees import leaves, rebuilt

_ONLY_A_MARK = "this operator only marks a place in a graph"
_PYTHON_RANDOM = "every step would get the same number from Python's generator; use torch's random functions"


@torch.library.custom_op("wavefold::enter", mutates_args=())
def _enter(
    xs: list[Tensor], dim: int | None, carries: list[Tensor], dtypes: str, earlier: Tensor
) -> list[Tensor]:
    """One step of `xs`, unless there is no `dim`, and the carries in these dtypes."""
    raise RuntimeError(_ONLY_A_MARK)


@torch.library.custom_op("wavefold::leave", mutates_args=())
def _leave(carries: list[Tensor], ys: list[Tensor], done: Tensor | None, earlier: Tensor) -> Tensor:
    """Each mark takes the one before, so that none is dropped as unused."""
    raise RuntimeError(_ONLY_A_MARK)


@torch.library.custom_op("wavefold::finish", mutates_args=())
def _finish(
    xs: list[Tensor],
    inits: list[Tensor],
    carries: list[Tensor],
    ys: list[Tensor],
    done: Tensor | None,
    lengths: Tensor | None,
    steps: int,
    dim: int,
    is_autocast: bool,
    reverse: bool,
    step_by_step: bool,
    earlier: Tensor,
) -> list[Tensor]:
    raise RuntimeError(_ONLY_A_MARK)


@_enter.register_fake
def _(xs: list[Tensor], dim: int | None, carries: list[Tensor], dtypes: str, earlier: Tensor) -> list[Tensor]:
    values = [x.new_empty(x.shape if dim is None else x.movedim(dim, 0).shape[1:]) for x in xs]
    names = [name.removeprefix("torch.") for name in dtypes.split()]
    values += [
        it.new_empty(it.shape, dtype=getattr(torch, name)) for it, name in zip(carries, names, strict=True)
    ]
    # Otherwise Dynamo would drop the backward half of an autograd.Function, unseen.
    return [value.requires_grad_(value.is_floating_point() or value.is_complex()) for value in values]


@_leave.register_fake
def _(carries: list[Tensor], ys: list[Tensor], done: Tensor | None, earlier: Tensor) -> Tensor:
    return earlier.new_empty(0)


@_finish.register_fake
def _(
    xs: list[Tensor],
    inits: list[Tensor],
    carries: list[Tensor],
    ys: list[Tensor],
    done: Tensor | None,
    lengths: Tensor | None,
    steps: int,
    dim: int,
    is_autocast: bool,
    *_: Any,
) -> list[Tensor]:
    first = (xs or inits)[0]
    shapes = [it.shape for it in inits]
    shapes += [y.new_empty(steps, *y.shape).movedim(0, dim).shape for y in ys]
    dtypes = result_dtypes((xs, inits, carries, ys), is_autocast)
    results = [first.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    return results if done is None else [*results, first.new_empty(done.shape, dtype=torch.int64)]


def run(request: Request) -> Results:
    if not all(isinstance(it, Tensor) for it in request.states):
        # A mark takes only tensors.
        return cast(Results, _outside_graph(request))
    return cast(Results, internals.as_one_graph(_replayed, _marked, request))


@internals.without_dynamo
def _outside_graph(request: Request) -> Results:
    return run_eagerly(request)


class _Marks:
    def __init__(self, request: Request, earlier: Tensor) -> None:
        self.earlier, self._request, self._layer = earlier, request, 0

    def enter(self, xs: Sequence[Any], carries: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
        dim = self._request.dim if self._layer == 0 else None
        dtypes = " ".join([str(it.dtype) for it in carries])
        values = torch.ops.wavefold.enter(
            list(xs), dim, leaves(self._request.inits[self._layer]), dtypes, self.earlier
        )
        self._layer += 1
        return values[: len(xs)], values[len(xs) :]

    def leave(self, carries: Sequence[Tensor], ys: Sequence[Tensor], done: Tensor | None) -> None:
        self.earlier = torch.ops.wavefold.leave(list(carries), list(ys), done, self.earlier)


def _marked(request: Request) -> Results:
    earlier, starts, is_settled = request.first_tensor(), first_starts(request.inits), False
    while not is_settled:
        marks = _Marks(request, earlier)
        stepped = step(
            marks, request.cells, request.inits, request.xs, request.sequences, starts, request.done
        )
        later = settled(request.inits, starts, stepped.carries)
        earlier, is_settled = marks.earlier, [it.dtype for it in later] == [it.dtype for it in starts]
        starts = later
    ends = leaves(stepped.carries), leaves(stepped.y), stepped.done
    # Autocast is off while an operator's results are worked out.
    is_autocast = autocast_dtype(request.first_tensor()) is not None
    settings = request.lengths, request.steps, request.dim, is_autocast, request.reverse, request.step_by_step
    results = torch.ops.wavefold.finish(request.sequences, request.states, *ends, *settings, earlier)
    carries, ys = rebuilt((stepped.carries, stepped.y), iter(results))
    return carries, ys, None if stepped.done is None else results[-1]


def _replayed(marked: object) -> Callable[..., Any]:
    """What runs in place of `_marked`. Dynamo gives its graph, unless a cell breaks that."""
    return _Replay(marked).scan if isinstance(marked, fx.GraphModule) else run_eagerly


def _is(node: fx.Node, mark: str) -> bool:
    packet = getattr(torch.ops.wavefold, mark)
    return node.target in (packet, packet.default)


def _is_item(node: fx.Node) -> bool:
    return node.op == "call_method" and node.target == "item"


class _Replay(fx.Interpreter):
    """Runs the graph of one step as the whole scan."""

    def scan(self, *arguments: Any) -> Any:
        nodes = list(self.graph.nodes)
        inputs = [node for node in nodes if node.op == "placeholder"]
        if any(node.name.startswith("random_value") for node in inputs):
            raise refusal([Problem("random", _PYTHON_RANDOM, None)])
        self.env = dict(zip(inputs, arguments, strict=True))
        enters, ends = ([at for at, node in enumerate(nodes) if _is(node, it)] for it in ("enter", "leave"))
        finish = next(at for at, node in enumerate(nodes) if _is(node, "finish"))
        self._run_all(nodes[: enters[0]])
        # Dynamo passes a float that may change as a tensor, which the step reads again.
        self._numbers = {it: self.run_node(it) for it in nodes if _is_item(it) and it.args[0] in inputs}
        # Where a carry's dtype widens, the step is there again. The last one counts.
        bottom = max(layer for layer, at in enumerate(enters) if nodes[at].args[1] is not None)
        starts = [enters[0], *[at + 1 for at in ends]]
        parts = [nodes[start : end + 1] for start, end in zip(starts, ends, strict=False)][bottom:]
        inits = [self._values(nodes[at].args[2]) for at in enters[bottom:]]
        xs, _, _, _, done, lengths, steps, dim, _, reverse, step_by_step, _ = nodes[finish].args
        cells = [functools.partial(self._cell, part) for part in parts]
        is_done = None if done is None else lambda _: self._values(done)
        request = checked(
            cells,
            inits,
            self._values(xs),
            dim,
            reverse,
            self._values(steps),
            self._values(lengths),
            is_done,
            step_by_step,
        )
        carries, ys, taken = run_eagerly(request, is_reusable=False)
        self.env[nodes[finish]] = leaves([carries, ys, taken])
        self._run_all(nodes[finish + 1 :])
        return self.env[nodes[-1]]

    def _values(self, nodes: Any) -> Any:
        """One that an earlier copy of the step has made is made now."""
        return fx.node.map_arg(
            nodes, lambda node: self.env[node] if node in self.env else self.run_node(node)
        )

    def map_nodes_to_values(self, args: Any, n: fx.Node) -> Any:
        return self._values(args)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One of wavefold's modules in a cell has become an operator, which is written out again."""
        operators = torch.ops.wavefold
        if target in (operators.run, operators.run_saving) and (stack := Stack.described_by(args[0])):
            outputs = run_as_program(stack, args[-2], *args[1])
            return outputs if target is operators.run else [*outputs, None]
        return super().call_function(target, args, kwargs)

    def _run_all(self, nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            if node.op != "placeholder":
                self.env[node] = self.run_node(node)

    def _cell(self, nodes: Sequence[fx.Node], carry: list[Tensor], x: list[Tensor]) -> tuple[Any, Any]:
        for node in nodes[:-1]:
            if _is(node, "enter"):
                self.env[node] = [*x, *carry]
            else:
                self.env[node] = self._numbers[node] if node in self._numbers else self.run_node(node)
        return list(self._values(nodes[-1].args[0])), list(self._values(nodes[-1].args[1]))
