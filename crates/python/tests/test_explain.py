import inspect

import pytest
import torch

import wavefold


def gated(device, units=128):
    linear = torch.nn.Linear(units, 2 * units, device=device)

    def cell(h, x):
        update, candidate = linear(h).chunk(2, -1)
        h = torch.lerp(h, torch.tanh(candidate + x), update.sigmoid())
        return h, h

    return cell, torch.zeros(16, units, device=device), torch.randn(50, 16, units, device=device)


def place_in(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if text in line)}"


def test_a_cell_is_explained_with_both_passes_and_its_cuda(device):
    explanation = wavefold.explain(*gated(device))
    forward, backward = str(explanation).split("The backward pass")
    assert f"A loop (at {place_in(gated, 'lerp')}) runs resident" in forward
    assert "runs resident" in backward
    assert ("on the CPU" in forward) == (device == "cpu")
    assert "__global__" in explanation.cuda
    assert len(str(explanation).splitlines()) < 10
    with torch.no_grad():
        assert "backward" not in str(wavefold.explain(*gated(device)))


def test_a_faster_way_is_ruled_out_at_the_users_line():
    weight = torch.randn(512, 512)

    def cell(h, x):
        mixed = h @ weight + x
        ordered = mixed.sort(-1).values
        return torch.tanh(ordered), h

    lines = str(wavefold.explain(cell, torch.zeros(8, 512), torch.randn(20, 8, 512))).splitlines()
    (reason,) = [line for line in lines if "Not resident, because" in line]
    assert place_in(cell, "sort") in reason


def test_explaining_a_cell_changes_nothing():
    total = torch.ones(4, 8)

    def cell(h, x):
        total.add_(x)
        return h + total + torch.randn_like(h), h

    init, xs, before = torch.zeros(4, 8), torch.ones(9, 4, 8), torch.get_rng_state()
    assert "A loop" in str(wavefold.explain(cell, init, xs))
    assert total.eq(1).all()
    assert torch.equal(torch.get_rng_state(), before)


def test_every_kind_of_scan_is_explained():
    cell, init, xs = gated("cpu", 16)
    for explanation in [
        wavefold.explain([cell, cell], [init, init], xs),
        wavefold.explain(cell, init, xs, done=lambda h: h.sum(-1) > 3),
        wavefold.explain(cell, init, xs, lengths=range(16), reverse=True),
        wavefold.explain(lambda h, _: (h.sin(), h), init, length=50),
    ]:
        assert "length = 50" in str(explanation)
        assert f"A loop (at {__file__}" in str(explanation)


@pytest.mark.parametrize("kind", [wavefold.nn.LSTM, wavefold.nn.LayerNormLSTM, torch.nn.GRU])
def test_a_module_is_explained_and_stays_what_it_is(kind):
    module = kind(32, 128, 3)
    assert "runs resident" in str(wavefold.explain(module, torch.zeros(40, 8, 32)))
    assert type(module) is kind


def test_a_model_is_explained_by_its_distinct_calls():
    cell, init, xs = gated("cpu", 16)
    lstm = wavefold.nn.LSTM(16, 16)

    @torch.no_grad()
    def model(xs):
        for _ in range(3):
            xs = wavefold.scan(cell, init, lstm(xs)[0])[1]

    text = str(wavefold.explain(model, xs))
    assert text.count("A call takes") == text.count(f"The call at {place_in(model, 'scan(')}") == 2
    assert text.count("runs 3 times.") == 2
    assert "A loop (at the lstm layers)" in text
    assert "compiles nothing" in str(wavefold.explain(torch.nn.Linear(16, 16), xs))


def test_each_line_that_calls_one_loop_is_counted():
    cell, init, xs = gated("cpu", 16)

    def model(xs):
        first = wavefold.scan(cell, init, xs)
        others = [wavefold.scan(cell, init, xs) for _ in range(2)]
        with torch.no_grad():
            return first, others, wavefold.scan(cell, init, xs)

    training, inference = str(wavefold.explain(model, xs)).split(f"The call at {place_in(model, 'return')}")
    assert f"{place_in(model, 'first =')} runs once." in training
    assert f"{place_in(model, 'others =')} runs 2 times." in training
    assert training.count("The backward pass") == 1
    assert inference.startswith(" runs once.") and "The backward pass" not in inference
    assert "runs once." in str(wavefold.explain(lambda: wavefold.scan(cell, init, xs)))


def test_mistakes_are_those_of_the_call():
    cell, init, xs = gated("cpu", 16)
    with pytest.raises(NotImplementedError, match="cannot compile"):
        wavefold.explain(lambda h, x: (h + x.sum().item(), h), init, xs)
    with pytest.raises(ValueError, match="unknown stage `ptx`"):
        wavefold.explain(cell, init, xs).stage("ptx")
