"""How well vectors cluster by label: the soft nearest-neighbour loss, and 1-nearest-neighbour accuracy."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

DRAWS = 20
_FLOOR = 1e-5


def soft_neighbour_loss(vectors: Tensor, labels: Tensor) -> Tensor:
    """The mean of −log(the share of a vector's neighbours that have its label), weighting each by exp(cosine − 1)."""
    return _Loss.apply(vectors, labels)


class _Loss(torch.autograd.Function):
    """Has its own backward pass: the weights are symmetric, so one matrix product does where autograd needs two."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, labels: Tensor) -> Tensor:
        lengths = vectors.norm(dim=1, keepdim=True).clamp(min=1e-12)
        units = vectors / lengths
        weights = (units @ units.T).sub_(1).exp_().fill_diagonal_(0)  # [prompts, prompts]
        values = labels.to(units.dtype)
        alike = torch.eq(values[:, None], values, out=torch.empty_like(weights)).mul_(weights)
        own, every = alike.sum(1) + _FLOOR, weights.sum(1) + _FLOOR
        ctx.save_for_backward(units, lengths, weights, alike, own, every)
        return (every / own).log().mean()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        units, lengths, weights, alike, own, every = ctx.saved_tensors
        pull, push = upstream / len(units) / own, upstream / len(units) / every
        slopes = (push[:, None] + push).mul_(weights).addcmul_(pull[:, None] + pull, alike, value=-1)
        gradient = slopes @ units
        outward = (gradient * units).sum(1, keepdim=True)  # a change of length does not change the cosines
        return gradient.addcmul_(outward, units, value=-1).div_(lengths), None


def draw_references(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each draw, the index of one prompt of each label: [draws, labels]. Labels count from 0."""
    return np.stack([rng.choice(np.flatnonzero(labels == k), DRAWS) for k in range(labels.max() + 1)], axis=1)


def neighbour_hits(references: Tensor, vectors: Tensor, labels: Tensor) -> np.ndarray:
    """For each vector, the share of draws in which the nearest reference by cosine has its label.

    `references` is [draws, labels, width]. A tie is shared among the tied labels, so a block whose output
    is the same for every prompt scores exactly chance.
    """
    units, hits = F.normalize(vectors.double(), dim=1), torch.zeros(len(vectors), dtype=torch.float64)
    for draw in F.normalize(references.double(), dim=2):
        cosines = units @ draw.T  # [prompts, labels]
        nearest = cosines >= cosines.amax(1, keepdim=True) - 1e-12
        hits += (nearest.gather(1, labels[:, None])[:, 0].double() / nearest.sum(1)).cpu()
    return (hits / len(references)).numpy()
