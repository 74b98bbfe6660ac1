"""The modules under PyTorch's tools for modules, and `convert`."""

import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_same_function, leaves, random
from torch.nn.utils import parametrizations, parametrize, prune

import wavefold

LENGTH, BATCH, WIDTH = 4, 3, 8
every_kind = pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])


def pair(kind, device="cpu", **options):
    ours, theirs = (
        getattr(it, kind)(WIDTH, WIDTH, 2, device=device, **options) for it in (wavefold.nn, torch.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def compare(ours, theirs, device="cpu"):
    x = random(LENGTH, BATCH, WIDTH, device=device)
    assert_same_function(ours(x), [x, *ours.parameters()], theirs(x), [x, *theirs.parameters()])


def runs_kernels(module):
    return "_Eager" in type(module(torch.zeros(LENGTH, BATCH, WIDTH))[0].grad_fn).__name__


def weight_dropped(module):
    """As AWD-LSTM does it, with a fixed mask."""
    module.raw = module._parameters.pop("weight_hh_l0")
    mask = torch.arange(WIDTH, device=module.raw.device) % 2
    module.register_forward_pre_hook(lambda it, _: setattr(it, "weight_hh_l0", it.raw * mask))
    return module


REWEIGHTINGS = {
    "parametrized": lambda it: parametrizations.weight_norm(it, "weight_hh_l0"),
    "hooked": lambda it: torch.nn.utils.weight_norm(it, "weight_ih_l1"),
    "pruned": lambda it: prune.l1_unstructured(it, "weight_ih_l0", 0.5),
    "dropped": weight_dropped,
}
every_reweighting = pytest.mark.parametrize("reweighted", REWEIGHTINGS.values(), ids=REWEIGHTINGS)
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")


@every_kind
def test_code_that_goes_by_type_finds_them(kind):
    def init(module):
        if isinstance(module, getattr(torch.nn, kind)):
            torch.nn.init.ones_(module.weight_hh_l0)

    assert (torch.nn.Sequential(pair(kind)[0]).apply(init)[0].weight_hh_l0 == 1).all()
    assert not isinstance(wavefold.nn.LayerNormLSTM(2, 2), torch.nn.LSTM)


@every_reweighting
@pytest.mark.parametrize("is_converted", [False, True])
def test_computed_weights_follow_training(reweighted, is_converted, device):
    ours, theirs = pair("LSTM", device)
    ours = wavefold.convert(reweighted(copy.deepcopy(theirs))) if is_converted else reweighted(ours)
    theirs = reweighted(theirs)
    for _ in range(2):
        compare(ours, theirs, device)
        with torch.no_grad():
            for weight in (*ours.parameters(), *theirs.parameters()):
                weight *= 1.5


def test_a_parametrized_module_can_be_copied_and_moved(device):
    ours, theirs = map(REWEIGHTINGS["parametrized"], pair("GRU"))
    compare(ours, theirs)
    compare(copy.deepcopy(ours.double()).to(device, torch.float32), theirs.to(device), device)


def test_weights_stay_where_they_are(device):
    module = pair("LSTM")[0].to(device)
    module.flatten_parameters()
    assert len({it.untyped_storage().data_ptr() for it in module.parameters()}) == 8


def test_a_functional_call_leaves_nothing_behind(device):
    (ours, theirs), other = pair("GRU", device), pair("GRU", device)[1]
    x, weights = torch.randn(LENGTH, BATCH, WIDTH, device=device), dict(other.named_parameters())
    assert_same_function(torch.func.functional_call(ours, weights, (x,)), [weights], other(x))
    compare(ours, theirs, device)


def test_changed_settings_are_seen():
    ours, theirs = pair("GRU")
    compare(ours, theirs)
    for module in (ours, theirs):
        module.batch_first, module.dropout = True, 1.0
    compare(ours, theirs)
    compare(ours.eval(), theirs.eval())


@every_kind
def test_compiling_makes_one_graph(kind, device):
    torch.compiler.reset()
    ours, theirs = pair(kind, device, bidirectional=True)
    compare(torch.compile(torch.nn.Sequential(ours), fullgraph=True, backend="aot_eager"), theirs, device)


def test_compiling_a_transform_or_float64():
    torch.compiler.reset()
    (ours, theirs), x = pair("GRU"), random(2, BATCH, WIDTH)
    slope = torch.compile(torch.func.grad(lambda x: ours(x)[0].sum()), fullgraph=True, backend="eager")
    assert_close(slope(x), torch.autograd.grad(theirs(x)[0].sum(), x), 6e-5)
    exact = torch.compile(ours.double(), fullgraph=True, backend="eager")
    assert_close(exact(x.double()), theirs.double()(x.double()), 1e-13)


@every_reweighting
def test_compiling_with_computed_weights(reweighted):
    torch.compiler.reset()
    ours, theirs = map(reweighted, pair("GRU"))
    compare(torch.compile(torch.nn.Sequential(ours), fullgraph=True, backend="aot_eager"), theirs)


@pytest.mark.parametrize("first", ["torch._dynamo", "wavefold.nn"])
def test_only_these_modules_are_exempt_whichever_is_imported_first(first):
    script = f"""
import {first}, pytest, torch, wavefold.nn
compiled = lambda kind: torch.compile(torch.nn.Sequential(kind(2, 2)), fullgraph=True, backend="eager")
compiled(wavefold.nn.GRU)(torch.zeros(3, 2))
with pytest.raises(Exception, match="RNN, GRU, or LSTM"):
    compiled(torch.nn.GRU)(torch.zeros(3, 2))
"""
    subprocess.run(
        [sys.executable, "-c", script],
        check=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.filterwarnings("error:.*_flat_weights")
def test_exporting_keeps_the_operator(strict):
    ours, theirs = pair("LSTM")
    sizes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(ours, (torch.zeros(7, 5, WIDTH),), dynamic_shapes=sizes, strict=strict)
    assert torch.ops.wavefold.run.default in [node.target for node in program.graph.nodes]
    compare(program.module(), theirs)


@every_kind
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_torchscript_trace_takes_any_length(kind):
    ours, theirs = pair(kind)
    x = torch.randn(LENGTH, BATCH, WIDTH)
    assert_close(torch.jit.trace(ours, torch.zeros(7, 5, WIDTH))(x), theirs(x))


@every_kind
def test_a_stand_in_meets_pytorchs_operator(kind):
    seen = []

    class StandIn(torch.Tensor):
        is_wavefold_stand_in = True

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    (ours, theirs), x = pair(kind), torch.randn(1, BATCH, WIDTH)
    assert_close(ours(x.as_subclass(StandIn)), theirs(x))
    assert getattr(torch, ours.mode.lower()) in seen
    normed = wavefold.nn.LayerNormLSTM(WIDTH, WIDTH)
    assert_close(normed(x.as_subclass(StandIn)), normed(x))
    assert torch.ops.wavefold.run not in seen


@every_kind
def test_convert_changes_only_the_class(kind):
    module = pair(kind, dropout=0.5)[1].eval()
    model, theirs = (
        torch.nn.ModuleDict({"a": module, "b": torch.nn.Sequential(module)}),
        copy.deepcopy(module),
    )
    optimizer, calls = torch.optim.SGD(model.parameters(), lr=0.1), []
    hook = module.register_forward_hook(lambda it, *_: calls.append(it))
    assert wavefold.convert(model) is model and wavefold.convert(module) is module
    assert model["a"] is model["b"][0] is module and type(module) is getattr(wavefold.nn, kind)
    assert runs_kernels(module) and calls == [module] and not module.training
    hook.remove()
    compare(pickle.loads(pickle.dumps(module)), theirs)

    x = torch.randn(LENGTH, BATCH, WIDTH)
    for it, its_optimizer in ((module, optimizer), (theirs, torch.optim.SGD(theirs.parameters(), lr=0.1))):
        leaves(it(x))[0].sum().backward()
        its_optimizer.step()
    compare(module, theirs)


def test_convert_keeps_parametrizations_removable_and_copies_as_they_were():
    with torch.no_grad():
        module = REWEIGHTINGS["parametrized"](pair("GRU")[1])
        theirs = copy.deepcopy(module)
    wavefold.convert(module)
    assert runs_kernels(module) and not runs_kernels(theirs)
    parametrize.remove_parametrizations(module, "weight_hh_l0")
    assert type(module) is wavefold.nn.GRU
    x = torch.randn(LENGTH, BATCH, WIDTH)
    assert_close(module(x), theirs(x))


def test_convert_leaves_subclasses_and_says_so():
    def subclass_of(base):
        class Rectified(base):
            def forward(self, x):
                return [F.relu(it) for it in super().forward(x)]

        torch.manual_seed(0)
        return Rectified(WIDTH, WIDTH)

    model = torch.nn.ModuleDict({"theirs": subclass_of(torch.nn.GRU), "ours": subclass_of(wavefold.nn.GRU)})
    with pytest.warns(UserWarning, match="leaves theirs as it is, since Rectified") as caught:
        wavefold.convert(model)
    assert len(caught) == 1 and not isinstance(model["theirs"], wavefold.nn.GRU)
    compare(model["ours"], model["theirs"])
    with pytest.raises(TypeError, match="takes a torch.nn.Module, but got a dict"):
        wavefold.convert({})
