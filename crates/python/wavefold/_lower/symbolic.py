"""Tensors that hold nodes of a graph, and the means by which rules make and read them."""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._dtypes import DTYPE_NAMES
from .._graph import Graph, Node, computed_as
from .._layout import broadcast_shape
from .._problems import Unsupported
from .slots import Own, Slot

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


@dataclass
class Context:
    """What the rules of one lowering share."""

    graph: Graph = field(default_factory=lambda: Graph(has_batch=True))
    checks: list[Node] = field(default_factory=list)
    # How many of each the rules have made.
    draws: int = 0
    products: int = 0


current: contextvars.ContextVar[Context] = contextvars.ContextVar("lowering")


def graph() -> Graph:
    return current.get().graph


class Symbolic(Tensor):
    """It claims to be contiguous and on the CPU, so that decompositions take their plainest path."""

    __torch_function__ = internals.NO_TORCH_FUNCTION
    # One, or the real and the imaginary part.
    slots: tuple[Slot, ...]

    def __new__(cls, slots: Sequence[Slot], shape: Sequence[int], dtype: torch.dtype) -> "Symbolic":
        return internals.hollow_tensor(cls, shape, dtype, "cpu")

    def __init__(self, slots: Sequence[Slot], shape: Sequence[int], dtype: torch.dtype) -> None:
        self.slots = tuple(slots)

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: object, **__: object) -> None:  # type: ignore[override]
        raise Unsupported(f"PyTorch's definition of `{op}` needs real numbers")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Symbolic({[slot.read() for slot in self.slots]})"


def name_of(dtype: torch.dtype) -> str:
    """That of its numbers, or of their two parts."""
    if dtype.to_real() not in DTYPE_NAMES:
        raise Unsupported(f"there is no {dtype} here; compute in a wider dtype")
    return DTYPE_NAMES[dtype.to_real()]


def held_as(dtype: torch.dtype) -> str:
    return computed_as(name_of(dtype))


def wrap(dtype: torch.dtype, *nodes: Node) -> Symbolic:
    return Symbolic([Own(it) for it in nodes], nodes[0].shape, dtype)


def nodes_of(tensor: Any) -> list[Node]:
    return [slot.read() for slot in tensor.slots]


def node(operand: Any, dtype: torch.dtype | None = None) -> Node:
    """That of a real tensor or of a number, converted to a dtype. No half is rounded."""
    if not isinstance(operand, Tensor):
        assert dtype is not None
        return graph().constant(_as_dtype(operand, dtype), held_as(dtype))
    if operand.is_complex():
        raise Unsupported("it has no rule for complex numbers; work on `.real` and `.imag`")
    (found,) = nodes_of(operand)
    return found if dtype is None else graph().cast(found, held_as(dtype))


def _as_dtype(number: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.bool or dtype.is_floating_point:
        return bool(number) if dtype == torch.bool else number
    limits = torch.iinfo(dtype)
    return (int(number) - limits.min) % (1 << limits.bits) + limits.min


def common_dtype(*operands: Any) -> torch.dtype:
    """PyTorch's promotion: a tensor of no dimensions, and then a number, count only if of a higher kind."""
    dtype = None
    for rank in (2, 1, 0):
        dtypes = [_dtype_of(it) for it in operands if _rank_of(it) == rank]
        for other in dtypes[1:]:
            dtypes[0] = torch.promote_types(dtypes[0], other)
        if dtypes and (dtype is None or _kind(dtypes[0]) > _kind(dtype)):
            dtype = dtype.to_complex() if dtype is not None and dtype.is_floating_point else dtypes[0]
    assert dtype is not None
    return dtype


def _rank_of(operand: Any) -> int:
    return 1 + (operand.dim() > 0) if isinstance(operand, Tensor) else 0


def _dtype_of(operand: Any) -> torch.dtype:
    if isinstance(operand, Tensor):
        return operand.dtype
    if isinstance(operand, int):
        return torch.bool if isinstance(operand, bool) else torch.int64
    return (
        torch.get_default_dtype().to_complex() if isinstance(operand, complex) else torch.get_default_dtype()
    )


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if _kind(dtype) > 1 else torch.get_default_dtype()


def elementwise(op: str, *operands: Any, dtype: torch.dtype | None = None) -> Symbolic:
    """An operation of the graph, on operands that are brought to `dtype` or else to their common one."""
    dtype = dtype or common_dtype(*operands)
    result = torch.bool if op in ("less", "equal") else dtype
    return wrap(result, graph().elementwise(op, [node(it, dtype) for it in operands], held_as(result)))


def along(
    op: str,
    tensor: Tensor,
    dims: Sequence[int],
    *settings: Any,
    length: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """An operation of the graph along some dimensions, which then have this length."""
    if tensor.dim() == 0:
        return along(op, tensor.view(1), [0], *settings, length=length, dtype=dtype).view(())
    axes, dtype = tuple(sorted({dim % tensor.dim() - tensor.dim() for dim in dims})), dtype or tensor.dtype
    shape = [
        length if length is not None and at in axes else tensor.shape[at] for at in range(-tensor.dim(), 0)
    ]
    return wrap(dtype, graph().add(op, [node(tensor)], shape, held_as(dtype), axes, *settings))


def at_least_1d(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() else tensor.view(1)


def broadcast(*tensors: Tensor) -> list[Tensor]:
    shape = broadcast_shape([it.shape for it in tensors])
    return [it.expand(shape) for it in tensors]


def straight(source: Tensor, value: Tensor) -> Tensor:
    """`value`, with the gradient of `source`. The forward pass computes only the first."""
    sources = nodes_of(source.to(value.dtype).expand(value.shape))
    return wrap(value.dtype, *map(graph().straight, sources, nodes_of(value)))


def placed(message: str) -> str:
    line = graph().line
    return f"{message}\n  at {line}" if line else message


def check(condition: Tensor, message: str) -> None:
    """Makes the call fail unless each element is true."""
    holds = node(condition, torch.bool)
    if holds.size > 0 and holds.number != 1 and not holds.is_backward:
        current.get().checks.append(graph().elementwise("check", [holds], "bool", placed(message)))


class Rules(dict[Any, Callable[..., Any]]):
    """By operator, or by one overload of it. A rule may return NotImplemented, to leave a case to PyTorch."""

    def __call__(self, *ops: Any) -> Callable[[_Rule], _Rule]:
        def register(rule: _Rule) -> _Rule:
            self.update(dict.fromkeys(ops, rule))
            return rule

        return register

    def find(self, op: Any) -> Callable[..., Any] | None:
        return self.get(op) or self.get(op.overloadpacket)


rule = Rules()
# For calls with complex tensors or numbers.
complex_rule = Rules()
# For both.
any_rule = Rules()
