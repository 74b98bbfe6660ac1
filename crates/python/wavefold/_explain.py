"""Says how a scan or a module runs on a GPU."""

import contextlib
import copy
import functools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from . import _native, nn
from ._convert import convert
from ._files import Model
from ._problems import users_line
from ._programs import Program, products_of
from ._scan import scan, scan_layers, scan_until
from ._watch import ProgramCall, watcher

_RECURRENT = torch.nn.RNNBase, nn.LayerNormLSTM
_ON_THE_CPU = "The tensors are on the CPU, which runs the loops itself. A GPU would run them as follows.\n"
_NOTHING = (
    "This call compiles nothing. It has no scan or module of wavefold's, or only ones that run as plain "
    "loops, as modules do in float64. `wavefold.convert` makes torch.nn's recurrent modules wavefold's."
)


class Explanation:
    """What `explain` returns. Print it to read how each loop runs, and why not in a faster way."""

    def __init__(self, text: str, calls: Sequence[Mapping[str, str]]) -> None:
        self._text, self._calls = text, calls

    @property
    def cuda(self) -> str:
        """The kernels' source."""
        return self.stage("cuda")

    def stage(self, name: str) -> str:
        """One level of the compiler: "program", "nests", "schedule", "plan", "cuda" or "summary"."""
        for stages in self._calls:
            if name not in stages:
                raise ValueError(f"unknown stage `{name}`; choose from {', '.join(stages)}")
        return "\n".join(stages[name] for stages in self._calls)

    def __repr__(self) -> str:
        return self._text


def explain(subject: Any, /, *args: Any, **options: Any) -> Explanation:
    """Says how loops run on a GPU, why a faster way was ruled out and at which line, and gives their CUDA.

        explain(cell, init, xs, **options)    as `scan`; with `done` as `scan_until`
        explain(cells, inits, xs, **options)  as `scan_layers`
        explain(lstm, input, hx)              an LSTM, GRU or RNN, wavefold's or torch.nn's
        explain(model, x)                     every scan and module that a model or a function calls
        explain(lambda: model(x, y))          the same with other arguments

    Only the last two forms run anything. None needs a GPU: tensors on the CPU get the plan of an H100. The
    backward pass is explained too if the call would have one.
    """
    if isinstance(subject, Model):
        raise TypeError("explain takes PyTorch's cells and modules; for a file, run `wavefold inspect FILE`")
    calls: list[ProgramCall] = []
    is_scan = len(args) > 1 or bool({"xs", "length"} & set(options))
    is_model = not is_scan and not isinstance(subject, _RECURRENT)
    if is_model:
        with _watching(calls.append):
            subject(*args, **options)
    else:
        try:
            with _watching(_stop), torch.random.fork_rng(_open_gpus()):
                _caller(subject, options)(*args, **options)
        except _Stopped as stopped:
            calls.append(stopped.args[0])
    if not calls:
        return Explanation(_NOTHING, [])
    # A model may call one scan many times.
    alike: defaultdict[Hashable, list[ProgramCall]] = defaultdict(list)
    for call in calls:
        alike[_what_decides_the_plan(call)].append(call)
    stages = [_stages(group[0]) for group in alike.values()]
    parts = [it["summary"] for it in stages]
    if is_model:
        parts = [f"{_heading(group)}\n{part}" for group, part in zip(alike.values(), parts, strict=True)]
    is_on_cpu = any(it.inputs[0] is not None and it.inputs[0].is_cpu for it in calls)
    return Explanation((_ON_THE_CPU if is_on_cpu else "") + "\n".join(parts).rstrip(), stages)


def _what_decides_the_plan(call: ProgramCall) -> Hashable:
    inputs = [it if it is None else (it.shape, it.dtype, it.requires_grad) for it in call.inputs]
    return call.text, call.dtype, call.operands, *inputs


def _heading(calls: Sequence[ProgramCall]) -> str:
    """Where some calls of one program are made, and how often."""
    counts = Counter(it.caller for it in calls)
    return "\n".join(
        f"The call at {line} runs {'once' if count == 1 else f'{count} times'}."
        for line, count in counts.items()
    )


class _Stopped(BaseException):
    """Carries a call out, so that it is not made."""


def _stop(call: ProgramCall) -> None:
    raise _Stopped(call)


@contextlib.contextmanager
def _watching(watch: Callable[[ProgramCall], None]) -> Iterator[None]:
    def with_modes(call: ProgramCall) -> None:
        # By the time that it is explained, a `no_grad` around it has ended.
        detached = [it if it is None else it.detach() for it in call.inputs]
        call = call._replace(caller=users_line())
        watch(call if torch.is_grad_enabled() else call._replace(inputs=detached))

    token = watcher.set(with_modes)
    try:
        yield
    finally:
        watcher.reset(token)


def _open_gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]


def _caller(subject: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    if isinstance(subject, _RECURRENT):
        return convert(copy.copy(subject))
    if isinstance(subject, list | tuple | torch.nn.ModuleList):
        return functools.partial(scan_layers, subject)
    return functools.partial(scan_until if "done" in options else scan, subject)


def _stages(call: ProgramCall) -> dict[str, str]:
    kind, details = json.loads(call.text)
    for at, lines in enumerate(call.lines):
        details["layers"][at]["lines"] = [line and str(line) for line in lines]
    program = Program(_native.Program(json.dumps([kind, details])), products_of(call.text))
    wanted = tuple(it is not None and it.requires_grad for it in call.inputs)
    return program.inspect(call.inputs, wanted, call.dtype, call.operands)
