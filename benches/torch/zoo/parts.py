"""What the loops are built from."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

# A cell, its first carry, its inputs with time first, and the leaves that need gradients.
Loop = tuple[Callable[[Any, Any], Any], Any, Any, list[Any]]


class Maker:
    """Draws on the CPU, so that every device sees the same numbers, and collects the parameters."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.params: list[Any] = []

    def randn(self, *shape: int, scale: float = 1.0) -> Any:
        return (torch.randn(*shape) * scale).to(self.device)

    def rand(self, *shape: int, lo: float = 0.0, hi: float = 1.0) -> Any:
        return (lo + (hi - lo) * torch.rand(*shape)).to(self.device)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Any:
        return torch.zeros(*shape, device=self.device, dtype=dtype)

    def param(self, tensor: torch.Tensor) -> Any:
        self.params.append(nn.Parameter(tensor.to(self.device)))
        return self.params[-1]

    def weight(self, *shape: int, gain: float = 1.0) -> Any:
        return self.param(torch.randn(*shape) * gain / math.sqrt(shape[-2]))

    def module(self, module: nn.Module) -> Any:
        self.params += module.to(self.device).parameters()
        return module


def leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_()


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, v: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(v)
        return (v > 0).float()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        (v,) = ctx.saved_tensors
        return grad / (1 + (math.pi * v) ** 2)


# A step function whose gradient is that of an arctangent.
spike: Callable[[Any], Any] = _Spike.apply
