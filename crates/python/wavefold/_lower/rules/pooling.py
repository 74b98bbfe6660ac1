"""Pooling, as a reduction of windows."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..symbolic import rule
from .factories import iota

aten = torch.ops.aten


class _Sweep(NamedTuple):
    """How a window moves along one dimension."""

    size: int
    stride: int
    padding: int
    dilation: int

    @staticmethod
    def each(rank: int, size: Any, stride: Any, padding: Any, dilation: Any) -> list["_Sweep"]:
        settings = [
            [it] if isinstance(it, int) else list(it) for it in (size, stride or size, padding, dilation)
        ]
        return [_Sweep(*it) for it in zip(*[it * (rank // len(it)) for it in settings], strict=True)]

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def overhang(self, length: int, ceil_mode: bool) -> int:
        """How far the last window reaches beyond the padding. It must start before that."""
        extra = -(length + 2 * self.padding - self.span) % self.stride if ceil_mode else 0
        return extra if self.padding + extra < self.span else 0


def _windows(x: Tensor, sweeps: Sequence[_Sweep], ceil_mode: bool, padding: float, overhang: float) -> Tensor:
    """`[..., places..., elements of a window]`, with these numbers beyond the tensor."""
    lengths = x.shape[-len(sweeps) :]
    extras = [sweep.overhang(length, ceil_mode) for sweep, length in zip(sweeps, lengths, strict=True)]
    x = F.pad(x, [sweep.padding for sweep in reversed(sweeps) for _ in range(2)], value=padding)
    x = F.pad(x, [it for extra in reversed(extras) for it in (0, extra)], value=overhang)
    for sweep in sweeps:
        x = x.unfold(x.dim() - len(sweeps), sweep.span, sweep.stride)[..., :: sweep.dilation]
    return x.flatten(-len(sweeps))


def _max_pool(
    rank: int,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    sweeps, lengths = _Sweep.each(rank, size, stride, padding, dilation), x.shape[-rank:]
    least = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    values, best = _windows(x, sweeps, ceil_mode, least, least).max(-1, keepdim=True)
    positions = _windows(iota(math.prod(lengths)).view(lengths), sweeps, ceil_mode, 0, 0)
    return values.squeeze(-1), positions.expand(*best.shape[:-1], -1).gather(-1, best).squeeze(-1)


def _avg_pool(
    rank: int,
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    sweeps = _Sweep.each(rank, size, stride, padding, 1)
    counts = _windows(x.new_ones(x.shape[-rank:]), sweeps, ceil_mode, int(count_include_pad), 0).sum(-1)
    is_even = not ceil_mode and (count_include_pad or not any(it.padding for it in sweeps))
    divisor = divisor_override or (math.prod([it.size for it in sweeps]) if is_even else counts)
    sums = _windows(x, sweeps, ceil_mode, 0, 0).sum(-1)
    return torch.div(sums, divisor, rounding_mode=None if x.is_floating_point() else "trunc")


def _adaptive_parts(x: Tensor, dim: int, count: int) -> list[tuple[int, Tensor]]:
    """Each with the index at which it starts."""
    length = x.shape[dim]
    bounds = [(at * length // count, -(-(at + 1) * length // count)) for at in range(count)]
    return [(start, x.narrow(dim, start, end - start)) for start, end in bounds]


@rule(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def _adaptive_avg_pool(x: Tensor, counts: Sequence[int]) -> Tensor:
    for dim, count in zip(range(x.dim() - len(counts), x.dim()), counts, strict=True):
        if x.shape[dim] % count == 0:
            x = torch.unflatten(x, dim, (count, -1)).mean(dim + 1)
        else:
            x = torch.stack([part.mean(dim) for _, part in _adaptive_parts(x, dim, count)], dim)
    return x


@rule(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def _adaptive_max_pool(x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    lengths = x.shape[-len(counts) :]
    positions = iota(math.prod(lengths)).view(lengths).expand(x.shape)
    for dim, count in zip(range(-1, -len(counts) - 1, -1), reversed(counts), strict=True):
        best = torch.cat(
            [start + it.argmax(dim, keepdim=True) for start, it in _adaptive_parts(x, dim, count)], dim
        )
        x, positions = x.gather(dim, best), positions.gather(dim, best)
    return x, positions


for _rank in (2, 3):
    rule(getattr(aten, f"max_pool{_rank}d_with_indices"))(functools.partial(_max_pool, _rank))
    rule(getattr(aten, f"avg_pool{_rank}d"))(functools.partial(_avg_pool, _rank))
