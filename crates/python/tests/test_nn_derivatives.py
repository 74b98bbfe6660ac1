"""Second derivatives, the transforms of torch.func, and float64."""

import copy

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support import TOLERANCE, assert_close, assert_same_function, gradients, leaves, random
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import wavefold

LENGTH, BATCH, WIDTH = 4, 3, 6
MODULES = [
    ("LSTM", dict(bidirectional=True, proj_size=3)),
    ("GRU", dict(batch_first=True)),
    ("RNN", dict(bias=False)),
    ("RNN", dict(nonlinearity="relu", bidirectional=True)),
    ("LayerNormLSTM", dict(bidirectional=True)),
]
every_module = pytest.mark.parametrize(("kind", "options"), MODULES)
packed_or_not = pytest.mark.parametrize("is_packed", [False, True])


def made(kind, options, device, num_layers=2):
    module = getattr(wavefold.nn, kind)(WIDTH, WIDTH, num_layers, device=device, **options)
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return module


def example(module, is_packed, device):
    """A tensor, and the function that makes the module's input of it."""
    if not is_packed:
        return random(
            *((BATCH, LENGTH) if module.batch_first else (LENGTH, BATCH)), WIDTH, device=device
        ), lambda x: x
    packed = pack_padded_sequence(
        torch.randn(LENGTH, BATCH, WIDTH, device=device), [2, 4, 1], enforce_sorted=False
    )
    return packed.data.requires_grad_(), lambda data: PackedSequence(data, *packed[1:])


def loss_of(results):
    return sum(result.sin().sum() for result in leaves(results))


def penalty_gradients(module, x, as_input):
    (slope,) = torch.autograd.grad(loss_of(module(as_input(x))), x, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), [x, *module.parameters()])


@every_module
@packed_or_not
def test_float64_is_pytorchs_and_agrees_with_the_kernels(kind, options, is_packed, device):
    module = made(kind, options, device)
    x, as_input = example(module, is_packed, device)
    exact, exact_x = copy.deepcopy(module).double(), x.detach().double().requires_grad_()
    got, sources = lambda: exact(as_input(exact_x)), [exact_x, *exact.parameters()]
    assert {it.dtype for it in leaves(got())} == {torch.float64}
    assert_same_function(got(), sources, module(as_input(x)), [x, *module.parameters()])
    if hasattr(torch.nn, kind):
        theirs = getattr(torch.nn, kind)(WIDTH, WIDTH, 2, device=device, dtype=torch.float64, **options)
        theirs.load_state_dict(exact.state_dict())
        assert_same_function(
            got(), sources, theirs(as_input(exact_x)), [exact_x, *theirs.parameters()], 1e-13
        )


# A difference would now and then straddle the kink of a ReLU.
@pytest.mark.parametrize(("kind", "options"), [it for it in MODULES if "nonlinearity" not in it[1]])
@packed_or_not
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_a_gradient_penalty(kind, options, is_packed, dropout, device):
    """Its gradient is how the kernels' own gradients change as the input moves along its slope."""
    module = made(kind, {**options, "dropout": dropout}, device, 3)
    x, as_input = example(module, is_packed, device)

    def compiled_gradients(x):
        torch.manual_seed(1)
        return torch.autograd.grad(loss_of(module(as_input(x))), [x, *module.parameters()])

    torch.manual_seed(1)
    slope, got = penalty_gradients(module, x, as_input)
    assert_close(slope, compiled_gradients(x)[0], 6e-5)

    def difference(distance):
        step = distance / slope.norm().item()
        above, below = (compiled_gradients(x + sign * step * slope.detach()) for sign in (1, -1))
        return torch.cat([(a - b).flatten() / step for a, b in zip(above, below, strict=True)])

    # Extrapolated, since norms of a few units curve too sharply for one difference.
    wanted = (4 * difference(2e-4) - difference(4e-4)) / 3
    assert_close(torch.cat([it.flatten() for it in got]), wanted, 2e-2)


@pytest.mark.parametrize(("kind", "options"), MODULES[:4])
def test_a_gradient_penalty_is_pytorchs(kind, options, device):
    ours, theirs = made(kind, options, device), getattr(torch.nn, kind)(WIDTH, WIDTH, 2, **options).double()
    theirs.load_state_dict(ours.state_dict())
    x, as_input = example(ours, True, device)
    wanted = penalty_gradients(theirs, x.cpu().double(), lambda it: as_input(it.to(device)).to("cpu"))
    assert_close(penalty_gradients(ours, x, as_input), wanted, 6e-5)


def test_a_tensor_that_is_given_twice_is_counted_once_for_each(device):
    module = made("LSTM", {}, device)
    module.weight_hh_l1 = module.weight_hh_l0
    x, h = random(LENGTH, BATCH, WIDTH, device=device), random(2, BATCH, WIDTH, device=device)
    sources, loss = [x, h, *module.parameters()], loss_of(module(x * h[0], (h, h))[1][1])
    assert_close(
        torch.autograd.grad(loss, sources, create_graph=True), torch.autograd.grad(loss, sources), 6e-5
    )


def test_a_gradient_penalty_under_autocast(device):
    module, x = made("GRU", {}, device), random(LENGTH, BATCH, WIDTH, device=device)
    with torch.autocast(device, torch.bfloat16):
        got = penalty_gradients(module, x, lambda it: it)
    assert_close(got, penalty_gradients(module, x, lambda it: it), TOLERANCE[torch.bfloat16])


def test_first_derivatives_stay_on_the_kernels(monkeypatch, device):
    monkeypatch.setattr("wavefold._plain.run", lambda *_: pytest.fail("ran PyTorch's operations"))
    module, x = made("GRU", {"dropout": 0.5}, device), random(LENGTH, BATCH, WIDTH, device=device)
    assert all(gradient.any() for gradient in gradients(module(x), [x, *module.parameters()]))


@every_module
@packed_or_not
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_gradients_for_each_sample(kind, options, is_packed, device):
    module = made(kind, options, device)
    x, as_input = example(module, is_packed, device)
    samples, weights = torch.randn(2, *x.shape, device=device), dict(module.named_parameters())

    def loss(weights, x):
        return loss_of(torch.func.functional_call(module, weights, (as_input(x),)))

    got = torch.vmap(torch.func.grad(loss), (None, 0))(weights, samples)
    for at, sample in enumerate(samples):
        wanted = torch.autograd.grad(loss(weights, sample), list(weights.values()))
        assert_close([got[name][at] for name in weights], wanted, 6e-5)


@every_module
def test_an_ensemble(kind, options, device):
    modules = [made(kind, options, device) for _ in range(2)]
    x, _ = example(modules[0], False, device)
    weights, _ = torch.func.stack_module_state(modules)
    got = torch.vmap(lambda it: torch.func.functional_call(modules[0], it, (x,))[0])(weights)
    assert_close(got, torch.stack([module(x)[0] for module in modules]))


@every_module
@packed_or_not
def test_jacobians_in_every_mode(kind, options, is_packed, device):
    module = made(kind, options, device)
    x, as_input = example(module, is_packed, device)
    function, tangent = lambda x: leaves(module(as_input(x)))[-1][-1], torch.randn_like(x)
    wanted = torch.autograd.functional.jacobian(function, x)
    assert_close(torch.func.jacrev(function)(x), wanted, 6e-5)
    assert_close(torch.autograd.functional.jacobian(function, x, vectorize=True), wanted, 6e-5)
    result = function(x)
    rows = torch.eye(result.numel(), device=device).view(-1, *result.shape)
    mapped = torch.vmap(lambda row: torch.autograd.grad(result, x, row, retain_graph=True)[0])(rows)
    assert_close(mapped.view_as(wanted), wanted, 6e-5)

    along = wanted.flatten(2) @ tangent.flatten()
    assert_close(torch.func.jvp(function, (x,), (tangent,))[1], along, 6e-5)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent, along, 6e-5)


def test_dropout_under_vmap_follows_its_randomness():
    module, xs = made("GRU", {"dropout": 0.5}, "cpu"), torch.randn(LENGTH, BATCH, WIDTH).expand(2, -1, -1, -1)
    assert_close(*torch.vmap(module, randomness="same")(xs)[0])
    assert not torch.allclose(*torch.vmap(module, randomness="different")(xs)[0])
