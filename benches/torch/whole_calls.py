"""Times whole calls from Python beside PyTorch's, after checking their values, and writes the page python.md.

f32, f16      eleven modules of everyday sizes, forward and training; f16 is autocast
host          the host time of a tiny call, in calls of torch.nn.Linear
first-call    the first training call, with an empty cache
batch-sizes   that, and thirty more batch sizes
stacks        LSTMs of 2 to 20 layers in f16, also as CUDA graphs; needs a GPU
cells         a LayerNorm LSTM of torch operations, against its loop; needs a GPU
"""

import argparse
import functools
from collections.abc import Callable

import deep_stacks
import pages
import plain_calls
import torch

INTRODUCTION = """\
# Calls from Python

`python benches/torch/whole_calls.py --out docs/tables` writes this page.
[Benchmarks](../benchmarks.md#calls-from-python) explains the method.

Times are in ms unless a heading says otherwise. Errors are relative to PyTorch in f32, in the L2 norm, of the
worst tensor: wavefold's first, and then PyTorch's own. Means are geometric.
"""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="by default, all that the device can run")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides the everyday sizes, for a quick trial")
    pages.add_out_option(parser)
    arguments = parser.parse_args()
    device, shrink = arguments.device, arguments.shrink
    if shrink < 1:
        parser.error("--shrink must be at least 1")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; try --device cpu --shrink 16")

    parts: dict[str, Callable[[], list[pages.Section]]] = {
        "f32": functools.partial(plain_calls.report_shapes, "f32", device, shrink),
        "f16": functools.partial(plain_calls.report_shapes, "f16", device, shrink),
        "host": functools.partial(plain_calls.report_host_time, device),
        "first-call": functools.partial(plain_calls.report_first_calls, device, shrink, 0),
        "batch-sizes": functools.partial(plain_calls.report_first_calls, device, shrink, 30),
    }
    if device == "cuda":
        parts |= {"stacks": deep_stacks.report_stacks, "cells": deep_stacks.report_cells}
    for name in arguments.parts:
        if name not in parts:
            parser.error(f"there is no part {name!r} on {device}; choose from {', '.join(parts)}")

    page = pages.Page(arguments.out / "python.md", INTRODUCTION)
    machine = pages.machine(device == "cuda")
    # A trial gets sections of its own.
    suffix = " (cpu)" * (device == "cpu") + f" (shrunk by {shrink})" * (shrink > 1)
    for name in arguments.parts or [name for name in parts if name != "first-call"]:
        torch.manual_seed(0)
        # On a CPU, oneDNN fails for an LSTM in f16.
        with torch.backends.mkldnn.flags(enabled=name != "f16", allow_tf32=None):
            sections = parts[name]()
        for section in sections:
            conditions = f"{machine}. {section.conditions}".rstrip()
            page.update(section._replace(heading=section.heading + suffix, conditions=conditions))


if __name__ == "__main__":
    main()
