"""Tensors without numbers, and the shapes of what operators would make of them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch_internals as internals
from .._problems import Problem, refusal, users_line
from .._tape import flat, mapped

STALE = (
    "it uses a tensor that an earlier step or call left in an attribute, a variable or a list; "
    "return that in the carry"
)


class Geometry(NamedTuple):
    """All that an operator's result depends on, but for numbers."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        offset: Any = tensor.storage_offset()
        return Geometry(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)

    @staticmethod
    def dense(shape: tuple[int, ...], dtype: torch.dtype) -> "Geometry":
        strides = [1] * len(shape)
        for at in reversed(range(1, len(shape))):
            strides[at - 1] = strides[at] * torch.sym_max(shape[at], 1)  # type: ignore[no-untyped-call]
        return Geometry(shape, tuple(strides), 0, dtype)


class StandIn(Tensor):
    """Has a tensor's shape, dtype and device, so that PyTorch treats it as it would treat that tensor."""

    # `wavefold.nn` then leaves its work to torch's functions.
    is_wavefold_stand_in = True
    __torch_function__ = internals.NO_TORCH_FUNCTION

    def __new__(cls, layout: Geometry, device: torch.device) -> "StandIn":
        return internals.hollow_tensor(cls, layout.shape, layout.dtype, device, layout.strides, layout.offset)

    def __init__(self, layout: Geometry, device: torch.device) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: object, **__: object) -> None:  # type: ignore[override]
        raise refusal([Problem(op.overloadpacket.__name__, STALE, users_line())])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced tensor of shape {list(self.shape)}>"

    def __format__(self, specification: str) -> str:
        return repr(self)


class _Inferred(NamedTuple):
    """A tensor that an operator returns."""

    layout: Geometry


def results_of(op: Any, args: Any, kwargs: dict[str, Any], fake_mode: Any) -> Any:
    """What an operator returns, with a stand-in for each tensor. `fake_mode` is that of any symbolic
    sizes."""
    tensors = [it for it in flat([args, kwargs]) if isinstance(it, Tensor)]
    # A scalar on the CPU may meet tensors that are elsewhere.
    devices = [it.device for it in tensors if it.dim() > 0 or it.device.type != "cpu"]
    device = kwargs.get("device") or (devices[0] if devices else torch.device("cpu"))
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    described = mapped(_described, [args, kwargs])
    if fake_mode is None:
        results = _remembered_results(_Request(op, described))
    else:
        with fake_mode:
            results = _inferred(op, *described)

    def stand_in(result: Any) -> Any:
        if isinstance(result, _Inferred):
            offset: Any = tensors[0].storage_offset() if op.is_view else 0
            return StandIn(result.layout._replace(offset=result.layout.offset + offset), device)
        return type(result)(map(stand_in, result)) if type(result) in (tuple, list) else result

    return stand_in(results)


class _Described:
    """A tensor among an operator's arguments."""

    def __init__(self, tensor: Tensor) -> None:
        self.layout = Geometry.of(tensor)._replace(offset=0)

    def __repr__(self) -> str:
        return repr(self.layout)


def _described(argument: Any) -> Any:
    if isinstance(argument, torch.device):
        return torch.device("meta")
    if isinstance(argument, torch.Generator):
        return None
    return _Described(argument) if isinstance(argument, Tensor) else argument


class _Request:
    """A call, compared as text, since 1, 1.0 and True are equal but give other dtypes."""

    def __init__(self, op: Any, arguments: Any) -> None:
        self.op, self.arguments = op, arguments
        self._key = op, repr(arguments), torch.get_default_dtype()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Request) and self._key == other._key


# Many of PyTorch's rules for shapes are Python, and take a millisecond.
@functools.lru_cache(4096)
def _remembered_results(request: _Request) -> Any:
    return _inferred(request.op, *request.arguments)


def _inferred(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def on_meta(argument: Any) -> Any:
        if not isinstance(argument, _Described):
            return argument
        shape, strides, _, dtype = argument.layout
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    def described(result: Any) -> Any:
        if isinstance(result, Tensor):
            return _Inferred(Geometry.of(result))
        return type(result)(map(described, result)) if type(result) in (tuple, list) else result

    options = {"device": torch.device("meta")} if internals.takes_argument(op, "device") else {}
    return described(op(*mapped(on_meta, args), **mapped(on_meta, kwargs) | options))
