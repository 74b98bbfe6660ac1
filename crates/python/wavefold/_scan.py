"""Loops over cells of torch operations, compiled.

A cell is called once, on stand-ins, and what it does names the compiled program. It is called again in a
later call only if something that it reads has changed.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import _dynamo
from ._eager import run_eagerly
from ._request import Request, Results, checked
from ._step import Cell

_Carry = TypeVar("_Carry")


def scan(
    cell: Callable[[_Carry, Any], tuple[_Carry, Any]],
    init: _Carry,
    xs: Any = None,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    step_by_step: bool = False,
) -> tuple[_Carry, Any]:
    """Runs `carry, y = cell(carry, x)` for each `x` of `xs`, and returns the last carry and the stacked `y`s.

    Each of the carry, `x` and `y` is a tensor, or tuples, lists, dicts and dataclasses of them. Tensors that
    the cell closes over get gradients. What cannot be compiled raises NotImplementedError.

    dim: the dimension of `xs` and `ys` along which the steps lie.
    reverse: runs from the last step to the first. Each `y` stays at the position of its `x`.
    length: the number of steps, for `xs` that is None.
    lengths: how many steps each row of the batch has. After them it keeps its carry, and its `y` is zeros.
    step_by_step: takes one step at a time, with the same kernels for any length and batch. A row then
        gets the same bits from one call as from a call for each step. It can be several times slower.
    """
    carries, ys, _ = _run(checked([cell], [init], xs, dim, reverse, length, lengths, None, step_by_step))
    return carries[0], ys


def scan_until(
    cell: Callable[[_Carry, Any], tuple[_Carry, Any]],
    init: _Carry,
    xs: Any = None,
    *,
    done: Callable[[_Carry], Tensor],
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    step_by_step: bool = False,
) -> tuple[_Carry, Any, Tensor]:
    """A `scan` that ends after the first step whose new carry is `done`, or else after all steps.

    `done` returns one boolean, or one for each row, and then each row ends by itself. Returns the last carry,
    the `ys` with zeros after the end, and the number of steps that were taken, in the shape that `done`
    gives.
    """
    carries, ys, taken = _run(checked([cell], [init], xs, dim, reverse, length, lengths, done, step_by_step))
    assert taken is not None
    return carries[0], ys, taken


def scan_layers(
    cells: Iterable[Cell],
    inits: Iterable[Any],
    xs: Any,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    step_by_step: bool = False,
) -> tuple[list[Any], Any]:
    """A `scan` for each cell, which reads the `ys` of the one before, all in one wavefront.

    Returns the last carry of each cell, and the `ys` of the top one.
    """
    carries, ys, _ = _run(
        checked(list(cells), list(inits), xs, dim, reverse, length, lengths, None, step_by_step)
    )
    return carries, ys


def _run(request: Request) -> Results:
    return _dynamo.run(request) if torch.compiler.is_dynamo_compiling() else run_eagerly(request)
