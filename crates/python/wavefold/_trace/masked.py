"""Indexing by a mask that differs from step to step, as in `h[mask] = h[mask] * 2`."""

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
