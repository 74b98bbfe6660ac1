"""Writes a layer down as the native module reads it, in `crates/python/src/cells/description.rs`.

`torch.export` stores this text in users' files, so no operation may change its meaning.
"""

import struct
from typing import Any

from .._graph import Custom, Layer, Node

LEAVES = ("x", "shared_x", "carry", "row_input", "weight", "transposed", "table")


def in_order(layer: Layer) -> list[Node]:
    """The arguments come first. The program takes its tensors in this order."""
    leaves = layer.leaves()
    return [*leaves, *[node for node in layer.nodes() if node not in leaves]]


def describe(layer: Layer, dtypes: list[str]) -> dict[str, Any]:
    """`dtypes` are those in which the last carries and the `ys` are returned."""
    nodes = in_order(layer)
    positions = {node: at for at, node in enumerate(nodes)}
    # Equal layers get equal text.
    streams = {node.attributes[2]: None for node in nodes if node.op == "random"}

    def operation(node: Node) -> dict[str, Any]:
        settings = _settings(node, positions, list(streams))
        return {
            "op": node.op,
            "args": [positions[it] for it in node.args],
            "shape": node.shape,
            "dtype": node.dtype,
            **settings,
        }

    results = [
        {"value": positions[node], "dtype": dtype}
        for node, dtype in zip([*layer.next_carries, *layer.ys], dtypes, strict=True)
    ]
    count = len(layer.carries)
    return {"operations": list(map(operation, nodes)), "carries": results[:count], "ys": results[count:]}


def _settings(node: Node, positions: dict[Node, int], streams: list[int]) -> dict[str, Any]:
    match node.op, node.attributes:
        case "constant", (number,):
            return {"numbers": [_bits(number)]}
        case "random", (distribution, dtype, stream, is_per_row):
            return {"text": distribution, "dtype": dtype, "numbers": [streams.index(stream), int(is_per_row)]}
        case "cast", (dtype,):
            return {"dtype": dtype}
        case "check" | "lookup", (message,):
            return {"text": message}
        case "gather", (bounds,):
            return {"text": bounds.complaint} if bounds and not bounds.are_certain else {}
        case "layout", (layout,):
            return {"numbers": [layout.start, *layout.strides]}
        case "conv", (*sweeps, groups, is_transposed):
            return {
                "numbers": [groups, int(is_transposed), *[number for sweep in sweeps for number in sweep]]
            }
        case "custom", (outputs, inputs):
            body = [positions[it] for it in Custom.of(node).backward()]
            return {"numbers": [outputs, inputs, *sorted(body)]}
        case "result", (output,):
            return {"numbers": [output]}
        case _, (tuple() as axes, *numbers) if node.op not in (*LEAVES, "cotangent"):
            return {"axes": axes, "numbers": [_bits(it) for it in numbers]}
    return {}


def _bits(number: float) -> int:
    """As an `i64`, since JSON has no infinities and would round large integers."""
    if isinstance(number, float):
        return int(struct.unpack("q", struct.pack("d", number))[0])
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)
