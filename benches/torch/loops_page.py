"""The page of users' loops. Its summary and plot are made from its own tables, whichever runs filled them."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import loops_plot
from pages import Page, Section

INTRODUCTION = """\
# Users' loops

`python benches/torch/users_loops.py small matrix nonlinear gated mixed --out docs/tables` writes this page.
[Benchmarks](../benchmarks.md#users-loops) describes the families and the method.

Times are in ms, and training is the forward and the backward pass. The peer is the cell under
`torch.compile` with the whole loop replayed as a CUDA graph, or the eager loop where that is faster.
MiB is PyTorch's peak of allocated memory, inputs included.
The error is relative to the eager loop, over the first 128 steps.
"""
# In a family's mean, no loop counts for more.
LARGEST_SPEED_UP = 50
PLOT = "users-loops.svg"


def inside(folder: Path) -> Page:
    return Page(folder / "users-loops.md", INTRODUCTION)


def heading(family: str) -> str:
    return f"The family `{family}`"


def speed_ups_of(page: Page, family: str) -> loops_plot.Family:
    loops = {}
    for row in page.rows(heading(family)):
        cells = {mode: row.get(f"{mode} speed-up") for mode in loops_plot.MODES}
        if speed_ups := {mode: float(cell) for mode, cell in cells.items() if cell}:
            loops[row["Loop"]] = speed_ups
    return loops


def summarise(page: Page, names: Sequence[str]) -> None:
    """Of those among the named families that the page has."""
    families = {name: loops for name in names if (loops := speed_ups_of(page, name))}
    if not families:
        return
    rows = []
    for name, loops in families.items():
        row = {"Family": name, "Loops": str(len(loops))}
        for mode in loops_plot.MODES:
            if capped := [min(it[mode], LARGEST_SPEED_UP) for it in loops.values() if mode in it]:
                row[f"{mode}: mean"] = f"{statistics.geometric_mean(capped):.1f}"
                row[f"{mode}: worst"] = f"{min(capped):.1f}"
        rows.append(row)
    legend = (
        f"Speed-ups over the peer. Means are geometric, and no loop counts for more than {LARGEST_SPEED_UP}."
    )
    page.path.with_name(PLOT).write_text(loops_plot.draw(families), encoding="utf-8")
    page.update(Section("Summary", rows, legend, f"![Each loop's speed-up over its peer]({PLOT})"))
