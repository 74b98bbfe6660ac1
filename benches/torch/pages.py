"""A benchmark's page of Markdown, which several runs fill, each with the sections that it measured.

`benches/common/page.rs` keeps the pages of the Rust benchmarks by the same rules.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

HEADING = "\n## "
# The cells of a table's row, under the names of their columns.
Row = dict[str, str]


class Section(NamedTuple):
    heading: str
    rows: Sequence[Row]
    # What stands above the table, and below it.
    conditions: str = ""
    remark: str = ""

    def body(self) -> str:
        """Leaves out each column that is empty in every row."""
        named = dict.fromkeys(column for row in self.rows for column in row)
        columns = [column for column in named if any(row.get(column) for row in self.rows)]
        cells = [columns, ["---"] * len(columns), *([row.get(it, "") for it in columns] for row in self.rows)]
        table = "\n".join(
            "| " + " | ".join(it.replace("|", "&#124;") for it in line) + " |" for line in cells
        )
        return "\n\n".join(filter(None, [self.conditions, table, self.remark])) + "\n"


class Page:
    def __init__(self, path: Path, introduction: str) -> None:
        """Creates the folder, so that a bad path fails before anything is timed."""
        self.path, self.introduction = path, introduction
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SystemExit(f"cannot create {path.parent}: {error.strerror}") from None

    def update(self, section: Section) -> None:
        """Prints the section, and replaces the one under its heading, or adds it at the end.

        A section never gives way to one with fewer rows, such as a filter leaves.
        """
        print(f"{HEADING}{section.heading}\n\n{section.body()}", end="", flush=True)
        if len(self.rows(section.heading)) > len(section.rows):
            kept = f'{self.path} keeps "{section.heading}", which has more rows'
            print(f"{kept}; delete that section to replace it", file=sys.stderr)
            return
        bodies = self._bodies() | {section.heading: section.body()}
        sections = (f"{HEADING}{heading}\n\n{body}" for heading, body in bodies.items())
        self.path.write_text(self.introduction + "".join(sections), encoding="utf-8")

    def rows(self, heading: str) -> list[Row]:
        """The table under that heading, if there is one."""
        lines = [line for line in self._bodies().get(heading, "").splitlines() if line.startswith("|")]
        cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
        return [dict(zip(cells[0], row, strict=False)) for row in cells[2:]]

    def _bodies(self) -> dict[str, str]:
        text = self.path.read_text(encoding="utf-8") if self.path.exists() else ""
        parts = (section.partition("\n") for section in text.split(HEADING)[1:])
        return {heading: body.lstrip("\n") for heading, _, body in parts}


def add_out_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default="target/tables", help="the folder for the page (default: %(default)s)"
    )


def machine(is_gpu: bool = True) -> str:
    return f"{torch.cuda.get_device_name() if is_gpu else 'CPU'}, PyTorch {torch.__version__}"


def mean_and_worst(speed_ups: Sequence[float], kind: str = "") -> str:
    subject, mean = f"{kind} speed-up".lstrip(), statistics.geometric_mean(speed_ups)
    return f"The mean {subject} is {mean:.2f}, and the worst is {min(speed_ups):.2f}."
