"""The linear maps between the residual stream and the logits: the unembedding, and a norm with its scale held."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .anatomy import Anatomy
from .precision import arithmetic_for
from .wrappers import applied

AXES_AT_ONCE = 128


class NormParts(NamedTuple):
    """A norm gives `scale × linear(x) + bias`, where only the scale is not linear in x."""

    gain: Tensor
    bias: Tensor
    centres: bool

    @classmethod
    def of(cls, anatomy: Anatomy, norm: Any) -> NormParts:
        """Found by calling the module, so that any kind of norm works. None stands for no norm."""
        zeros = _zeros(anatomy)
        call = (lambda x: x) if norm is None else unhooked(anatomy, norm)
        # Alternating signs have mean 0 and variance 1, so any norm just multiplies them by its gain.
        signs = zeros + torch.tensor([1.0, -1.0]).to(zeros).repeat(zeros.shape[-1])[: zeros.shape[-1]]
        up, down, shifted = call(signs), call(-signs), call(signs + 1)
        centres = bool((shifted - up).norm() < 1e-3 * (up - down).norm())
        return cls(((up - down) / (2 * signs)).flatten(), call(zeros).flatten(), centres)

    def linear(self, x: Tensor) -> Tensor:
        return (x - x.mean(-1, keepdim=True) if self.centres else x) * self.gain


def unhooked(anatomy: Anatomy, module: Any) -> Callable[[Tensor], Tensor]:
    """The module's own function, with any adapter. A user's hook is left out, since it expects a whole prompt."""

    def call(x: Tensor) -> Tensor:
        with arithmetic_for(anatomy.dtype):
            return applied(original, x, call=original.forward)

    original = anatomy.original(module)
    return call


def is_projected(anatomy: Anatomy) -> bool:
    """Whether the unembedding reads something of another width than the stream."""
    width = anatomy.config.hidden_size
    return getattr(anatomy.original(anatomy.unembed), "in_features", width) != width


def stream_axes(anatomy: Anatomy, weights: Tensor) -> Tensor | None:
    """`unembedding_axes`, taken back to the last stream. None if the way back is unknown."""
    axes = unembedding_axes(anatomy, weights)
    if is_projected(anatomy):
        found = [one for name, one in anatomy.core.named_modules() if name.endswith(".project_out")]  # OPT's
        if not found:
            return None
        axes = _summed_rows(anatomy, found[0], axes)
    return axes * NormParts.of(anatomy, anatomy.final_norm).gain


def unembedding_axes(anatomy: Anatomy, weights: Tensor) -> Tensor:
    """The rows of the unembedding, summed with these `weights` of [axes, vocabulary]: [axes, its inputs]."""
    return _summed_rows(anatomy, anatomy.unembed, weights)


def _summed_rows(anatomy: Anatomy, matrix: Any, weights: Tensor) -> Tensor:
    original = anatomy.original(matrix)
    zeros = _zeros(anatomy, getattr(original, "in_features", None))
    weights = weights.to(zeros)
    if type(original) is torch.nn.Linear and not original.weight.is_meta:
        used = weights.any(0).nonzero()[:, 0].split(AXES_AT_ONCE**2)
        rows = partial(torch.index_select, original.weight, 0)
        return sum(
            (weights[:, some] @ rows(some.to(original.weight.device)).to(zeros) for some in used), zeros[0]
        )
    # With an adapter, or quantised or offloaded weights, only calling it gives the matrix.
    call, chunks = (
        unhooked(anatomy, matrix),
        torch.eye(zeros.shape[-1]).to(zeros).split(AXES_AT_ONCE),
    )
    return torch.cat([(call(x[None]) - call(zeros))[0, :, : weights.shape[1]] @ weights.T for x in chunks]).T


def _zeros(anatomy: Anatomy, width: int | None = None) -> Tensor:
    dtype = torch.promote_types(anatomy.dtype, torch.float32)
    return torch.zeros(1, 1, width or anatomy.config.hidden_size, dtype=dtype, device=anatomy.device)
