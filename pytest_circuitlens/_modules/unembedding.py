"""The axes of the residual stream from which a model reads some tokens' logits."""

from __future__ import annotations

import torch
from torch import Tensor

from .anatomy import Anatomy
from .precision import arithmetic_for
from .wrappers import applied

AXES_AT_ONCE = 128


def unembedding_rows(anatomy: Anatomy, tokens: Tensor) -> Tensor:
    """Each token's row of the unembedding, times the gain of the last norm: [tokens, d_model]."""
    module, width = anatomy.unembed, anatomy.config.hidden_size
    like = torch.zeros(
        1, 1, width, dtype=torch.promote_types(anatomy.dtype, torch.float32), device=anatomy.device
    )
    with arithmetic_for(anatomy.dtype):
        original = anatomy.original(module)
        if type(original) is torch.nn.Linear and not original.weight.is_meta:
            rows = original.weight[tokens.to(original.weight.device)].to(like)
        else:  # with an adapter, or quantised or offloaded weights, only calling it gives the matrix
            chunks = torch.eye(width).to(like)[None].split(AXES_AT_ONCE, 1)
            rows = torch.cat([(applied(module, x) - applied(module, like))[0][:, tokens] for x in chunks]).T
        if anatomy.final_norm is None:
            return rows
        # Alternating signs have mean 0 and variance 1, so any norm just multiplies them by its gain.
        signs = like + torch.tensor([1.0, -1.0]).to(like).repeat(width)[:width]
        gain = (applied(anatomy.final_norm, signs) - applied(anatomy.final_norm, -signs)) / (2 * signs)
    return rows * gain[0]
