"""Deep stacks in f16 on a GPU, each call from idle to idle.

wavefold.nn.LSTM meets torch.nn.LSTM, and a LayerNorm LSTM written in torch operations meets its own loop,
replayed as a CUDA graph.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from pages import Section, mean_and_worst
from timing import Call, checked_errors, compile_all, exact_float32, median_ms
from torch import Tensor

import wavefold

# Batch, hidden size, length and depth.
Shape = tuple[int, int, int, int]
SIZES = [(64, 64, 50), (64, 128, 50), (64, 256, 30), (128, 128, 30)]
STACKS = [(*sizes, depth) for sizes in SIZES for depth in (2, 5, 20)]
CELLS = [(64, 128, 50, 1), (64, 256, 100, 4), (64, 128, 50, 20)]
# What f16 promises, as a relative error in the L2 norm.
TOLERANCE = 1e-2
LEGEND = "Single calls in f16. Shapes are batch x hidden size x length x depth. Speed-ups are of plain calls."


class Contest(NamedTuple):
    shape: Shape
    ours: Call
    theirs: Call
    # The same in f32.
    reference: Call
    is_theirs_graphed: bool = False


class LayerNormCell(torch.nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.from_x, self.from_h = (torch.nn.Linear(size, 4 * size, bias=False) for _ in range(2))
        self.norm_x, self.norm_h, self.norm_c = (torch.nn.LayerNorm(size * gates) for gates in (4, 4, 1))
        # With gains of 1, a deep stack is chaotic, and no two precisions agree.
        for norm, gain in ((self.norm_x, 0.4), (self.norm_h, 0.1), (self.norm_c, 0.5)):
            torch.nn.init.constant_(norm.weight, gain)

    def forward(self, carry: tuple[Tensor, Tensor], x: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        h, c = carry
        i, f, g, o = (self.norm_x(self.from_x(x)) + self.norm_h(self.from_h(h))).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * self.norm_c(c).tanh()
        return (h, c), h


def stack_contests(shape: Shape) -> tuple[Contest, Contest]:
    """The forward call in eval mode, and a training step, which gives the gradients of input and weights."""
    batch, hidden, length, depth = shape
    theirs, ours = (kind(hidden, hidden, depth, device="cuda") for kind in (torch.nn.LSTM, wavefold.nn.LSTM))
    # With PyTorch's small weights, the top of a deep stack would not depend on the input.
    for name, weight in theirs.named_parameters():
        weight.data *= 4.0 if name.startswith("weight_ih") else 1.0
    ours.half().load_state_dict(theirs.half().state_dict())
    x, seed = torch.randn(2, length, batch, hidden, device="cuda", dtype=torch.float16)

    def calls(module: Any, x: Tensor, seed: Tensor) -> tuple[Call, Call]:
        sources = [x.clone().requires_grad_(), *module.parameters()]

        # In training mode, cuDNN saves what a backward pass would need, even under no_grad.
        evaluated = copy.deepcopy(module).eval()
        evaluated.flatten_parameters()
        module.flatten_parameters()

        @torch.no_grad()
        def forward() -> list[Tensor]:
            return [evaluated(x)[0]]

        return forward, lambda: torch.autograd.grad(module(sources[0])[0], sources, seed)

    sides = (
        calls(ours, x, seed),
        calls(theirs, x, seed),
        calls(copy.deepcopy(theirs).float(), x.float(), seed.float()),
    )
    forward, training = (Contest(shape, *three) for three in zip(*sides, strict=True))
    return forward, training


def cell_contest(shape: Shape) -> Contest:
    batch, hidden, length, depth = shape
    cells = [LayerNormCell(hidden).to("cuda", torch.float16).eval() for _ in range(depth)]
    exact = [copy.deepcopy(cell).float() for cell in cells]
    xs = torch.randn(length, batch, hidden, device="cuda", dtype=torch.float16)
    zeros = torch.zeros_like(xs[0])

    @torch.no_grad()
    def scan() -> list[Tensor]:
        return [wavefold.scan_layers(cells, [(zeros, zeros)] * depth, xs)[1]]

    @torch.no_grad()
    def loop(cells: list[LayerNormCell], xs: Tensor, zeros: Tensor) -> list[Tensor]:
        steps = list(xs)
        for cell in cells:
            carry = zeros, zeros
            for step in range(length):
                carry, steps[step] = cell(carry, steps[step])
        return [torch.stack(steps)]

    return Contest(
        shape, scan, lambda: loop(cells, xs, zeros), lambda: loop(exact, xs.float(), zeros.float()), True
    )


def graphed(call: Call) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def report(title: str, peer: str, contests: Sequence[Contest]) -> Section:
    rows, speed_ups = [], []
    for contest in contests:
        name = "x".join(map(str, contest.shape))
        with exact_float32():
            wanted = contest.reference()
        our_error, their_error = checked_errors(name, contest.ours(), contest.theirs(), wanted, TOLERANCE)
        theirs = median_ms(graphed(contest.theirs) if contest.is_theirs_graphed else contest.theirs)
        ours, replayed = median_ms(contest.ours), median_ms(graphed(contest.ours))
        speed_ups.append(theirs / ours)
        times = {"wavefold": f"{ours:.3f}", "The same, graphed": f"{replayed:.3f}", peer: f"{theirs:.3f}"}
        errors = f"{our_error:.1e}, {their_error:.1e}"
        rows.append({"Shape": name, **times, "Speed-up": f"{theirs / ours:.1f}", "Errors": errors})
    return Section(title, rows, LEGEND, mean_and_worst(speed_ups))


def report_stacks() -> list[Section]:
    forward, training = zip(*map(stack_contests, STACKS), strict=True)
    compile_all([contest.ours for contest in training])
    return [
        report("LSTM, forward", "torch.nn.LSTM", forward),
        report("LSTM, training step", "torch.nn.LSTM", training),
    ]


def report_cells() -> list[Section]:
    cells = [cell_contest(shape) for shape in CELLS]
    compile_all([contest.ours for contest in cells])
    return [report("LayerNorm LSTM in torch operations, forward", "Loop, graphed", cells)]
