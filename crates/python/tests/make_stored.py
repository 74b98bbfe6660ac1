"""Writes what a release lets PyTorch users store, for test_stored.py: `python make_stored.py FOLDER`.

Run it with that release's package on the path. The files in tests/stored never change, so a later release
writes into a folder of its own.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from support import assert_close, gradients, leaves, loop_layers
from torch.nn.utils import prune

import wavefold

LENGTH, BATCH, WIDTH = 4, 3, 6


class ManyOperations(torch.nn.Module):
    """A cell with booleans, a tensor for each row, and every operation that a description can name."""

    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout
        self.linear, self.norm = torch.nn.Linear(2 * WIDTH, 2 * WIDTH), torch.nn.LayerNorm(2 * WIDTH)
        self.mixer = torch.nn.Parameter(torch.randn(3, 3))
        self.of_row = torch.nn.Parameter(torch.randn(BATCH, WIDTH))

    def forward(self, carry, step):
        (h, was_positive), (x, is_reset) = carry, step
        h = torch.where(is_reset[:, None], self.of_row, h)
        gate, value = self.norm(self.linear(torch.cat([x, h], -1))).chunk(2, -1)
        value = F.dropout(value.tanh(), self.dropout)
        grid = torch.einsum("bij,jk->bik", value.view(-1, 2, 3), self.mixer).transpose(1, 2)
        outer = grid[:, 1:].sum(1)[:, :, None].expand(-1, 2, 3) * grid.mT.softmax(-1)
        size = h.abs() + 1
        terms = [
            outer.flatten(1),
            F.rms_norm(value, [WIDTH]) * -value.log_softmax(-1),
            size.log() + size.log1p() + size.sqrt() - size.rsqrt() + size**value,
            value.exp() + value.expm1() + value.erf() + (3 * x).floor() + h.detach(),
            torch.maximum(h, x) - torch.minimum(h, x) / size,
            value.amax(-1, keepdim=True) + value.mean(-1, keepdim=True) * (x.floor() == 0),
        ]
        h = torch.lerp(h, (0.1 * sum(terms)).tanh(), gate.sigmoid())
        is_positive = h > 0
        return (h, is_positive), h.masked_fill(is_positive & ~was_positive, 0.5)


class Scan(torch.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.cell = ManyOperations(dropout)

    def forward(self, xs, scan=wavefold.scan_layers):
        return scan([self.cell], [(xs[0], xs[1] > 0)], (xs, xs[..., 0] > 0.5))


class Layers(torch.nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.cells = torch.nn.ModuleList(kind(WIDTH, WIDTH) for kind in kinds)

    def forward(self, xs, scan=wavefold.scan_layers):
        cells = [lambda h, x, cell=cell: (cell(x, h),) * 2 for cell in self.cells]
        return scan(cells, list(xs[: len(cells)]), xs)


class Calls(torch.fx.Interpreter):
    """Notes the arguments of wavefold's operator, which any version of PyTorch can read."""

    def call_function(self, target, args, kwargs):
        results = super().call_function(target, args, kwargs)
        if target is torch.ops.wavefold.run.default:
            text, inputs, *dtypes = args
            inputs = [it.detach().clone().requires_grad_(it.requires_grad) for it in inputs]
            expected = outcome(target(text, inputs, *dtypes), [it for it in inputs if it.requires_grad])
            self.noted = {"arguments": (text, inputs, *dtypes), **expected}
        return results


def outcome(results, sources):
    return {"results": [it.detach() for it in leaves(results)], "gradients": gradients(results, sources)}


def write_modules(folder, xs):
    model = torch.nn.ModuleDict(
        {
            "lstm": wavefold.nn.LSTM(WIDTH, 4, 2, bidirectional=True, proj_size=2),
            "gru": wavefold.nn.GRU(WIDTH, 3, 2, batch_first=True, dropout=0.5).eval(),
            "rnn": wavefold.nn.RNN(WIDTH, 3, 2, "relu", bias=False),
            "layer_norm": wavefold.nn.LayerNormLSTM(WIDTH, 3, bidirectional=True),
            "pruned": prune.l1_unstructured(wavefold.nn.RNN(WIDTH, 3), "weight_hh_l0", 0.5),
        }
    )
    torch.save(model, folder / "modules.pt")
    return {name: outcome(module(xs), [xs, *module.parameters()]) for name, module in model.items()}


def write_program(path, model, xs):
    program = torch.export.export(model, (xs.detach(),))
    for node in program.graph.nodes:
        # It would name this machine's folders.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path)
    module = torch.export.load(path).module()
    calls = Calls(module)
    torch.manual_seed(1)
    results = calls.run(xs)
    names = sorted(name for name, _ in module.named_parameters())
    return {**outcome(results, [xs, *map(module.get_parameter, names)]), "operator": calls.noted}


def main(folder):
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    xs = torch.randn(LENGTH, BATCH, WIDTH, requires_grad=True)
    models = {
        "lstm": wavefold.nn.LSTM(WIDTH, 4, bidirectional=True, proj_size=2),
        "gru-dropout": wavefold.nn.GRU(WIDTH, 4, 2, dropout=0.5),
        "scan": Scan(0.0),
        "scan-dropout": Scan(0.25),
        "equal-layers": Layers([torch.nn.GRUCell] * 2),
        "unequal-layers": Layers([torch.nn.GRUCell, torch.nn.RNNCell]),
    }
    for name in ("scan", "equal-layers", "unequal-layers"):
        assert_close(models[name](xs), models[name](xs, loop_layers))
    expected = {
        "torch": str(torch.__version__),
        "xs": xs,
        "modules": write_modules(folder, xs),
        "programs": {name: write_program(folder / f"{name}.pt2", it, xs) for name, it in models.items()},
    }
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
