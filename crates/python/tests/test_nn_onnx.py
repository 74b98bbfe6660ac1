"""`torch.onnx.export` of the modules, with both exporters, checked by ONNX Runtime."""

import pytest
import torch
from support import assert_close, leaves
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import wavefold

WIDTH, HIDDEN = 5, 6
both_exporters = pytest.mark.parametrize("dynamo", [False, True])
pytestmark = pytest.mark.filterwarnings("ignore")


def exported(model, arguments, path, **options):
    """The graph's operators, and a function that runs it."""
    # The tests on a GPU collect this file, and need neither.
    import onnx
    import onnxruntime

    torch.onnx.export(model.eval(), arguments, path, verbose=False, **options)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*arguments):
        feed = {
            it.name: tensor.numpy()
            for it, tensor in zip(session.get_inputs(), leaves(arguments), strict=True)
        }
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    return [node.op_type for node in onnx.load(path).graph.node], run


@both_exporters
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", dict(bidirectional=True, dropout=0.5)),
        ("GRU", dict(batch_first=True)),
        ("RNN", dict(bias=False)),
        ("RNN", dict(nonlinearity="relu", bidirectional=True)),
    ],
)
def test_each_layer_is_one_operator_for_any_length_and_batch(kind, options, dynamo, tmp_path):
    module = getattr(wavefold.nn, kind)(WIDTH, HIDDEN, 2, **options)
    sizes = {0: "first", 1: "second"}
    free = dict(dynamic_shapes=[sizes]) if dynamo else dict(input_names=["x"], dynamic_axes={"x": sizes})
    operators, run = exported(module, (torch.randn(4, 3, WIDTH),), tmp_path / "m.onnx", dynamo=dynamo, **free)
    assert operators.count(kind) == 2
    x = torch.randn(7, 2, WIDTH)
    assert_close(run(x), module(x))


@both_exporters
@pytest.mark.parametrize(
    ("kind", "options"), [("LSTM", {}), ("LSTM", dict(proj_size=2)), ("LayerNormLSTM", {})]
)
def test_states_and_cells_that_onnx_has_no_operator_for(kind, options, dynamo, tmp_path):
    module = getattr(wavefold.nn, kind)(WIDTH, HIDDEN, bidirectional=True, **options)

    def arguments():
        return torch.randn(2, 3, WIDTH), (
            torch.randn(2, 3, module.proj_size or HIDDEN),
            torch.randn(2, 3, HIDDEN),
        )

    _, run = exported(module, arguments(), tmp_path / "m.onnx", dynamo=dynamo)
    others = arguments()
    assert_close(run(*others), module(*others))


def test_an_unrolled_graph_refuses_another_length(tmp_path):
    module, free = wavefold.nn.LayerNormLSTM(WIDTH, HIDDEN), dict(x={0: "length", 1: "batch"})
    options = dict(dynamo=False, input_names=["x"], dynamic_axes=free)
    _, run = exported(module, (torch.randn(2, 3, WIDTH),), tmp_path / "m.onnx", **options)
    x = torch.randn(2, 5, WIDTH)
    assert_close(run(x), module(x))
    with pytest.raises(Exception, match="Split"):
        run(torch.randn(3, 3, WIDTH))


class Packing(torch.nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.recurrent = recurrent

    def forward(self, x, lengths):
        output, last = self.recurrent(pack_padded_sequence(x, lengths))
        return pad_packed_sequence(output)[0], last


def test_packed_sequences_keep_their_lengths_as_an_input(tmp_path):
    model, x = Packing(wavefold.nn.GRU(WIDTH, HIDDEN, bidirectional=True)), torch.randn(4, 3, WIDTH)
    operators, run = exported(model, (x, torch.tensor([4, 2, 1])), tmp_path / "m.onnx", dynamo=False)
    assert operators.count("GRU") == 1
    assert_close(run(x, torch.tensor([4, 4, 3])), model(x, torch.tensor([4, 4, 3])))
