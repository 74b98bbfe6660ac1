"""Where a tensor's numbers are, while operations in place change them.

A slot can be read as a node, and written with one. Writing to a view writes to what it is a view of.
"""

import math
from typing import Protocol

from .._graph import Graph, Node
from .._layout import Layout
from .._problems import Unsupported


class Slot(Protocol):
    def read(self) -> Node: ...
    def write(self, value: Node) -> None: ...


class Own:
    """A tensor with memory of its own."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def read(self) -> Node:
        return self._node

    def write(self, value: Node) -> None:
        self._node = value


class View:
    def __init__(self, graph: Graph, source: Slot, layout: Layout) -> None:
        self._graph, self._source, self._layout = graph, source, layout

    def read(self) -> Node:
        return self._graph.layout(self._source.read(), self._layout)

    def write(self, value: Node) -> None:
        if value.size > 0:
            self._source.write(_updated(self._graph, self._source.read(), self._layout, value))


class Detached:
    """It shares its source's numbers. When those change, each of the two keeps the gradient that it had."""

    def __init__(self, graph: Graph, source: Slot) -> None:
        self._graph, self._source, self._seen = graph, source, source.read()
        self._node = graph.detach(self._seen)

    def read(self) -> Node:
        if (now := self._source.read()) is not self._seen:
            self._seen, self._node = now, self._graph.straight(self._node, now)
        return self._node

    def write(self, value: Node) -> None:
        self._source.write(self._graph.straight(self._source.read(), value))
        self._seen, self._node = self._source.read(), value


class Interleaved:
    """Two slots as a last dimension of 2: a complex tensor seen as real."""

    def __init__(self, graph: Graph, parts: tuple[Slot, ...]) -> None:
        self._graph, self._parts = graph, parts

    def read(self) -> Node:
        nodes = [part.read() for part in self._parts]
        return self._graph.concat([self._graph.reshape(it, (*it.shape, 1)) for it in nodes], -1)

    def write(self, value: Node) -> None:
        for at, part in enumerate(self._parts):
            part.write(self._graph.layout(value, every_second(value.shape, at)))


class Negated:
    """The imaginary part of a conjugate."""

    def __init__(self, graph: Graph, source: Slot) -> None:
        self._graph, self._source = graph, source

    def read(self) -> Node:
        return self._negated(self._source.read())

    def write(self, value: Node) -> None:
        self._source.write(self._negated(value))

    def _negated(self, node: Node) -> Node:
        return node if node.number == 0 else self._graph.elementwise("neg", [node], node.dtype)


def every_second(shape: tuple[int, ...], start: int) -> Layout:
    """One index of a last dimension of 2."""
    return Layout(shape[:-1], Layout.dense(shape).strides[:-1], start)


def _updated(graph: Graph, whole: Node, layout: Layout, value: Node) -> Node:
    """`whole`, with `value` in place of the elements that the layout takes."""
    order = sorted(range(len(layout.shape)), key=lambda at: -layout.strides[at])
    value, layout = graph.layout(value, Layout.dense(value.shape).permuted(order)), layout.permuted(order)
    runs = layout.runs()
    if any(outer[1] < length * stride for outer, (length, stride) in zip(runs, runs[1:], strict=False)) or (
        runs and runs[-1][1] == 0
    ):
        raise Unsupported("it writes to a view whose elements share memory; `clone()` that first")
    if value.size == whole.size:
        return graph.reshape(value, whole.shape)
    # As rows of the widest stride, the view is some rows, each with the same columns.
    rows, width = runs[0] if runs and runs[0][0] * runs[0][1] == whole.size else (1, whole.size)
    rest = runs[1:] if rows > 1 else runs
    grid, part = graph.reshape(whole, (rows, width)), graph.reshape(value, (rows, value.size // rows))
    if not rest or len(rest) == 1 and rest[0][1] == 1:
        return graph.reshape(_spliced(graph, whole, grid, layout.start, part), whole.shape)
    if rows > 1:
        inner = Layout(tuple([it for it, _ in rest]), tuple([it for _, it in rest]), layout.start)
    else:
        inner = layout
    columns = graph.reshape(graph.layout(graph.add("iota", [], (width,), "i64"), inner), part.shape[1:])
    ones = graph.constant(1, "f32", part.shape[1:])
    is_written = graph.cast(graph.add("scatter_add", [ones, columns], (width,), "f32"), "bool")
    sources = graph.add(
        "scatter_add", [graph.add("iota", [], part.shape[1:], "i64"), columns], (width,), "i64"
    )
    placed = graph.add("gather", [part, sources], grid.shape, grid.dtype, None)
    return graph.reshape(graph.select(is_written, placed, grid), whole.shape)


def _spliced(graph: Graph, whole: Node, grid: Node, start: int, part: Node) -> Node:
    """Each row of `grid`, with `part` from a column on. Uncut trailing dimensions of `whole` stay apart."""
    (rows, width), count = grid.shape, part.shape[1]
    trailing = [math.prod(whole.shape[at:]) for at in range(len(whole.shape) + 1)]
    unit = next(it for it in trailing if not any(each % it for each in (width, start, count)))

    def columns(first: int, end: int) -> Node:
        return graph.layout(grid, Layout((rows, (end - first) // unit, unit), (width, unit, 1), first))

    parts = [
        columns(0, start),
        graph.reshape(part, (rows, count // unit, unit)),
        columns(start + count, width),
    ]
    if unit == 1:
        return graph.concat([graph.reshape(it, it.shape[:2]) for it in parts], -1)
    return graph.concat(parts, -2)
