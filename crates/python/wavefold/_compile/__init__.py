"""Turns a tape into a program, and calls that on a scan's tensors.

After `_lower` has made a graph of whole-batch tensors, `endings` makes rows end early, `batch` finds the
dimension along which nothing mixes, `rows` rewrites the graph for one index of it, and `description` writes
that down for the native module. `prologue` is the invariant work that stays with PyTorch.
"""

from .compiled import Compiled, Options
from .passes import compile_tape, problems_of, result_dtypes

__all__ = ["Compiled", "Options", "compile_tape", "problems_of", "result_dtypes"]
