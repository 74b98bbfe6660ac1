"""The dropout masks of a compiled stack, computed by PyTorch.

They are hashes of where they are used, as in `crates/dsl/src/dropout.rs`.
"""

import struct

import torch
from torch import Tensor


def dropped(hs: Tensor, probability: float, seed: Tensor, pass_number: int) -> Tensor:
    """What the layer above reads of one pass's outputs `[length, batch, width]`."""
    if probability >= 1:
        return hs.masked_fill(hs.new_ones((), dtype=torch.bool), 0)
    steps, rows, units = (torch.arange(size, device=hs.device) for size in hs.shape)
    key = seed
    for index in (
        seed.new_zeros(()),
        rows[:, None],
        seed.new_full((), pass_number),
        steps[:, None, None],
        units,
    ):
        key = _split_mix(key, index)
    # A hash is even over all of int64, and the compiled stack has the probability as a float32.
    (rounded,) = struct.unpack("f", struct.pack("f", probability))
    bound = min(int((rounded - 0.5) * 2**64), 2**63 - 1)
    return (hs / (1 - probability)).masked_fill(key < bound, 0)


def _split_mix(seed: Tensor, position: Tensor) -> Tensor:
    """SplitMix64. PyTorch has this arithmetic only with signs, so the factors are given as negative."""
    bits = seed + (position + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits = _folded(bits, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = _folded(bits, 27) * (0x94D049BB133111EB - 2**64)
    return _folded(bits, 31)


def _folded(bits: Tensor, shift: int) -> Tensor:
    return bits ^ (bits >> shift) & ((1 << 64 - shift) - 1)
