"""Products of matrices, and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._layout import broadcast_shape
from ..symbolic import any_rule, current, graph, held_as, node, rule, wrap

aten = torch.ops.aten


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Of `[..., m, k]` and `[..., k, n]`."""
    if a.shape[-1] <= 1:
        return a * b if a.shape[-1] else a.new_zeros(*a.shape[:-1], b.shape[-1])
    current.get().products += 1
    shape = (*broadcast_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])
    return wrap(a.dtype, graph().add("matmul", [node(a), node(b, a.dtype)], shape, held_as(a.dtype)))


rule(aten.mm.default, aten.bmm.default)(matmul)
rule(aten._int_mm)(lambda a, b: matmul(a.int(), b.int()))
any_rule(aten.mv)(lambda matrix, vector: torch.mm(vector[None], matrix.t())[0])
any_rule(aten.dot)(lambda a, b: (a * b).sum(dtype=a.dtype))
any_rule(aten.vdot)(lambda a, b: (a.conj() * b).sum(dtype=a.dtype))


def _added(addend: Tensor, product: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """With a `beta` of 0, even NaN in the addend is ignored."""
    if not product.is_floating_point() and not product.is_complex():
        beta, alpha = int(beta), int(alpha)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (addend if beta == 1 else addend * beta)


any_rule(aten.addmm)(lambda addend, a, b, **factors: _added(addend, torch.mm(a, b), **factors))
any_rule(aten.addmv)(lambda addend, a, b, **factors: _added(addend, torch.mv(a, b), **factors))
any_rule(aten.baddbmm)(lambda addend, a, b, **factors: _added(addend, torch.bmm(a, b), **factors))
any_rule(aten.addbmm)(lambda addend, a, b, **factors: _added(addend, torch.bmm(a, b).sum(0), **factors))


@rule(aten._trilinear)
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Any:
    """Only in the form that `F.bilinear` gives it."""
    if [list(it) for it in dims[:4]] != [[1, 3], [0], [1, 2], [2, 3]]:
        return NotImplemented
    partial = matmul(a, b.transpose(0, 1).flatten(1)).view(len(a), len(b), -1)
    return (partial * c[:, None]).sum(-1)


@rule(aten.convolution)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    rank = weight.dim() - 2
    settings = [tuple(it) * (rank // len(it)) for it in (stride, padding, dilation, output_padding)]
    lengths = []
    for length, size, step, pad, gap, extra in zip(x.shape[2:], weight.shape[2:], *settings, strict=True):
        span = gap * (size - 1) + 1 - 2 * pad
        lengths.append((length - 1) * step + span + extra if is_transposed else (length - span) // step + 1)
    shape = (len(x), weight.shape[1] * groups if is_transposed else len(weight), *lengths)
    if 0 in weight.shape or math.prod(x.shape) == 0:
        result = x.new_zeros(shape)
    else:
        current.get().products += 1
        operands = [node(x), node(weight, x.dtype)]
        result = wrap(
            x.dtype, graph().add("conv", operands, shape, held_as(x.dtype), *settings, groups, is_transposed)
        )
    return result if bias is None else result + bias.view(-1, *[1] * rank)
