"""What a cell does to real tensors happens once, where its loop would do it at every step."""

import inspect
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ._trace import Traced, unsupported
from ._trace.core import OWN_GRADIENT, is_real
from ._trees import leaves

# With one of these off, an operation draws nothing and updates nothing.
_SWITCHES = ("train", "training", "use_input_stats", "p", "dropout_p")
_RANDOM = "every step would get the same numbers; draw them outside the cell, and pass them in xs"
_CHANGED = (
    "it changes a tensor that is from outside the cell, or was used already; use a form that is not in place"
)
_ONCE = (
    "an autograd.Function or a backward hook in a cell would run once, on the sum of all steps' gradients; "
    "apply it to the weight outside the cell, and close over the result"
)
_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__
# Through these a cell could hook into the backward pass.
_HOOKS = ("register_hook", "register_post_accumulate_grad_hook", "_backward_hooks", "grad_fn")


class RefuseHooks(TorchFunctionMode):
    """Refuses a hook on a real tensor, or on its node in the graph."""

    def __init__(self) -> None:
        super().__init__()
        self._has_gradient = torch.is_grad_enabled()

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = function.__name__ in ("__get__", "__set__")
        name = function.__self__.__name__ if is_attribute else function.__name__
        if name in _HOOKS and self._has_gradient and is_real(args[0]) and args[0].requires_grad:
            raise unsupported(name, _ONCE)
        return function(*args, **(kwargs or {}))


class RefuseEffects(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Refuses the work for which that matters. `used` gives the tensors that the trace has taken so far."""

    def __init__(self, used: Callable[[], Iterable[Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._used = used
        self._made: set[int] = set()
        self._has_gradient = torch.is_grad_enabled()
        # The scan itself may be called within some.
        self._outer_functions = len(_running_functions())

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Traced in types:
            return NotImplemented
        if self._has_gradient:
            self._refuse_functions()
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        arguments = function._schema.arguments
        given = {
            it.name: args[at] if at < len(args) else kwargs.get(it.name, it.default_value)
            for at, it in enumerate(arguments)
        }
        is_idle = any(isinstance(it, int | float) and it == 0 for it in map(given.get, _SWITCHES))
        if torch.Tag.nondeterministic_seeded in function.tags and not is_idle:
            raise unsupported(name, _RANDOM)
        # A batch normalisation does not declare that it updates its statistics.
        changed = [
            given[it.name]
            for it in arguments
            if it.is_write or (it.name.startswith("running_") and not is_idle)
        ]
        if changed and not _memories(changed) <= self._made - _memories(list(self._used())):
            raise unsupported(name, _CHANGED)
        result = function(*args, **kwargs)
        # That is how `torch.tensor` shows what it has made.
        self._made |= _memories(result) - (set() if name == "lift_fresh" else _memories(args))
        return result

    def _refuse_functions(self) -> None:
        """No mode is told of an autograd.Function, but even one that returns its argument makes a view."""
        for frame in _running_functions()[self._outer_functions :]:
            tensors = [it for it in frame.f_locals["args"] if isinstance(it, Tensor)]
            if any(is_real(it) and it.requires_grad for it in tensors):
                reason = _ONCE if all(map(is_real, tensors)) else OWN_GRADIENT
                raise unsupported(frame.f_locals["cls"].__name__, reason, frame)


def _running_functions() -> list[FrameType]:
    """The calls of `autograd.Function.apply` that have not returned, outermost first."""
    frames, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code is _APPLY:
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _memories(tree: Any) -> set[int]:
    tensors = [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]
    return {it.untyped_storage()._cdata if it.layout == torch.strided else id(it) for it in tensors}
