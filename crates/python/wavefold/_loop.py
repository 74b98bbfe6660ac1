"""A scan as the plain loop that it means: inside a cell, where it is unrolled, and under `torch.func`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._step import NUMBERS
from ._trees import leaves, rebuilt

NAME_THE_ROWS = "give `lengths` or `done` as many dimensions, with 1 for the others, as in `lengths[None, :]`"


def loop(
    cell: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any,
    steps: int,
    dim: int,
    reverse: bool,
    lengths: Tensor | None,
    done: Callable[[Any], Tensor] | None,
) -> tuple[Any, Any, Tensor | None]:
    """The last carry, the `ys`, and with `done` the number of steps that each row took."""
    if steps == 0:
        raise NotImplementedError("a scan of no steps cannot be inside a cell, or under torch.func")
    device = next((it.device for it in leaves((xs, carry)) if isinstance(it, Tensor)), None)
    lengths = lengths if lengths is None else lengths.to(device)
    numbers = [
        it if isinstance(it, Tensor) else torch.tensor(it, dtype=NUMBERS[type(it)], device=device)
        for it in leaves(carry)
    ]
    carry = rebuilt(carry, iter(numbers))
    columns, ys = [it.unbind(dim) for it in leaves(xs)], []
    shapes = [it.shape for it in (*[column[0] for column in columns], *leaves(carry))]
    if lengths is not None and not any(lengths.numel() in shape for shape in shapes):
        raise ValueError(f"neither x nor the carry has the {lengths.numel()} rows of `lengths`")
    ended: Tensor | None = None
    taken: Tensor | None = None
    for step in reversed(range(steps)) if reverse else range(steps):
        x = rebuilt(xs, iter([it[step] for it in columns]))
        # Padding may hold NaN, or any index.
        new, y = cell(carry, x if lengths is None else _chosen(step < lengths, (x,), (None,))[0])
        is_last = None if done is None else done(new)
        if is_last is not None and ended is None:
            ended, taken = torch.zeros_like(is_last), torch.zeros_like(is_last, dtype=torch.int64)
        new_counts = (is_last, None if taken is None else taken + 1)
        for is_live in ([] if lengths is None else [step < lengths]) + ([] if ended is None else [~ended]):
            new, y, new_counts = _chosen(is_live, (new, y, new_counts), (carry, None, (ended, taken)))
        carry, (ended, taken) = new, new_counts
        ys.append(y)
    stacked = [torch.stack(it[::-1] if reverse else it, dim) for it in zip(*map(leaves, ys), strict=True)]
    return carry, rebuilt(ys[0], iter(stacked)), taken


def _chosen(is_live: Tensor, new: tuple[Any, ...], old: tuple[Any, ...]) -> tuple[Any, ...]:
    """Where `old` has None, rows that are not live get zeros."""
    results = []
    for yes, no in zip(new, old, strict=True):
        others = [torch.zeros_like(it) for it in leaves(yes)] if no is None else leaves(no)
        results.append(
            rebuilt(yes, iter([_by_rows(is_live, *pair) for pair in zip(leaves(yes), others, strict=True)]))
        )
    return tuple(results)


def _by_rows(is_live: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """Only shapes tell where the rows lie here, so they must leave no doubt."""
    rows = is_live.numel()
    if is_live.dim() == 0 or rows == 1 and 1 in yes.shape:
        return torch.where(is_live.reshape(()), yes, no)
    axes = [axis for axis, length in enumerate(yes.shape) if length == rows]
    if is_live.dim() == yes.dim() and is_live.shape.index(rows) in axes and len(axes) > 1:
        return torch.where(is_live, yes, no)
    if len(axes) > 1 or not axes and rows > 1 and any(length % rows == 0 for length in yes.shape):
        raise ValueError(f"it is not clear where {rows} rows lie in {list(yes.shape)}; {NAME_THE_ROWS}")
    return torch.where(is_live.reshape(-1, *[1] * (yes.dim() - 1 - axes[0])), yes, no) if axes else yes
