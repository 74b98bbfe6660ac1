"""Writes each operator that a cell calls on the tape, and answers it with stand-ins.

Invariant work is also done for real, so that a cell may look at its weights as it would in a loop.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _schemas as schemas
from .. import _torch_internals as internals
from .._problems import users_line
from .._tape import Call, Literal, Ref, flat, mapped
from .gradients import Gradients
from .stand_in import Geometry, StandIn, results_of
from .values import Values

aten = torch.ops.aten

READS_NUMBERS = (
    "Python needs a number that differs from step to step (for an `if`, a list's index or a slice's length), "
    "but the cell runs only once; use `torch.where`, index a tensor with it, "
    "or end with `wavefold.scan_until`"
)
SHAPE_FROM_NUMBERS = (
    "the shape of its result depends on numbers that differ from step to step; "
    "keep the whole shape, and mask with `torch.where`"
)
_HAS_HISTORY = "it changes a tensor from outside the cell that autograd has computed; put that in the carry"
_CHANGES_FORWARD = (
    "a backward pass changes a tensor that the forward pass made; use a form that is not in place"
)
# They ask for no numbers.
_QUERIES = (
    "device",
    "layout",
    "dim",
    "size",
    "stride",
    "is_same_size",
    "is_contiguous",
    "is_strides_like_format",
)
_CHECKS = (aten._linalg_check_errors, aten._assert_async)


class Recorder(internals.DispatchMode):
    def __init__(self, values: Values, fake_mode: Any) -> None:
        """With a `fake_mode`, no tensor has numbers."""
        super().__init__()
        self.values = values
        self.gradients = Gradients(values, lambda: internals.only_function_mode(self.functions))
        # The mode that catches calls before they reach this one.
        self.functions: Any = None
        # Whether a cast now would be autocast's, and not the user's.
        self.is_autocast = False
        self._fake_mode = fake_mode
        # Tensors from outside that autograd has tied to stand-ins.
        self.entangled: list[Tensor] = []
        # Each says that a condition holds, which the program will check.
        self._promises: list[Tensor] = []
        self._is_denying = False

    def trace_functions(self) -> None:
        """For a caller that is about to use a gradient, and is not inside the dispatcher."""
        if internals.records_gradients():
            with internals.without_torch_functions():
                self.gradients.trace_new_functions(contextlib.nullcontext)

    @contextlib.contextmanager
    def denying(self, faults: Tensor, message: str) -> Iterator[None]:
        """For a function that reads numbers only to look for these faults. The program does so instead."""
        aten._assert_async.msg(~faults.any(), message)
        self._is_denying = True
        try:
            yield
        finally:
            self._is_denying = False

    def value_of(self, tensor: Tensor, user: str = "return") -> int:
        return self.values.of(
            self.gradients.original(tensor) if internals.records_gradients() else tensor, user
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, schemas.name_of(op)
        with internals.without_torch_functions():
            if name in _QUERIES or name.startswith("sym_"):
                return op(*args, **kwargs)
            # Autograd would have taken it apart, but is skipped for inference tensors.
            if internals.is_composite(op):
                with self:
                    return op.decompose(*args, **kwargs)
            if internals.records_gradients():
                self.gradients.trace_new_functions(self._reentered)
            return self._dispatch(op, args, kwargs)

    @contextlib.contextmanager
    def _reentered(self) -> Iterator[None]:
        with torch.overrides.enable_reentrant_dispatch(), self:  # type: ignore[no-untyped-call]
            yield

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default and self.values.find(args[0]) is None:
            return self._literal(args[0])
        if op is aten._is_all_true.default:
            return self._promise(args[0])
        if op is aten._local_scalar_dense.default and any(args[0] is it for it in self._promises):
            return True
        if op is aten._local_scalar_dense.default and self._is_denying:
            return False
        if torch.Tag.inplace_view in op.tags:
            return self._reshape_in_place(op, args, kwargs)
        if schemas.out_names(op):
            return self._through_out(op, args, kwargs)
        return self._call(op, args, kwargs)

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        values, name, has_gradient = self.values, schemas.name_of(op), internals.records_gradients()

        def reference(argument: Any) -> Any:
            if isinstance(argument, Tensor):
                return Ref(self.value_of(argument, name))
            return values.of_generator(argument) if isinstance(argument, torch.Generator) else argument

        changed = [it for it in flat(schemas.written(op, args, kwargs)) if it is not None]
        call = Call(
            op=op,
            args=tuple(mapped(reference, args)),
            kwargs=mapped(reference, kwargs),
            outputs=(),
            writes=tuple([reference(it).value for it in changed]),
            has_gradient=has_gradient,
            is_forced=schemas.draws(op, args, kwargs) or op.overloadpacket is aten._assert_async,
            is_autocast=self.is_autocast and op is aten._to_copy.default,
            line=users_line(),
        )
        is_invariant = values.variation.is_invariant(call)
        if is_invariant and self._fake_mode is None:
            values.is_repeatable &= not _needs_numbers(op, args)
            result = op(*args, **kwargs)
        elif _needs_numbers(op, args):
            return self._refuse_numbers(op, args)
        else:
            for tensor, value in zip(changed, call.writes, strict=True):
                self._check_write(name, tensor, value)
            result = self._without_numbers(op, args, kwargs)
            if op is aten.as_strided.default and not is_invariant:
                call = call._replace(args=(call.args[0], *args[1:3], self._relative_offset(args[0], result)))
        call = call._replace(outputs=tuple([self._define(op, args, it, has_gradient) for it in flat(result)]))
        if is_invariant:
            values.tape.steps.append(call)
        else:
            values.add(call)
        return result

    def _without_numbers(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.overloadpacket in _CHECKS:
            return None
        if op is aten.as_strided.default:
            offset = args[3] if args[3:] and args[3] is not None else args[0].storage_offset()
            return StandIn(Geometry(tuple(args[1]), tuple(args[2]), offset, args[0].dtype), args[0].device)
        try:
            result = results_of(op, args, kwargs, self._fake_mode)
        except NotImplementedError:
            if schemas.draws(op, args, kwargs):
                # Such a draw has the shape of its first parameter.
                return results_of(aten.empty_like.default, args[:1], {}, self._fake_mode)
            raise self.values.stop(
                schemas.name_of(op), "PyTorch cannot tell its result's shape ahead"
            ) from None
        return args[0] if schemas.is_in_place(op) else result

    def _define(self, op: Any, args: Any, result: Any, has_gradient: bool) -> int | None:
        if not isinstance(result, Tensor):
            return None
        self.gradients.note_result(op, args, result, has_gradient)
        if self.values.find(result) is not None:
            return None
        return self.values.define(result, self.values.memory(self.values.of(args[0])) if op.is_view else None)

    def _literal(self, tensor: Tensor) -> Tensor:
        # The cell may go on to change the tensor.
        self.values.tape.steps.append(Literal(self.values.define(tensor), tensor.clone()))
        return tensor

    def _promise(self, condition: Tensor) -> Tensor:
        """torch.distributions checks its arguments this way. The program does so at each step."""
        self._call(aten._assert_async.msg, (condition, "an argument of a distribution is out of range"), {})
        self._promises.append(torch.ones((), dtype=torch.bool))
        return self._promises[-1]

    def _refuse_numbers(self, op: Any, args: Any) -> Any:
        name = schemas.name_of(op)
        if torch.Tag.dynamic_output_shape in op.tags:
            raise self.values.stop(name, SHAPE_FROM_NUMBERS)
        is_item = op is aten._local_scalar_dense.default
        self.values.complain("item" if is_item else name, READS_NUMBERS)
        # Any answer lets the trace go on.
        dtype = args[0].dtype if is_item else torch.bool
        return False if dtype == torch.bool else 1.0 if dtype.is_floating_point else 0

    def _check_write(self, name: str, tensor: Tensor, value: int) -> None:
        values, first_of_backward = self.values, self.gradients.first_of_backward
        if first_of_backward is not None and (
            values.memory(value) < first_of_backward or values.is_from_outside(value)
        ):
            raise values.stop(name, _CHANGES_FORWARD)
        if values.is_from_outside(value) and internals.records_gradients():
            base = internals.base_of(tensor)
            if values.find(base) in (None, *values.tape.captured) and not any(
                it is base for it in self.entangled
            ):
                if base.requires_grad:
                    raise values.stop(name, _HAS_HISTORY)
                self.entangled.append(base)

    def _relative_offset(self, source: Tensor, view: Tensor) -> Any:
        """The tape knows only the order of a tensor's own elements."""
        offset = view.storage_offset() - source.storage_offset()
        reach = sum([(length - 1) * stride for length, stride in zip(view.shape, view.stride(), strict=True)])
        if view.numel() > 0 and not (
            source.is_contiguous() and 0 <= offset <= offset + reach < source.numel()
        ):
            self.values.complain(
                "as_strided", "it must stay within a contiguous tensor; `clone()` that first"
            )
        return offset

    def _reshape_in_place(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """`unsqueeze_` and its kin. The tensor goes on as a view of what it was."""
        tensor, name, value = args[0], schemas.name_of(op), self.values.of(args[0])
        is_resize = op is aten.resize_.default
        if is_resize and list(tensor.shape) == list(args[1]):
            return tensor  # type: ignore[no-any-return]
        if is_resize and tensor.numel() == 0:
            view = self._call(aten.new_empty.default, (tensor, args[1]), {})
        else:
            viewing = aten.view.default if is_resize else schemas.out_of_place_overload(op)
            if viewing is None or name in ("set_", "resize_as_") or value in self.values.tape.captured:
                raise self.values.stop(name, "it cannot be followed here; use a form that is not in place")
            if is_resize and math.prod(args[1]) != tensor.numel():
                raise self.values.stop(name, "it changes a tensor's size; make a new tensor")
            view = self._call(viewing, args, {} if is_resize else kwargs)
        return self._becomes(tensor, view)

    def _becomes(self, tensor: Tensor, other: Tensor) -> Tensor:
        if isinstance(tensor, StandIn) or isinstance(other, StandIn):
            internals.relay_out(tensor, StandIn, *Geometry.of(other)[:3])
        else:
            tensor.set_(other)  # type: ignore[call-overload]
        self.values.rebind(tensor, self.values.of(other))
        return tensor

    def _through_out(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`f(x, out=y)` is `y.copy_(f(x))`, or makes an empty `y` the result."""
        functional, names = schemas.without_out(op), schemas.out_names(op)
        if functional is None:
            raise self.values.stop(
                schemas.name_of(op), "its `out` argument cannot be followed; use the result"
            )
        options = {name: it for name, it in kwargs.items() if name not in names}
        targets = list(flat([kwargs[name] for name in names]))
        if internals.takes_argument(functional, "device"):
            options |= {"dtype": targets[0].dtype, "device": targets[0].device}
        with self:
            for target, result in zip(targets, flat(functional(*args, **options)), strict=True):
                target.resize_(result.shape).copy_(result)
        return targets[0] if len(targets) == 1 else tuple(targets)


def _needs_numbers(op: Any, args: Any) -> bool:
    """Whether Python, or the shape of the result, learns something of its arguments' numbers."""
    if op.overloadpacket is aten.index:
        return any(it is not None and it.dtype in (torch.bool, torch.uint8) for it in args[1])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
