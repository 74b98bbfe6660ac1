"""Times linear attention, written as its step, beside flash-linear-attention (FLA) if that is installed.

python benches/torch/linear_attention.py [RULE...] [--shape BATCH LENGTH HEADS SIZE] [--out FOLDER]

Inputs are bf16 and the state is f32. Calls are replayed as CUDA graphs, so the times hold no Python.
"""

import argparse
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pages
import torch
import torch.nn.functional as F
from timing import Call, queued_ms
from torch import Tensor

import wavefold

INTRODUCTION = """\
# Linear attention

`python benches/torch/linear_attention.py --out docs/tables` writes this page.
[Benchmarks](../benchmarks.md#linear-attention) describes the rules and the method.

Times are in ms, with inputs in bf16 and the state in f32. Training is the forward and the backward pass.
FLA is flash-linear-attention. RWKV-7 has twice the heads at half the size. MiB is what training allocates.
The error is against the plain loop over 100 steps, and the difference from FLA is over all steps. Both are
relative, in the L2 norm, and of the worst among the results and the gradients.
"""

Step = tuple[Tensor, Tensor]
Inputs = dict[str, Tensor]
# From a rule's sequences, its results.
Attention = Callable[[Inputs], Tensor]


def read(key: Tensor, state: Tensor) -> Tensor:
    return torch.einsum("bhk,bhkv->bhv", key.float(), state)


def outer(key: Tensor, value: Tensor) -> Tensor:
    return key.float()[..., None] * value.float()[..., None, :]


def simple_gla(state: Tensor, x: Inputs) -> Step:
    state = state * x["g"].float().exp()[..., None, None] + outer(x["k"], x["v"])
    return state, read(x["q"], state).to(x["v"].dtype)


def gla(state: Tensor, x: Inputs) -> Step:
    state = state * x["g"].float().exp()[..., None] + outer(x["k"], x["v"])
    return state, read(x["q"], state).to(x["v"].dtype)


def delta_rule(state: Tensor, x: Inputs) -> Step:
    state = state + outer(x["k"], x["beta"][..., None] * (x["v"].float() - read(x["k"], state)))
    return state, read(x["q"], state).to(x["v"].dtype)


def gated_delta_rule(state: Tensor, x: Inputs) -> Step:
    return delta_rule(state * x["g"].float().exp()[..., None, None], x)


def rwkv7(state: Tensor, x: Inputs) -> Step:
    removed = outer(x["b"], read(x["a"], state))
    state = state * x["w"].float().exp()[..., None] + removed + outer(x["k"], x["v"])
    return state, read(x["r"], state).to(x["v"].dtype)


RULES = {rule.__name__: rule for rule in (simple_gla, gla, delta_rule, gated_delta_rule, rwkv7)}


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    size: int


def inputs(name: str, shape: Shape) -> Inputs:
    """Under the names that FLA gives them. RWKV-7 has twice the heads at half the size, as its models do."""
    torch.manual_seed(0)
    heads, size = (2 * shape.heads, shape.size // 2) if name == "rwkv7" else (shape.heads, shape.size)

    def normal(*tail: int) -> Tensor:
        return torch.randn(shape.batch, shape.length, heads, *tail, device="cuda")

    def unit() -> Tensor:
        return F.normalize(normal(size), dim=-1)

    x = {"r" if name == "rwkv7" else "q": unit(), "k": unit(), "v": normal(size)}
    if name == "rwkv7":
        key = unit()
        x |= {"w": -0.6 * normal(size).sigmoid(), "a": -key, "b": key * normal(size).sigmoid()}
    if "delta" in name:
        x["beta"] = normal().sigmoid()
    if name in ("simple_gla", "gla", "gated_delta_rule"):
        x["g"] = F.logsigmoid(normal(size) if name == "gla" else normal()) / 16
    return {key: value.bfloat16().requires_grad_() for key, value in x.items()}


def zeros(x: Inputs) -> Tensor:
    batch, _, heads, size = x["v"].shape
    return torch.zeros(batch, heads, size, size, device="cuda")


def ours(name: str) -> Attention:
    def attend(x: Inputs) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            results: Tensor = wavefold.scan(RULES[name], zeros(x), x, dim=1)[1]
        return results

    return attend


def plain(name: str) -> Attention:
    def attend(x: Inputs) -> Tensor:
        state, results = zeros(x), []
        for step in zip(*(it.unbind(1) for it in x.values()), strict=True):
            state, result = RULES[name](state, dict(zip(x, step, strict=True)))
            results.append(result)
        return torch.stack(results, 1)

    return attend


def fla(name: str) -> Attention:
    function = getattr(importlib.import_module(f"fla.ops.{name}"), f"chunk_{name}")
    # This bound on the log decay lets it take its faster path.
    options: dict[str, Any] = {"lower_bound": -0.61} if name == "rwkv7" else {}
    return lambda x: function(**x, scale=1.0, **options)[0]


def inferred(attend: Attention, x: Inputs) -> Sequence[Tensor]:
    with torch.no_grad():
        return [attend(x)]


def trained(attend: Attention, x: Inputs) -> Sequence[Tensor]:
    results = attend(x)
    return results.detach(), *torch.autograd.grad(results, list(x.values()), x["v"].detach())


def error(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    pairs = zip(got, wanted, strict=True)
    return float(torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max())


def graph_ms(call: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return []

    return queued_ms([replay])[0]


def peak_mib(call: Callable[[], object]) -> int:
    """Beyond what is allocated already."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return (torch.cuda.max_memory_allocated() - before) >> 20


def timed(call: Call) -> tuple[Sequence[Tensor], str, int]:
    """Its results, its milliseconds and its mebibytes."""
    results = call()
    return results, f"{graph_ms(call):.3f}", peak_mib(call)


def measure(name: str, shape: Shape, has_peer: bool) -> tuple[pages.Row, str | None]:
    """The rule's row, and why FLA refused a part of it."""
    short, x = inputs(name, shape._replace(length=min(shape.length, 100))), inputs(name, shape)
    off = error(trained(ours(name), short), trained(plain(name), short))
    forward = timed(lambda: inferred(ours(name), x))[1]
    results, training, mebibytes = timed(lambda: trained(ours(name), x))
    row = {
        "Rule": name,
        "Forward": forward,
        "Training": training,
        "MiB": str(mebibytes),
        "Error": f"{off:.0e}",
    }
    if not has_peer:
        return row, None
    theirs, row["FLA's forward"], _ = timed(lambda: inferred(fla(name), x))
    refusal = None
    try:
        theirs, row["FLA's training"], mebibytes = timed(lambda: trained(fla(name), x))
        row["FLA's MiB"] = str(mebibytes)
    except RuntimeError as problem:
        # It refuses some backward passes on Hopper.
        row |= {"FLA's training": "refused", "FLA's MiB": ""}
        refusal = f"FLA refuses to train {name}: {str(problem).splitlines()[0]}"
    return row | {"Difference from FLA": f"{error(results[: len(theirs)], theirs):.0e}"}, refusal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rules", nargs="*", help=f"among {', '.join(RULES)}")
    parser.add_argument("--shape", type=int, nargs=4, default=[8, 2048, 16, 128])
    pages.add_out_option(parser)
    arguments = parser.parse_args()
    if unknown := set(arguments.rules) - set(RULES):
        parser.error(f"unknown rules: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    page, shape = pages.Page(arguments.out / "linear-attention.md", INTRODUCTION), Shape(*arguments.shape)
    has_peer = importlib.util.find_spec("fla") is not None
    rows, refusals = zip(*(measure(name, shape, has_peer) for name in arguments.rules or RULES), strict=True)
    heading = f"Batch {shape.batch}, {shape.length} steps, {shape.heads} heads of {shape.size}"
    conditions = f"{pages.machine()}. Calls are replayed as CUDA graphs."
    page.update(pages.Section(heading, list(rows), conditions, "\n\n".join(filter(None, refusals))))


if __name__ == "__main__":
    main()
