"""Time loops that real projects run in Python, each written as its users would write it.

The equations follow the published models in kind, and are not checked against those models' code. Never
change a loop to suit the compiler.
"""

from collections.abc import Callable, Sequence

import torch

from . import gated, matrix, mixed, small, spellings
from .parts import Loop, Maker

_FAMILIES: dict[str, Sequence[Callable[[Maker, bool], Loop]]] = {
    "small": small.LOOPS,
    "matrix": matrix.LOOPS,
    "nonlinear": matrix.NONLINEAR,
    "gated": gated.LOOPS,
    "mixed": mixed.LOOPS,
    "spellings": spellings.LOOPS,
}
_BUILDERS = {builder.__name__: builder for builders in _FAMILIES.values() for builder in builders}

FAMILY = {builder.__name__: family for family, builders in _FAMILIES.items() for builder in builders}
# These draw random numbers, or make choices that one rounding can flip, so their values are not compared.
INEXACT = {
    "noisy_rate_rnn",
    "sample_multinomial",
    "rssm",
    "lif",
    "alif",
    "viterbi",
    "sample_greedy",
    "hbv",
    "ligru",
}


def build(name: str, device: str, is_real: bool) -> Loop:
    """At the size of its field, or at a tiny one."""
    torch.manual_seed(0)
    return _BUILDERS[name](Maker(device), is_real)
