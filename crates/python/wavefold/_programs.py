"""Compiled programs, called on PyTorch's tensors. A program takes its weights anew with each call."""

import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native

# As the native module spells them.
DTYPE_NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.uint16: "u16",
    torch.int16: "i16",
    torch.uint32: "u32",
    torch.int32: "i32",
    torch.uint64: "u64",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_MOST_CALLS = 1024
# Stands for the address of an absent tensor, since 0 is that of one without memory.
_ABSENT = 1

# A captured CUDA graph may use their kernels at any time, so they are never unloaded.
_captured: set[_native.Hosted] = set()
# All that are on GPUs, each with its device and program. A program may die at any time, as while its kernels
# run or a graph is captured, so they are unloaded only when the next is loaded.
_on_gpus: dict[_native.Hosted, tuple[torch.device, "weakref.ref[Program]"]] = {}


class _Call(NamedTuple):
    # None if the batch is empty.
    prepared: _native.Prepared | None
    shapes: list[list[int]]
    workspace_bytes: int
    # The inputs that a GPU may read where they lie.
    aligned: list[int]
    hosted: _native.Hosted | None


class Program:
    def __init__(self, native: _native.Program, is_stack: bool) -> None:
        self._native = native
        self._is_stack = is_stack
        self._input_dims, self._output_dims = native.dims()
        self._are_weights = native.are_weights()
        self.weights = [at for at, is_weight in enumerate(self._are_weights) if is_weight]
        self._own_dtypes = [name if name is None else _DTYPES[name] for name in native.output_dtypes()]
        self._dependencies = native.dependencies()
        self._gradients: dict[tuple[tuple[bool, ...], ...], Program] = {}
        self._hosts: dict[tuple[int, torch.device, str], _native.Hosted] = {}
        self._calls: dict[object, _Call] = {}

    def output_dtypes(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        """`dtype` is that of the outputs without their own."""
        return tuple([own or dtype for own in self._own_dtypes])

    def are_differentiable(self, wanted: Sequence[bool]) -> list[bool]:
        """Whether each output changes smoothly with one of the inputs `wanted`."""
        return [any(wanted[at] for at in sources) for sources in self._dependencies]

    def reached(self, wanted: Sequence[bool], gradients: Sequence[Tensor | None]) -> tuple[bool, ...]:
        """Those of the inputs `wanted` that some output with a gradient changes smoothly with."""
        pairs = zip(self._dependencies, gradients, strict=True)
        found = {at for sources, gradient in pairs if gradient is not None for at in sources}
        return tuple([wants and at in found for at, wants in enumerate(wanted)])

    def output_shapes(self, first: Tensor) -> list[list[int]]:
        """The first input has every size that may change."""
        sizes = dict(zip(self._input_dims[0], first.shape, strict=True))
        return [[sizes[dim] if isinstance(dim, str) else dim for dim in dims] for dims in self._output_dims]

    def run_gradient(
        self,
        inputs: Sequence[Tensor | None],
        gradients: Sequence[Tensor | None],
        wanted: tuple[bool, ...],
        operands: torch.dtype,
    ) -> list[Tensor]:
        """The gradients of the inputs `wanted`, from those of the outputs, which are not all None."""
        # Zeros for an unused output would meet its infinite slopes.
        key = wanted, tuple([gradient is not None for gradient in gradients])
        if key not in self._gradients:
            self._gradients[key] = Program(self._native.gradient(*key), self._is_stack)
        dtypes = [
            tensor.dtype for tensor, wants in zip(inputs, wanted, strict=True) if wants and tensor is not None
        ]
        given = [gradient for gradient in gradients if gradient is not None]
        return self._gradients[key].run([*inputs, *given], tuple(dtypes), operands)

    def run(
        self, inputs: Sequence[Tensor | None], dtypes: tuple[torch.dtype, ...], operands: torch.dtype
    ) -> list[Tensor]:
        """The outputs, in these dtypes. Any input but the first may be None for zeros."""
        assert inputs[0] is not None
        device = inputs[0].device
        is_cuda = device.type == "cuda"
        # Whether a graph is being captured can be asked only of the current GPU.
        if is_cuda and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.run(inputs, dtypes, operands)
        precision, threads = (
            (gpu_precision(operands, self._is_stack), 0) if is_cuda else ("f32", torch.get_num_threads())
        )
        key = (
            os.getpid(),
            precision,
            threads,
            dtypes,
            *[t if t is None else (t.shape, t.dtype, t.device) for t in inputs],
        )
        call = self._calls.get(key)
        if call is None:
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            call = self._calls[key] = self._prepare(inputs, dtypes, precision, threads)

        shaped = zip(call.shapes, dtypes, strict=True)
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in shaped]
        if call.prepared is None or call.hosted is None:
            return [output.zero_() for output in outputs]
        dense = [t if t is None else t.resolve_neg().contiguous() for t in inputs]
        addresses = [_ABSENT if t is None else t.data_ptr() for t in dense]
        if 0 in addresses:
            raise ValueError("a tensor has no memory of its own; give wavefold plain tensors")
        results = [output.data_ptr() for output in outputs]
        if not is_cuda:
            call.prepared.run(addresses, results, 0, 0)
            return outputs
        for index in call.aligned:
            if addresses[index] % _native.ALIGNMENT and (tensor := dense[index]) is not None:
                dense[index] = tensor = tensor.clone()
                addresses[index] = tensor.data_ptr()
        if torch.cuda.is_current_stream_capturing():
            _captured.add(call.hosted)
        # The public way makes a Stream, which takes as long as several launches.
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        # The allocator lends this memory again only to later work on the same stream.
        workspace = torch.empty(call.workspace_bytes, dtype=torch.uint8, device=device)
        call.prepared.run(addresses, results, workspace.data_ptr(), stream)
        return outputs

    def _prepare(
        self, inputs: Sequence[Tensor | None], dtypes: Sequence[torch.dtype], precision: str, threads: int
    ) -> _Call:
        given = [tensor for tensor in inputs if tensor is not None]
        device = given[0].device
        if device.type not in ("cpu", "cuda"):
            raise RuntimeError(f"wavefold runs on the CPU and on CUDA, but the input is on {device}")
        for tensor in given:
            if tensor.device != device:
                raise RuntimeError(f"the input is on {device}, but a state or weight is on {tensor.device}")
            if tensor.dtype not in DTYPE_NAMES:
                raise TypeError(f"wavefold cannot take a tensor of {tensor.dtype}")
        shapes = self.output_shapes(given[0])
        if any(
            isinstance(dim, str) and not size
            for dim, size in zip(self._input_dims[0], given[0].shape, strict=True)
        ):
            return _Call(None, shapes, 0, [], None)
        described = [t if t is None else (t.shape, DTYPE_NAMES[t.dtype]) for t in inputs]
        hosted = self._host(device, precision)
        prepared = hosted.prepare(described, [DTYPE_NAMES[it] for it in dtypes], threads)
        aligned = [index for index, is_weight in enumerate(self._are_weights) if not is_weight]
        return _Call(prepared, shapes, prepared.workspace_bytes(), aligned, hosted)

    def _host(self, device: torch.device, precision: str) -> _native.Hosted:
        # A forked process has neither its parent's threads, nor the locks that they held.
        key = os.getpid(), device, precision
        if key not in self._hosts:
            if device.type == "cpu":
                hosted = self._native.host(None, precision)
            elif torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "wavefold cannot compile while a CUDA graph is captured; warm the call up first"
                )
            else:
                _unload_dead_programs(device)
                hosted = self._native.host(device.index, precision)
                _on_gpus[hosted] = device, weakref.ref(self)
            self._hosts[key] = hosted
        return self._hosts[key]


def gpu_precision(operands: torch.dtype, is_stack: bool) -> str:
    """That of products on a GPU: what the PyTorch code that a module or a scan replaces would use."""
    if operands in (torch.float16, torch.bfloat16):
        return DTYPE_NAMES[operands]
    # cuBLAS and cuDNN obey this whatever PyTorch asks of them.
    if operands != torch.float32 or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return "f32"
    backends: Any = torch.backends
    # Without cuDNN, PyTorch's recurrent modules are loops of plain products.
    replaces_cudnn = is_stack and backends.cudnn.enabled and backends.cudnn.is_available()
    flags = backends.cudnn.rnn if replaces_cudnn else backends.cuda.matmul
    return "tf32" if flags.fp32_precision == "tf32" else "f32"


def _unload_dead_programs(device: torch.device) -> None:
    for hosted, (its_device, program) in _on_gpus.copy().items():
        if its_device == device and program() is None and hosted not in _captured:
            torch.cuda.synchronize(device)
            _on_gpus.pop(hosted, None)
