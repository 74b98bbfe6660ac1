"""Under autocast, a cell that is linear in a matrix of state runs in chunks, and means its loop."""

import pytest
import torch
from functorch.compile import make_boxed_func
from matrix_rules import (
    RULES,
    Inputs,
    gated_delta,
    low_rank_transposed,
    outer,
    per_key_delta,
    read,
    read_first_with_bonus,
    slow_decay,
)
from torch._dynamo.backends.common import aot_autograd
from torch.utils._pytree import tree_leaves

import wavefold

# A fifth of what each precision promises.
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3}


def explained(rule, inputs, **options):
    cell, init, xs, *_ = rule(inputs)
    with torch.autocast(inputs.device, inputs.dtype):
        return wavefold.explain(cell, init, xs, dim=1, **options)


def plain(cell, carry, xs):
    ys = []
    for x in zip(*(it.unbind(1) for it in xs), strict=True):
        carry, y = cell(carry, x)
        ys.append(y)
    return carry, torch.stack(ys, 1)


def assert_agrees(rule, inputs, reference=plain, slack=1):
    cell, init, xs, *weights = rule(inputs)
    wanted = [it for it in tree_leaves([init, xs, weights]) if it.requires_grad]
    with torch.autocast("cuda", inputs.dtype):
        assert "in chunks of" in repr(wavefold.explain(cell, init, xs, dim=1))
        ours = wavefold.scan(cell, init, xs, dim=1)
    results = []
    for outputs in ours, reference(cell, init, xs):
        outputs = [it for it in tree_leaves(outputs) if it.requires_grad]
        torch.manual_seed(1)
        seeds = [torch.randn(it.shape, device="cuda").to(inputs.dtype).to(it.dtype) for it in outputs]
        results.append([*(it.detach() for it in outputs), *torch.autograd.grad(outputs, wanted, seeds)])
    errors = [
        float((a.double() - b.double()).norm() / b.double().norm()) for a, b in zip(*results, strict=True)
    ]
    assert all(it < slack * TOLERANCES[inputs.dtype] for it in errors), errors


@pytest.mark.parametrize("rule", RULES)
def test_both_passes_run_in_chunks(rule):
    forward, backward = repr(explained(rule, Inputs(4, 16, 4, 64, 64))).split("The backward pass")
    assert "in chunks of" in forward and "in chunks of" in backward


@pytest.mark.parametrize("dtype", list(TOLERANCES))
def test_half_tensors_are_read_and_written_where_they_lie(dtype):
    kernels = explained(gated_delta, Inputs(4, 16, 4, 64, 64, dtype)).cuda.split("#else")[0]
    assert "float* xs" not in kernels and "float* ys" not in kernels
    assert "fetch_octet" in kernels and "put_octet" not in kernels


def test_one_step_and_a_pinned_scan_run_step_by_step():
    assert "in chunks" not in repr(explained(gated_delta, Inputs(4, 1, 4, 64, 64)))
    pinned = repr(explained(gated_delta, Inputs(4, 16, 4, 64, 64), step_by_step=True))
    assert "in chunks of" not in pinned and "because `step_by_step` rules that out" in pinned


def test_one_long_row_is_planned_for_itself_and_cut_into_pieces():
    assert "pieces" in explained(gated_delta, Inputs(1, 16, 8, 128, 128)).stage("plan")


def test_a_state_that_gets_no_chunks_is_told_why():
    cell, init, xs = gated_delta(Inputs(4, 16, 4, 64, 64, torch.float32))
    assert "in chunks, because that needs f16 or bf16" in repr(wavefold.explain(cell, init, xs, dim=1))
    with torch.autocast("cpu", torch.bfloat16):
        squashed = wavefold.explain(lambda state, x: cell(state.tanh(), x), init, xs, dim=1)
    assert "in chunks, because its step was not recognised" in repr(squashed)


def test_half_results_beside_a_state_in_float32_stay_half(device):
    cell, init, xs = gated_delta(Inputs(2, 3, 2, 16, 16, device=device))
    with torch.autocast(device, torch.bfloat16):
        last, ys = wavefold.scan(cell, init, xs, dim=1)
    assert (last.dtype, ys.dtype) == (torch.float32, torch.bfloat16)


def test_a_compiled_model_keeps_the_pin():
    cell, init, xs = gated_delta(Inputs(2, 3, 2, 16, 16, torch.float32))

    def model():
        return wavefold.scan(cell, init, xs, dim=1, step_by_step=True)[1]

    graphs = []

    def keep(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=keep)
    assert torch.equal(torch.compile(model, backend=backend, fullgraph=True)(), model())
    assert "is_step_by_step" in graphs[0]


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
def test_chunks_agree_with_the_loop(rule):
    # Where keys are alike, the gradients are small differences of large terms.
    slack = 3 if rule.__name__ == "nearly_equal_keys" else 1.5
    assert_agrees(rule, Inputs(4, 150, 4, 64, 64, device="cuda"), slack=slack)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 256])
def test_large_heads_agree_in_float16(size):
    assert_agrees(per_key_delta, Inputs(2, 80, 2, size, size, torch.float16, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("rule", [gated_delta, low_rank_transposed, slow_decay])
def test_a_long_sequence_in_pieces_agrees_with_single_steps(rule):
    def single_steps(cell, init, xs):
        return wavefold.scan(cell, init, tuple(it.float() for it in xs), dim=1)

    inputs = Inputs(2, 8200, 1, 64, 64, device="cuda")
    assert "pieces" in explained(rule, inputs).stage("plan")
    assert_agrees(rule, inputs, single_steps)


def with_resets(cell):
    def resetting(state, x):
        *rest, is_first = x
        return cell(torch.where(is_first[:, None, None, None], 0, state), rest)

    return resetting


@pytest.mark.gpu
def test_a_reset_clears_the_nan_that_its_own_step_has_written():
    def cell(state, x):
        q, k, v, g, is_last = x
        state = state * g.float().exp()[..., None, None] + outer(k, v)
        state = torch.where(is_last[:, None, None, None], 0, state)
        return state, read(q, state)

    inputs = Inputs(8, 100, 16, 64, 64, device="cuda")
    xs = [it.detach() for it in inputs.sequences(*inputs.qkv(), inputs.log_decay())]
    is_last = (torch.arange(100, device="cuda") == 37).expand(8, 100)
    state = inputs.state().detach()
    wanted = plain(cell, state, (*xs, is_last))[1]
    for sequence in xs[1:]:
        sequence[:, 37] = torch.nan
    with torch.autocast("cuda", torch.bfloat16):
        assert "in chunks of" in repr(wavefold.explain(cell, state, (*xs, is_last), dim=1))
        got = wavefold.scan(cell, state, (*xs, is_last), dim=1)[1]
    assert (got - wanted).norm() < TOLERANCES[torch.bfloat16] * wanted.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rule", "inputs"),
    [
        (gated_delta, (4, 150, 4, 64, 64)),
        (per_key_delta, (4, 150, 4, 52, 64)),
        (low_rank_transposed, (4, 150, 4, 64, 64)),
        (read_first_with_bonus, (8, 150, 16, 64, 64)),
        (gated_delta, (4, 8200, 1, 64, 64)),
    ],
)
def test_nan_reaches_neither_earlier_steps_nor_those_after_a_reset(rule, inputs):
    cell, init, xs, *_ = rule(Inputs(*inputs, device="cuda"))
    is_first = torch.zeros(xs[0].shape[:2], dtype=torch.bool, device="cuda")
    is_first[:3, 43] = True
    xs = [*(it.detach() for it in xs), is_first]
    # In a key, in a value and in all that a step takes, before a reset, and in padding.
    xs[1][0, 38, 0, 3], xs[2][1, 38, 0, 5] = torch.nan, torch.inf
    for sequence in xs[:-1]:
        sequence[2, 38], sequence[3, 100:] = torch.nan, torch.nan
    wanted = wavefold.scan(with_resets(cell), init, (*(it.float() for it in xs[:-1]), is_first), dim=1)
    assert wanted[1][:, :38].isfinite().all() and wanted[1][:3, 43:].isfinite().all()
    with torch.autocast("cuda", torch.bfloat16):
        assert "in chunks of" in repr(wavefold.explain(with_resets(cell), init, tuple(xs), dim=1))
        got = wavefold.scan(with_resets(cell), init, tuple(xs), dim=1)
    for ours, theirs in zip(got, wanted, strict=True):
        is_finite = theirs.isfinite()
        assert torch.equal(ours.isfinite(), is_finite)
        assert (ours - theirs)[is_finite].norm() < TOLERANCES[torch.bfloat16] * theirs[is_finite].norm()


def test_pinned_steps_are_one_program_for_one_row_or_many():
    cell, init, xs = gated_delta(Inputs(3, 5, 4, 16, 16, device="cpu"))
    programs, whole = set(), wavefold.scan(cell, init, xs, dim=1, step_by_step=True)[1]
    for rows in slice(1, 2), slice(0, 3):
        arguments = cell, init[rows], tuple(it[rows] for it in xs)
        programs.add(wavefold.explain(*arguments, dim=1, step_by_step=True).stage("program"))
        torch.testing.assert_close(wavefold.scan(*arguments, dim=1, step_by_step=True)[1], whole[rows])
    assert len(programs) == 1


@pytest.mark.gpu
def test_pinned_steps_give_the_same_bits_in_one_call_or_many_at_any_batch_size():
    cell, init, xs = gated_delta(Inputs(12, 40, 4, 64, 64, device="cuda"))

    def pinned(state, rows, steps):
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            return wavefold.scan(cell, state, tuple(it[rows, steps] for it in xs), dim=1, step_by_step=True)

    last, whole = pinned(init, slice(None), slice(None))
    for rows in slice(3, 4), slice(5, 8):
        state = init[rows]
        for step in range(40):
            state, y = pinned(state, rows, slice(step, step + 1))
            assert torch.equal(y[:, 0], whole[rows, step])
        assert torch.equal(state, last[rows])
