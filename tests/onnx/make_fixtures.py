"""Turns each graph in graphs/ into fixtures/, with ONNX Runtime's results.

It needs numpy, onnx, onnxruntime and safetensors. An input whose name starts with `w_` becomes a random
initializer. Each graph is saved twice: as written, and with the sizes of the first call fixed.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import save_file

HERE = Path(__file__).parent
CALLS = [{"time": 7, "batch": 3, "rows": 3}, {"time": 4, "batch": 1, "rows": 1}]


def shape_of(info: Any, sizes: dict[str, int]) -> list[int]:
    return [dim.dim_value or sizes[dim.dim_param] for dim in info.type.tensor_type.shape.dim]


def draw(info: Any, sizes: dict[str, int], rng: Any) -> Any:
    shape = shape_of(info, sizes)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
    if info.name == "lengths":
        return rng.integers(1, sizes["time"] + 1, shape).astype(dtype)
    if dtype == np.uint8:
        return rng.integers(0, 256, shape).astype(dtype)
    return (rng.integers(-9, 9, shape) if info.name == "tokens" else rng.uniform(-1, 1, shape)).astype(dtype)


def make(source: Path, folder: Path) -> None:
    model, rng = onnx.parser.parse_model(source.read_text()), np.random.default_rng(0)
    graph = model.graph
    given = [info for info in graph.input if not info.name.startswith("w_")]
    for info in graph.input:
        if info not in given:
            graph.initializer.append(onnx.numpy_helper.from_array(draw(info, {}, rng), info.name))
    onnx.save(model, folder / f"{source.stem}.onnx")

    session = onnxruntime.InferenceSession(model.SerializeToString())
    arrays: dict[str, Any] = {}
    for call, sizes in enumerate(CALLS):
        inputs = {info.name: draw(info, sizes, rng) for info in given}
        outputs = zip(graph.output, session.run(None, inputs), strict=True)
        arrays |= {f"{call}/in/{name}": array for name, array in inputs.items()}
        arrays |= {f"{call}/out/{info.name}": array for info, array in outputs}
    save_file(arrays, folder / f"{source.stem}.safetensors")

    for info in given:
        for dim, length in zip(info.type.tensor_type.shape.dim, shape_of(info, CALLS[0]), strict=True):
            dim.dim_value = length
    onnx.save(model, folder / f"{source.stem}-fixed.onnx")


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    (HERE / "fixtures").mkdir(exist_ok=True)
    for path in sorted((HERE / "graphs").glob("*.txt")):
        make(path, HERE / "fixtures")
