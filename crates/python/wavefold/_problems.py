"""What stands in the way of compiling a cell, with the user's line."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

import torch

_OURS = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep, "<")
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Problem(NamedTuple):
    # The operation, as the user would call it.
    name: str
    # Why it cannot work, and what to write instead.
    reason: str
    line: Line | None

    def __str__(self) -> str:
        place = f"\n  at {self.line}: {linecache.getline(*self.line).strip()}" if self.line else ""
        return f"`{self.name}`: {self.reason}{place}"


class Unsupported(Exception):
    """Why an operation cannot be compiled. Its name and line are added on the way out."""


def refusal(problems: Iterable[Problem]) -> NotImplementedError:
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        return NotImplementedError(f"wavefold.scan cannot compile {distinct[0]}")
    listed = "".join(f"\n{problem}" for problem in distinct)
    return NotImplementedError(
        f"wavefold.scan cannot compile this cell, for {len(distinct)} reasons:{listed}"
    )


def users_line() -> Line | None:
    """The latest line on the stack that is neither PyTorch's nor ours. Python's own library is passed
    over."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        is_standard = file.startswith(_INSTALLED[0]) and not file.startswith(_INSTALLED[1])
        if not file.startswith(_OURS) and not is_standard:
            return Line(file, frame.f_lineno)
        frame = frame.f_back
    return None
