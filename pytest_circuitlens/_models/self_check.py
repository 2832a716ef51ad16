"""Checks on a few arbitrary tokens, made before an engine is trusted with a model."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .._engines.batch import Batch
from .._engines.engine import Engine
from .._errors import ModelUnavailable
from .._machine import is_out_of_memory
from .._modules.anatomy import Anatomy
from .._modules.exactness import disagreement, probe_tokens
from .._parts.node import Node
from .._parts.part import Member
from .._spec.prompt import Prompt
from .._spec.run import Run


@torch.no_grad()
def incremental_mismatch(
    incremental: Callable[[], Engine], hooks: Engine, anatomy: Anatomy, longest: int
) -> str | None:
    """Why the incremental engine cannot run this model, or None if its logits match the hooks engine's."""
    ablated = [Node("head", 0, hooks.shape.heads - 1), Node("mlp", hooks.shape.layers // 2)]
    runs = [Run(), Run("without", frozenset(map(Member, ablated)), "resample")]
    # Single-head knockouts in one layer take a separate code path, so check that too.
    runs += [Run("without", frozenset([Member(head)]), "resample") for head in hooks.shape.nodes("head")[:3]]
    short, long = _batch(probe_tokens(anatomy.config, 4)), _batch(probe_tokens(anatomy.config, 2, longest))
    expected = torch.cat([*hooks.logits(short, runs), *hooks.logits(long, [Run()])])
    try:
        found = torch.cat([*incremental().logits(short, runs), *incremental().logits(long, [Run()])])
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        return f"the incremental engine cannot read this model ({error})"
    if gap := disagreement(found, expected, hooks.dtype):
        return f"the incremental engine's log-probabilities were {gap:.2g} off the model's own"
    return None


@torch.no_grad()
def require_causal(anatomy: Anatomy, name: str) -> None:
    """Refuse a model in which a token attends to later ones, since it does not predict the next token."""
    tokens = probe_tokens(anatomy.config).repeat(2, 1)
    half = tokens.shape[1] // 2
    tokens[1, half:] = (tokens[1, half:] + 1) % anatomy.config.vocab_size
    first, second = anatomy.logits(tokens)[:, : half - tokens.shape[1]]
    if half and disagreement(first, second, anatomy.dtype):
        raise ModelUnavailable(
            f"In {name}, a {type(anatomy.core).__name__}, a token also attends to those after it. A claim "
            "scores the next token, so use a causal language model."
        )


def _batch(tokens: torch.Tensor) -> Batch:
    pairs = tokens.unflatten(0, (-1, 2)).tolist()
    return Batch([Prompt({}, tuple(clean), tuple(corrupt), (0,), (), {}) for clean, corrupt in pairs])
