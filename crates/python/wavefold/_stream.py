"""A sequence that arrives in chunks, with the model's state carried between them."""

import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Arrays = dict[str, NDArray[Any]]


class Ports(NamedTuple):
    """The shapes of what a model takes and returns."""

    inputs: Mapping[str, tuple[int | str, ...]]
    outputs: Mapping[str, tuple[int | str, ...]]
    # The inputs that are zeros when a call leaves them out.
    optional: Collection[str]


class Stream:
    """The state of one sequence, or of one batch of them, as `Model.stream` returns it.

    A model can have any number of streams. The calls of one take turns.
    """

    def __init__(
        self,
        model: Callable[..., Arrays],
        ports: Ports,
        carries: Mapping[str, str] | None,
        inputs: Mapping[str, ArrayLike],
    ) -> None:
        # A state dict's module takes `h_0` and returns `h_n`, and so on.
        states = {name: name[:-1] + "n" for name in ports.optional if name.endswith("_0")}
        carries = states if carries is None and states else carries
        if not isinstance(carries, Mapping):
            raise TypeError("`carries` must be a dict from inputs to outputs, such as {'h': 'next_h'}")
        _check_names("input", [*carries, *inputs], ports.inputs)
        _check_names("output", carries.values(), ports.outputs)
        for name, output in carries.items():
            _check_shapes(name, output, ports)
        if forgotten := [name for name in states if name not in carries and name not in inputs]:
            raise ValueError(
                f"the state `{forgotten[0]}` is not carried, so each chunk would start it afresh"
            )
        self._turn = threading.Lock()
        self._model, self._ports, self._carries = model, ports, dict(carries)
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
                if name not in given and name not in self._ports.optional:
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
            sizes.update(zip(self._ports.inputs.get(other, ()), np.shape(array), strict=False))
        dims = self._ports.inputs[name]
        if unknown := [dim for dim in dims if isinstance(dim, str) and dim not in sizes]:
            raise ValueError(
                f"no other input gives the size `{unknown[0]}` of the state `{name}`; "
                f"give its first value to `stream`"
            )
        return np.zeros([sizes[dim] if isinstance(dim, str) else dim for dim in dims], np.uint8)


def _check_names(role: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"there is no {role} `{name}` among [{', '.join(f'`{it}`' for it in known)}]")


def _check_shapes(name: str, output: str, ports: Ports) -> None:
    """Sizes that are still open are checked by the next call."""
    wanted, given = ports.inputs[name], ports.outputs[output]
    fixed = [(a, b) for a, b in zip(wanted, given, strict=False) if isinstance(a, int) and isinstance(b, int)]
    if len(wanted) != len(given) or any(a != b for a, b in fixed):
        raise ValueError(
            f"output `{output}` of shape {list(given)} cannot be carried to input `{name}` of shape "
            f"{list(wanted)}"
        )


def _flushed(array: NDArray[Any]) -> NDArray[Any]:
    """A copy without subnormal numbers, among which a fading state would stay and slow every step."""
    copy = array.copy()
    if copy.dtype in (np.float32, np.float64):
        copy[np.abs(copy) < np.finfo(copy.dtype).tiny] = 0
    return copy
