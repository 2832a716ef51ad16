"""Two causal methods that the paper compares with: counterfactual embeddings and boundless DAS.

Both edit a toy model's residual stream at the last token, after one block, so that a prompt takes a
variable's value from a partner prompt. Then they ask whether the model gives the answer which that implies.
"""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GPT2LMHeadModel

from pytest_circuitlens import Claim, Direction, Task, load_model

from .arithmetic import Row
from .toy_models import after_attention, after_mlp, tensors, unembed

# The answer for a row if the variable had the given value and all else stayed.
Implied = Callable[[Row, int], int]
PAIRS = {"train": 2500, "test": 1000}


@dataclass(frozen=True)
class Pairs:
    """Prompts and their partners, as vectors at the site."""

    own: Tensor
    partner: Tensor
    partner_value: Tensor
    own_answer: Tensor
    implied_answer: Tensor


class Site:
    """The residual stream after "attn0" or "m0", in a frozen copy of the model."""

    def __init__(self, model: GPT2LMHeadModel, block: str, rows: list[Row], *, seed: int = 0) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.before_mlp = {"attn0": True, "m0": False}[block]
        self.rows = rows
        self.seed = seed

    def vectors(self, rows: list[Row]) -> Tensor:
        residual = after_attention(self.model, tensors(rows)[0])
        return residual if self.before_mlp else after_mlp(self.model, residual)

    def logits(self, vectors: Tensor) -> Tensor:
        return unembed(self.model, after_mlp(self.model, vectors) if self.before_mlp else vectors)

    def paired_rows(self, variable: str, implied: Implied, split: str) -> list[tuple[Row, Row]]:
        """Only pairs that imply another answer than the prompt's own: doing nothing must not score."""
        rng = random.Random(self.seed)
        rows = [row for row in self.rows if row["split"] == split]
        chosen: list[tuple[Row, Row]] = []
        while len(chosen) < PAIRS[split]:
            row, partner = rng.sample(rows, 2)
            if implied(row, partner[variable]) != row["answer"]:
                chosen.append((row, partner))
        return chosen

    def held_out_pairs(self, variable: str, implied: Implied) -> Pairs:
        chosen = self.paired_rows(variable, implied, "test")
        return Pairs(
            own=self.vectors([row for row, _ in chosen]),
            partner=self.vectors([partner for _, partner in chosen]),
            partner_value=torch.tensor([partner[variable] for _, partner in chosen]),
            own_answer=torch.tensor([row["answer"] for row, _ in chosen]),
            implied_answer=torch.tensor([implied(row, partner[variable]) for row, partner in chosen]),
        )


def counterfactual_embeddings(
    site: Site, variable: str, implied: Implied, *, hidden: int
) -> dict[str, float]:
    """Tucker et al. 2021: move each vector until a frozen probe reads the partner's value; patch it in."""
    probe = _trained_probe(site, variable, hidden)
    pairs = site.held_out_pairs(variable, implied)
    moved = pairs.own.clone().requires_grad_()
    optimizer = torch.optim.AdamW([moved], lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(probe(moved), pairs.partner_value).backward()
        optimizer.step()
    return {
        "probe_flips": _share_right(probe(moved), pairs.partner_value),
        "model_flips": _share_right(site.logits(moved), pairs.implied_answer),
        "model_keeps": _share_right(site.logits(moved), pairs.own_answer),
    }


def authors_probe(site: Site, variable: str, *, hidden: int) -> float:
    """The held-out accuracy of a probe with the authors' settings."""
    rows = [row for row in site.rows if row["split"] == "test"]
    return _share_right(
        _trained_probe(site, variable, hidden)(site.vectors(rows)), tensors(rows, variable)[1]
    )


def boundless_das(
    site: Site, variable: str, implied: Implied, *, steps: int | None = None
) -> dict[str, float]:
    """Wu et al. 2023: learn a subspace to take from the partner, and judge it on held-out pairs."""
    seen, unseen = (
        Task(
            [
                {
                    "clean": partner["clean"],
                    "answer": partner["answer"],
                    "corrupt": row["clean"],
                    "counterfactual": implied(row, partner[variable]),
                }
                for row, partner in site.paired_rows(variable, implied, split)
            ],
            name=f"{variable}_{split}",
            bos=False,
        )
        for split in ("train", "test")
    )
    # Every prompt ends in the same token, so swapping attention's output there swaps the stream after it.
    model, where = load_model(copy.deepcopy(site.model)), "attn0" if site.before_mlp else "resid1"
    subspace = Direction.from_interchange(
        model, seen, site=where, position="end", rank="auto", steps=steps, seed=site.seed, name=variable
    )
    found = Claim(model, unseen, subspace, controls=0).measure("interchange")
    return {
        "accuracy": found["interchange_accuracy"].value,
        "dimensions": len(np.atleast_2d(subspace.vector)),
    }


def oblique_swap(site: Site, variable: str, implied: Implied) -> float:
    """DAS's accuracy with any linear map in place of its orthogonal projection. This is not in the paper.

    The map is fitted by least squares, from a vector to the mean of the vectors that share its value.
    """
    rows = [row for row in site.rows if row["split"] == "train"]
    vectors = site.vectors(rows).double()
    vectors -= vectors.mean(0)
    members = F.one_hot(tensors(rows, variable)[1]).double()  # [prompts, values]
    means = members.T @ vectors / members.sum(0).clamp(min=1)[:, None]
    extract = torch.linalg.lstsq(vectors, members @ means, driver="gelsd").solution.float()
    pairs = site.held_out_pairs(variable, implied)
    return _share_right(site.logits(pairs.own + (pairs.partner - pairs.own) @ extract), pairs.implied_answer)


def subspace_cosines(site: Site, first: str, second: str) -> list[float]:
    """The cosines of the principal angles between two variables' subspaces. This is not in the paper.

    A variable's subspace has 99% of the variance among the mean vectors of its values.
    """
    vectors = site.vectors(site.rows)

    def basis(variable: str) -> Tensor:
        values = tensors(site.rows, variable)[1]
        means = torch.stack([vectors[values == value].mean(0) for value in values.unique()])
        _, sizes, axes = torch.linalg.svd(means - vectors.mean(0), full_matrices=False)
        return axes[: int((sizes.square().cumsum(0) < 0.99 * sizes.square().sum()).sum()) + 1]

    return torch.linalg.svdvals(basis(first) @ basis(second).T).tolist()


def _trained_probe(site: Site, variable: str, hidden: int) -> nn.Module:
    """Linear, or with `hidden` ReLUs. The settings are the authors'.

    Unlike the metric `residual_probe`, it reads vectors that are neither centred nor scaled.
    """
    rows = [row for row in site.rows if row["split"] == "train"]
    vectors, values = site.vectors(rows), tensors(rows, variable)[1]
    width, classes = vectors.shape[1], rows[0]["clean"][-1]  # the last token is the modulus
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(site.seed)
        probe: nn.Module = nn.Linear(hidden or width, classes)
        if hidden:
            probe = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), probe)
        optimizer = torch.optim.AdamW(probe.parameters(), lr=0.1, fused=True)
        for _ in range(100):
            for batch in torch.randperm(len(rows)).split(500)[: max(len(rows) // 500, 1)]:  # full ones
                optimizer.zero_grad()
                F.cross_entropy(probe(vectors[batch]), values[batch]).backward()
                optimizer.step()
    return probe.requires_grad_(False)


def _share_right(logits: Tensor, wanted: Tensor) -> float:
    return float((logits.argmax(-1) == wanted).double().mean())
