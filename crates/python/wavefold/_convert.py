"""Turns `torch.nn`'s recurrent modules into wavefold's."""

import warnings
from typing import TypeVar

import torch
from torch.nn.utils import parametrize

from . import nn

_Model = TypeVar("_Model", bound=torch.nn.Module)
_OURS: dict[type, type[nn.LSTM | nn.GRU | nn.RNN]] = {
    torch.nn.LSTM: nn.LSTM,
    torch.nn.GRU: nn.GRU,
    torch.nn.RNN: nn.RNN,
}


def convert(model: _Model) -> _Model:
    """Makes each `torch.nn.LSTM`, `GRU` and `RNN` in the model one of wavefold's, and returns the model.

    Only their classes change, so parameters, hooks and all references to them stay as they are. An instance
    of a subclass is left alone, with a warning.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, but got a {type(model).__name__}")
    for name, module in model.named_modules():
        kind = parametrize.type_before_parametrizations(module)
        if kind in _OURS:
            _change_class(module, _OURS[kind])
        elif issubclass(kind, tuple(_OURS)) and not issubclass(kind, tuple(_OURS.values())):
            warnings.warn(
                f"wavefold.convert leaves {name or 'the model'} as it is, since {kind.__name__} is a "
                "subclass of PyTorch's module; derive it from wavefold.nn's instead",
                stacklevel=2,
            )
    return model


def _change_class(module: torch.nn.Module, ours: type[nn.LSTM | nn.GRU | nn.RNN]) -> None:
    if parametrize.is_parametrized(module):
        # Its parametrizations are properties of a class made for it, which its copies share.
        module.__class__ = type(type(module).__name__, (ours,), dict(vars(type(module))))
    else:
        module.__class__ = ours
    assert isinstance(module, ours)
    module._drop_cached_weights()
