"""Cells under torch.compile.

Dynamo cannot follow stand-ins. So it traces one step on tensors, between operators that only mark where a
`Recording` would enter and finish, and makes a graph of that. The graph is then replayed on stand-ins.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._recording import Recording
from ._watch import RefuseEffects


def _like(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return tensor.new_empty(shape, dtype=torch.bool if tensor.dtype == torch.bool else dtype)


@torch.library.custom_op("wavefold::enter", mutates_args=())
def enter(xs: list[Tensor], init: list[Tensor], is_bottom: bool, dtype: torch.dtype) -> list[Tensor]:
    raise RuntimeError("this operator only marks a place in a graph")


@torch.library.custom_op("wavefold::finish", mutates_args=())
def finish(
    first: Tensor, init: list[Tensor], carries: list[Tensor], ys: list[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    raise RuntimeError("this operator only marks a place in a graph")


@enter.register_fake
def _(xs: list[Tensor], init: list[Tensor], is_bottom: bool, dtype: torch.dtype) -> list[Tensor]:
    steps = [_like(x, x.shape[1:] if is_bottom else x.shape, dtype) for x in xs]
    values = steps + [_like(state, state.shape, dtype) for state in init]
    # Otherwise Dynamo would drop the backward half of an autograd.Function, unseen.
    return [value.requires_grad_(value.is_floating_point()) for value in values]


@finish.register_fake
def _(
    first: Tensor, init: list[Tensor], carries: list[Tensor], ys: list[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    return [state.new_empty(state.shape) for state in init] + [
        _like(y, (first.shape[0], *y.shape), dtype) for y in ys
    ]


class Replay(torch.fx.Interpreter):
    """Runs the graph of one step as the whole scan."""

    def run(self, *args: Any, **options: Any) -> Any:
        self._recording = Recording()
        self._watch = RefuseEffects(self._recording.tensors)
        return super().run(*args, **options)

    def run_node(self, n: torch.fx.Node) -> Any:
        if n.target is torch.ops.wavefold.enter.default:
            return self._recording.enter(*self.fetch_args_kwargs_from_env(n)[0])
        if n.target is torch.ops.wavefold.finish.default:
            _, init, carries, ys, dtype = self.fetch_args_kwargs_from_env(n)[0]
            return self._recording.finish((list(carries), list(ys))).run(
                self._recording.sequences, init, dtype
            )
        with self._watch:
            return super().run_node(n)
