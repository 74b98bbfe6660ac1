"""Moves tensors between the user's shapes and the program's, in which the batch comes first."""

from typing import Any, NamedTuple

from torch import Tensor

from .._graph import Node
from .._layout import Shape
from .batch import Batch
from .rows import row_shape


class Placement(NamedTuple):
    """Of one step of a tensor. It holds no batch size, so it serves any."""

    # The user's shape, in which a dimension that holds the batch is divided by it.
    shape: Shape
    # That dimension, counted from the end. None if all rows share the tensor.
    axis: int | None
    # The number of elements between one row and the next, where they follow each other.
    stride: int
    # That of one row in the program.
    row: Shape

    @staticmethod
    def of(node: Node, batch: Batch) -> "Placement":
        shape, place = list(node.shape), batch.places.get(node)
        if place is None:
            return Placement(node.shape, None, node.size, row_shape(node, batch))
        shape[place.axis] //= batch.size
        return Placement(tuple(shape), place.axis, place.stride(node), row_shape(node, batch))

    @property
    def is_plain(self) -> bool:
        """Whether the user's shape is the program's already."""
        return self.axis == -len(self.shape) and self.shape == (1, *self.row)

    def _outer(self) -> int:
        size = 1
        for length in self.row:
            size *= length
        return size // self.stride

    def to_rows(self, tensor: Tensor, leading: tuple[Any, ...], rows: Any) -> Tensor:
        """`[*leading, rows, *row]`."""
        if self.axis is None:
            return tensor.reshape(*leading, 1, *self.row).expand(*leading, rows, *self.row)
        if self._outer() > 1:
            tensor = tensor.reshape(*leading, self._outer(), rows, self.stride).transpose(-3, -2)
        return tensor.reshape(*leading, rows, *self.row)

    def from_rows(self, tensor: Tensor, leading: tuple[Any, ...], rows: Any) -> Tensor:
        """Undoes `to_rows`. Each row has computed what they share, so the first is taken."""
        if self.axis is None:
            return tensor.select(len(leading), 0).reshape((*leading, *self.shape))
        if self._outer() > 1:
            tensor = tensor.reshape(*leading, rows, self._outer(), self.stride).transpose(-3, -2)
        return tensor.reshape(*leading, *self.full_shape(rows))

    def full_shape(self, rows: Any) -> tuple[Any, ...]:
        lengths = enumerate(self.shape, -len(self.shape))
        return tuple([length * rows if axis == self.axis else length for axis, length in lengths])
