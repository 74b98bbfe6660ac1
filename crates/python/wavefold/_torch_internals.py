"""Every use of PyTorch's private interfaces. Each is here because no public one does its job."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.utils import _python_dispatch

from ._imports import when_imported

_Tensor = TypeVar("_Tensor", bound=Tensor)


def is_transformed() -> bool:
    """Whether this runs inside a transform of `torch.func`, or where tensors may have forward tangents."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_batched_gradient(gradient: Tensor) -> bool:
    """Whether it is many at once, as under `is_grads_batched` or `jacobian(vectorize=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient)


def current_stream_handle(gpu: int) -> int:
    """The public way makes a Stream, which takes as long as several launches."""
    return torch._C._cuda_getCurrentRawStream(gpu)


def openmp_parallel() -> int | None:
    """The address of the function that runs work on PyTorch's threads. Not every build has one."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


def allows_tf32(operation: str) -> bool:
    """For "rnn", "conv" or "matmul" on a GPU. This and the next three are faster than the public flags."""
    return torch._C._get_fp32_precision_getter("cuda", operation) == "tf32"


is_cudnn_enabled = torch._C._get_cudnn_enabled
is_jit_tracing = torch._C._is_tracing
is_functorch_active = torch._C._are_functorch_transforms_active


_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """Under `torch.compile`, the public function of PyTorch 2.11 always says so. Newer ones lack the flag."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting()


def may_have_tangents() -> bool:
    """Whether this runs where tensors may have those of forward-mode differentiation."""
    return torch.autograd.forward_ad._current_level >= 0


class UncachedRNN(torch.nn.RNNBase):
    """An `RNNBase` without the list of weights that it keeps for cuDNN.

    That list goes stale, holds computed weights that cannot be copied, and upsets tracing.
    """

    __setattr__ = torch.nn.Module.__setattr__  # type: ignore[assignment]
    __getstate__ = torch.nn.Module.__getstate__

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call]

    @property
    def _flat_weights(self) -> list[Any]:
        return [getattr(self, name, None) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Any]) -> None:
        pass

    def _init_flat_weights(self) -> None:
        pass

    def _update_flat_weights(self) -> None:
        pass

    def _drop_cached_weights(self) -> None:
        """For a module that was made as one of `torch.nn`'s."""
        vars(self).pop("_flat_weights", None)
        self._flat_weight_refs = []

    def _name_weights(self, names_by_pass: list[list[str]]) -> None:
        self._all_weights = names_by_pass
        self._flat_weights_names = [name for names in names_by_pass for name in names]

    def _weights(self) -> list[Any]:
        # A weight that is pruned or parametrised is an attribute, which is slower to find.
        own = self._parameters
        return [own[name] if name in own else getattr(self, name) for name in self._flat_weights_names]


def let_dynamo_trace(kind: type[torch.nn.Module]) -> None:
    """Exempts this class and its subclasses, and no others, from Dynamo's refusal of recurrent modules."""

    def exempt(builder: Any) -> None:
        wrap_module = builder.VariableBuilder.wrap_module

        @functools.wraps(wrap_module)
        def wrap_exempted_module(self: Any, value: torch.nn.Module) -> Any:
            if not isinstance(value, kind):
                return wrap_module(self, value)
            with builder.config.patch(allow_rnn=True):
                return wrap_module(self, value)

        builder.VariableBuilder.wrap_module = wrap_exempted_module

    # Importing Dynamo takes seconds, which those who never compile should not pay.
    when_imported("torch._dynamo.variables.builder", exempt)


# What tracing a cell needs.

TENSOR_BASE: Any = torch._C.TensorBase
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
without_torch_functions: Any = torch._C.DisableTorchFunction
without_dispatch_modes: Any = _python_dispatch._disable_current_modes


# `as_one_graph(wrap, f, x)` is `wrap(f)(x)`. Under Dynamo, `wrap` gets the graph of `f`, and is not traced
# itself.
as_one_graph: Any = dynamo_bypassing_wrapper


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees each operator after autograd has."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


def schema_of(op: Any) -> Any:
    return op._schema


def takes_argument(op: Any, name: str) -> bool:
    return any(it.name == name and it.kwarg_only for it in op._schema.arguments)


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether PyTorch defines it, and its gradient, only by other operators."""
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def decomposition_of(op: Any) -> Any | None:
    """PyTorch's definition of an operator by simpler ones. The simplest, in `prims`, are defined by
    ATen's."""
    return torch._decomp.decomposition_table.get(op) or getattr(op, "impl_aten", None)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def records_gradients() -> bool:
    """Inside an autograd.Function's forward half, not even `enable_grad` makes a gradient that leaves it."""
    return torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled()


def output_count(node: Any) -> int:
    """That of the autograd.Function behind a `grad_fn`."""
    return len(node._input_metadata)


def hollow_tensor(
    kind: type[_Tensor], shape: Any, dtype: torch.dtype, device: Any, strides: Any = None, offset: Any = None
) -> _Tensor:
    """A tensor without memory. Code that asks for its address gets an error."""
    tensor: _Tensor = Tensor._make_wrapper_subclass(kind, shape, strides, offset, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def relay_out(tensor: Tensor, kind: type[Tensor], shape: Any, strides: Any, offset: Any) -> None:
    """Changes the layout of a tensor whose numbers no longer matter, unseen by any mode."""
    with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
        other = hollow_tensor(kind, shape, tensor.dtype, tensor.device, strides, offset)
        torch._C._set_meta_in_tls_dispatch_include(True)
        tensor.set_(other.untyped_storage(), offset, shape, strides)


@contextlib.contextmanager
def only_function_mode(mode: Any) -> Iterator[None]:
    """Makes this the one `TorchFunctionMode`, even inside another's handler. None leaves none."""
    stack = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    kept = [it for it in stack if type(it).__name__ == "DeviceContext"] + ([] if mode is None else [mode])
    _replace_function_modes(kept)
    try:
        with torch._C._EnableTorchFunction():
            yield
    finally:
        _replace_function_modes(stack)


def _replace_function_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def on_its_own(is_traced: bool) -> Iterator[None]:
    """Hides some work from whatever watches the caller: a tracer, inference mode, checkpointing,
    autocast's cache."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(only_function_mode(None))
        stack.enter_context(without_dispatch_modes())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autograd.forward_ad._set_fwd_grad_enabled(True))
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda it: it, lambda it: it))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if is_traced:
            stack.enter_context(
                torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.PreDispatch))
            )
        yield


@contextlib.contextmanager
def plain_conversions() -> Iterator[None]:
    """The tensors that `torch.compile` traces with have a `to` that fails where their mode is hidden."""
    kind: Any = torch._subclasses.functional_tensor.FunctionalTensor
    own, kind.to = kind.to, Tensor.to
    try:
        yield
    finally:
        kind.to = own


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    guard: contextlib.AbstractContextManager[Any] = torch._C._DisableAutocast()
    return guard


def fake_mode_of(tensors: Sequence[Tensor]) -> Any:
    """The mode in which PyTorch is tracing these tensors, or a new one if they only lack numbers."""
    return torch._guards.detect_fake_mode(list(tensors)) or contextlib.nullcontext()


def is_same_generator(a: Any, b: Any) -> bool:
    return bool(a._cdata == b._cdata)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def has_function_modes() -> bool:
    return torch._C._len_torch_function_stack() > 0


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share their storage, also where that has no address."""
    return int(tensor.untyped_storage()._cdata)


def without_dynamo(function: Any) -> Any:
    """Unlike `torch.compiler.disable`, it imports Dynamo only when the function is called."""
    return torch._compile._disable_dynamo(function)


def is_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.is_Symbol)


def is_polynomial(number: Any, symbol: Any) -> bool:
    return symbol.node.expr not in number.node.expr.free_symbols or bool(
        number.node.expr.is_polynomial(symbol.node.expr)
    )


def fixed(number: Any) -> Any:
    """The present value of a symbolic number. What is being traced then serves only that value."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def evaluated(number: Any, symbol: Any, value: int) -> Any:
    """A symbolic number, if `symbol` had this value. All other symbols in it are `fixed`."""
    node = number.node
    for other in node.expr.free_symbols - {symbol.node.expr}:
        node.shape_env.evaluate_expr(other)
    result = node.expr.xreplace({symbol.node.expr: value})
    return node.pytype(result)
