"""Rewrites a layer for one row of its batch.

Shapes also lose their leading dimensions of 1, so that `[1, batch, hidden]` and `[batch, hidden]` compile
alike. Leaves are told apart by how the native module holds them.
"""

import math

from .._graph import Graph, Layer, Node
from .._layout import Layout, Shape, padded
from .batch import Batch

# More indices than this are one gather, rather than a look-up each.
_MOST_LOOKUPS = 256


def row_shape(node: Node, batch: Batch) -> Shape:
    return _stripped(_divided(node, batch))


def _divided(node: Node, batch: Batch) -> Shape:
    shape = list(node.shape)
    if (place := batch.places.get(node)) is not None:
        shape[place.axis] //= batch.size
    return tuple(shape)


def _stripped(shape: Shape) -> Shape:
    first = next((at for at, length in enumerate(shape) if length != 1), None)
    return (1,) if first is None else shape[first:]


def for_one_row(layer: Layer, batch: Batch, is_bottom: bool) -> Layer:
    rewriter = _Rewriter(batch, is_bottom)
    rows = layer.rewritten(rewriter.node).rewritten(rewriter.with_transposed_weights)
    # A constant may have become a scalar.
    rows.ys = [rewriter.graph.reshape(it, _stripped(it.shape)) for it in rows.ys]
    return rows


class _Rewriter:
    def __init__(self, batch: Batch, is_bottom: bool) -> None:
        self.graph, self._batch, self._is_bottom = Graph(has_batch=False), batch, is_bottom

    def node(self, node: Node, args: list[Node]) -> Node:
        graph, shape = self.graph, row_shape(node, self._batch)
        is_per_row, graph.line = node in self._batch.places, node.line
        match node.op:
            case "x" if self._is_bottom and not is_per_row and self._batch.size > 1:
                return self._leaf("shared_x", node, shape)
            case "input":
                return self._leaf("row_input" if is_per_row else "weight", node, shape)
            case "constant" if not node.shape:
                return graph.like(node, [])
            case "iota" if is_per_row:
                return graph.add("row", [], shape, "i64")
            case "random":
                return graph.add("random", [], shape, node.dtype, *node.attributes, is_per_row)
            case "layout":
                return graph.layout(args[0], self._layout(node))
            case "matmul" if args[1].varies and not args[0].varies:
                # The compiler keeps the matrix on the right on chip.
                left, right = graph.transpose(args[1]), graph.transpose(args[0])
                *leading, rows, columns = padded(shape, 2)
                swapped = graph.add(
                    "matmul",
                    [self._lean(left), self._lean(right)],
                    _stripped((*leading, columns, rows)),
                    node.dtype,
                )
                return graph.reshape(graph.transpose(swapped), shape)
            case "gather" if (looked_up := self._lookup(node, *args)) is not None:
                return graph.reshape(looked_up, shape)
        return graph.like(node, args, shape)

    def _leaf(self, kind: str, node: Node, shape: Shape) -> Node:
        return self.graph.add(kind, [], shape, node.dtype, *node.attributes, is_active=node.is_active)

    def _lean(self, node: Node) -> Node:
        return self.graph.reshape(node, _stripped(node.shape))

    def _layout(self, view: Node) -> Layout:
        layout: Layout = view.attributes[0]
        strides, start, shape = layout.strides, layout.start, _divided(view, self._batch)
        if (place := self._batch.places.get(view.args[0])) is not None:
            row, size = place.stride(view.args[0]), self._batch.size
            strides = tuple([it if it % (row * size) else it // size for it in strides])
            start = start // (row * size) * row + start % (row * size)
        kept = _stripped(shape)
        return Layout(kept, (0, *strides)[-len(kept) :], start)

    def _lookup(self, gather: Node, source: Node, index: Node) -> Node | None:
        """Rows of a table of weights, whose gradient is then one sum after the loop."""
        table, layout = (
            (source.args[0], source.attributes[0])
            if source.op == "layout"
            else (source, Layout.dense(source.shape))
        )
        length, width = source.shape[-1], math.prod(source.shape[:-1])
        is_table = (
            table.op == "weight"
            and table.size == source.size
            and layout.takes_same(Layout((width, length), (1, width)))
        )
        if not (
            is_table
            and gather.attributes[0]
            and index.varies
            and index.shape[-1] == index.size <= _MOST_LOOKUPS
        ):
            return None
        args = [self._leaf("table", table, (length, width)), index]
        rows = self.graph.add(
            "lookup", args, _stripped((index.size, width)), gather.dtype, gather.attributes[0].complaint
        )
        return self.graph.transpose(rows)

    def with_transposed_weights(self, node: Node, args: list[Node]) -> Node:
        """A matrix is copied into the program anyway, and can be transposed on its way."""
        if (
            node.op == "layout"
            and args[0].op == "weight"
            and len(args[0].shape) == 2
            and 1 not in args[0].shape
        ):
            transposed = Layout.dense(args[0].shape).permuted([1, 0])
            if node.attributes[0].takes_same(transposed):
                return self.graph.reshape(self._leaf("transposed", args[0], transposed.shape), node.shape)
        return self.graph.like(node, args)
