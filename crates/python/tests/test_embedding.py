"""Models from bytes, streams, and calls from several threads."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save

import wavefold

CARRIES = {"h_0": "h_n", "c_0": "c_n"}
SIGNAL = np.random.default_rng(0).normal(size=(12, 2, 3)).astype("f4")


@pytest.fixture
def lstm():
    return torch.nn.LSTM(3, 8, 2)


def loaded(lstm, device="cpu"):
    return wavefold.load(save(lstm.state_dict()), device=device, batch_first=False)


def fading_sum(rows="batch"):
    """`next = state * decay + x`, with a state that is not optional."""
    value = lambda name, dims: helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)  # noqa: E731
    nodes = [
        helper.make_node("Mul", ["state", "decay"], ["kept"]),
        helper.make_node("Add", ["kept", "x"], ["next"]),
    ]
    inputs = [value("x", ["batch" if rows == "batch" else 1, 2]), value("state", [rows, 2])]
    decay = numpy_helper.from_array(np.full(2, 0.75, "f4"), "decay")
    graph = helper.make_graph(nodes, "fading", inputs, [value("next", [rows, 2])], [decay])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_a_model_loads_from_the_bytes_of_any_format(lstm, kind):
    checkpoint = io.BytesIO()
    torch.save({"epoch": 3, "model_state_dict": lstm.state_dict()}, checkpoint)
    for content in save(lstm.state_dict()), checkpoint.getvalue():
        output = wavefold.load(kind(content), device="cpu", batch_first=False)(input=SIGNAL)["output"]
        np.testing.assert_allclose(output, lstm(torch.tensor(SIGNAL))[0].detach(), atol=1e-6)
    graph = wavefold.load(kind(fading_sum().SerializeToString()), device="cpu")
    assert graph(x=[[1, 2]], state=[[4, 4]])["next"].tolist() == [[4, 5]]


class Results(dict):
    pass


def test_a_checkpoint_may_hold_metrics_attributes_and_subclasses(lstm):
    def opened(content):
        file = io.BytesIO()
        torch.save(content, file)
        return wavefold.load(file.getvalue(), device="cpu", batch_first=False)

    state, loss = lstm.state_dict(), torch.tensor(0.5)
    state["weight_ih_l0"].note = "pretrained"
    model = opened(Results(model=Results(state), metrics={"loss": loss}, best={0.5: loss, 0.7: loss}))
    np.testing.assert_array_equal(model(input=SIGNAL)["output"], loaded(lstm)(input=SIGNAL)["output"])
    with pytest.raises(ValueError, match="its tensors are beyond the limit"):
        opened([[loss] * 2000] * 3000)


def test_bytes_that_are_no_whole_model_are_refused(tmp_path, monkeypatch):
    onnx.save(
        fading_sum(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    monkeypatch.chdir(tmp_path)
    for content, message in [
        (b"", "<bytes>: the file is empty"),
        ((tmp_path / "m.onnx").read_bytes(), "`m.data`, so the model must be opened by its path"),
    ]:
        with pytest.raises(ValueError, match=message):
            wavefold.load(content, device="cpu")


def test_chunks_of_any_length_give_what_one_call_does(lstm, device):
    model = loaded(lstm, device)
    whole, stream = model(input=SIGNAL, h_0=None), model.stream()
    for _ in range(2):
        chunks = [stream(input=chunk)["output"] for chunk in np.split(SIGNAL, [1, 2, 7])]
        np.testing.assert_allclose(np.concatenate(chunks), whole["output"], atol=1e-5)
        np.testing.assert_allclose(stream.state["c_0"], whole["c_n"], atol=1e-5)
        stream.reset()


def test_a_state_moves_to_another_stream_and_nothing_else_changes_it(lstm):
    model = loaded(lstm)
    first = model.stream(CARRIES)
    first(input=SIGNAL[:5])["h_n"].fill(9)
    first.state["h_0"].fill(9)
    with pytest.raises(ValueError, match="has shape"):
        first(input=np.zeros((1, 2, 4)))
    second = model.stream(CARRIES, **first.state)
    for stream in first, second:
        np.testing.assert_allclose(
            stream(input=SIGNAL[5:])["output"], model(input=SIGNAL)["output"][5:], atol=1e-6
        )


def test_a_state_starts_as_zeros_and_fades_to_zero():
    stream = wavefold.load(fading_sum().SerializeToString(), device="cpu").stream(
        {"state": "next"}, x=[[0, 0]]
    )
    assert stream(x=[[4, -4]])["next"].tolist() == [[4, -4]]
    assert stream()["next"].tolist() == [[3, -3]]
    for _ in range(400):
        stream()
    assert stream.state["state"].tolist() == [[0, 0]]


def test_a_streams_mistakes_are_named(lstm):
    model, unsized = loaded(lstm), wavefold.load(fading_sum("rows").SerializeToString(), device="cpu")
    for mistake, kind, message in [
        (lambda: model.stream({"h": "h_n"}), ValueError, "no input `h` among"),
        (lambda: model.stream({"h_0": "h"}), ValueError, "no output `h` among"),
        (lambda: model.stream({"h_0": "h_n"}), ValueError, "`c_0` is not carried"),
        (lambda: model.stream({"h_0": "h_n", "input": "c_n"}), ValueError, "`c_n` .* cannot be carried"),
        (lambda: unsized.stream(), TypeError, "must be a dict"),
        (lambda: model(SIGNAL), TypeError, "by name, which are: input, h_0, c_0"),
        (lambda: wavefold.load(io.BytesIO()), TypeError, "a path or a file's bytes"),
        (lambda: model.stream(["h_0"]), TypeError, "must be a dict"),
        (
            lambda: unsized.stream({"state": "next"})(x=[[1, 2]]),
            ValueError,
            "size `rows` of the state `state`",
        ),
    ]:
        with pytest.raises(kind, match=message):
            mistake()


def test_threads_that_call_at_once_get_the_bits_of_lone_calls(lstm, device):
    model = loaded(lstm, device)
    signals = [np.tile(SIGNAL, (20 + at, 1, 1)) for at in range(4)]
    wanted = [model(input=signal)["output"] for signal in signals]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda signal: model(input=signal)["output"], signals * 10))
    for output, lone in zip(outputs, wanted * 10, strict=True):
        np.testing.assert_array_equal(output, lone)
