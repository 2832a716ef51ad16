"""Training on a frozen block: a neuron mask, and a classifier to compare it with."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, count, islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._parts.node import Node
from .blocks import Gates
from .neighbours import soft_neighbour_loss
from .stream import Streams

BATCH = 500
FEWEST_STEPS = 4  # in an epoch, so that a small task gets as many steps as 2,000 prompts would
FINAL_SHARPNESS = 200
PROBE_EPOCHS = 100

Advance = Callable[[float], object]  # advances a progress bar by a fraction of the work


def bytes_to_fit(streams: Streams, block: Node, *, gated: bool) -> int:
    """An estimate of the peak memory for fitting a mask (`gated`) or a classifier to this block."""
    weights = {name: matrix.weight for name, matrix in streams.network.blocks[block.layer].matrices.items()}
    width, prompts, tokens = len(weights["o"]), len(streams.prompts), streams.rows()
    numbers = 2 * width * tokens + 8 * width * prompts
    if gated and block.kind == "attn":
        batch = min(prompts, BATCH) * max(len(prompt.clean_ids) for prompt in streams.prompts)
        numbers += 2 * len(weights["k"]) * (tokens + 3 * batch)
    elif gated:
        hidden = sum(len(weights[name]) for name in ("in", "gate") if name in weights)
        numbers += hidden * (prompts + 6 * min(prompts, BATCH))
    return numbers * max(4, weights["o"].itemsize)


@torch.enable_grad()
def fit_mask(
    output: Callable[[Gates, Tensor], Tensor],
    weights: Mapping[str, Tensor],
    labels: Tensor,
    *,
    epochs: int,
    penalty: float,
    seed: int,
    advance: Advance = float,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Learn a mask for `output` by continuous sparsification (Savarese et al. 2020), on the first len(labels) prompts.

    Return the chosen neurons of each matrix, and the soft nearest-neighbour loss of each epoch.
    """
    sizes = [len(weight) for weight in weights.values()]
    # The penalty on a neuron is proportional to its number of weights.
    costs = torch.cat(
        [weight.new_full((len(weight),), penalty * weight.shape[1]) for weight in weights.values()]
    )
    strengths = torch.zeros_like(costs, requires_grad=True)
    optimizer = torch.optim.AdamW([strengths], lr=1e-3)
    losses = costs.new_zeros(epochs)
    for epoch, batches in enumerate(_epochs(len(labels), epochs, seed, labels.device)):
        for batch in batches:
            gates = torch.sigmoid(FINAL_SHARPNESS ** (epoch / epochs) * strengths)
            vectors = output(dict(zip(weights, gates.split(sizes), strict=True)), batch)
            loss = soft_neighbour_loss(vectors, labels[batch])
            optimizer.zero_grad()
            (loss + costs @ gates).backward()
            optimizer.step()
            losses[epoch] += loss.detach() / len(batches)
        advance(1 / epochs)
    chosen = (part.cpu().numpy() for part in (strengths > 0).split(sizes))
    return dict(zip(weights, chosen, strict=True)), losses.cpu().numpy()


@torch.enable_grad()
def probe_guesses(
    vectors: Tensor, labels: Tensor, *, hidden: int, seed: int, advance: Advance = float
) -> np.ndarray:
    """Train a classifier on the first len(labels) vectors, and return its prediction for every vector."""
    centred = vectors - vectors[: len(labels)].mean(0)
    # Use one scale for all coordinates, since the residual stream has no privileged basis.
    x = centred / centred[: len(labels)].square().mean().sqrt().clamp(min=1e-12)
    generator = torch.Generator().manual_seed(seed)
    first = (
        (torch.randn(hidden, x.shape[1], generator=generator) / x.shape[1] ** 0.5).to(x),
        x.new_zeros(hidden),
    )
    classes = int(labels.max()) + 1
    second = x.new_zeros(classes, hidden or x.shape[1]), x.new_zeros(classes)

    def logits(rows: Tensor) -> Tensor:
        return F.linear(F.linear(rows, *first).relu() if hidden else rows, *second)

    optimizer = torch.optim.AdamW([part.requires_grad_() for part in (*first, *second)])
    for epoch, batches in enumerate(_epochs(len(labels), PROBE_EPOCHS, seed, labels.device)):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - epoch / PROBE_EPOCHS)
        for batch in batches:
            optimizer.zero_grad()
            F.cross_entropy(logits(x[batch]), labels[batch]).backward()
            optimizer.step()
        advance(1 / PROBE_EPOCHS)
    with torch.no_grad():
        return torch.cat([logits(rows).argmax(1) for rows in x.split(BATCH)]).cpu().numpy()


def _epochs(prompts: int, epochs: int, seed: int, device: torch.device) -> Iterator[list[Tensor]]:
    """Each epoch's batches of indices. They are of equal size, since a small batch has few pairs to compare."""
    per_pass = math.ceil(prompts / BATCH)
    generator = torch.Generator().manual_seed(seed)
    passes = (torch.randperm(prompts, generator=generator).to(device).tensor_split(per_pass) for _ in count())
    endless = chain.from_iterable(passes)
    for _ in range(epochs):
        yield list(islice(endless, max(per_pass, FEWEST_STEPS)))
