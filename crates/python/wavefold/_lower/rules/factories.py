"""New tensors: constants, counting, copies and conversions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..symbolic import any_rule, common_dtype, floating, graph, held_as, node, nodes_of, wrap

aten, prims = torch.ops.aten, torch.ops.prims


@any_rule(aten.full)
def full(size: Sequence[int], number: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    dtype = dtype or common_dtype(number)
    parts = [number.real, number.imag] if dtype.is_complex else [number]
    return wrap(
        dtype, *[graph().constant(node(it, dtype.to_real()).number, held_as(dtype), size) for it in parts]
    )


@any_rule(aten.full_like)
def _full_like(like: Tensor, number: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return full(like.shape, number, dtype or like.dtype)


@any_rule(aten.new_full)
def _new_full(
    like: Tensor, size: Sequence[int], number: Any, dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    return full(size, number, dtype or like.dtype)


def _filled(number: int, size: Sequence[int], *_: Any, dtype: torch.dtype | None = None, **__: Any) -> Tensor:
    return full(size, number, dtype or torch.get_default_dtype())


def _new_filled(number: int, like: Tensor, size: Sequence[int], *_: Any, **options: Any) -> Tensor:
    return _new_full(like, size, number, **options)


for _stem, _number in (("zeros", 0), ("ones", 1), ("empty", 0)):
    any_rule(getattr(aten, _stem))(functools.partial(_filled, _number))
    any_rule(getattr(aten, "new_" + _stem))(functools.partial(_new_filled, _number))
    any_rule(getattr(aten, _stem + "_like"))(functools.partial(_full_like, number=_number))
any_rule(aten.empty_strided, aten.empty_permuted, aten._efficientzerotensor)(functools.partial(_filled, 0))
any_rule(aten.new_empty_strided)(functools.partial(_new_filled, 0))
any_rule(aten.zero)(functools.partial(_full_like, number=0))
any_rule(aten.scalar_tensor)(lambda number, **options: _filled(number, (), **options))
any_rule(aten.clone, aten.lift_fresh_copy, aten.alias_copy)(lambda x, **_: x)
any_rule(aten.copy)(lambda target, source, *_: _converted_like(source, target))
any_rule(aten.fill)(lambda target, value: _converted_like(value, target))


def _converted_like(source: Any, target: Tensor) -> Tensor:
    if not isinstance(source, Tensor):
        return _full_like(target, source)
    return _to_copy(source, target.dtype).expand(target.shape)


@any_rule(aten._to_copy, prims.convert_element_type)
def _to_copy(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    dtype, parts = dtype or x.dtype, nodes_of(x)
    if x.is_complex() and dtype == torch.bool:
        return (x.real != 0) | (x.imag != 0)
    parts = [*parts, graph().constant(0, parts[0].dtype, x.shape)][: 2 if dtype.is_complex else 1]
    return wrap(dtype, *[graph().cast(part, held_as(dtype)) for part in parts])


def iota(length: int) -> Tensor:
    return wrap(
        torch.int64,
        graph().add("iota", [], (length,), "i64") if length > 1 else graph().constant(0, "i64", (length,)),
    )


@any_rule(aten.arange)
def _arange(*bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    start, end, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    own = common_dtype(start, end, step)
    counts = iota(max(math.ceil((end - start) / step), 0))
    counts = counts.double() if own.is_floating_point else counts
    counts = counts if step == 1 else counts * step
    return (counts if start == 0 else counts + start).to(
        dtype or (floating(own) if own.is_floating_point else torch.int64)
    )


@any_rule(prims.iota)
def _prims_iota(length: int, start: int, step: int, dtype: torch.dtype, **_: Any) -> Tensor:
    return _arange(start, start + length * step, step, dtype=dtype)
