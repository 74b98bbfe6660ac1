"""Cells under torch.compile.

Dynamo cannot follow stand-ins. So it traces one step on tensors, between operators that only mark where a
`Recording` would enter and finish, and makes a graph of that. The graph is then replayed on stand-ins.
"""

from typing import Any

import torch
from torch import Tensor

from ._recording import Recording, result_dtypes
from ._watch import RefuseEffects, RefuseHooks


@torch.library.custom_op("wavefold::enter", mutates_args=())
def enter(xs: list[Tensor], init: list[Tensor], is_bottom: bool) -> list[Tensor]:
    raise RuntimeError("this operator only marks a place in a graph")


@torch.library.custom_op("wavefold::finish", mutates_args=())
def finish(xs: list[Tensor], init: list[Tensor], carries: list[Tensor], ys: list[Tensor]) -> list[Tensor]:
    raise RuntimeError("this operator only marks a place in a graph")


@enter.register_fake
def _(xs: list[Tensor], init: list[Tensor], is_bottom: bool) -> list[Tensor]:
    values = [x.new_empty(x.shape[1:] if is_bottom else x.shape) for x in xs]
    values += [state.new_empty(state.shape) for state in init]
    # Otherwise Dynamo would drop the backward half of an autograd.Function, unseen.
    return [value.requires_grad_(value.is_floating_point()) for value in values]


@finish.register_fake
def _(xs: list[Tensor], init: list[Tensor], carries: list[Tensor], ys: list[Tensor]) -> list[Tensor]:
    shapes = [tuple(state.shape) for state in init] + [(xs[0].shape[0], *y.shape) for y in ys]
    dtypes = result_dtypes(xs, init, carries, ys)
    return [xs[0].new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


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
            xs, init, carries, ys = self.fetch_args_kwargs_from_env(n)[0]
            return self._recording.finish((list(carries), list(ys))).run(xs, init)
        with self._watch, RefuseHooks():
            return super().run_node(n)
