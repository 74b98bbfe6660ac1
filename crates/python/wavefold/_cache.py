"""Programs by their descriptions.

A program holds several copies of its weights, and on the CPU its workspace and threads. So it is dropped
when the weights that it was called with have died. A compiled graph has no other owner to offer.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import Parameter

from . import _native
from ._programs import Program, products_of
from ._torch_internals import base_of

_MOST_PROGRAMS = 64
_MOST_DROPPED = 4096


class _Entry(NamedTuple):
    program: Program
    # By their ids, the tensors that keep it alive.
    owners: dict[int, "weakref.ref[Tensor]"]


# The one used last is at the end. An owner may die between any two lines, and take its entry along.
_entries: OrderedDict[str, _Entry] = OrderedDict()
# The hashes of descriptions that plain tensors owned and lost.
_dropped: set[int] = set()


def program_of(text: str, inputs: Sequence[Tensor | None] = ()) -> Program:
    """The program that this JSON describes, which is about to be called with `inputs`."""
    entry = _entries.get(text)
    if entry is None:
        entry = _Entry(Program(_native.Program(text), products_of(text)), {})
        entry = _entries.setdefault(text, entry)
        if len(_entries) > _MOST_PROGRAMS:
            _entries.popitem(last=False)
    else:
        try:
            _entries.move_to_end(text)
        except KeyError:
            _entries[text] = entry
    owner = _owner(text, entry.program, inputs) if inputs else None
    if owner is not None and id(owner) not in entry.owners:
        release = functools.partial(_release, text, id(owner), isinstance(owner, Parameter))
        entry.owners[id(owner)] = weakref.ref(owner, release)
    return entry.program


def _owner(text: str, program: Program, inputs: Sequence[Tensor | None]) -> Tensor | None:
    """A parameter, or else a weight, that lives as long as calls like this one are likely."""
    first = None
    for at in program.weights:
        if at < len(inputs) and (tensor := inputs[at]) is not None:
            base = tensor if type(tensor) is Parameter else base_of(tensor)
            if isinstance(base, Parameter):
                return base
            first = base if first is None else first
    # Plain weights may be computed anew for each call, which shows when their program is wanted again. On a
    # GPU that would be too late, since the second call may be captured.
    return first if first is not None and first.is_cpu and hash(text) not in _dropped else None


def _release(text: str, owner: int, is_parameter: bool, _: object) -> None:
    entry = _entries.get(text)
    if entry is None or entry.owners.pop(owner, None) is None or entry.owners:
        return
    _entries.pop(text, None)
    if not is_parameter:
        if len(_dropped) >= _MOST_DROPPED:
            _dropped.clear()
        _dropped.add(hash(text))
