"""What a cell does to real tensors happens once, where its loop would do it at every step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ._trace import Traced, unsupported
from ._trees import leaves

# With one of these off, an operation draws nothing and updates nothing.
_SWITCHES = ("train", "training", "use_input_stats", "p", "dropout_p")
_RANDOM = "every step would get the same numbers; draw them outside the cell, and pass them in xs"
_CHANGED = (
    "it changes a tensor that is from outside the cell, or was used already; use a form that is not in place"
)


class RefuseEffects(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Refuses the work for which that matters. `used` gives the tensors that the trace has taken so far."""

    def __init__(self, used: Callable[[], Iterable[Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._used = used
        self._made: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Traced in types:
            return NotImplemented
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


def _memories(tree: Any) -> set[int]:
    tensors = [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]
    return {it.untyped_storage()._cdata if it.layout == torch.strided else id(it) for it in tensors}
