"""Indices that PyTorch would read into Python: an integer tensor of one number, and a mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._tape import flat, mapped

# Those of masked elements that need no other element.
_ELEMENTWISE = set(
    "add sub rsub mul div truediv rdiv pow neg abs exp log sqrt tanh sigmoid relu sin cos square clamp clip "
    "clamp_min clamp_max maximum minimum reciprocal float double long to clone detach zeros_like ones_like "
    "full_like rand_like randn_like".split()
)


def _dimensions_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return item.dim() if isinstance(item, Tensor) and item.dtype == torch.bool else 1


def is_position(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() == 0 and item.dtype not in (torch.bool, torch.uint8)


def _selected(tensor: Tensor, items: tuple[Any, ...], at: int) -> tuple[int, Tensor, tuple[Any, ...]]:
    """The dimension that an item indexes, that index as a vector, and the items for a tensor cut to it."""
    is_after_ellipsis = any(it is Ellipsis for it in items[:at])
    taken = sum(map(_dimensions_taken, items[at:] if is_after_ellipsis else items[:at]))
    dim = tensor.dim() - taken if is_after_ellipsis else taken
    index = items[at].long().reshape(1)
    return dim, torch.where(index < 0, index + tensor.shape[dim], index), (*items[:at], 0, *items[at + 1 :])


def get(tensor: Tensor, items: tuple[Any, ...], varies: Callable[[Any], bool]) -> Tensor:
    """`tensor[items]`, where some are positions that vary."""
    for at, item in enumerate(items):
        if is_position(item) and varies(item):
            dim, index, rest = _selected(tensor, items, at)
            return get(tensor.index_select(dim, index), rest, varies)
    return tensor[items]


def put(tensor: Tensor, items: tuple[Any, ...], value: Any, varies: Callable[[Any], bool]) -> None:
    """`tensor[items] = value`, likewise."""
    for at, item in enumerate(items):
        if is_position(item) and varies(item):
            dim, index, rest = _selected(tensor, items, at)
            part = tensor.index_select(dim, index)
            put(part, rest, value, varies)
            tensor.index_copy_(dim, index, part)
            return
    tensor[items] = value


def narrow(input: Tensor, dim: int, start: Tensor, length: int) -> Tensor:
    start = torch.where(start < 0, start + input.shape[dim], start)
    return input.index_select(dim, start + torch.arange(length, device=input.device))


def range_length(item: slice, lengths: dict[tuple[int, int], int]) -> int | None:
    """That of `t:t + n` for a tensor `t`. `lengths` has each `n` by the ids of the two tensors."""
    return lengths.get((id(item.start), id(item.stop))) if item.step is None else None


class Masked:
    """`tensor[mask]`, whose length is not known. It keeps all elements, and must go back under that mask."""

    def __init__(self, whole: Tensor, mask: Tensor, refuse: Callable[[str], Exception]) -> None:
        self.whole, self.mask, self._refuse = whole, mask, refuse

    def spread(self, argument: Any) -> Any:
        """An operand for all elements. What is computed outside the mask must not reach its gradient."""
        if isinstance(argument, Masked) and argument.mask is self.mask:
            return argument.whole
        trailing = self.whole.dim() - self.mask.dim()
        if isinstance(argument, Masked) or isinstance(argument, Tensor) and argument.dim() > trailing:
            raise self._refuse("index")
        return self.guarded(argument) if isinstance(argument, Tensor) else argument

    def guarded(self, tensor: Tensor) -> Tensor:
        return torch.where(self.aligned_mask(), tensor, tensor.detach()) if tensor.requires_grad else tensor

    def aligned_mask(self) -> Tensor:
        return self.mask.reshape(*self.mask.shape, *[1] * (self.whole.dim() - self.mask.dim()))

    def apply(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> "Masked":
        stem = name.strip("_")
        if not any(it in _ELEMENTWISE for it in (stem, stem.removeprefix("r"), stem.removeprefix("i"))):
            raise self._refuse(name)
        whole = function(*mapped(self.spread, args), **mapped(self.spread, kwargs))
        return Masked(whole, self.mask, self._refuse)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Masked":
        first: Masked = next(it for it in flat([args, kwargs]) if isinstance(it, Masked))
        return first.apply(function.__name__, function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device"):
            return getattr(self.whole, name)
        if name not in _ELEMENTWISE:
            raise self._refuse("index")
        return lambda *args, **kwargs: self.apply(name, getattr(Tensor, name), (self, *args), kwargs)


def _operator(name: str) -> Callable[..., Masked]:
    return lambda self, *others: self.apply(name, getattr(Tensor, name), (self, *others), {})


for _stem in "add radd sub rsub mul rmul truediv rtruediv pow rpow neg abs".split():
    setattr(Masked, f"__{_stem}__", _operator(f"__{_stem}__"))
