import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file
from support import assert_close

import wavefold

FIXTURES = Path(__file__).parents[3] / "tests/onnx/fixtures"


@pytest.fixture
def saved(tmp_path):
    module, path = torch.nn.RNN(3, 8, 2, nonlinearity="relu", batch_first=True), tmp_path / "rnn.safetensors"
    save_file(module.state_dict(), path)
    return module, path


def test_a_state_dict_runs_on_arrays_of_any_type_and_order(saved, device):
    module, path = saved
    model = wavefold.load(path, device=device, batch_first=True, nonlinearity="relu")
    assert model.inputs == {"input": ("batch", "length", 3), "h_0": (2, "batch", 8)}
    x = np.random.default_rng(0).normal(size=(3, 5, 4)).T
    outputs = model(input=x)
    assert list(outputs) == list(model.outputs) == ["output", "h_n"]
    assert_close([torch.from_numpy(it) for it in outputs.values()], module(torch.tensor(x).float()))


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">i2", "u4", "i8", "u8", "f2", ">f4", "f8", "g"])
def test_every_dtype_of_an_input_gives_the_same_outputs(saved, dtype):
    model = wavefold.load(saved[1], device="cpu", batch_first=True, nonlinearity="relu")
    x = np.arange(-6, 6).reshape(2, 2, 3).astype(dtype)
    np.testing.assert_array_equal(
        model(input=x)["output"], model(input=x.astype("f4"))["output"], strict=True
    )


def load(module, folder, /, **options):
    save_file(module.state_dict(), folder / "model.safetensors")
    return wavefold.load(folder / "model.safetensors", device="cpu", **options)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch_first", [True, False])
def test_a_layer_norm_lstm_reloads_as_itself(tmp_path, bias, batch_first):
    module = wavefold.nn.LayerNormLSTM(8, 16, 2, bias, batch_first, bidirectional=batch_first)
    for weight in module.parameters():
        torch.nn.init.uniform_(weight, -0.5, 0.5)
    x = torch.randn(5, 3, 8)
    output, states = module(x)
    outputs = load(module, tmp_path, batch_first=batch_first)(input=x.numpy())
    assert_close([torch.from_numpy(it) for it in outputs.values()], [output, *states])


def test_what_a_state_dict_does_not_record_is_not_guessed(tmp_path):
    nn, rows = torch.nn, {"input": np.zeros((3, 8))}
    whole = nn.Sequential(nn.Linear(8, 8), nn.GRU(8, 8), nn.Linear(8, 8))
    lstm = load(nn.LSTM(8, 16, batch_first=True), tmp_path)
    assert list(lstm.inputs) == ["input", "h_0", "c_0"]
    for mistake, message in [
        (lambda: lstm(input=np.zeros((1, 20, 8))), "`batch_first` true or false"),
        (lambda: load(whole, tmp_path), "not use `0.bias`, `0.weight`, `2.bias`, `2.weight`; export .* ONNX"),
        (lambda: load(wavefold.nn.RNN(8, 8, nonlinearity="relu"), tmp_path), "`nonlinearity`"),
        (lambda: load(nn.GRUCell(8, 8), tmp_path, inputs_like=rows)(**rows), "ambiguous"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()
    gru = load(whole, tmp_path, module="1", inputs_like=rows)
    assert_close(torch.from_numpy(gru(**rows)["output"]), whole[1](torch.zeros(3, 8))[0])


@pytest.mark.parametrize("graph", ["recurrent", "heads", "algebra", "doubles"])
def test_an_onnx_graph_gives_what_was_recorded_in_the_same_dtypes(graph):
    arrays = load_file(FIXTURES / f"{graph}.safetensors")
    model = wavefold.load(FIXTURES / f"{graph}.onnx", device="cpu")
    outputs = model(**{name: arrays[f"0/in/{name}"] for name in model.inputs})
    assert outputs
    for name, output in outputs.items():
        np.testing.assert_allclose(output, arrays[f"0/out/{name}"], atol=1e-5, strict=True)


def test_pytorch_is_not_needed(saved):
    code = "import sys; sys.modules['torch'] = None; import wavefold; "
    code += "model = wavefold.load(sys.argv[1], device='cpu', nonlinearity='relu'); "
    code += "print(model(input=[[[1, 2, 3]]])['output'].shape)"
    assert subprocess.check_output([sys.executable, "-c", code, saved[1]], text=True) == "(1, 1, 8)\n"


def test_mistakes_are_named(saved, tmp_path):
    model = wavefold.load(saved[1], device="cpu", batch_first=True, nonlinearity="relu")
    (tmp_path / "notes.txt").write_text("no model")
    for mistake, kind, message in [
        (lambda: wavefold.load(tmp_path / "absent"), FileNotFoundError, "absent"),
        (lambda: wavefold.load(tmp_path / "notes.txt"), ValueError, "notes.txt"),
        (lambda: wavefold.load(saved[1], device="tpu"), ValueError, "unknown device `tpu`"),
        (lambda: wavefold.load(saved[1], precision="f8"), ValueError, "unknown precision `f8`"),
        (lambda: model(), ValueError, "missing input `input`"),
        (lambda: model(input=np.zeros((2, 2, 4))), ValueError, r"has shape \[2, 2, 4\]"),
        (lambda: model(input=np.zeros((2, 3))), ValueError, "`inputs_like`"),
        (lambda: model(input=np.zeros((2, 2, 3)), lengths=[2, 1]), ValueError, "`inputs_like`"),
        (lambda: model(input=["text"]), TypeError, "real numbers"),
        (lambda: model(input=[[[1, 2, 1e39]]]), ValueError, "`input` takes f32, but 1e39 is beyond"),
    ]:
        with pytest.raises(kind, match=message):
            mistake()
