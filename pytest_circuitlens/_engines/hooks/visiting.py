"""Calling a Visitor from torch hooks, whatever shape the model's modules give their activations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._errors import ClaimError
from ..._modules.point import Point
from ..._parts.site import Site
from ..batch import Batch
from ..engine import Engine
from ..visitor import Visitor


class Hook(NamedTuple):
    name: str  # for the error if it never fires
    point: Point
    change: Callable[[Tensor], Tensor]


def visiting_hooks(engine: Engine, batch: Batch, visitor: Visitor, *, skip_first: bool = False) -> list[Hook]:
    """A hook for each of the visitor's sites. With `skip_first`, each prompt's first token is never changed."""

    def visit(site: Site, live: Tensor) -> Tensor:
        if site.kind not in ("z", "neurons") and (live.dim() > 3 or live.shape[-1] != engine.d_model):
            raise ClaimError(
                f"The site {site} holds {list(live.shape)}, and not one vector a token. Take your own code off "
                "the model, and name its heads."
            )
        grid = live.reshape(len(batch), -1, live.shape[-1]) if live.dim() < 4 else live.flatten(2)
        # Prompt tuning puts virtual tokens in front. They are the same in every run, so only zero would change them.
        virtual = grid.shape[1] - len(batch.steps)
        if virtual < 0 or (virtual and visitor.zeroes(site)):
            raise ClaimError(
                f"The model runs {grid.shape[1]} positions for a prompt of {len(batch.steps)} tokens, as prompt "
                "tuning does, and zero ablation is not defined on the others. Use another ablation."
            )
        own = grid[:, virtual:].clone(memory_format=torch.contiguous_format)  # [prompts, positions, width]
        own = visitor.visit(site, own.flatten(0, 1), batch.grid_tokens).view(own.shape)
        if kept := virtual + skip_first:
            own = torch.cat([grid[:, :kept], own[:, int(skip_first) :]], 1)
        return own.reshape(live.shape)

    return [
        Hook(
            f"{site.kind} of layer {site.layer}",
            engine.point(site, vectors=visitor.has_vectors(site)),
            partial(visit, site),
        )
        for site in visitor.sites
    ]
