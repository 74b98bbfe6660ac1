"""Every use of PyTorch's private interfaces. Each is here because no public one does its job."""

import torch


def is_transformed() -> bool:
    """Whether this runs inside a transform of `torch.func`, or where tensors may have forward tangents."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
