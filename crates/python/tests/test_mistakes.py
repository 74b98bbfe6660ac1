"""The modules accept what torch.nn's accept, and otherwise raise the same kind of error."""

import warnings

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import wavefold

KINDS = ["LSTM", "GRU", "RNN"]
ARGUMENTS = (
    "input_size hidden_size num_layers bias batch_first dropout bidirectional proj_size nonlinearity dtype"
).split()
VALUES = [None, True, False, -1, 0, 1, 2, 7, 0.0, 0.5, 2.0, float("nan"), "False", "2", "relu", [2]]
VALUES += [np.int64(2), np.float32(0.5), np.True_, torch.tensor(2), torch.tensor(0.5), torch.int32]
UNCHECKED = ["packed half input", "unbatched input, stacked state", "packed input, half c state"]


def outcome(attempt, *arguments):
    """The kind of its error, or else the shape of its output."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            return attempt(*arguments)[0].data.shape
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("argument", ARGUMENTS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_constructor_argument(kind, argument):
    def attempt(nn, value):
        module = getattr(nn, kind)(**{"input_size": 3, "hidden_size": 5, argument: value})
        return module(torch.zeros(4, 2, module.weight_ih_l0.shape[1]))

    # Whether PyTorch takes True for a hidden size depends on the number of gates.
    values = [it for it in VALUES if not (it is True and argument == "hidden_size")]
    got, wanted = ({repr(it): outcome(attempt, nn, it) for it in values} for nn in (wavefold.nn, torch.nn))
    assert got == wanted


def calls(kind):
    """An input and a state, by name."""
    x, h = torch.zeros(4, 2, 3), torch.zeros(1, 2, 5)
    packed = pack_sequence([x[:, 0], x[:2, 1]])
    inputs = {
        "right": x,
        "unbatched": x[:, 0],
        "packed": packed,
        "none": None,
        "list": [x],
        "array": x.numpy(),
        "vector": x[0, 0],
        "four dimensions": x[None],
        "narrow": x[..., :2],
        "no steps": x[:0],
        "no rows": x[:, :0],
        "integers": x.long(),
        "double": x.double(),
        "narrow and double": x[..., :2].double(),
        "packed narrow": PackedSequence(packed.data[:, :2], packed.batch_sizes),
        "packed cubes": PackedSequence(packed.data[:, None], packed.batch_sizes),
        "packed half": packed.half(),
    }
    states = {
        "right": h,
        "unbatched": h[:, 0],
        "one row": h[:, :1],
        "narrow": h[..., :4],
        "deep": h.expand(2, -1, -1),
        "half": h.half(),
        "double": h.double(),
        "integers": h.long(),
        "number": 0.0,
        "array": h.numpy(),
    }
    if kind == "LSTM":
        states = {name: (it, it) for name, it in states.items()} | {
            "list": [h, h],
            "one": (h,),
            "three": (h, h, h),
            "bare": h,
            "stacked": torch.stack([h, h]),
            "no h": (None, h),
            "no c": (h, None),
            "half c": (h, h.half()),
        }
    else:
        states["pair"] = h, h
    yield from ((f"{name} input", it, None) for name, it in inputs.items())
    for form in ("right", "unbatched", "packed"):
        yield from ((f"{form} input, {name} state", inputs[form], it) for name, it in states.items())


@pytest.mark.parametrize("kind", KINDS)
def test_each_call(kind):
    modules = [getattr(nn, kind)(3, 5) for nn in (wavefold.nn, torch.nn)]
    got, wanted = ({name: outcome(module, *call) for name, *call in calls(kind)} for module in modules)
    for name, expected in wanted.items():
        # There PyTorch checks nothing, and at most stumbles, as on a missing attribute. Any error will do.
        if expected in (AttributeError, IndexError) or name in UNCHECKED:
            assert isinstance(got[name], type), name
        else:
            assert got[name] == expected, name
