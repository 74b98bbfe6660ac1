"""The calls that must be caught before they reach the dispatcher, which would not see them or see too
little."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from .. import _torch_internals as internals
from .._tape import flat
from . import objections, recurrent
from .gradients import NODE_HOOK
from .masked import Masked
from .recorder import READS_NUMBERS, SHAPE_FROM_NUMBERS, Recorder
from .windows import Windows

# These give out a tensor's numbers, or its memory.
_EXPORTS = set(
    "tolist numpy __array__ data_ptr const_data_ptr __dlpack__ untyped_storage storage apply_ map_".split()
)
_LEAVES_PYTORCH = "only torch's own operations can be compiled, and this takes a tensor's numbers elsewhere"
# In these a cast is the user's.
_CASTS = set("to half bfloat16 type type_as copy_ __setitem__ as_tensor".split())
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_HOOKS = ("register_post_accumulate_grad_hook", "grad_fn")
_BACKWARD = "it would add to `.grad` at each step; use `torch.autograd.grad`, and carry what you update"


class Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._values = recorder, recorder.values
        recorder.functions = self
        self.windows = Windows(self._values)

    def _varies(self, argument: Any) -> bool:
        with internals.without_torch_functions():
            return not self._values.has_numbers(argument)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        if name in ("__get__", "__set__"):
            return self._attribute(function.__self__.__name__, function, args)
        if Masked in types and name != "__setitem__":
            return Masked.__torch_function__(function, types, args, kwargs)
        recorder, outer = self._recorder, self._recorder.is_autocast
        recorder.is_autocast = name not in _CASTS and any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        try:
            self.windows.refresh(flat([args, kwargs]))
            result = self._call(name, function, args, kwargs)
            self.windows.write_back(flat([args, kwargs]))
            return result
        finally:
            recorder.is_autocast = outer

    def _call(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        for generator in [it for it in flat([args, kwargs]) if isinstance(it, torch.Generator)]:
            self._values.of_generator(generator)
        if function in recurrent.CELLS:
            return recurrent.CELLS[function](*args, **kwargs)
        # With a packed sequence, the parameters come later.
        if function in recurrent.LAYERS and isinstance(args[3], bool):
            return recurrent.LAYERS[function](*args, **kwargs)
        if name in _EXPORTS:
            if self._varies(args[0]):
                raise self._values.stop(name, READS_NUMBERS if name == "tolist" else _LEAVES_PYTORCH)
            self._values.is_repeatable = False
            with internals.without_dispatch_modes():
                return function(*args, **kwargs)
        if name in ("__repr__", "__format__") and isinstance(args[0], Tensor):
            return self._shown(function, args, kwargs)
        if name == "backward":
            raise self._values.stop(name, _BACKWARD)
        if name in _HOOKS:
            raise self._values.stop(name, NODE_HOOK)
        if name == "register_hook" and args[0].requires_grad:
            return self._register_hook(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            return self._indexed(function, *args)
        if name == "narrow" and any(map(self._varies, flat([args[1:], kwargs]))):
            return self.windows.narrow(*args, **kwargs)
        if function in _CONSTRUCTORS and args and isinstance(args[-1], tuple | list):
            if any(map(self._varies, flat(args[-1]))):
                return _stacked(args[-1], next(filter(self._varies, flat(args[-1]))), kwargs.get("dtype"))
        if function is F.gaussian_nll_loss and self._varies(args[2]):
            with self._recorder.denying(args[2] < 0, "`gaussian_nll_loss` needs variances of at least 0"):
                return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except RuntimeError as error:
            if (arguments := objections.without_gradient(error, function, args, kwargs)) is not None:
                return self._call(name, function, *arguments)
            if (reason := objections.reason_for(error)) is not None:
                raise self._values.stop(name, reason) from None
            raise
        if not kwargs:
            self.windows.note_arithmetic(name, args, result)
        return result

    def _attribute(self, name: str, accessor: Callable[..., Any], args: Any) -> Any:
        is_hook = name in _HOOKS or name == "_backward_hooks" and len(args) == 2
        if is_hook and internals.records_gradients() and args[0].requires_grad:
            raise self._values.stop(name, NODE_HOOK)
        if name == "data" and len(args) == 2:
            tensor, new = args
            if (tensor.shape, tensor.dtype) != (new.shape, new.dtype):
                raise self._values.stop("data", "it changes a tensor's shape or dtype; make a new tensor")
            # Its views keep the old numbers. A tensor from outside must have the new ones after the scan.
            value = self._values.of(tensor)
            target = tensor if self._values.is_from_outside(value) else tensor.clone()
            with torch.no_grad():
                target.detach().copy_(new)
            self._values.rebind(tensor, self._values.of(target))
            return None
        return accessor(*args)

    def _shown(self, function: Callable[..., str], args: Any, kwargs: dict[str, Any]) -> str:
        """Printing must neither fail nor end up on the tape."""
        if self._varies(args[0]):
            return f"<traced tensor of shape {list(args[0].shape)}>"
        with internals.without_dispatch_modes():
            return function(*args, **kwargs)

    def _register_hook(self, tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        self._recorder.trace_functions()
        self._recorder.gradients.trace_hook(tensor, hook)
        return RemovableHandle(OrderedDict())

    def _indexed(self, function: Callable[..., Any], tensor: Tensor, index: Any, *value: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if len(items) == 1 and isinstance(items[0], Tensor) and items[0].dtype == torch.bool:
            if self._varies(items[0]) and items[0].shape == tensor.shape[: items[0].dim()]:
                return self._masked(tensor, items[0], *value)
        if value and isinstance(value[0], Masked):
            raise self._unknown_length("index")
        tensor, items = self.windows.indexed(tensor, items)
        result = function(tensor, items, *value)
        self.windows.write_back([tensor])
        return result

    def _masked(self, tensor: Tensor, mask: Tensor, *value: Any) -> Masked | None:
        masked = Masked(tensor, mask, self._unknown_length)
        if not value:
            return Masked(masked.guarded(tensor).clone(), mask, self._unknown_length)
        new = masked.spread(value[0])
        new = new.to(tensor.dtype) if isinstance(new, Tensor) else tensor.new_full((), new)
        tensor.copy_(torch.where(masked.aligned_mask(), new, tensor))
        return None

    def _unknown_length(self, name: str) -> Exception:
        return self._values.stop(name, SHAPE_FROM_NUMBERS)


def _stacked(data: Any, like: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`torch.tensor` of lists that hold tensors of one number. It passes no gradient."""
    if isinstance(data, tuple | list):
        return torch.stack([_stacked(part, like, dtype) for part in data])
    if isinstance(data, Tensor):
        return data.detach().reshape(()).to(dtype or data.dtype)
    return torch.full((), data, dtype=dtype, device=like.device)
