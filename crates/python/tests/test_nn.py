import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import TOLERANCE, assert_close, assert_same_function, error, gradients, loop_layers, random
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence

import wavefold
from wavefold import _cache
from wavefold._programs import gpu_precision, products_of

LENGTH, BATCH, HIDDEN = 6, 5, 16

OPTIONS = [
    ("LSTM", dict()),
    ("LSTM", dict(num_layers=3, input_size=HIDDEN)),
    ("LSTM", dict(num_layers=2, bias=False, batch_first=True)),
    ("LSTM", dict(num_layers=2, bidirectional=True, proj_size=8)),
    ("GRU", dict(num_layers=3)),
    ("GRU", dict(num_layers=2, bidirectional=True, batch_first=True)),
    ("RNN", dict(num_layers=2, input_size=HIDDEN, bias=False)),
    ("RNN", dict(num_layers=2, nonlinearity="relu", bidirectional=True)),
]


def pair(kind, device="cpu", input_size=7, **options):
    theirs = getattr(torch.nn, kind)(input_size, HIDDEN, device=device, **options)
    ours = getattr(wavefold.nn, kind)(input_size, HIDDEN, device=device, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def states(module, device, *batch):
    passes = module.num_layers * (1 + module.bidirectional)
    h = random(passes, *batch, module.proj_size or HIDDEN, device=device)
    return (h, random(passes, *batch, HIDDEN, device=device)) if "LSTM" in type(module).__name__ else h


def compare(ours, theirs, arguments, sources=()):
    got, wanted = ours(*arguments()), theirs(*arguments())
    assert_same_function(got, [*sources, *ours.parameters()], wanted, [*sources, *theirs.parameters()])
    return got, wanted


@pytest.mark.parametrize(("kind", "options"), OPTIONS)
def test_results_and_gradients_are_pytorchs(kind, options, device):
    ours, theirs = pair(kind, device, **options)
    x = random(*((BATCH, LENGTH) if ours.batch_first else (LENGTH, BATCH)), ours.input_size, device=device)
    hx = states(ours, device, BATCH)
    compare(ours, theirs, lambda: (x, hx), [x, hx])
    with torch.no_grad():
        assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(("kind", "options"), OPTIONS)
def test_modules_start_print_and_save_as_pytorchs(kind, options):
    options = {"input_size": 7, "hidden_size": HIDDEN, **options}
    theirs = getattr(torch.nn, kind)(**options)
    torch.manual_seed(0)
    ours = pickle.loads(pickle.dumps(copy.deepcopy(getattr(wavefold.nn, kind)(**options))))
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict(), 0)
    assert ours.mode == theirs.mode
    assert [len(it) for it in ours.all_weights] == [len(it) for it in theirs.all_weights]
    assert_close(ours.all_weights, theirs.all_weights, 0)
    theirs.load_state_dict(ours.state_dict())


@pytest.mark.parametrize(("kind", "options"), [OPTIONS[1], OPTIONS[5]])
def test_packed_sequences(kind, options, device):
    ours, theirs = pair(kind, device, **options)
    x, hx = random(LENGTH, BATCH, ours.input_size, device=device), states(ours, device, BATCH)
    arguments = lambda: (pack_padded_sequence(x, [2, 6, 1, 4, 4], enforce_sorted=False), hx)  # noqa: E731
    (got, _), (wanted, _) = compare(ours, theirs, arguments, [x, hx])
    assert all(torch.equal(a, b) for a, b in zip(got[1:], wanted[1:], strict=True))


def test_an_input_may_have_no_batch_or_an_empty_one():
    ours, theirs = pair("LSTM", num_layers=2, batch_first=True)
    x, hx = random(LENGTH, 7), states(ours, "cpu")
    compare(ours, theirs, lambda: (x, hx), [x, hx])
    output, (h, _) = ours(torch.zeros(0, LENGTH, 7))
    assert (output.shape, h.shape) == ((0, LENGTH, HIDDEN), (2, 0, HIDDEN))
    assert not any(gradient.any() for gradient in gradients(output, ours.parameters()))


def test_strided_inputs_unused_outputs_and_frozen_weights(device):
    ours, theirs = pair("LSTM", device, num_layers=3, input_size=HIDDEN)
    for module in (ours, theirs):
        module.weight_hh_l1.requires_grad_(False)
    x = torch.randn(BATCH, LENGTH, 2 * HIDDEN, device=device).transpose(0, 1)[..., ::2]
    h = torch.randn(1 + 3 * BATCH * HIDDEN, device=device)[1:].view(3, BATCH, HIDDEN)
    for module in (ours, theirs):
        module(x, (h, h))[1][1].sum().backward()
    assert ours.weight_hh_l1.grad is None
    assert_close([it.grad for it in ours.parameters()], [it.grad for it in theirs.parameters()], 6e-5)


def test_every_change_of_a_weight_is_seen(device):
    ours, theirs = pair("GRU", device, num_layers=3)
    x = torch.randn(LENGTH, BATCH, 7, device=device)
    for module in (ours, theirs):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.5, fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            module(x)[0].square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            module(x)
            module.weight_hh_l2.data[3, 5] += 2
    with torch.no_grad():
        assert_close(ours(x), theirs(x))


def test_a_parametrised_weight_gets_its_gradients():
    ours, theirs = (parametrizations.weight_norm(module, "weight_hh_l0") for module in pair("LSTM"))
    x = torch.randn(LENGTH, BATCH, 7)
    compare(ours, theirs, lambda: (x,))


@pytest.mark.parametrize(("dtype", "is_autocast"), [(torch.float16, False), (torch.bfloat16, True)])
def test_half_precision(dtype, is_autocast, device):
    ours, theirs = pair("LSTM", device, num_layers=2, input_size=70)
    x = random(LENGTH, BATCH, 70, device=device)
    with torch.autocast(device, dtype, enabled=is_autocast):
        got = ours(x) if is_autocast else ours.to(dtype)(x.to(dtype))
    assert got[0].dtype == got[1][1].dtype == dtype
    sources = [x, *ours.parameters()], [x, *theirs.parameters()]
    assert_same_function(got, sources[0], theirs(x), sources[1], TOLERANCE[dtype])


def test_dropout_follows_the_mode_and_the_seed_and_its_gradient_the_mask(device):
    # The top layer passes on what the lower one, which is all ones, keeps.
    module = wavefold.nn.RNN(1, 64, 2, "relu", dropout=0.25, device=device)
    for weight in module.parameters():
        torch.nn.init.zeros_(weight)
    torch.nn.init.ones_(module.bias_ih_l0)
    torch.nn.init.eye_(module.weight_ih_l1)
    x = torch.zeros(20, 8, 1, device=device)
    torch.manual_seed(1)
    output = module(x)[0]
    assert_close(output, (output > 0) / 0.75)
    assert abs((output == 0).float().mean() - 0.25) < 0.02
    assert_close(torch.autograd.grad(output.sum(), module.bias_ih_l0), output.sum((0, 1)))
    assert not torch.equal(module(x)[0], output)
    torch.manual_seed(1)
    assert torch.equal(module(x)[0], output)
    assert_close(module.eval()(x)[0], torch.ones_like(output))


def test_the_layer_norm_lstm_is_its_loop(device):
    module = wavefold.nn.LayerNormLSTM(HIDDEN, HIDDEN, 2, device=device)
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.1 * torch.randn_like(weight)

    def layer(number):
        w = {name[:-3]: it for name, it in module.named_parameters() if name.endswith(f"_l{number}")}

        def cell(carry, x):
            from_x = F.layer_norm(x @ w["weight_ih"].T, [4 * HIDDEN], w["gain_ih"], w["bias_ih"])
            from_h = F.layer_norm(carry[0] @ w["weight_hh"].T, [4 * HIDDEN], w["gain_hh"], w["bias_hh"])
            i, f, g, o = (from_x + from_h).chunk(4, 1)
            c = f.sigmoid() * carry[1] + i.sigmoid() * g.tanh()
            h = o.sigmoid() * F.layer_norm(c, [HIDDEN], w["gain_c"], w["bias_c"]).tanh()
            return (h, c), h

        return cell

    x, hx = random(LENGTH, BATCH, HIDDEN, device=device), states(module, device, BATCH)
    last, output = loop_layers([layer(0), layer(1)], zip(*hx, strict=True), x)
    wanted = output, [torch.stack(state) for state in zip(*last, strict=True)]
    assert_same_function(module(x, hx), [x, hx, *module.parameters()], wanted)


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda _: wavefold.nn.GRU(3, 0), ValueError, "hidden_size must be greater than zero"),
        (lambda _: wavefold.nn.GRU(3, 4.0), TypeError, "hidden_size should be of type int"),
        (lambda _: wavefold.nn.LSTM(3, 4, proj_size=4), ValueError, "proj_size"),
        (lambda _: wavefold.nn.LSTM(3, 4, 2, dropout=1.5), ValueError, "probability"),
        (lambda _: wavefold.nn.RNN(3, 4, nonlinearity="gelu"), ValueError, "'tanh' or 'relu'"),
        (lambda gru: gru(torch.zeros(2, 1, 5)), RuntimeError, "must have 3 numbers"),
        (lambda gru: gru(torch.zeros(2, 3), (torch.zeros(1, 4),)), TypeError, "but is a tuple"),
        (lambda gru: gru(torch.zeros(3)), ValueError, "2 or 3 dimensions"),
        (lambda gru: gru(torch.zeros(0, 1, 3)), RuntimeError, "at least one step"),
        (
            lambda gru: gru(torch.zeros(2, 1, 3), torch.zeros(1, 2, 4)),
            RuntimeError,
            r"h_0 must .* \[1, 1, 4\]",
        ),
        (lambda gru: gru(torch.zeros(2, 1, 3).half()), ValueError, "the weights are torch.float32"),
        (lambda gru: gru(torch.zeros(2, 1, 3).double()), ValueError, "the weights are torch.float32"),
        (lambda gru: gru.double()(torch.zeros(2, 1, 3)), ValueError, "the weights are torch.float64"),
        (lambda gru: gru.to("meta")(torch.zeros(2, 1, 3)), RuntimeError, "is on meta"),
    ],
)
def test_mistakes_are_named(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake(wavefold.nn.GRU(3, 4))


def test_a_misshapen_weight_is_refused():
    gru, x = wavefold.nn.GRU(3, 4), random(2, 1, 3)
    gru.weight_hh_l0.data = torch.zeros(4, 12)
    with pytest.raises(ValueError, match=r"`weight_hh_l0` has shape \[4, 12\], but must be \[12, 4\]"):
        gru(x)


@pytest.mark.gpu
def test_tf32_follows_cudnns_flag(monkeypatch):
    # A small call may not use the tensor cores, and is then exact in any precision.
    module, x = wavefold.nn.LSTM(256, 256, device="cuda"), torch.randn(LENGTH, 256, 256, device="cuda")
    exact = module(x)[0]
    torch.backends.cudnn.allow_tf32 = True
    assert 2e-5 < error(module(x)[0], exact) < 3e-3
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert torch.equal(module(x)[0], exact)


@pytest.mark.parametrize(
    ("override", "cudnn", "matmul", "of_module", "of_scan"),
    [
        (None, "tf32", "ieee", "tf32", "f32"),
        (None, "ieee", "tf32", "f32", "tf32"),
        ("0", "tf32", "tf32", "f32", "f32"),
        (None, "disabled", "ieee", "f32", "f32"),
        (None, "disabled", "tf32", "tf32", "tf32"),
        (None, "absent", "ieee", "f32", "f32"),
    ],
)
@pytest.mark.usefixtures("backend_flags")
def test_tf32_is_used_only_where_pytorch_would(override, cudnn, matmul, of_module, of_scan, monkeypatch):
    backends = torch.backends
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    if override:
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    monkeypatch.setattr(backends.cudnn, "is_available", lambda: cudnn != "absent")
    monkeypatch.setattr(backends.cudnn, "enabled", cudnn != "disabled")
    backends.cudnn.rnn.fp32_precision = "ieee" if cudnn == "ieee" else "tf32"
    torch.backends.cuda.matmul.fp32_precision = matmul
    assert [gpu_precision(torch.float32, (it,)) for it in ("rnn", "matmul")] == [of_module, of_scan]
    assert gpu_precision(torch.bfloat16, ("rnn",)) == "bf16"


@pytest.mark.parametrize("of_conv", ["tf32", "ieee"])
@pytest.mark.parametrize("of_matmul", ["tf32", "ieee"])
@pytest.mark.usefixtures("backend_flags")
def test_a_cell_uses_tf32_only_if_the_flag_of_each_of_its_products_allows(of_conv, of_matmul, monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    torch.backends.cudnn.conv.fp32_precision = of_conv
    torch.backends.cuda.matmul.fp32_precision = of_matmul
    monkeypatch.setattr(_cache, "_entries", type(_cache._entries)())
    conv, linear = torch.nn.Conv1d(2, 2, 3, padding=1), torch.nn.Linear(5, 5)
    for step in (conv, lambda h: linear(conv(h))):
        wavefold.scan(lambda h, x, step=step: (step(h + x), h), torch.zeros(3, 2, 5), torch.ones(2, 3, 2, 5))
    found = [gpu_precision(torch.float32, products_of(text)) == "tf32" for text in _cache._entries]
    assert found == [of_conv == "tf32", of_conv == of_matmul == "tf32"]
