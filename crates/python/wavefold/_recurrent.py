"""How a module's call reaches the compiled program, or PyTorch's operations where that cannot serve."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import _onnx, _plain
from ._autograd import Plain, autocast_dtype, call, call_eagerly, describe, is_traced, new_seed
from ._stack import Signature, Stack
from ._torch_internals import UncachedRNN, is_transformed, let_dynamo_trace
from ._watch import ProgramCall, watcher

_is_torchscript_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


class _Checked(NamedTuple):
    """All that follows from a module's settings and the signatures of a call."""

    stack: Stack
    text: str
    dtype: torch.dtype
    plain: Plain


@functools.lru_cache(4096)
def _checked(
    settings: tuple[Any, ...],
    autocast: torch.dtype | None,
    of_weights: torch.dtype,
    input: Signature,
    *states: Signature | None,
) -> _Checked:
    stack, text = _described(settings)
    dtype = stack.check_call(autocast, of_weights, input, states)
    return _Checked(stack, text, dtype, functools.partial(_plain.run_as_program, stack, dtype))


@functools.lru_cache(256)
def _described(settings: tuple[Any, ...]) -> tuple[Stack, str]:
    """Shared by the calls of all lengths and batch sizes."""
    stack = Stack(*settings)
    return stack, describe(stack.description())


def _is_stand_in(value: object) -> bool:
    """Whether it is a value of a scan's cell, which is being traced."""
    return getattr(type(value), "is_wavefold_stand_in", False)


class Recurrent(UncachedRNN):
    # By `mode`.
    _cells = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "rnn-tanh", "RNN_RELU": "rnn-relu"}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # PyTorch refuses these only when the module is called.
        if isinstance(self.num_layers, bool):
            raise TypeError("num_layers must be an int, but is a bool")
        if not isinstance(self.bidirectional, bool):
            raise TypeError(f"bidirectional must be a bool, but is a {type(self.bidirectional).__name__}")

    def flatten_parameters(self) -> None:
        """Does nothing, since the weights may lie anywhere."""

    def _settings(self, batch_first: bool, is_ragged: bool) -> tuple[Any, ...]:
        """The fields of a `Stack`, which takes longer to make. Users may change any of them between calls."""
        return (
            self._cells[self.mode],
            self.input_size,
            self.hidden_size,
            self.num_layers,
            self.proj_size,
            self.bidirectional,
            self.bias,
            batch_first,
            self.dropout if self.training and self.num_layers > 1 else 0.0,
            is_ragged,
        )

    def __prepare_scriptable__(self) -> None:
        raise NotImplementedError(
            "TorchScript cannot hold wavefold's modules; load the state dict into torch.nn's"
        )

    def _stack(self) -> Stack:
        return Stack(*self._settings(self.batch_first, False))

    def _is_pytorchs_call(self, input: object, state: object) -> bool:
        """Whether what traces this call knows PyTorch's recurrent operators, as whole layers."""
        if _is_torchscript_tracing():
            return not torch.onnx.is_in_onnx_export() or _onnx.has_operator(self._stack())
        return _is_stand_in(input) or _is_stand_in(state)

    def _forward(self, input: Any, states: Sequence[Tensor | None]) -> tuple[Any, Sequence[Tensor]]:
        for state in states:
            if state is not None and not isinstance(state, Tensor):
                raise TypeError(f"a state must be a tensor, but is a {type(state).__name__}")
        if isinstance(input, PackedSequence):
            return self._run_packed(input, states)
        if input.dim() == 3:
            return self._run(input, states, self.batch_first, None)
        if input.dim() != 2:
            raise ValueError(f"the input must have 2 or 3 dimensions, but has {input.dim()}")
        if any(state is not None and state.dim() != 2 for state in states):
            raise RuntimeError("the states of an input without a batch must have 2 dimensions")
        states = [state if state is None else state.unsqueeze(1) for state in states]
        output, last = self._run(input.unsqueeze(1), states, False, None)
        return output.squeeze(1), [state.squeeze(1) for state in last]

    def _run_packed(
        self, packed: PackedSequence, states: Sequence[Tensor | None]
    ) -> tuple[PackedSequence, Sequence[Tensor]]:
        data, batch_sizes, sorting, unsorting = packed
        length, batch = len(batch_sizes), int(batch_sizes[0])
        # PyTorch keeps the batch sizes on the CPU, so none of this waits for a GPU.
        is_held = torch.arange(batch, device="cpu") < batch_sizes[:, None]
        places = is_held.flatten().nonzero().squeeze(1).to(data.device, non_blocking=True)
        lengths = is_held.sum(0, dtype=torch.float32).to(data.device, non_blocking=True)
        padded = data.new_zeros(length * batch, *data.shape[1:]).index_put_((places,), data)
        if sorting is not None:
            self._stack().check_states([state if state is None else state.shape for state in states], batch)
            states = [state if state is None else state.index_select(1, sorting) for state in states]
        output, last = self._run(padded.view(length, batch, *data.shape[1:]), states, False, lengths)
        if unsorting is not None:
            last = [state.index_select(1, unsorting) for state in last]
        output = output.flatten(0, 1).index_select(0, places)
        return PackedSequence(output, batch_sizes, sorting, unsorting), last

    def _run(
        self, input: Tensor, states: Sequence[Tensor | None], batch_first: bool, lengths: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        settings = self._settings(batch_first, lengths is not None)
        if is_traced(input) or is_transformed() or input.dtype == torch.float64 or _is_stand_in(states[0]):
            outputs = self._run_uncached(Stack(*settings), input, states, lengths)
            return outputs[0], outputs[1:]
        signatures = [state if state is None else (state.shape, state.dtype) for state in states]
        weights = self._weights()
        stack, text, dtype, plain = _checked(
            settings, autocast_dtype(input), weights[0].dtype, (input.shape, input.dtype), *signatures
        )
        inputs = _program_inputs(stack, input, states, lengths, weights)
        if watch := watcher.get():
            watch(ProgramCall(text, inputs, dtype, dtype, ()))
        outputs = call_eagerly(text, inputs, dtype, dtype, plain)
        return outputs[0], outputs[1:]

    def _run_uncached(
        self, stack: Stack, input: Tensor, states: Sequence[Tensor | None], lengths: Tensor | None
    ) -> Sequence[Tensor]:
        """A call that is traced, whose sizes may be symbols, or that the kernels cannot run."""
        signatures = [state if state is None else (state.shape, state.dtype) for state in states]
        weights = self._weights()
        dtype = stack.check_call(
            autocast_dtype(input), weights[0].dtype, (input.shape, input.dtype), signatures
        )

        is_onnx = torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
        if is_onnx and _onnx.has_operator(stack) and lengths is None:
            return _plain.run_layers(stack, _onnx.run_layer, input, states, weights)
        is_followed = is_onnx or _is_torchscript_tracing() or _is_stand_in(input) or _is_stand_in(states[0])
        if is_followed or is_transformed() or dtype == torch.float64:
            return _plain.run(stack, dtype, input, states, weights, lengths)

        shapes = stack.state_shapes(input.shape[0 if stack.batch_first else 1])
        states = [input.new_zeros(shapes[at]) if state is None else state for at, state in enumerate(states)]
        inputs = _program_inputs(stack, input, states, lengths, weights)
        return call(describe(stack.description()), inputs, dtype, dtype)


def _program_inputs(
    stack: Stack,
    input: Tensor,
    states: Sequence[Tensor | None],
    lengths: Tensor | None,
    weights: list[Tensor],
) -> list[Tensor | None]:
    inputs = [input, *states]
    if lengths is not None:
        inputs.append(lengths)
    if stack.dropout > 0:
        inputs.append(new_seed(input))
    inputs += weights
    return inputs


let_dynamo_trace(Recurrent)
