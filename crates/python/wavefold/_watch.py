"""Lets `explain` see each call of a program just before it is made."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from ._problems import Line

# For each layer of a scan, the user's line of each of its operations.
Lines = Sequence[Sequence[Line | None]]


class ProgramCall(NamedTuple):
    text: str
    inputs: Sequence[Tensor | None]
    dtype: torch.dtype
    operands: torch.dtype
    lines: Lines
    # The line that makes the call.
    caller: Line | None = None


watcher: ContextVar[Callable[[ProgramCall], None] | None] = ContextVar("watcher", default=None)
