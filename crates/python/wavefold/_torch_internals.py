"""Every use of PyTorch's private interfaces. Each is here because no public one does its job."""

import functools
from typing import Any

import torch
from torch import Tensor

from ._imports import when_imported


def is_transformed() -> bool:
    """Whether this runs inside a transform of `torch.func`, or where tensors may have forward tangents."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_batched_gradient(gradient: Tensor) -> bool:
    """Whether it is many at once, as under `is_grads_batched` or `jacobian(vectorize=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient)


class UncachedRNN(torch.nn.RNNBase):
    """An `RNNBase` without the list of weights that it keeps for cuDNN.

    That list goes stale, holds computed weights that cannot be copied, and upsets tracing.
    """

    __setattr__ = torch.nn.Module.__setattr__  # type: ignore[assignment]
    __getstate__ = torch.nn.Module.__getstate__

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call]

    @property
    def _flat_weights(self) -> list[Any]:
        return [getattr(self, name, None) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Any]) -> None:
        pass

    def _init_flat_weights(self) -> None:
        pass

    def _update_flat_weights(self) -> None:
        pass

    def _drop_cached_weights(self) -> None:
        """For a module that was made as one of `torch.nn`'s."""
        vars(self).pop("_flat_weights", None)
        self._flat_weight_refs = []

    def _name_weights(self, names_by_pass: list[list[str]]) -> None:
        self._all_weights = names_by_pass
        self._flat_weights_names = [name for names in names_by_pass for name in names]

    def _weights(self) -> list[Any]:
        # A weight that is pruned or parametrised is an attribute, which is slower to find.
        own = self._parameters
        return [own[name] if name in own else getattr(self, name) for name in self._flat_weights_names]


def let_dynamo_trace(kind: type[torch.nn.Module]) -> None:
    """Exempts this class and its subclasses, and no others, from Dynamo's refusal of recurrent modules."""

    def exempt(builder: Any) -> None:
        wrap_module = builder.VariableBuilder.wrap_module

        @functools.wraps(wrap_module)
        def wrap_exempted_module(self: Any, value: torch.nn.Module) -> Any:
            if not isinstance(value, kind):
                return wrap_module(self, value)
            with builder.config.patch(allow_rnn=True):
                return wrap_module(self, value)

        builder.VariableBuilder.wrap_module = wrap_exempted_module

    # Importing Dynamo takes seconds, which those who never compile should not pay.
    when_imported("torch._dynamo.variables.builder", exempt)
