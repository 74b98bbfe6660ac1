"""Finds the batch: an axis along which no operation of the cells mixes elements.

It may be any dimension of each tensor, or a factor of one, as when it is merged with heads. Starting from a
guess, each operation says which dimensions of its other tensors go with it, until one objects or all agree.
Cells without such an axis are one row that holds everything.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._graph import ALONG, ELEMENTWISE, ON_MATRICES, REDUCTIONS, Custom, Layer, Node, needed
from .._layout import Layout, dense_strides

# One for each dimension. Those with equal labels go together, and None is one that the operation mixes.
Labels = Sequence[int | str | None]
Group = list[tuple[Node, Labels]]
# The dimension along which tensors are joined. It can hold the batch if each of them has whole batches.
_JOINED = "joined"


class Place(NamedTuple):
    """Where the batch lies in a tensor."""

    # Counted from the end.
    axis: int
    # How many indices along it one row has in succession.
    inner: int = 1

    def stride(self, node: Node) -> int:
        return dense_strides(node.shape)[self.axis] * self.inner


@dataclass
class Batch:
    size: int
    # A node that is missing is the same for all rows.
    places: dict[Node, Place]


class _Mixes(Exception):
    pass


def _labels(node: Node, mixed: Sequence[int] = ()) -> Labels:
    return [None if axis in mixed else axis for axis in range(-len(node.shape), 0)]


def _alike(*nodes: Node) -> Group:
    return [(node, _labels(node)) for node in nodes]


def _groups(node: Node) -> list[Group]:
    """What an operation other than a layout ties together."""
    tensors = (*node.args, node)
    if node.op in ELEMENTWISE:
        return [_alike(*tensors)]
    if node.op == "concat":
        labels = [_JOINED if label is None else label for label in _labels(node, node.attributes[0])]
        return [[(it, labels) for it in tensors]]
    if node.op in REDUCTIONS or node.op in ALONG:
        return [[(it, _labels(it, node.attributes[0])) for it in tensors]]
    if node.op == "gather":
        return [[(node.args[0], _labels(node.args[0], [-1])), *_alike(*tensors[1:])]]
    if node.op in ("scatter_add", "scatter_max"):
        return [[(it, _labels(it, [-1])) for it in tensors]]
    if node.op == "matmul":
        return [[(it, _labels(it, mixed)) for it, mixed in zip(tensors, ([-1], [-2], []), strict=True)]]
    if node.op == "conv":
        return [
            [(it, [None if at == 1 else 0, *[None] * (len(it.shape) - 1)]) for at, it in enumerate(tensors)]
        ]
    if node.op in ON_MATRICES:
        matrix = node.args[0], _labels(node.args[0], [-2, -1])
        if len(node.args) == 2:
            return [[matrix, *[(it, _labels(it, [-2])) for it in tensors[1:]]]]
        return [[matrix, (node, matrix[1][: len(node.shape)])]]
    if node.op == "custom":
        custom = Custom.of(node)
        pairs = zip([*custom.values, *custom.inputs], [*custom.cotangents, *custom.gradients], strict=True)
        return [_alike(*pair) for pair in pairs]
    if node.op == "result":
        return [_alike(node, node.args[0].args[node.attributes[0]])]
    return []


def _holding(layout: Layout, stride: int, size: int) -> Place | None:
    """The dimension of a layout that runs through a whole batch, whose rows lie this far apart."""
    for axis, (length, step) in enumerate(zip(layout.shape, layout.strides, strict=True), -len(layout.shape)):
        if length > 1 and step > 0 and stride % step == 0 and length * step % (stride * size) == 0:
            return Place(axis, stride // step)
    return None


def _through_layout(view: Node, place: Place, size: int) -> Place:
    """From its source. Moving along the other dimensions must never lead into another row."""
    layout: Layout = view.attributes[0]
    stride = place.stride(view.args[0])
    found = _holding(layout, stride, size)
    if found is None:
        raise _Mixes
    lengths = list(layout.shape)
    lengths[found.axis] = found.inner
    moves = [
        (length - 1) * step
        for length, step in zip(lengths, layout.strides, strict=True)
        if step % (stride * size)
    ]
    if layout.start % (stride * size) + sum(moves) >= stride:
        raise _Mixes
    return found


def _is_linear(custom: Custom) -> bool:
    """Whether its backward pass on a sum of cotangents gives the sum of its results on each."""

    def keeps_linear(node: Node) -> bool:
        follows = [it.is_backward for it in node.args]
        if node.op in ("add", "sub", "concat", "select"):
            terms = node.args[node.op == "select" :]
            return all(it.is_backward or it.number == 0 for it in terms) and not (
                node.op == "select" and follows[0]
            )
        if node.op in ("mul", "matmul", "div", "gather", "scatter_add"):
            return follows == [True, False] or follows == [False, True] and node.op in ("mul", "matmul")
        return node.op in ("cotangent", "neg", "detach", "layout", "sum", "cumsum")

    backward = custom.backward()
    return all(it.is_backward or it.number == 0 for it in custom.gradients) and all(
        map(keeps_linear, backward)
    )


class Ties:
    """How the dimensions of some layers' nodes go together."""

    def __init__(self, layers: Sequence[Layer], others: Sequence[Node] = ()) -> None:
        self._nodes = needed(
            [*others, *[node for layer in layers for node in (*layer.leaves(), *layer.roots())]]
        )
        self._edges = [node for layer in layers for node in (*layer.leaves(), *layer.ys)]
        groups = [group for node in self._nodes for group in _groups(node)]
        for below, layer in zip([None, *layers], layers, strict=False):
            groups += map(_alike, layer.carries, layer.next_carries)
            groups += map(_alike, below.ys, layer.xs) if below else []
        self._groups: dict[Node, list[tuple[Labels, Group]]] = defaultdict(list)
        for group in groups:
            for node, labels in group:
                self._groups[node].append((labels, group))
        self._views: dict[Node, list[Node]] = defaultdict(list)
        for node in self._nodes:
            if node.op == "layout":
                self._views[node.args[0]].append(node)

    def independent_axis(self) -> Batch | None:
        """The first dimension of the first argument if that will do, or else the first other that does."""
        edges = [node for node in self._edges if node.shape]
        # One sequence has no batch. Its units may well be independent, but are better off together.
        if not edges or len(edges[0].shape) == 2 and edges[0].shape[0] == 1:
            return None
        tried: set[tuple[Node, Place]] = set()
        for node in [*edges, *[it for it in self._nodes if it.varies]]:
            for axis, size in enumerate(node.shape, -len(node.shape)):
                if size > 1 and (node, Place(axis)) not in tried:
                    batch = Batch(size, {})
                    is_usual = not tried
                    if self._grows(batch, node, axis) and (is_usual or self._is_useful(batch)):
                        return self._extended(batch, is_strict=True)
                    tried.update(it for it in batch.places.items() if it[0].shape[it[1].axis] == size)
        return None

    def rows_like(self, node: Node, axis: int) -> Batch:
        """The dimensions that go with one of a node's, whether or not anything mixes them."""
        batch = Batch(node.shape[axis], {})
        self._spread(batch, node, Place(axis), is_strict=False)
        return self._extended(batch, is_strict=False)

    def are_independent(self, node: Node, axis: int) -> bool:
        return self._grows(Batch(node.shape[axis], {}), node, axis)

    def _extended(self, batch: Batch, is_strict: bool) -> Batch:
        """Adds the arguments and results that never meet the others, but have the batch's size."""
        for node in self._edges:
            for axis, size in enumerate(node.shape, -len(node.shape)):
                if size == batch.size and node not in batch.places:
                    larger = Batch(size, dict(batch.places))
                    if self._grows(larger, node, axis) if is_strict else self._adds_only(larger, node, axis):
                        batch = larger
        return batch

    def _adds_only(self, batch: Batch, node: Node, axis: int) -> bool:
        """Whether a dimension could be the batch without giving any node a second one."""
        alone = Batch(batch.size, {})
        self._spread(alone, node, Place(axis), is_strict=False)
        is_apart = all(batch.places.get(it, place) == place for it, place in alone.places.items())
        batch.places.update(alone.places)
        return is_apart

    def _grows(self, batch: Batch, node: Node, axis: int) -> bool:
        try:
            self._spread(batch, node, Place(axis), is_strict=True)
        except _Mixes:
            return False
        return all(self._is_per_row(Custom.of(it), batch) for it in self._nodes if it.op == "custom")

    def _is_per_row(self, custom: Custom, batch: Batch) -> bool:
        """Each row runs a shared backward pass on its own part of the cotangent, and the results add up."""
        are_batched = [it in batch.places for it in (*custom.values, *custom.inputs)]
        return all(are_batched) or not any(are_batched) and _is_linear(custom)

    def _is_useful(self, batch: Batch) -> bool:
        """It must divide some state or result, and no matrix of weights."""
        weights = [arg for it in self._nodes if it.op == "matmul" for arg in it.args if not arg.varies]
        cuts_weights = any(it in batch.places and batch.places[it].axis >= -2 for it in weights)
        return not cuts_weights and any(it in batch.places for it in self._edges)

    def _spread(self, batch: Batch, start: Node, at: Place, is_strict: bool) -> None:
        waiting = [(start, at)]
        while waiting:
            node, place = waiting.pop()
            if node in batch.places:
                if is_strict and batch.places[node] != place:
                    raise _Mixes
                continue
            batch.places[node] = place
            for neighbour in self._neighbours(node, place, batch.size):
                if neighbour is not None:
                    waiting.append(neighbour)
                elif is_strict:
                    raise _Mixes

    def _neighbours(self, node: Node, place: Place, size: int) -> Iterator[tuple[Node, Place] | None]:
        """None for each use that mixes the rows."""
        if node.op == "iota" and node.size != size:
            yield None
        for labels, group in self._groups[node]:
            if labels[place.axis] is None:
                yield None
                continue
            if labels[place.axis] == _JOINED and any(
                it.shape[place.axis] % (size * place.inner) for it, _ in group
            ):
                yield None
                continue
            for other, its_labels in group:
                for axis, label in enumerate(its_labels, -len(its_labels)):
                    if label == labels[place.axis] and other.shape[axis] > 1:
                        yield other, Place(axis, place.inner)
        for view in self._views[node]:
            try:
                yield view, _through_layout(view, place, size)
            except _Mixes:
                yield None
        if node.op == "layout" and (step := node.attributes[0].strides[place.axis]):
            found = _holding(Layout.dense(node.args[0].shape), step * place.inner, size)
            yield None if found is None else (node.args[0], found)
