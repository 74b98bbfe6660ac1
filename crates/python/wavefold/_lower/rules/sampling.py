"""Random numbers. Each draw is a stream of its own, which is fresh for each call, step and row."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._layout import broadcast_shape
from ..._problems import Unsupported
from ..symbolic import (
    any_rule,
    broadcast,
    check,
    current,
    graph,
    held_as,
    name_of,
    node,
    rule,
    wrap,
)

aten, prims = torch.ops.aten, torch.ops.prims

# A rejection sampler makes this many tries at once. All fail less than once in 10^9 draws.
_TRIES = 16
# Below this mean, a count is found by adding up its first probabilities.
_SMALL_MEAN, _TERMS = 10, 48


def _draw(distribution: str, size: Sequence[int], dtype: torch.dtype | None) -> Tensor:
    """`uniform` is from 0 to below 1, `open` never 0, `normal` standard, and `bits` any integer."""
    context, dtype = current.get(), dtype or torch.get_default_dtype()
    if dtype.is_complex:
        parts = torch.complex(*[_draw(distribution, size, dtype.to_real()) for _ in range(2)])
        return parts * math.sqrt(0.5) if distribution == "normal" else parts
    context.draws += 1
    return wrap(
        dtype, graph().add("random", [], size, held_as(dtype), distribution, name_of(dtype), context.draws)
    )


def _exact(like: Tensor) -> torch.dtype:
    return torch.float64 if like.dtype == torch.float64 else torch.float32


def _of_size(distribution: str, size: Sequence[int], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _draw(distribution, size, dtype)


def _like(distribution: str, like: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _draw(distribution, like.shape, dtype or like.dtype)


for _stem, _distribution in (("rand", "uniform"), ("randn", "normal")):
    any_rule(getattr(aten, _stem))(functools.partial(_of_size, _distribution))
    any_rule(getattr(aten, _stem + "_like"))(functools.partial(_like, _distribution))


@any_rule(aten.uniform_, aten.uniform)
def _uniform(like: Tensor, low: float = 0, high: float = 1, **_: Any) -> Tensor:
    drawn = _like("uniform", like)
    return drawn if (low, high) == (0, 1) else drawn * (high - low) + low


@any_rule(aten.normal_, aten.normal_functional)
def _normal_like(like: Tensor, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    return _like("normal", like) * std + mean


@any_rule(aten.normal)
def _normal(
    mean: Tensor | float,
    std: Tensor | float = 1,
    size: Any = None,
    dtype: torch.dtype | None = None,
    **_: Any,
) -> Tensor:
    tensors = [it for it in (mean, std) if isinstance(it, Tensor)]
    if isinstance(std, Tensor):
        check(std >= 0, "`normal` needs a standard deviation of at least 0")
    shape = broadcast_shape([it.shape for it in tensors]) if tensors else size
    return (_draw("normal", shape, tensors[0].dtype if tensors else dtype) * std + mean).detach()


def _noise(like: Tensor) -> Tensor:
    """Exponential, and never 0."""
    return -_draw("open", like.shape, _exact(like)).log()


rule(aten.exponential_, aten.exponential)(lambda like, rate=1, **_: _noise(like) / rate)
rule(aten.log_normal_, aten.log_normal)(lambda like, mean=1, std=2, **_: _normal_like(like, mean, std).exp())
rule(aten.geometric_, aten.geometric)(
    lambda like, p, **_: (_noise(like) / -math.log1p(-p) if p < 1 else _noise(like) * 0).floor() + 1
)
rule(aten.cauchy_, aten.cauchy)(
    lambda like, median=0, sigma=1, **_: (
        median + sigma * (math.pi * (_draw("open", like.shape, _exact(like)) - 0.5)).tan()
    )
)


@rule(aten.bernoulli_, aten.bernoulli.p, aten.bernoulli.Tensor)
def _bernoulli_like(like: Tensor, p: Tensor | float = 0.5, **_: Any) -> Tensor:
    if isinstance(p, Tensor):
        check((p >= 0) & (p <= 1), "`bernoulli` needs probabilities from 0 to 1")
    return (_draw("uniform", like.shape, _exact(like)) < p).to(like.dtype)


rule(aten.bernoulli.default)(lambda p, **_: _bernoulli_like(p, p))


@rule(aten.native_dropout)
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    is_kept = _draw("uniform", x.shape, torch.float32) < 1 - p
    return x * (is_kept.to(x.dtype) * (1 / (1 - p) if p < 1 else 0)), is_kept


@rule(aten.rrelu_with_noise)
def _rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    *_: Any,
    **__: Any,
) -> Tensor:
    if not training:
        return torch.where(x > 0, x, x * ((lower + upper) / 2))
    slopes = torch.where(x > 0, 1, _uniform(x, lower, upper))
    noise.copy_(slopes)
    return x * slopes


@rule(aten.randint)
def _randint(*args: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    *bounds, size = args
    low, high = [0, *bounds][-2:]
    bits = _draw("bits", size, torch.int64) & (1 << 63) - 1
    return (bits if high - low >= 1 << 63 else torch.fmod(bits, high - low) + low).to(dtype or torch.int64)


@rule(aten.randint_like)
def _randint_like(like: Tensor, *bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if isinstance(bounds[-1], Tensor):
        return NotImplemented
    return _randint(*bounds, like.shape, dtype=dtype or like.dtype)


@rule(aten.random_)
def _random(like: Tensor, *bounds: int | None, **_: Any) -> Tensor:
    if not bounds or bounds[-1] is None:
        exact = 2 / torch.finfo(like.dtype).eps if like.is_floating_point() else None
        bounds = (
            *bounds[:-1],
            2 if like.dtype == torch.bool else int(exact or torch.iinfo(like.dtype).max) + 1,
        )
    return _randint(*bounds, like.shape, dtype=like.dtype)


@rule(aten.randperm)
def _randperm(count: int, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _draw("bits", [count], torch.int64).argsort().to(dtype or torch.int64)


@rule(aten.multinomial)
def _multinomial(weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    weights = weights.detach()
    is_valid = ((weights >= 0) & (weights < math.inf)).all(-1) & (weights > 0).any(-1)
    check(is_valid, "`multinomial` needs weights that are finite, not negative and not all 0")
    if count == 1:
        return (weights / _noise(weights)).argmax(-1, keepdim=True)
    if not replacement:
        return (weights / _noise(weights)).topk(count)[1]
    totals = weights.to(_exact(weights)).cumsum(-1)
    marks = _draw("open", [*weights.shape[:-1], count], totals.dtype) * totals[..., -1:]
    return torch.searchsorted(totals, marks)


def _first_accepted(tries: Tensor, is_accepted: Tensor) -> Tensor:
    return tries.gather(-1, is_accepted.argmax(-1, keepdim=True)).squeeze(-1)


@rule(aten._standard_gamma)
def _gamma(shape: Tensor, *_: Any, **__: Any) -> Tensor:
    """By Marsaglia and Tsang's method."""
    if node(shape).is_active:
        raise Unsupported(
            "a gamma draw has no gradient for its concentration here; use `sample`, or detach that"
        )
    alpha, size = shape.double()[..., None], [*shape.shape, _TRIES // 2]
    level = torch.where(alpha < 1, alpha + 1, alpha) - 1 / 3
    normal = _draw("normal", size, torch.float64)
    cube = (1 + normal / (9 * level).sqrt()) ** 3
    bound = normal * normal / 2 + level * (1 - cube + cube.log())
    drawn = _first_accepted(level * cube, (cube > 0) & (_draw("open", size, torch.float64).log() < bound))
    drawn = torch.where(
        shape < 1, drawn * _draw("open", shape.shape, torch.float64) ** (1 / alpha[..., 0]), drawn
    )
    return drawn.clamp(min=torch.finfo(shape.dtype).tiny).to(shape.dtype)


@rule(aten._sample_dirichlet)
def _dirichlet(concentration: Tensor, *_: Any, **__: Any) -> Tensor:
    parts, limits = _gamma(concentration.double()), torch.finfo(concentration.dtype)
    return (
        (parts / parts.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2).to(concentration.dtype)
    )


def _by_inversion(log_probabilities: Tensor) -> Tensor:
    totals = log_probabilities.exp().cumsum(-1)
    return (
        (totals < _draw("open", [*totals.shape[:-1], 1], torch.float64) * totals[..., -1:]).sum(-1).double()
    )


def _by_transformed_rejection(centre: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Hörmann's tries for a count, each with the logarithm of a uniform number over its hat's density."""
    u, v = (_draw("open", [*centre.shape[:-1], _TRIES], torch.float64) for _ in range(2))
    edge = 0.5 - (u - 0.5).abs()
    return ((2 * a / edge + b) * (u - 0.5) + centre).floor(), (v / (a / (edge * edge) + b)).log()


@rule(aten.poisson)
def _poisson(rate: Tensor, *_: Any, **__: Any) -> Tensor:
    check(rate >= 0, "`poisson` needs rates of at least 0")
    mean = rate.detach().double()[..., None]

    def log_probability(count: Tensor) -> Tensor:
        return torch.xlogy(count, mean) - mean - (count + 1).lgamma()

    b = 0.931 + 2.53 * mean.sqrt()
    tries, level = _by_transformed_rejection(mean + 0.43, -0.059 + 0.02483 * b, b)
    is_accepted = (tries >= 0) & (level + (1.1239 + 1.1328 / (b - 3.4)).log() <= log_probability(tries))
    small = _by_inversion(log_probability(torch.arange(_TERMS, dtype=torch.float64)))
    return torch.where(rate < _SMALL_MEAN, small, _first_accepted(tries, is_accepted)).to(rate.dtype)


@rule(aten.binomial)
def _binomial(count: Tensor, probability: Tensor, *_: Any, **__: Any) -> Tensor:
    n, given = (it.detach().double()[..., None].clamp(min=0) for it in broadcast(count, probability))
    p = torch.minimum(given, 1 - given).clamp(min=0)

    def log_probability(hits: Tensor) -> Tensor:
        ways = (n + 1).lgamma() - (hits + 1).lgamma() - (n - hits + 1).lgamma()
        return torch.where(hits > n, -math.inf, ways + torch.xlogy(hits, p) + (n - hits) * (-p).log1p())

    deviation = (n * p * (1 - p)).sqrt()
    b = 1.15 + 2.53 * deviation
    tries, level = _by_transformed_rejection(n * p + 0.5, -0.0873 + 0.0248 * b + 0.01 * p, b)
    peak = log_probability(((n + 1) * p).floor()) + ((2.83 + 5.1 / b) * deviation).log()
    large = _first_accepted(tries, (tries >= 0) & (level + peak <= log_probability(tries)))
    small = _by_inversion(log_probability(torch.arange(_TERMS, dtype=torch.float64)))
    hits = torch.where((n * p)[..., 0] < _SMALL_MEAN, small, large)
    return torch.where(given[..., 0] > 0.5, n[..., 0] - hits, hits).to(count.dtype)
