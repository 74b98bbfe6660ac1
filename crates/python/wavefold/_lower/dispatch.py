"""Finds the meaning of each operator: by a rule, as a view, or by a decomposition into others."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from .. import _schemas as schemas
from .. import _torch_internals as internals
from .._layout import Layout
from .._problems import Unsupported
from .._tape import flat, mapped
from . import rules as rules
from .slots import View
from .symbolic import Symbolic, any_rule, complex_rule, graph, held_as, nodes_of, rule, wrap

aten = torch.ops.aten

_UNKNOWN = "wavefold has no rule for `{}`; write it with simpler operations, or do it outside the cell"
# Two decompositions may be written in terms of each other.
_MOST_REENTRIES = 4


class Dispatch(internals.DispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()
        self._decomposing: Counter[Any] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.lift_fresh.default:
            return literal(args[0])
        args, kwargs = mapped(_symbolic, [args, kwargs or {}])
        is_complex = any(map(_is_complex, flat([args, kwargs])))
        found = any_rule.find(op) or (complex_rule if is_complex else rule).find(op)
        if schemas.out_names(op):
            return self._through_out(op, args, kwargs)
        if found is not None:
            with self:
                result = found(*args, **kwargs)
            if result is not NotImplemented:
                return self._stored(args[0], result) if schemas.is_in_place(op) else _unshared(op, result)
        if op.is_view and not internals.is_composite(op):
            return _view(op, args, kwargs)
        if schemas.is_in_place(op) and (functional := schemas.out_of_place(op)) is not None:
            with self:
                result = functional(*args, **kwargs)
            return self._stored(args[0], result)
        return _unshared(op, self._decomposed(op, args, kwargs, is_complex))

    def _decomposed(self, op: Any, args: Any, kwargs: dict[str, Any], is_complex: bool) -> Any:
        definitions = [internals.decomposition_of(op), op.decompose if internals.is_composite(op) else None]
        if self._decomposing[op] < _MOST_REENTRIES:
            self._decomposing[op] += 1
            try:
                with self:
                    for definition in filter(None, definitions):
                        if (result := definition(*args, **kwargs)) is not NotImplemented:
                            return result
            finally:
                self._decomposing[op] -= 1
        raise Unsupported(
            _UNKNOWN.format(schemas.name_of(op) + (" of complex numbers" if is_complex else ""))
        )

    def _stored(self, target: Symbolic, result: Tensor) -> Symbolic:
        with self:
            nodes = nodes_of(result.to(target.dtype).expand(target.shape))
        for slot, new in zip(target.slots, nodes, strict=True):
            slot.write(new)
        return target

    def _through_out(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        functional, names = schemas.without_out(op), schemas.out_names(op)
        if functional is None:
            raise Unsupported(_UNKNOWN.format(schemas.name_of(op)))
        with self:
            results = functional(*args, **{name: it for name, it in kwargs.items() if name not in names})
        targets = [self._stored(kwargs[name], it) for name, it in zip(names, flat(results), strict=True)]
        return targets[0] if len(targets) == 1 else tuple(targets)


def _is_complex(argument: Any) -> bool:
    dtype = argument.dtype if isinstance(argument, Tensor) else argument
    return isinstance(argument, complex) or isinstance(dtype, torch.dtype) and dtype.is_complex


def _symbolic(argument: Any) -> Any:
    return (
        literal(argument) if isinstance(argument, Tensor) and not isinstance(argument, Symbolic) else argument
    )


def literal(tensor: Tensor) -> Symbolic:
    """A few real numbers, as constants."""
    if isinstance(tensor, Symbolic):
        return tensor
    numbers, dtype = list(flat(tensor.tolist())), held_as(tensor.dtype)
    parts = [[it.real for it in numbers], [it.imag for it in numbers]] if tensor.is_complex() else [numbers]
    rows = [
        [graph().constant(it, dtype, (1,)) for it in part] or [graph().constant(0, dtype, (0,))]
        for part in parts
    ]
    return wrap(tensor.dtype, *[graph().reshape(graph().concat(row, -1), tensor.shape) for row in rows])


def _unshared(op: Any, result: Any) -> Any:
    """An operator that is no view returns new memory, even where its rule found nothing to do."""
    if op.is_view or internals.schema_of(op).is_mutable or internals.is_composite(op):
        return result
    if isinstance(result, Symbolic):
        return wrap(result.dtype, *nodes_of(result))
    return [_unshared(op, it) for it in result] if isinstance(result, list | tuple) else result


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What it makes of a contiguous tensor shows which elements it takes."""
    source = args[0]
    if any(isinstance(it, Tensor) for it in flat([args[1:], kwargs])):
        raise Unsupported(_UNKNOWN.format(schemas.name_of(op)))
    views = op(torch.empty(source.shape, dtype=source.dtype, device="meta"), *args[1:], **kwargs)

    def symbolic(view: Tensor) -> Symbolic:
        if view.dtype != source.dtype:
            raise Unsupported("it reads the bits of one dtype as another; convert with `.to(dtype)`")
        layout = Layout(tuple(view.shape), view.stride(), int(view.storage_offset()))
        return Symbolic(
            list(map(functools.partial(View, graph(), layout=layout), source.slots)), view.shape, view.dtype
        )

    return mapped(symbolic, views)
