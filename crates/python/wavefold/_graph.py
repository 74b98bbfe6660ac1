"""A cell as a graph of the few operations that the native module knows.

Its nodes are tensors, and nothing is changed in place. Halves are computed as f32, so only a `cast` names
them.

| Operations | Arguments, and then attributes |
|---|---|
| `x`, `carry`, `input`, `cotangent` | none; its `Input` |
| `constant`, `iota`, `random` | none; the number, nothing, and the distribution with its stream |
| `step`, `length`, `row` | none: the step's position, the number of steps, and the row's position |
| `ELEMENTWISE` | operands, which broadcast; the dtype of a `cast`, and the message of a `check` |
| `layout` | the source; a `Layout` |
| `REDUCTIONS`, `ALONG` | operands; the axes, counted from the end, and any settings. No axis is dropped. |
| `gather` | rows, and indices into them, which may lack leading dimensions; its `Bounds` |
| `scatter_add`, `scatter_max` | rows of values, and such indices |
| `matmul`, `conv`, `ON_MATRICES` | as in PyTorch, with leading dimensions that broadcast |
| `custom`, `result` | values, cotangents, inputs and their gradients; one such value with that gradient |
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._layout import Layout, Shape, broadcast_shape, padded
from ._problems import Line

UNARY = frozenset(
    "neg abs sigmoid tanh exp log sqrt rsqrt expm1 log1p erf floor round sin cos tan asin acos atan sinh "
    "cosh asinh acosh atanh erfc erfinv lgamma digamma detach".split()
)
BINARY = frozenset(
    "add sub mul div max min pow less equal fmod atan2 copysign and or xor shiftleft shiftright".split()
)
# `straight` has the value of its second argument, and gives its gradient to the first.
ELEMENTWISE = UNARY | BINARY | {"select", "cast", "check", "straight"}
REDUCTIONS = frozenset("sum amax prod argmax".split())
ALONG = frozenset(
    "cumsum cumprod cummax logcumsumexp argsort top_k softmax log_softmax layer_norm concat".split()
)
ON_MATRICES = frozenset(
    "solve solve_lower solve_upper cholesky det logabsdet detsign solve_info cholesky_info".split()
)

_VARYING = frozenset("x shared_x row_input carry cotangent random step length row".split())
_STOPS_GRADIENTS = frozenset("detach floor round detsign".split())


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    # Above that of each of its arguments.
    index: int
    op: str
    args: tuple["Node", ...]
    shape: Shape
    dtype: str
    attributes: tuple[Any, ...]
    # Whether a gradient could pass through it.
    is_active: bool
    # Whether it can differ from step to step.
    varies: bool
    # Whether it follows from a cotangent, and so belongs to a backward pass.
    is_backward: bool
    # Where the user first wrote it.
    line: Line | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def number(self) -> Any:
        """That of a constant, and otherwise None."""
        return self.attributes[0] if self.op == "constant" else None

    def __repr__(self) -> str:
        return f"%{self.index} = {self.op}{[it.index for it in self.args]} {self.dtype}{list(self.shape)}"


class Bounds(NamedTuple):
    """What a gather promises of its indices. One without it gives 0 for an index that is out of range."""

    complaint: str
    # Whether they cannot be out of range, and so need no check.
    are_certain: bool


class Input(NamedTuple):
    """What a leaf stands for: a value of the tape, or a part of a complex one."""

    value: int
    part: int = 0


@dataclass
class Custom:
    """The arguments of a `custom` node."""

    values: Sequence[Node]
    cotangents: Sequence[Node]
    inputs: Sequence[Node]
    gradients: Sequence[Node]

    def backward(self) -> list[Node]:
        """The nodes of its own backward pass, and not those of the rules that its values come from."""
        return needed(self.gradients, lambda node: node.is_backward)

    @staticmethod
    def of(node: Node) -> "Custom":
        outputs, inputs = node.attributes
        cuts = [0, outputs, 2 * outputs, 2 * outputs + inputs, len(node.args)]
        return Custom(*[node.args[start:end] for start, end in zip(cuts, cuts[1:], strict=False)])


@dataclass
class Layer:
    """One cell."""

    xs: list[Node]
    carries: list[Node]
    next_carries: list[Node]
    ys: list[Node]
    # They must run although nothing uses them.
    checks: list[Node]

    def leaves(self) -> list[Node]:
        return [*self.xs, *self.carries]

    def roots(self) -> list[Node]:
        return [*self.next_carries, *self.ys, *self.checks]

    def nodes(self) -> list[Node]:
        return needed([*self.leaves(), *self.roots()])

    def rewritten(self, rewrite: Callable[[Node, list[Node]], Node]) -> "Layer":
        """The layer in which each node is what `rewrite` makes of it and of its new arguments."""
        new: dict[Node, Node] = {}
        for node in self.nodes():
            new[node] = rewrite(node, [new[it] for it in node.args])
        return Layer(*[[new[it] for it in nodes] for nodes in vars(self).values()])


class Graph:
    """Makes nodes. An operation that it has made before gives the same node."""

    def __init__(self, *, has_batch: bool) -> None:
        """While the batch is among the dimensions, two tensors of zeros may differ in which that is."""
        self._has_batch = has_batch
        self._known: dict[Any, Node] = {}
        # That of the nodes which are made now.
        self.line: Line | None = None

    def add(
        self,
        op: str,
        args: Sequence[Node],
        shape: Sequence[int],
        dtype: str,
        *attributes: Any,
        is_active: bool = False,
        line: Line | None = None,
    ) -> Node:
        key = op, *[it.index for it in args], tuple(shape), dtype, repr(attributes)
        if self._has_batch and op in ("constant", "iota") and math.prod(shape) > 1:
            key = (len(self._known),)
        if key not in self._known:
            passes = dtype[0] == "f" and op not in _STOPS_GRADIENTS and any(it.is_active for it in args)
            is_backward = op == "cotangent" or op != "custom" and any(it.is_backward for it in args)
            varies = op in _VARYING or any(it.varies for it in args)
            flags = is_active or passes, varies, is_backward
            line = line or self.line or next((it.line for it in reversed(args) if it.line), None)
            self._known[key] = Node(
                len(self._known), op, tuple(args), tuple(shape), dtype, attributes, *flags, line
            )
        return self._known[key]

    def like(self, node: Node, args: Sequence[Node], shape: Shape | None = None) -> Node:
        """The same operation on other arguments."""
        shape = node.shape if shape is None else shape
        return self.add(
            node.op, args, shape, node.dtype, *node.attributes, is_active=node.is_active, line=node.line
        )

    def constant(self, number: Any, dtype: str, shape: Sequence[int] = ()) -> Node:
        return self.add("constant", [], shape, dtype, float(number) if dtype[0] == "f" else int(number))

    def elementwise(self, op: str, args: Sequence[Node], dtype: str, *attributes: Any) -> Node:
        shape = broadcast_shape([it.shape for it in args])
        # A constant that the other operands broadcast is a plain number.
        plain = [it if it.number is None else self.constant(it.number, it.dtype) for it in args]
        return self.add(
            op,
            plain if broadcast_shape([it.shape for it in plain]) == shape else args,
            shape,
            dtype,
            *attributes,
        )

    def select(self, mask: Node, yes: Node, no: Node) -> Node:
        return self.elementwise("select", [mask, yes, no], yes.dtype)

    def negation(self, mask: Node) -> Node:
        return self.elementwise("equal", [mask, self.constant(False, "bool")], "bool")

    def cast(self, node: Node, dtype: str) -> Node:
        if dtype == node.dtype:
            return node
        if node.number is not None and (
            dtype in ("f64", "bool") or node.dtype == "bool" or node.number in (0, 1)
        ):
            return self.constant(
                bool(node.number) if dtype == "bool" else node.number, computed_as(dtype), node.shape
            )
        return self.add("cast", [node], node.shape, computed_as(dtype), dtype)

    def detach(self, node: Node) -> Node:
        return self.add("detach", [node], node.shape, node.dtype) if node.is_active else node

    def straight(self, source: Node, value: Node) -> Node:
        """`value`, with its gradient going to `source` instead."""
        if source is value or not source.is_active:
            return value if source is value else self.detach(value)
        return self.add("straight", [source, self.detach(value)], value.shape, value.dtype)

    def layout(self, source: Node, layout: Layout) -> Node:
        if source.number is not None or 0 in layout.shape:
            return self.constant(source.number or 0, source.dtype, layout.shape)
        if layout.shape == source.shape and layout.takes_same(Layout.dense(source.shape)):
            return source
        if source.op == "layout" and (both := layout.after(source.attributes[0])) is not None:
            return self.layout(source.args[0], both)
        if source.op == "concat" and (part := self._within_part(source, layout)) is not None:
            return part
        strides = [
            0 if length == 1 else stride for length, stride in zip(layout.shape, layout.strides, strict=True)
        ]
        return self.add(
            "layout", [source], layout.shape, source.dtype, layout._replace(strides=tuple(strides))
        )

    def _within_part(self, joined: Node, layout: Layout) -> Node | None:
        """A view that is all of one part of a join is a view of that part."""
        (axis,), whole, start = joined.attributes[0], Layout.dense(joined.shape), 0
        for part in joined.args:
            shape = padded(part.shape, len(joined.shape))
            if layout.takes_same(Layout(shape, whole.strides, start * whole.strides[axis])):
                return self.reshape(part, layout.shape)
            start += shape[axis]
        return None

    def reshape(self, source: Node, shape: Sequence[int]) -> Node:
        return self.layout(source, Layout.dense(shape))

    def transpose(self, source: Node) -> Node:
        rank = max(len(source.shape), 2)
        return self.layout(
            source, Layout.dense(padded(source.shape, rank)).permuted([*range(rank - 2), rank - 1, rank - 2])
        )

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        """The axis counts from the end."""
        shape = list(parts[0].shape)
        shape[axis] = sum([part.shape[axis] for part in parts])
        if 0 in shape:
            return self.constant(0, parts[0].dtype, shape)
        parts = [part for part in parts if part.size > 0]
        return parts[0] if len(parts) == 1 else self.add("concat", parts, shape, parts[0].dtype, (axis,))

    def custom(self, custom: Custom) -> list[Node]:
        """Its values, with their gradients going through its backward pass."""
        args = [*custom.values, *custom.cotangents, *custom.inputs, *custom.gradients]
        whole = self.add("custom", args, (), "f32", len(custom.values), len(custom.inputs))
        return [self.add("result", [whole], it.shape, it.dtype, at) for at, it in enumerate(custom.values)]


def computed_as(dtype: str) -> str:
    return "f32" if dtype in ("f16", "bf16") else dtype


def needed(roots: Iterable[Node], counts: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """The roots and all that they follow from, each after its arguments."""
    found, waiting = {}, list(roots)
    while waiting:
        node = waiting.pop()
        if node.index not in found and counts(node):
            found[node.index] = node
            waiting += node.args
    return [found[index] for index in sorted(found)]
