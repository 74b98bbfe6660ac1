"""Graphs that are built here, against ONNX Runtime."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import wavefold


def graph_of(nodes, dims, **constants):
    x, y = (
        helper.make_tensor_value_info(*it)
        for it in [("x", TensorProto.FLOAT, dims), ("y", TensorProto.FLOAT, None)]
    )
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "graph", [x], [y], tensors)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9
    ).SerializeToString()


def assert_agrees(graph, *shapes):
    ours, theirs = wavefold.load(graph, device="cpu"), onnxruntime.InferenceSession(graph)
    for shape in shapes:
        x = np.random.default_rng(0).normal(size=shape).astype("f4")
        np.testing.assert_allclose(ours(x=x)["y"], theirs.run(None, {"x": x})[0], atol=1e-4, strict=True)


def test_nodes_may_come_in_any_order():
    result = helper.make_tensor_value_info("inner", TensorProto.FLOAT, None)
    nodes = [helper.make_node("Neg", ["sum"], ["inner"]), helper.make_node("Add", ["late", "x"], ["sum"])]
    branch = helper.make_graph(nodes, "branch", [], [result])
    choice = helper.make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch)
    graph = graph_of([choice, helper.make_node("Relu", ["x"], ["late"])], [2], yes=True)
    assert wavefold.load(graph, device="cpu")(x=[-1, 3])["y"].tolist() == [1, -6]


def test_nodes_in_a_circle_are_refused():
    nodes = [helper.make_node("Add", ["x", "z"], ["y"]), helper.make_node("Neg", ["y"], ["z"])]
    with pytest.raises(ValueError, match="`z` is neither an input"):
        wavefold.load(graph_of(nodes, [3]), device="cpu")


@pytest.mark.parametrize(
    "op, settings", [("DepthToSpace", {}), ("DepthToSpace", {"mode": "CRD"}), ("SpaceToDepth", {})]
)
def test_depth_and_space_change_places(op, settings):
    node = helper.make_node(op, ["x"], ["y"], blocksize=2, **settings)
    assert_agrees(graph_of([node], ["batch", 12, 4, "width"]), [2, 12, 4, 6], [1, 12, 4, 2])


@pytest.mark.parametrize("onesided", [0, 1])
@pytest.mark.parametrize("optional", [["window"], ["", "size"]])
def test_a_short_time_transform_takes_any_length(onesided, optional):
    node = helper.make_node("STFT", ["x", "step", *optional], ["y"], onesided=onesided)
    graph = graph_of([node], ["batch", "samples", 1], step=5, size=12, window=np.hanning(12).astype("f4"))
    assert_agrees(graph, [2, 12, 1], [1, 43, 1])
    with pytest.raises(ValueError, match="at least 12"):
        wavefold.load(graph, device="cpu")(x=np.zeros((1, 11, 1)))


class Decoder(torch.nn.Module):
    """It appends each step's result until their sum passes a threshold."""

    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(4, 4)

    def forward(self, x):
        results, total = [], x.abs().sum() * 0
        for _ in range(12):
            x = torch.tanh(self.cell(x)) + x
            results.append(x)
            total = total + x.abs().mean()
            if bool(total > 6):
                break
        return torch.stack(results, 1) * 2


class Trimmed(torch.nn.Module):
    def forward(self, x):
        count = (x[0] > 0).sum()
        return x[:, count - 7 : count].cumsum(1)


class Repeated(torch.nn.Module):
    def forward(self, x):
        for _ in range(int((x > 1).sum())):
            x = x.sin() + 0.5
        return x


def exported(module):
    file = io.BytesIO()
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(torch.jit.script(module), (torch.ones(2, 4),), file, dynamo=False, **names)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize("kind", [Decoder, Trimmed, Repeated])
def test_a_size_may_depend_on_data(kind, device):
    module, shapes = kind(), set()
    model = wavefold.load(exported(module), device=device)
    assert list(model.inputs) == ["x"]
    for rows, scale in [(1, 0), (2, 0.3), (3, 1), (2, 2), (1, -9), (1, 9)]:
        x = torch.randn(rows, 4) * scale
        wanted = module(x).detach().numpy()
        np.testing.assert_allclose(model(x=x.numpy())["y"], wanted, atol=1e-4, strict=True)
        shapes.add(wanted.shape[1:])
    assert kind is Repeated or len(shapes) > 2


def test_einsum_avoids_an_outer_product():
    size, draw = 600, np.random.default_rng(0).normal
    b, c = (draw(size=(size, size)).astype("f4") / size for _ in range(2))
    node = helper.make_node("Einsum", ["x", "b", "c"], ["y"], equation="ia,jb,ij->ab")
    x = draw(size=(size, size)).astype("f4")
    y = wavefold.load(graph_of([node], [size, size], b=b, c=c), device="cpu")(x=x)["y"]
    np.testing.assert_allclose(y, x.T @ c @ b, atol=1e-6)
