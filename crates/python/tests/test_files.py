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


def test_an_onnx_graph_gives_what_was_recorded():
    arrays = load_file(FIXTURES / "recurrent.safetensors")
    model = wavefold.load(FIXTURES / "recurrent.onnx", device="cpu")
    outputs = model(**{name: arrays[f"0/in/{name}"] for name in model.inputs})
    assert outputs
    for name, output in outputs.items():
        np.testing.assert_allclose(output, arrays[f"0/out/{name}"], atol=1e-5)


def test_pytorch_is_not_needed(saved):
    code = "import sys; sys.modules['torch'] = None; import wavefold; "
    code += "print(wavefold.load(sys.argv[1], device='cpu')(input=[[[1, 2, 3]]])['output'].shape)"
    assert subprocess.check_output([sys.executable, "-c", code, saved[1]], text=True) == "(1, 1, 8)\n"


def test_mistakes_are_named(saved, tmp_path):
    model = wavefold.load(saved[1], device="cpu")
    (tmp_path / "notes.txt").write_text("no model")
    for mistake, kind, message in [
        (lambda: wavefold.load(tmp_path / "absent"), FileNotFoundError, "absent"),
        (lambda: wavefold.load(tmp_path / "notes.txt"), ValueError, "notes.txt"),
        (lambda: wavefold.load(saved[1], device="tpu"), ValueError, "unknown device `tpu`"),
        (lambda: wavefold.load(saved[1], precision="f8"), ValueError, "unknown precision `f8`"),
        (lambda: model(), ValueError, "missing input `input`"),
        (lambda: model(input=np.zeros((2, 2, 4))), ValueError, r"has shape \[2, 2, 4\]"),
        (lambda: model(input=["text"]), TypeError, "real numbers"),
        (lambda: model(input=[[[1, 2, 2**40]]]), ValueError, "an integer beyond"),
    ]:
        with pytest.raises(kind, match=message):
            mistake()
