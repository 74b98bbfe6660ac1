"""Fourier transforms, as products with their matrices. At the sizes of a cell that is as fast as it gets."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._problems import Unsupported
from ..symbolic import any_rule
from .factories import iota

aten = torch.ops.aten

LONGEST = 2048


def _waves(inputs: int, outputs: int, length: int, normalization: int, is_forward: bool) -> Tensor:
    """The first rows and columns of the matrix of a transform, in complex128."""
    if length > LONGEST:
        raise Unsupported(f"a transform may have at most {LONGEST} points in each dimension")
    turns = torch.fmod(iota(inputs)[:, None] * iota(outputs), length).double()
    angles = turns * (2 * math.pi / length * (-1 if is_forward else 1))
    # It is 0 for none, 1 for the root of the length, and 2 for the length.
    return torch.polar(torch.full((), length ** (-normalization / 2), dtype=torch.float64), angles)


def _times(x: Tensor, dim: int, matrix: Tensor) -> Tensor:
    return (x.movedim(dim, -1) @ matrix.to(x.dtype)).movedim(-1, dim)


@any_rule(aten._fft_c2c)
def _complex_to_complex(z: Tensor, dims: Sequence[int], normalization: int, is_forward: bool) -> Tensor:
    for dim in dims:
        length = z.shape[dim]
        z = _times(z, dim, _waves(length, length, length, normalization, is_forward))
    return z


@any_rule(aten._fft_r2c)
def _real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    length = x.shape[dims[-1]]
    waves = _waves(length, length // 2 + 1 if onesided else length, length, normalization, True)
    return _complex_to_complex(
        _times(x.to(x.dtype.to_complex()), dims[-1], waves), dims[:-1], normalization, True
    )


@any_rule(aten._fft_c2r)
def _complex_to_real(z: Tensor, dims: Sequence[int], normalization: int, length: int) -> Tensor:
    z, count = _complex_to_complex(z, dims[:-1], normalization, False), length // 2 + 1
    # Each frequency but the lowest and the highest also stands for its mirror image.
    frequencies = iota(count)[:, None]
    waves = _waves(count, length, length, normalization, False) * (
        2 - (2 * frequencies % length == 0).double()
    )
    z = z.narrow(dims[-1], 0, count)
    return _times(z.real, dims[-1], waves.real) - _times(z.imag, dims[-1], waves.imag)
