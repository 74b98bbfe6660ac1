import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import PackedSequence

# What each precision promises of the relative error in the L2 norm. Gradients get three times as much.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def leaves(tree):
    if isinstance(tree, PackedSequence):
        return [tree.data]
    if isinstance(tree, dict):
        return leaves([tree[key] for key in sorted(tree)])
    if isinstance(tree, tuple | list):
        return [leaf for part in tree for leaf in leaves(part)]
    return [] if tree is None else [tree]


def as_real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def error(got, wanted):
    got, wanted = (as_real(it.detach()).double().cpu() for it in (got, wanted))
    return float((got - wanted).norm() / wanted.norm().clamp_min(1e-30))


def assert_close(got, wanted, tolerance=TOLERANCE[torch.float32]):
    for index, (a, b) in enumerate(zip(leaves(got), leaves(wanted), strict=True)):
        assert a.shape == b.shape, f"tensor {index}"
        assert error(a, b) <= tolerance, f"tensor {index}"


def gradients(results, sources):
    """Those of a fixed loss that weighs every number of the results differently."""
    results = [as_real(result).float() for result in leaves(results) if result.requires_grad]
    weights = [torch.arange(it.numel(), device=it.device).add(at).sin() for at, it in enumerate(results)]
    loss = sum((result.flatten() * weight).sum() for result, weight in zip(results, weights, strict=True))
    return torch.autograd.grad(loss, leaves(list(sources)), materialize_grads=True)


def assert_same_function(got, sources, wanted, their_sources=None, tolerance=TOLERANCE[torch.float32]):
    assert_close(got, wanted, tolerance)
    assert_close(gradients(got, sources), gradients(wanted, their_sources or sources), 3 * tolerance)


def random(*shape, device="cpu", scale=1.0):
    return (scale * torch.randn(shape, device=device)).requires_grad_()


def mapped(function, *trees):
    if isinstance(trees[0], dict):
        return {key: mapped(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple | list):
        return tuple(mapped(function, *parts) for parts in zip(*trees, strict=True))
    return None if trees[0] is None else function(*trees)


def loop(cell, carry, xs):
    """What `scan` means."""
    ys = []
    for step in range(len(leaves(xs)[0])):
        carry, y = cell(carry, mapped(lambda sequence: sequence[step], xs))  # noqa: B023
        ys.append(y)
    return carry, mapped(lambda *steps: torch.stack(steps), *ys)


def loop_layers(cells, inits, xs):
    carries = []
    for cell, init in zip(cells, inits, strict=True):
        carry, xs = loop(cell, init, xs)
        carries.append(carry)
    return carries, xs


class LayerNormCell(torch.nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.from_x, self.from_h = torch.nn.Linear(inputs, 4 * hidden), torch.nn.Linear(hidden, 4 * hidden)
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(size * hidden) for size in (4, 4, 1))

    def forward(self, carry, x):
        h, c = carry
        i, f, g, o = (self.norms[0](self.from_x(x)) + self.norms[1](self.from_h(h))).chunk(4, dim=-1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = F.sigmoid(o) * self.norms[2](c).tanh()
        return (h, c), h
