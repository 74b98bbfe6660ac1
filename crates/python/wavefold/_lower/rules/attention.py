"""Fused attention."""

import torch
from torch import Tensor

from ... import _torch_internals as internals
from ..symbolic import rule

_FUSED = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


@rule(_FUSED)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Its second result is the logsumexp of the scores. PyTorch's decomposition gives the weights there."""
    decomposition = internals.decomposition_of(_FUSED)
    assert decomposition is not None
    output, _ = decomposition(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)
    if key.shape[1] != query.shape[1]:
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.detach() @ key.detach().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores + attn_mask.detach()
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    total = scores.logsumexp(-1)
    # As in PyTorch, a query that may see no key gets 0.
    return output, total.masked_fill(total == -torch.inf, 0)
