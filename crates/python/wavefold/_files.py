"""Models from files, run on NumPy arrays."""

import os
import sys
from collections.abc import Mapping
from typing import Any, Literal, Never

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._stream import Stream


class Model:
    """A model on a device, as `load` returns it.

    Several threads may call it at once. On the CPU their calls run side by side, and on a GPU they take
    turns.
    """

    def __init__(self, runner: _native.Runner) -> None:
        if not isinstance(runner, _native.Runner):
            raise TypeError("a Model is made by wavefold.load")
        self._runner = runner

    @property
    def inputs(self) -> dict[str, tuple[int | str, ...]]:
        """The shape of each input. A dimension that may change from call to call is a name."""
        return {name: tuple(dims) for name, dims, _ in self._runner.ports()[0]}

    @property
    def outputs(self) -> dict[str, tuple[int | str, ...]]:
        """The same for each output."""
        return {name: tuple(dims) for name, dims, _ in self._runner.ports()[1]}

    def __call__(self, /, *unnamed: Never, **inputs: ArrayLike | None) -> dict[str, NDArray[Any]]:
        """Computes every output, in its own dtype. NumPy has no bfloat16, so that comes as float32.

        An input is converted to the dtype that the model takes. Give a name that is no identifier as
        `**{name: array}`.
        """
        if unnamed:
            raise TypeError(f"a model takes its inputs by name, which are: {', '.join(self.inputs)}")
        outputs = self._runner.run(_flattened(inputs))
        return {name: np.asarray(data).view(dtype).reshape(shape) for name, shape, dtype, data in outputs}

    def stream(self, carries: Mapping[str, str] | None = None, /, **inputs: ArrayLike) -> Stream:
        """Calls that hand the model's state on, for a sequence that arrives in chunks.

        `carries` maps each input that is state to the output that it takes after each call. A state dict
        needs none. `inputs` are the first values of the state, which is otherwise zeros, and any inputs that
        never change.
        """
        return Stream(self, self._runner, carries, inputs)

    def __repr__(self) -> str:
        return f"<wavefold.Model from {self.inputs} to {self.outputs} on {self._runner.device}>"


def load(
    path: str | os.PathLike[str] | bytes | bytearray | memoryview,
    *,
    device: str = "auto",
    precision: Literal["f32", "tf32", "f16", "bf16"] = "f32",
    threads: int | None = None,
    inputs_like: Mapping[str, ArrayLike] | None = None,
    module: str | None = None,
    batch_first: bool | None = None,
    nonlinearity: Literal["tanh", "relu"] | None = None,
) -> Model:
    """Opens an ONNX graph, or the state dict of an LSTM, GRU or RNN from safetensors or `torch.save`.

    `path` names the file, or is the bytes that it holds.

    `device` is "auto", "cpu", "cuda" or "cuda:N". `precision` applies to a GPU, and `threads` to the CPU,
    which otherwise uses all its cores. `inputs_like` holds one call's inputs, and settles what the file
    leaves open, such as whether a state dict takes `lengths`.

    The other three say what a state dict does not record, and none of it is guessed. `module` is the prefix
    of the recurrent module, if the file also holds other tensors. A batched input needs `batch_first`, True
    or False, and a plain RNN needs its `nonlinearity`.
    """
    if isinstance(path, memoryview):
        path = path.tobytes()
    elif not isinstance(path, bytes | bytearray):
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"load takes a path or a file's bytes, but got a {type(path).__name__}")
        # This raises the kind of OSError that Python's own functions would.
        os.stat(path)
    if threads is not None and threads < 0:
        raise ValueError(f"threads must be at least 0, but is {threads}")
    options = (str(device), precision, threads or 0), (module, batch_first, nonlinearity)
    return Model(_native.Runner(path, *options, _flattened(inputs_like or {})))


def _flattened(
    arrays: Mapping[str, ArrayLike | None],
) -> list[tuple[str, tuple[int, ...], str, NDArray[np.uint8]]]:
    flattened = []
    for name, given in arrays.items():
        if given is None:
            continue
        array = np.asarray(given)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"input `{name}` must hold real numbers, but its dtype is {array.dtype}")
        if array.itemsize > 8 or array.dtype.byteorder == ">" or sys.byteorder == "big":
            # Rust has no long double.
            array = array.astype("<f8" if array.itemsize > 8 else array.dtype.newbyteorder("<"))
        flattened.append((name, array.shape, array.dtype.str, array.ravel().view(np.uint8)))
    return flattened
