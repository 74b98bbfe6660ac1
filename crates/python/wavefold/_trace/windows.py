"""Views whose place is a step's tensor, as in `h[t]`, `h[t : t + 2]` and `h.narrow(0, t, 2)`.

PyTorch would read that place into Python. Here each such view is a copy, which is kept in step with its
source.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .values import Values


class _Affine(NamedTuple):
    """A position as `scale * base + offset`, where `base` names a tensor as it was."""

    base: tuple[int, int]
    scale: int
    offset: int


@dataclass
class _Window:
    source: Tensor
    dim: int
    index: Tensor
    part: Tensor
    has_gradient: bool
    # How often each had been changed when they last agreed.
    source_changes: int
    part_changes: int


def _is_position(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() == 0 and item.dtype not in (torch.bool, torch.uint8)


def _dimensions_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.dim() if isinstance(item, Tensor) and item.dtype == torch.bool else 1


def _dimension_of(tensor: Tensor, items: list[Any], at: int) -> int:
    if any(it is Ellipsis for it in items[:at]):
        return tensor.dim() - sum(map(_dimensions_taken, items[at:]))
    return sum(map(_dimensions_taken, items[:at]))


class Windows:
    def __init__(self, values: Values) -> None:
        self._values = values
        # By the memory of each one's part.
        self._windows: dict[int | None, _Window] = {}
        self._affine: dict[tuple[int, int], _Affine] = {}

    def indexed(self, tensor: Tensor, index: Iterable[Any]) -> tuple[Tensor, tuple[Any, ...]]:
        """A tensor and an index that mean the same, and in which no position or slice varies."""
        items = list(index)
        for at, item in enumerate(items):
            if _is_position(item) and not self._values.has_numbers(item):
                tensor, items[at] = self.narrow(tensor, _dimension_of(tensor, items, at), item, 1), 0
            elif isinstance(item, slice) and (length := self._length(item)) is not None:
                dim = _dimension_of(tensor, items, at)
                # One that starts before 0 and ends after it has another length, and fails as out of range.
                start = torch.where(item.stop < 0, item.start + tensor.shape[dim], item.start)
                tensor, items[at] = self._window(tensor, dim, start, length), slice(None)
        return tensor, tuple(items)

    def narrow(self, input: Tensor, dim: int, start: Tensor, length: int) -> Tensor:
        start = start.long()
        return self._window(input, dim, torch.where(start < 0, start + input.shape[dim], start), length)

    def note_arithmetic(self, name: str, args: Any, result: Any) -> None:
        """Follows `t + 1` and `t * 4`, so that a slice between two such positions has a known length."""
        if name in ("add", "sub", "mul") and len(args) == 2 and type(args[1]) is int and _is_position(result):
            (base, scale, offset), number = self._as_affine(args[0]), args[1]
            forms = {"add": (scale, offset + number), "sub": (scale, offset - number)}
            self._affine[self._version(result)] = _Affine(
                base, *forms.get(name, (scale * number, offset * number))
            )

    def refresh(self, arguments: Iterable[Any]) -> None:
        """Call it before tensors are used."""
        for window in self._among(arguments):
            self.refresh([window.source])
            if window.source_changes != self._changes(window.source):
                with torch.set_grad_enabled(window.has_gradient):
                    window.part.copy_(window.source.index_select(window.dim, window.index))
                self._agree(window)

    def write_back(self, arguments: Iterable[Any]) -> None:
        """Call it after tensors may have been changed."""
        for window in self._among(arguments):
            if window.part_changes != self._changes(window.part):
                window.source.index_copy_(window.dim, window.index, window.part.clone())
                self._agree(window)
                self.write_back([window.source])

    def _window(self, source: Tensor, dim: int, start: Tensor, length: int) -> Tensor:
        start = start.long().to(source.device)
        index = start.reshape(1) + (0 if length == 1 else torch.arange(length, device=source.device))
        part = source.index_select(dim, index)
        window = _Window(source, dim, index, part, internals.records_gradients(), self._changes(source), 0)
        self._windows[self._memory(part)] = window
        return part

    def _length(self, item: slice) -> int | None:
        ends = item.start, item.stop
        if item.step is not None or not all(map(_is_position, ends)) or self._values.has_numbers(item.start):
            return None
        start, stop = map(self._as_affine, ends)
        is_parallel = (start.base, start.scale) == (stop.base, stop.scale)
        return max(stop.offset - start.offset, 0) if is_parallel else None

    def _as_affine(self, position: Tensor) -> _Affine:
        return self._affine.get(self._version(position), _Affine(self._version(position), 1, 0))

    def _version(self, tensor: Tensor) -> tuple[int, int]:
        return id(tensor), self._changes(tensor)

    def _among(self, arguments: Iterable[Any]) -> list[_Window]:
        memories = [self._memory(it) for it in arguments if isinstance(it, Tensor)] if self._windows else []
        return [self._windows[it] for it in memories if it in self._windows]

    def _agree(self, window: _Window) -> None:
        window.source_changes, window.part_changes = self._changes(window.source), self._changes(window.part)

    def _memory(self, tensor: Tensor) -> int | None:
        value = self._values.find(tensor)
        return None if value is None else self._values.memory(value)

    def _changes(self, tensor: Tensor) -> int:
        return self._values.changes[self._memory(tensor)]
