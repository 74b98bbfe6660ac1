"""Compiled programs, called on PyTorch's tensors. A program takes its weights anew with each call."""

import json
import math
import os
import pathlib
import weakref
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends import cudnn

from . import _native
from ._dtypes import DTYPE_NAMES, HALVES
from ._torch_internals import allows_tf32, current_stream_handle, is_cudnn_enabled, openmp_parallel

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

# All that are on GPUs, each with its device and program. A program may die at any time, as while its kernels
# run or a graph is captured, so they are unloaded only when the next is loaded.
_on_gpus: dict[_native.Hosted, tuple[torch.device, "weakref.ref[Program]"]] = {}

# One for each input, or for each output.
Flags = tuple[bool, ...]
# The kinds of a program's products, as PyTorch's flags for tf32 name them: "rnn", "conv" and "matmul".
Products = tuple[str, ...]


class Saved(NamedTuple):
    """What a forward pass leaves for its backward pass. Only the kernels that wrote it can read it."""

    memory: Tensor
    host: _native.Hosted


class Reach(NamedTuple):
    """Where gradients flow, between some inputs that want them and some outputs that may have them."""

    inputs: Flags
    outputs: Flags


class Program:
    def __init__(self, native: _native.Program, products: Products) -> None:
        self._native = native
        self._products = products
        self._input_dims, self._output_dims = native.dims()
        self.weights = [at for at, is_weight in enumerate(native.are_weights()) if is_weight]
        self._own_dtypes = [name if name is None else _DTYPES[name] for name in native.output_dtypes()]
        self._hosts: dict[tuple[object, ...], _native.Hosted] = {}
        self._saved: dict[tuple[str, bool], list[tuple[int, list[str]]]] = {}
        # The rest are by the inputs that want gradients, and the outputs that have them.
        self._reaches: dict[tuple[Flags, Flags | None], Reach] = {}
        self._zeros_serve: dict[tuple[Flags, Flags], bool] = {}
        self._splits: dict[Flags, Program | None] = {}
        self._gradients: dict[Reach, Program] = {}

    def output_dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        """`dtype` is that of the outputs without their own."""
        return [own or dtype for own in self._own_dtypes]

    def output_shapes(self, first: Tensor) -> list[list[int]]:
        sizes = self._sizes(first)
        return [[sizes[dim] if isinstance(dim, str) else dim for dim in dims] for dims in self._output_dims]

    def _sizes(self, first: Tensor) -> dict[int | str, int]:
        """The first input has every size that may change."""
        return dict(zip(self._input_dims[0], first.shape, strict=True))

    def reach(self, wanted: Flags, used: Flags | None = None) -> Reach:
        """Which of the inputs `wanted` and the outputs `used`, or all, change smoothly with each other."""
        if (reach := self._reaches.get((wanted, used))) is None:
            sources = [
                {at for at in inputs if wanted[at] and (used is None or used[output])}
                for output, inputs in enumerate(self._native.dependencies())
            ]
            reached = set().union(*sources)
            reach = Reach(tuple(at in reached for at in range(len(wanted))), tuple(map(bool, sources)))
            self._reaches[wanted, used] = reach
        return reach

    def run(self, inputs: Sequence[Tensor | None], dtype: torch.dtype, operands: torch.dtype) -> list[Tensor]:
        """The outputs. Any input but the first may be None for zeros."""
        first = inputs[0]
        assert first is not None
        host = self._hosts.get(self._key(first, operands)) or self._stand_in(first, operands)
        return (host or self._host(first, operands)).forward(inputs, dtype, 0)

    def _stand_in(self, like: Tensor, operands: torch.dtype) -> _native.Hosted | None:
        """A call that was warmed up with gradients may be captured without."""
        if not _is_capturing(like.device):
            return None
        hosts = (split._hosts.get(self._key(like, operands)) for split in self._splits.values() if split)
        return next(filter(None, hosts), None)

    def run_saving(
        self,
        inputs: Sequence[Tensor | None],
        wanted: Flags,
        dtype: torch.dtype,
        operands: torch.dtype,
        room: int | None = None,
    ) -> tuple[list[Tensor], Saved | None]:
        """The outputs, and what is saved for the gradients of the inputs `wanted`: `room` bytes, if given."""
        first = inputs[0]
        assert first is not None
        split = self._split(wanted)
        host = None if split is None else split._hosts.get(self._key(first, operands))
        if host is None:
            # A call that was warmed up without gradients may be captured with them.
            if split is None or room is None and _is_capturing(first.device):
                return self.run(inputs, dtype, operands), None
            host = split._host(first, operands)
        outputs = host.forward(inputs, dtype, room)
        return outputs, Saved(outputs.pop(), host)

    def room(self, first: Tensor, wanted: Flags, operands: torch.dtype) -> int:
        """Bytes that are nearly always enough for `run_saving`, as a formula of sizes that may be symbols."""
        if (split := self._split(wanted)) is None:
            return 0
        sizes, precision = (
            self._sizes(first),
            DTYPE_NAMES[operands] if first.is_cuda and operands in HALVES else "f32",
        )
        arrays = split._saved_arrays(precision, first.is_cuda)
        padding = _native.ALIGNMENT * (len(arrays) + 1)
        return padding + sum(each * math.prod(sizes[name] for name in names) for each, names in arrays)

    def _saved_arrays(self, precision: str, is_on_gpu: bool) -> list[tuple[int, list[str]]]:
        if (key := (precision, is_on_gpu)) not in self._saved:
            self._saved[key] = self._native.saved_arrays(*key)
        return self._saved[key]

    def found_saved(
        self, memory: Tensor, wanted: Flags, operands: torch.dtype, host: _native.Hosted | None = None
    ) -> Saved | None:
        """From the memory, and the host of the first forward pass if that is known.

        Each precision lays the memory out in its own way, and PyTorch's flags may have changed since the
        forward pass, or before a checkpoint ran it again. In doubt nothing is found, and it is run once more.
        """
        if (split := self._split(wanted)) is None:
            return None
        if host is not None and len(split._hosts) == 1:
            return Saved(memory, host)
        key = self._key(memory, operands)
        is_flagged = memory.is_cuda and operands not in HALVES
        keys = [(key[0], "f32"), (key[0], "tf32")] if is_flagged else [key]
        hosts = [split._hosts[it] for it in keys if it in split._hosts]
        if len(hosts) == 1:
            return Saved(memory, hosts[0])
        return Saved(memory, host) if host is not None and host is split._hosts.get(key) else None

    def run_gradient(
        self,
        inputs: Sequence[Tensor | None],
        gradients: Sequence[Tensor | None],
        wanted: Flags,
        dtype: torch.dtype,
        operands: torch.dtype,
        saved: Saved | None,
    ) -> list[Tensor]:
        """The gradients of the inputs that those of the outputs `reach`, of which there must be some."""
        used = are_given(gradients)
        reach = self.reach(wanted, used)
        if saved is not None and self._can_use_saved(wanted, used):
            whole = self.reach(wanted)
            results = saved.host.backward([*inputs, *compress(gradients, whole.outputs)], dtype, saved.memory)
            return list(compress(results, compress(reach.inputs, whole.inputs)))
        if reach not in self._gradients:
            self._gradients[reach] = Program(self._native.gradient(*reach, False), self._products)
        assert inputs[0] is not None
        host = self._gradients[reach]._host(inputs[0], operands)
        return host.backward([*inputs, *compress(gradients, reach.outputs)], dtype, None)

    def _can_use_saved(self, wanted: Flags, used: Flags) -> bool:
        """A forward pass cannot know which outputs will be used, so its backward pass is that of all."""
        if (serve := self._zeros_serve.get((wanted, used))) is None:
            serve = self._zeros_serve[wanted, used] = self._native.zeros_can_seed(wanted, used)
        return serve

    def _split(self, wanted: Flags) -> "Program | None":
        """The gradient whose passes run apart, if they can."""
        if wanted not in self._splits:
            reach = self.reach(wanted)
            native = self._native.gradient(*reach, True) if any(reach.inputs) else None
            self._splits[wanted] = Program(native, self._products) if native and native.is_split() else None
        return self._splits[wanted]

    def inspect(
        self, inputs: Sequence[Tensor | None], wanted: Flags, dtype: torch.dtype, operands: torch.dtype
    ) -> dict[str, str]:
        """The compiler's stages for a GPU, with the backward pass of the inputs `wanted`."""
        assert inputs[0] is not None
        reach = self.reach(wanted)
        native = self._native.gradient(*reach, True) if any(reach.inputs) else self._native
        precision = gpu_precision(operands, self._products)
        return native.inspect(_tensors_on(inputs[0].device), inputs, dtype, precision)

    def _key(self, like: Tensor, operands: torch.dtype) -> tuple[object, ...]:
        if like.is_cuda:
            return like.get_device(), gpu_precision(operands, self._products)
        # A forked process has neither its parent's threads, nor the locks that they held.
        return like.device, os.getpid()

    def _host(self, like: Tensor, operands: torch.dtype) -> _native.Hosted:
        key = self._key(like, operands)
        if (hosted := self._hosts.get(key)) is None:
            hosted = self._hosts.setdefault(key, self._new_host(like.device, operands))
        return hosted

    def _new_host(self, device: torch.device, operands: torch.dtype) -> _native.Hosted:
        tensors = _tensors_on(device)
        if device.type == "cpu":
            return self._native.host(tensors, "f32")
        if _is_capturing(device):
            raise RuntimeError(
                "wavefold cannot compile while a CUDA graph is captured; warm the call up first"
            )
        _unload_dead_programs(device)
        hosted = self._native.host(tensors, gpu_precision(operands, self._products))
        _on_gpus[hosted] = device, weakref.ref(self)
        return hosted


def are_given(tensors: Sequence[Tensor | None]) -> Flags:
    return tuple([tensor is not None for tensor in tensors])


def gpu_precision(operands: torch.dtype, products: Products) -> str:
    """That of products on a GPU: what the PyTorch code that a module or a scan replaces would use."""
    if operands in HALVES:
        return DTYPE_NAMES[operands]
    # cuBLAS and cuDNN obey the environment whatever PyTorch asks of them.
    if operands is not torch.float32 or _native.forbids_tf32():
        return "f32"
    # Without cuDNN, PyTorch's recurrent modules and convolutions are made of plain products.
    has_cudnn = products != ("matmul",) and is_cudnn_enabled() and cudnn.is_available()  # type: ignore[no-untyped-call]
    return "tf32" if all(map(allows_tf32, products if has_cudnn else ["matmul"])) else "f32"


def products_of(text: str) -> Products:
    """Those of the program that this JSON describes."""
    kind, description = json.loads(text)[:2]
    if kind == "stack":
        return ("rnn",)
    layers = description.get("layers", []) if isinstance(description, dict) else []
    used = {operation.get("op") for layer in layers for operation in layer.get("operations", [])}
    return tuple(it for it in ("conv", "matmul") if it in used) or ("matmul",)


def _tensors_on(device: torch.device) -> _native.Torch:
    if device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"wavefold runs on the CPU and on CUDA, but the input is on {device}")
    # GCC's OpenMP waits for ever for the threads that a forked process has lost.
    is_on_openmp = device.type == "cpu" and not _may_be_forked()
    return _native.Torch(
        device, DTYPE_NAMES, current_stream_handle, openmp_parallel() if is_on_openmp else None
    )


def _may_be_forked() -> bool:
    """Only Linux can rule out a fork that came before the import."""
    try:
        fields = pathlib.Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return True
    flags, forked_without_exec = int(fields[6]), 0x40
    return os.getpid() != _native.IMPORTING_PROCESS or bool(flags & forked_without_exec)


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _unload_dead_programs(device: torch.device) -> None:
    """Those that a CUDA graph has captured stay, since it may be replayed at any time."""
    for hosted, (its_device, program) in _on_gpus.copy().items():
        if its_device == device and program() is None and not hosted.was_captured():
            torch.cuda.synchronize(device)
            _on_gpus.pop(hosted, None)
