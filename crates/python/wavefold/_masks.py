"""The dropout masks of a compiled stack, computed by PyTorch.

They are hashes of where they are used, as in `crates/dsl/src/dropout.rs`. Exported programs depend on them,
so they never change.
"""

import torch
from torch import Tensor

_LOW_BITS = (1 << 32) - 1


def dropped(hs: Tensor, probability: float, seed: Tensor, pass_number: int) -> Tensor:
    """What the layer above reads of one pass's outputs `[length, batch, width]`."""
    steps, rows, units = (torch.arange(size, dtype=torch.float32, device=hs.device) for size in hs.shape)
    key = seed
    for index in (
        seed.new_zeros(()),
        rows[:, None],
        seed.new_full((), pass_number),
        steps[:, None, None],
        units,
    ):
        key = _hash(key, index)
    return (hs / (1 - probability) if probability < 1 else hs).masked_fill(key < probability, 0)


def _hash(key: Tensor, index: Tensor) -> Tensor:
    """A number from 0 to 1, for two that are not negative."""
    return (_mix(_mix(0x9E3779B9, key), index) >> 8).float() / (1 << 24)


def _mix(state: Tensor | int, number: Tensor) -> Tensor:
    """MurmurHash3's last step. Its factors are taken as negative, so that no product overflows 64 bits."""
    bits = number.view(torch.int32).long() ^ state
    bits = (bits ^ bits >> 16) * (0x85EBCA6B - (1 << 32)) & _LOW_BITS
    bits = (bits ^ bits >> 13) * (0xC2B2AE35 - (1 << 32)) & _LOW_BITS
    return bits ^ bits >> 16
