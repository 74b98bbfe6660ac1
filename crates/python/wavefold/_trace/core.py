"""The trace, and the stand-ins for batched tensors that a cell is called with."""

import math
import os
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

Shape = tuple[int, ...]
# A name, the positions of earlier operations, some sizes and a number.
Operation = tuple[str, tuple[int, ...], Shape, float]
_Handler = TypeVar("_Handler", bound=Callable[..., Any])

MIXES_ROWS = "it would mix the rows of the batch"
LARGEST = float(torch.finfo(torch.float32).max)
_UNKNOWN = "the manual's page on Python lists the operations that are supported"
OWN_GRADIENT = (
    "a cell cannot use no_grad, a backward hook or an autograd.Function; "
    "use detach, as in `smooth + (exact - smooth).detach()`"
)
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "split_size": "split_size_or_sections"}
_HANDLERS: dict[str, Callable[..., Any]] = {}


class Refusal(Exception):
    """Why an operation cannot be traced. Its name and line are added on the way out."""


def unsupported(name: str, reason: str, frame: FrameType | None = None) -> NotImplementedError:
    """The error for an operation, with the latest line up to `frame` that is neither PyTorch's nor ours."""
    ours = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep)
    frames = [it for it in traceback.extract_stack(frame) if not it.filename.startswith(ours)]
    place = "".join(f"\n  at {it.filename}:{it.lineno}: {it.line}" for it in frames[-1:])
    return NotImplementedError(f"wavefold.scan cannot compile `{name}`: {reason}{place}")


def promoted(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """That of arithmetic on tensors of these."""
    floats = set(dtypes) - {torch.bool}
    return floats.pop() if len(floats) == 1 else torch.float32


def _gradient_modes() -> tuple[bool, bool]:
    """An autograd.Function turns both off, and its code can only turn the first on again."""
    return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()


class Trace:
    """The operations of one cell, and the tensors that its leaves stand for."""

    def __init__(self, batch: int, device: torch.device) -> None:
        self.batch, self.device = batch, device
        self.operations: list[Operation] = []
        self.tensors: list[Tensor] = []
        self.product_dtypes: set[torch.dtype] = set()
        self.has_dropout = False
        self.gradient_modes = _gradient_modes()

    @property
    def has_gradient(self) -> bool:
        return self.gradient_modes[0]

    def emit(
        self, name: str, args: Sequence["Traced"], row: Shape, sizes: Shape = (), number: float = 0.0
    ) -> "Traced":
        dtype = promoted([arg.dtype for arg in args if not arg.is_weak])
        if name == "matmul":
            self.product_dtypes.add(dtype)
        self.operations.append((name, tuple([arg.index for arg in args]), sizes, number))
        return Traced(self, len(self.operations) - 1, row, dtype)

    def leaf(self, kind: str, row: Shape, dtype: torch.dtype) -> "Traced":
        if 0 in row:
            raise ValueError(f"wavefold.scan cannot take a tensor whose rows have shape {list(row)}")
        value = self.emit(kind, (), row, row)
        value.dtype, value.is_aliased = dtype, True
        return value

    def closed_over(self, kind: str, tensor: Tensor, row: Shape) -> "Traced":
        if not is_real(tensor) or tensor.is_complex():
            raise Refusal(
                "this argument must be a tensor of real numbers that depends on neither the carry nor x"
            )
        is_bool, is_weak = tensor.dtype == torch.bool, tensor.dim() == 0 or not tensor.is_floating_point()
        if not row and kind == "weight" and (tensor.dtype == torch.float64 or tensor.device != self.device):
            tensor = tensor.to(self.device, torch.float32)
        self.tensors.append(tensor if tensor.is_floating_point() else tensor.float())
        value = self.leaf(kind, row, torch.bool if is_bool else self.tensors[-1].dtype)
        value.is_weak = is_weak
        return value

    def batched(self, value: Any, kind: str = "row") -> "Traced":
        """A value that has one row for each of the batch."""
        if isinstance(value, Traced):
            if value.trace is not self:
                raise Refusal("it uses a value that was kept from another cell or call")
            return value
        if not isinstance(value, Tensor) or value.dim() == 0 or value.shape[0] != self.batch:
            raise Refusal(f"it needs a tensor whose first dimension is the batch of {self.batch}")
        return self.closed_over(kind, value, tuple(value.shape[1:]))

    def operand(self, value: Any, rank: int) -> "Traced":
        """A value that is broadcast against rows of this many dimensions."""
        if isinstance(value, Traced):
            if len(value.row) != rank:
                raise Refusal(MIXES_ROWS)
            return self.batched(value)
        if not isinstance(value, Tensor):
            constant = self.constant(value, ())
            constant.dtype, constant.is_weak = torch.bool if isinstance(value, bool) else torch.float32, True
            return constant
        if value.dim() <= rank:
            return self.closed_over("weight", value, tuple(value.shape))
        if value.dim() > rank + 1:
            raise Refusal(MIXES_ROWS)
        return self.operand(value[0], rank) if value.shape[0] == 1 else self.batched(value)

    def constant(self, number: float, row: Shape) -> "Traced":
        if -LARGEST <= number <= LARGEST:
            return self.emit("constant", (), row, row, float(number))
        # A program's own constants are finite.
        return self.closed_over(
            "weight", torch.full(row, number, dtype=torch.float32, device=self.device), row
        )


def is_real(value: object) -> bool:
    """Whether it is a tensor, and no stand-in."""
    return isinstance(value, Tensor) and not isinstance(value, Traced)


if TYPE_CHECKING:
    _Hollow = object
else:

    class _Hollow(Tensor):
        """A tensor without numbers. It passes `isinstance`, and cannot slip through autograd unseen."""

        def __new__(cls, trace: Trace, *_: object) -> Tensor:
            # On any other device, DLPack would lend out memory that it does not have.
            return Tensor._make_wrapper_subclass(cls, (), device="meta", requires_grad=trace.has_gradient)

        # Autograd gets past `__torch_function__` with a view, as does `torch.tensor` with a copy.
        @classmethod
        def __torch_dispatch__(cls, function: Any, *args: object, **kwargs: object) -> None:
            name = function.overloadpacket.__name__
            raise unsupported(name, OWN_GRADIENT if name == "view" else _UNKNOWN)

        # A stand-in keeps its own.
        dtype = None


class Traced(_Hollow):
    """Looks like a tensor `[batch, *row]`. `operation` gives it its other methods."""

    def __init__(self, trace: Trace, index: int, row: Shape, dtype: torch.dtype) -> None:
        if trace.has_gradient and _gradient_modes() != trace.gradient_modes:
            raise Refusal(OWN_GRADIENT)
        self.trace, self.index, self.row = trace, index, row
        # What PyTorch would hold it in. It is computed in float32 all the same.
        self.dtype = dtype
        # Whether it takes no part in the dtype of a result, as a number does.
        self.is_weak = False
        # Whether PyTorch would share its memory with another tensor.
        self.is_aliased = False

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.trace.batch, *self.row))

    @property
    def ndim(self) -> int:
        return len(self.row) + 1

    @property
    def is_bool(self) -> bool:
        return self.dtype == torch.bool

    @property
    def device(self) -> torch.device:
        return self.trace.device

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def requires_grad(self) -> bool:
        return self.trace.has_gradient and not self.is_bool

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.trace.batch

    def __repr__(self) -> str:
        return f"<traced tensor of shape {list(self.shape)}>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = (
            function.__self__.__name__ if function.__name__ in ("__get__", "__set__") else function.__name__
        )
        # The method takes its condition second.
        if name == "where" and function is torch.where:
            name = "_where"
        if name not in _HANDLERS:
            raise unsupported(name, _UNKNOWN)
        return _HANDLERS[name](*args, **(kwargs or {}))

    def apply(self, name: str, row: Shape, sizes: Shape = (), number: float = 0.0) -> "Traced":
        """The result of an operation on this alone."""
        if not math.isfinite(number):
            raise Refusal(f"its setting must be finite, but is {number}")
        return self.trace.emit(name, (self,), row, sizes, number)

    def axis(self, dim: int | None, added: int = 0) -> int:
        """The position within a row of one of the tensor's dimensions, once it has `added` more."""
        rank = self.ndim + added
        if isinstance(dim, bool):
            raise TypeError("a dimension must be an int")
        if dim is not None and not -rank <= dim < rank:
            raise IndexError(f"dimension {dim} is out of range for a tensor with {rank}")
        if dim is None or dim % rank == 0:
            raise Refusal(MIXES_ROWS)
        return dim % rank - 1


def trace_of(values: Sequence[Any]) -> Traced:
    """The first of the values that is traced."""
    for value in values:
        if isinstance(value, Traced):
            return value
    raise Refusal("a traced tensor cannot be that argument")


def overwritten(target: Any, result: Traced, is_in_place: bool = True) -> Traced:
    """The result of an operation that may work in place."""
    if not is_in_place:
        return result
    if not isinstance(target, Traced) or target.is_aliased:
        raise Refusal("it changes an argument, a view or an outer tensor; use the form that is not in place")
    if target.row != result.row:
        raise RuntimeError(
            f"a result of shape {list(result.shape)} cannot replace one of {list(target.shape)}"
        )
    target.index = result.index
    return target


def operation(*names: str) -> Callable[[_Handler], _Handler]:
    """Makes a function the meaning of these torch functions and tensor methods."""

    def register(handler: _Handler) -> _Handler:
        for name in names:
            _HANDLERS[name] = _guarded(name.strip("_") if name == "_where" else name, handler)
            setattr(Traced, name, _HANDLERS[name])
        return handler

    return register


def _guarded(name: str, handler: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return handler(*args, **{_SYNONYMS.get(key, key): value for key, value in kwargs.items()})
        except Refusal as refusal:
            raise unsupported(name, str(refusal)) from None
        except TypeError as error:
            raise unsupported(name, "it is not supported with these arguments") from error

    return guarded


@operation("__bool__", "__float__", "__int__", "item", "tolist", "numpy")
def _read(input: Traced) -> None:
    raise Refusal("a traced tensor has no values yet; choose with torch.where")


operation("numel", "nelement")(lambda input: input.trace.batch * math.prod(input.row))
operation("is_floating_point")(lambda input: not input.is_bool)


@operation("__iter__")
def _iterate(input: Traced) -> None:
    raise Refusal(MIXES_ROWS)


@operation("__setitem__", "__floordiv__", "__rfloordiv__", "__mod__", "__rmod__")
def _refuse(*args: object) -> None:
    raise Refusal(_UNKNOWN)
