"""Runs the node tests of the `onnx` package on the CPU, and fails if any gives a wrong result.

It needs numpy, onnx and the wavefold package. Those tests give shapes, axes and pads as inputs, where real
graphs have constants. So one that is refused is tried again with constants for all its inputs but the first.
"""

import re
import sys
import warnings
from collections import Counter
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case import node

import wavefold

# Tests whose expected numbers ONNX Runtime does not give either. docs/onnx.md says why.
DISPUTED = re.compile(
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    "|test_logsoftmax_small_log_probability_.*_expanded.*"
)


def as_array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def results(case: Any, inputs: list[Any], given: int) -> list[Any] | None:
    """The outputs when so many inputs are given and the others are constants, or None if that is refused."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    named = [(info.name, as_array(value)) for info, value in zip(model.graph.input, inputs, strict=True)]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in named[given:])
    try:
        outputs = wavefold.load(model.SerializeToString(), device="cpu", threads=1)(**dict(named[:given]))
    except (TypeError, ValueError):
        return None
    return [outputs[info.name] for info in model.graph.output]


def verdict(case: Any) -> str:
    inputs, expected = case.data_sets[0]
    if not all(
        info.type.HasField("tensor_type") for info in [*case.model.graph.input, *case.model.graph.output]
    ):
        return "refused"
    outputs = results(case, inputs, len(inputs)) or results(case, inputs, 1)
    if outputs is None:
        return "refused"
    for got, want in zip(outputs, map(as_array, expected), strict=True):
        if got.shape != want.shape or not np.allclose(
            got, want.astype(got.dtype), case.rtol, case.atol, equal_nan=True
        ):
            return "disputed" if DISPUTED.fullmatch(case.name) else "wrong"
    return "right"


def main() -> None:
    with warnings.catch_warnings(action="ignore"):
        verdicts = {case.name: verdict(case) for case in node.collect_testcases(None)}
    wrong = [name for name, it in verdicts.items() if it == "wrong"]
    print(f"onnx {onnx.__version__}: {dict(Counter(verdicts.values()))}", *wrong, sep="\n")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
