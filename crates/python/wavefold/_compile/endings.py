"""Makes rows end early: at their lengths, or when the cell says that they are done.

A row that has ended keeps its carry, gives zeros, and fails no check. What has no rows, such as a counter,
goes on.
"""

import math
from collections.abc import Sequence

from .._graph import Graph, Input, Layer, Node
from .._layout import Shape
from .._loop import NAME_THE_ROWS
from .batch import Batch, Ties

# What the leaves that are added here stand for.
LENGTHS, STEPS_TAKEN, HAS_ENDED = Input(-1), Input(-2), Input(-3)


class _Mask:
    """One boolean for each row, or one for everything."""

    def __init__(self, graph: Graph, is_live: Node, rows: Batch | None) -> None:
        self._graph, self._is_live, self._rows = graph, is_live, rows

    def chosen(self, like: Node, yes: Node, no: Node) -> Node:
        """`yes` for the rows that are live, which lie as they do in `like`."""
        graph, rows = self._graph, self._rows
        if rows is None or rows.size == 1:
            has_rows = rows is None or 1 in like.shape
            return graph.select(graph.reshape(self._is_live, ()), yes, no) if has_rows else yes
        if (place := rows.places.get(like)) is None:
            return yes
        if like.shape[place.axis] == rows.size:
            return graph.select(graph.reshape(self._is_live, (rows.size, *[1] * (-1 - place.axis))), yes, no)
        apart = (like.size // rows.size // place.stride(like), rows.size, place.stride(like))
        sides = [it if it.size == 1 else graph.reshape(it, apart) for it in (yes, no)]
        return graph.reshape(graph.select(graph.reshape(self._is_live, (rows.size, 1)), *sides), like.shape)


def masked(graph: Graph, layers: Sequence[Layer], shape: Shape | None, done: Node | None) -> list[Layer]:
    """`shape` is that of any lengths. With `done` there is one layer, which gains two carries."""
    ties = Ties(layers, [] if done is None else [done])
    masks, checks, clears_padding = [], [], False
    if shape is not None:
        rows = math.prod(shape)
        lengths = graph.add("input", [], (rows,), "i64", LENGTHS)
        node, axis = _first_with_rows(layers[0], shape, ties)
        is_within = graph.elementwise("less", [graph.add("step", [], (), "i64"), lengths], "bool")
        masks.append(_Mask(graph, is_within, ties.rows_like(node, axis) if rows > 1 else Batch(1, {})))
        checks.append(_check_lengths(graph, lengths))
        # Otherwise NaN in the padding would reach the rows that are live.
        clears_padding = rows > 1 and not ties.are_independent(node, axis)
    if done is None:
        layers = [_masked_layer(graph, layer, masks, clears_padding) for layer in layers]
    else:
        layers = [_until(graph, layers[0], done, ties, masks, clears_padding)]
    layers[0].checks += checks
    return list(layers)


def _first_with_rows(layer: Layer, shape: Shape, ties: Ties) -> tuple[Node, int]:
    """The first tensor of x or the carry that has the rows of `lengths`, and their dimension there."""
    rows = math.prod(shape)
    for node in layer.leaves():
        axes = [axis for axis, length in enumerate(node.shape, -len(node.shape)) if length == rows]
        if len(shape) > 1:
            axes = [axis for axis in axes if len(shape) == len(node.shape) and shape[axis] == rows]
        if len(axes) > 1 and rows > 1 and not ties.are_independent(node, axes[0]):
            raise ValueError(f"the rows could be several dimensions of {list(node.shape)}; {NAME_THE_ROWS}")
        if axes:
            return node, axes[0]
    raise ValueError(f"`lengths` is {list(shape)}, but neither x nor the carry has those {rows} rows")


def _check_lengths(graph: Graph, lengths: Node) -> Node:
    below = graph.elementwise("less", [lengths, graph.constant(0, "i64")], "bool")
    above = graph.elementwise("less", [graph.add("length", [], (), "i64"), lengths], "bool")
    is_valid = graph.negation(graph.elementwise("max", [below, above], "bool"))
    return graph.elementwise("check", [is_valid], "bool", "`lengths` must be from 0 to the number of steps")


def _until(
    graph: Graph, layer: Layer, done: Node, ties: Ties, masks: list[_Mask], clears_padding: bool
) -> Layer:
    rows = None if done.size == 1 else ties.rows_like(done, done.shape.index(done.size) - len(done.shape))
    ended = graph.add("carry", [], done.shape, "bool", HAS_ENDED)
    taken = graph.add("carry", [], done.shape, "i64", STEPS_TAKEN)
    one_more = graph.elementwise("add", [taken, graph.constant(1, "i64")], "i64")
    masks = [*masks, _Mask(graph, graph.reshape(graph.negation(ended), (done.size,)), rows)]
    longer = Layer(
        layer.xs,
        [*layer.carries, ended, taken],
        [*layer.next_carries, done, one_more],
        layer.ys,
        layer.checks,
    )
    return _masked_layer(graph, longer, masks, clears_padding, {ended: done, taken: done})


def _masked_layer(
    graph: Graph,
    layer: Layer,
    masks: Sequence[_Mask],
    clears_padding: bool,
    likes: dict[Node, Node] | None = None,
) -> Layer:
    def live(like: Node, yes: Node, no: Node | float) -> Node:
        no = no if isinstance(no, Node) else graph.constant(no, yes.dtype)
        for mask in masks:
            yes = mask.chosen((likes or {}).get(like, like), yes, no)
        return yes

    def guarded(node: Node, args: list[Node]) -> Node:
        if not args:
            return (
                masks[0].chosen(node, node, graph.constant(0, node.dtype))
                if clears_padding and node.op == "x"
                else node
            )
        if (
            node.op == "check"
            or node.op == "gather"
            and node.attributes[0]
            and not node.attributes[0].are_certain
        ):
            # A check is of its only argument, and a gather of its last.
            args[-1] = live(node.args[-1], args[-1], node.op == "check") if node.args[-1].varies else args[-1]
        return graph.like(node, args)

    new = layer.rewritten(guarded)
    next_carries = [live(old, end, old) for old, end in zip(layer.carries, new.next_carries, strict=True)]
    ys = [live(old, y, 0) for old, y in zip(layer.ys, new.ys, strict=True)]
    return Layer(layer.xs, layer.carries, next_carries, ys, new.checks)
