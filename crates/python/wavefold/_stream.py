"""A sequence that arrives in chunks, with the model's state carried between them."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native

Arrays = dict[str, NDArray[Any]]


class Stream:
    """The state of one sequence, or of one batch of them, as `Model.stream` returns it.

    A model can have any number of streams. The calls of one take turns.
    """

    def __init__(
        self,
        model: Callable[..., Arrays],
        runner: _native.Runner,
        carries: Mapping[str, str] | None,
        inputs: Mapping[str, ArrayLike],
    ) -> None:
        ports = runner.ports()[0]
        self._shapes = {name: dims for name, dims, _ in ports}
        # These are zeros when a call leaves them out.
        self._optional = [name for name, _, is_optional in ports if is_optional]
        # A state dict's module takes `h_0` and returns `h_n`, and so on.
        states = {name: name[:-1] + "n" for name in self._optional if name.endswith("_0")}
        carries = states if carries is None and states else carries
        if not isinstance(carries, Mapping):
            raise TypeError("`carries` must be a dict from inputs to outputs, such as {'h': 'next_h'}")
        runner.check_stream([*inputs], [*carries.items()])
        if forgotten := [name for name in states if name not in carries and name not in inputs]:
            raise ValueError(
                f"the state `{forgotten[0]}` is not carried, so each chunk would start it afresh"
            )
        self._turn = threading.Lock()
        self._model, self._carries = model, dict(carries)
        self._first = {name: np.array(given) for name, given in inputs.items()}
        self._kept = self._first

    def __call__(self, /, **inputs: ArrayLike) -> Arrays:
        """Computes every output for the next chunk, which may have any length, and keeps the new state.

        An input that is given here replaces the stream's own for this call. If the call fails, the state
        stays as it was.
        """
        with self._turn:
            given = {**self._kept, **inputs}
            for name in self._carries:
                if name not in given and name not in self._optional:
                    given[name] = self._zeros(name, given)
            outputs = self._model(**given)
            self._kept = self._first | {name: _flushed(outputs[it]) for name, it in self._carries.items()}
        return outputs

    @property
    def state(self) -> Arrays:
        """A copy of the carried inputs. `model.stream(carries, **state)` continues from it."""
        return {name: array.copy() for name, array in self._kept.items() if name in self._carries}

    def reset(self) -> None:
        """Starts a new sequence, from the state that the stream was made with."""
        with self._turn:
            self._kept = self._first

    def _zeros(self, name: str, given: Mapping[str, ArrayLike]) -> NDArray[np.uint8]:
        """The other inputs give the sizes that the model leaves open."""
        sizes: dict[int | str, int] = {}
        for other, array in given.items():
            sizes.update(zip(self._shapes.get(other, ()), np.shape(array), strict=False))
        dims = self._shapes[name]
        if unknown := [dim for dim in dims if isinstance(dim, str) and dim not in sizes]:
            raise ValueError(
                f"no other input gives the size `{unknown[0]}` of the state `{name}`; "
                f"give its first value to `stream`"
            )
        return np.zeros([sizes[dim] if isinstance(dim, str) else dim for dim in dims], np.uint8)


def _flushed(array: NDArray[Any]) -> NDArray[Any]:
    """A copy without subnormal numbers, among which a fading state would stay and slow every step."""
    copy = array.copy()
    if copy.dtype in (np.float32, np.float64):
        copy[np.abs(copy) < np.finfo(copy.dtype).tiny] = 0
    return copy
