"""Errors that PyTorch raises only because its arguments are stand-ins.

A stand-in has no memory, and it needs a gradient whether or not its tensor will.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .recorder import READS_NUMBERS

_NO_GRADIENT = "PyTorch has no gradient for it; `detach()` its argument"
# By a part of PyTorch's message.
_REASONS = {
    "its data is not allocated": READS_NUMBERS,
    "Cannot access data pointer": READS_NUMBERS,
    "cannot resize variables that require grad": _NO_GRADIENT,
    "does not support automatic differentiation for outputs": _NO_GRADIENT,
}


def reason_for(error: RuntimeError) -> str | None:
    return next((reason for part, reason in _REASONS.items() if part in str(error)), None)


def without_gradient(
    error: RuntimeError, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]] | None:
    """The arguments with one detached, if the error says that PyTorch gives that one no gradient."""
    found = re.search(r"not differentiable with respect to argument '(\w+)'", str(error))
    if found is None:
        return None
    names = _parameters(function)[: len(args)]
    given = dict(zip(names, args, strict=False)) | kwargs
    tensor = given.get(found[1])
    if len(names) < len(args) or not isinstance(tensor, Tensor) or not tensor.requires_grad:
        return None
    given[found[1]] = tensor.detach()
    return [given[name] for name in names], {name: given[name] for name in kwargs}


def _parameters(function: Callable[..., Any]) -> list[str]:
    if inspect.isfunction(function):
        return list(inspect.signature(function).parameters)
    op = getattr(getattr(torch.ops.aten, function.__name__, None), "default", None)
    return [it.name for it in internals.schema_of(op).arguments] if op else []
