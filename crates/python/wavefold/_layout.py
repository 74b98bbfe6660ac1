"""Index maps within one tensor, as the native module's `Layout`: a reshape, transpose, slice or broadcast."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple([math.prod(shape[at + 1 :]) for at in range(len(shape))])


def padded(shape: Sequence[int], rank: int) -> Shape:
    """With leading dimensions of 1, up to this rank."""
    return (1,) * (rank - len(shape)) + tuple(shape)


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*[padded(shape, rank) for shape in shapes], strict=True)
    return tuple([0 if 0 in lengths else max(lengths) for lengths in columns])


class Layout(NamedTuple):
    """Where each element of a view lies among the row-major elements of its source."""

    shape: Shape
    strides: Shape
    start: int = 0

    @staticmethod
    def dense(shape: Sequence[int]) -> "Layout":
        return Layout(tuple(shape), dense_strides(shape))

    def permuted(self, order: Sequence[int]) -> "Layout":
        return Layout(
            tuple([self.shape[at] for at in order]), tuple([self.strides[at] for at in order]), self.start
        )

    def runs(self) -> list[tuple[int, int]]:
        """Lengths and strides, without those of length 1, and merged wherever one continues its neighbour."""
        runs: list[tuple[int, int]] = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == length * stride and length != 1:
                runs[-1] = runs[-1][0] * length, stride
            elif length != 1:
                runs.append((length, stride))
        return runs

    def takes_same(self, other: "Layout") -> bool:
        """Whether both take the same elements in the same order, whatever their shapes."""
        return self.start == other.start and self.runs() == other.runs()

    def after(self, inner: "Layout") -> "Layout | None":
        """The layout in the source of `inner`, if a stride for each dimension can say it."""
        runs = inner.runs()
        units = dense_strides([length for length, _ in runs])
        # Each run is a digit of a position. A dimension may move within one digit, so long as none overflows.
        digits = [self.start // unit % length for unit, (length, _) in zip(units, runs, strict=True)]
        start = inner.start + sum([digit * stride for digit, (_, stride) in zip(digits, runs, strict=True)])
        strides = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if length == 1 or stride == 0:
                strides.append(0)
                continue
            at = next(at for at, unit in enumerate(units) if stride % unit == 0)
            digits[at] += (length - 1) * (stride // units[at])
            if digits[at] >= runs[at][0]:
                return None
            strides.append(stride // units[at] * runs[at][1])
        return Layout(self.shape, tuple(strides), start)
