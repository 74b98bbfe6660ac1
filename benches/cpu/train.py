"""Times training steps of wavefold.nn's modules and of torch.nn's in turn, on the same weights."""

import argparse
import re
import statistics
import time

import torch

import wavefold.nn

# Batch, hidden size, length and depth.
SHAPES = [
    (4, 16, 100, 1),
    (32, 64, 100, 2),
    (1, 256, 100, 1),
    (32, 256, 50, 2),
    (8, 512, 50, 1),
    (64, 512, 30, 2),
]
TOLERANCE = 1e-3


def step(module: torch.nn.Module, x: torch.Tensor) -> float:
    """Leaves the gradients in the module, and returns the milliseconds."""
    module.zero_grad()
    # As after an optimizer's step, nothing that was made from the weights can be used again.
    with torch.no_grad():
        for weight in module.parameters():
            weight.mul_(0.9999)
    start = time.perf_counter()
    module(x)[0].square().sum().backward()
    return (time.perf_counter() - start) * 1e3


def measure(kind: str, shape: tuple[int, int, int, int], rounds: int) -> list[float]:
    """The least time of each, wavefold's first."""
    batch, hidden, length, depth = shape
    ours, theirs = (getattr(library, kind)(hidden, hidden, depth) for library in (wavefold.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(length, batch, hidden)
    # The second call of a turn finds its own memory in the caches.
    times = [[min(step(module, x), step(module, x)) for module in (ours, theirs)] for _ in range(rounds)]
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        if not (own.grad - other.grad).norm() < TOLERANCE * other.grad.norm():
            raise SystemExit(f"the gradients of {kind} {shape} differ")
    return [min(column) for column in zip(*times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regular expression over the rows' names")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=4)
    flags = parser.parse_args()
    names = {f"{kind} {shape}": (kind, shape) for kind in ("LSTM", "GRU", "RNN") for shape in SHAPES}
    chosen = {name: work for name, work in names.items() if re.search(flags.filter, name)}
    if not chosen or flags.threads < 1 or flags.rounds < 1:
        parser.error("the filter must match a row, and --threads and --rounds must be at least 1")
    torch.set_num_threads(flags.threads)
    torch.manual_seed(0)

    print(f"PyTorch {torch.__version__}, {flags.threads} threads\n")
    print("| Module | wavefold, ms | torch.nn | Speed-up |\n|---|---|---|---|")
    speedups = []
    for name, (kind, shape) in chosen.items():
        ours, theirs = measure(kind, shape, flags.rounds)
        speedups.append(theirs / ours)
        print(f"| {name} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} |", flush=True)
    print(f"\ngeometric mean {statistics.geometric_mean(speedups):.2f}, least {min(speedups):.2f}")


if __name__ == "__main__":
    main()
