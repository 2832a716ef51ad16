"""Readouts: the few numbers that are kept of a run. Logits and whole activations never are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._engines.activations import Features
from .._engines.batch import Batch
from .._engines.engine import Engine
from .._modules.patterns import attention_weights
from .._parts.dictionary import Dictionary, Feature
from .._parts.direction import Direction
from .._parts.position import END, Position
from .._parts.site import Site
from .._prompts.prompt_set import PromptSet
from .._prompts.task import Score
from .._spec.components import Member, Node, sites_of
from .._spec.prompt import Prompt
from .._spec.run import Run
from .scoring import Scorer, refuse_nan
from .store import Arrays

Results = dict[str, Tensor]  # a row for each prompt
NORM_BINS = np.array([0, *2 ** np.arange(-30, 40, 0.125), np.inf])  # the upper end of each


class Readout(ABC):
    """What to keep of a run. Its repr is part of the key under which that is stored."""

    pooled: ClassVar[bool] = False  # whether it gives sums over the prompts, in place of a row for each

    @property
    def dictionaries(self) -> tuple[Dictionary, ...]:
        return ()

    def sequences(self, prompts: PromptSet) -> Sequence[Prompt]:
        """What is run for these prompts."""
        return prompts.prompts

    def batches(self, engine: Engine, sequences: Sequence[Prompt], runs: Sequence[Run]) -> list[list[int]]:
        """Those sequences' indices, as many at a time as fit in memory."""
        return engine.split(sequences, runs)

    def combined(self, results: Arrays, prompts: PromptSet) -> Arrays:
        """From a row for each of those sequences to one for each prompt."""
        return results

    @abstractmethod
    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]: ...

    @property
    def is_users(self) -> bool:
        """Whether it calls a function of the user's, which may read any state."""
        return callable(getattr(self, "score", None))

    def read(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[dict[str, np.ndarray]]:
        found = self.of(engine, batch, runs)
        # Reading a result waits for a GPU, so it is given every pass first.
        for results in found if engine.device.type == "cpu" else list(found):
            arrays = {name: result.double().cpu().numpy() for name, result in results.items()}
            for name, array in arrays.items():
                refuse_nan(array, batch, name)
            yield arrays


@dataclass(frozen=True)
class Scores(Readout):
    """The score; in a `summary`, also what needs the whole vocabulary."""

    score: Score
    summary: bool = False

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        return Scorer(engine, batch, self.score).read(runs, summary=self.summary)


@dataclass(frozen=True)
class TokenLosses(Readout):
    longest: int  # prompt, to which the others are padded

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        for run in runs:
            yield {"losses": F.pad(engine.token_losses(batch, run), (0, self.longest - len(batch.steps)))}


@dataclass(frozen=True)
class Outputs(Readout):
    """What these parts, or whole sites, hold in the full run: [prompts, width] each, by its place in the list.

    One with no position is read at the last token or, with `whole_prompt`, as a mean over all but the start token.
    """

    members: tuple[Member, ...]
    whole_prompt: bool = False

    @property
    def dictionaries(self) -> tuple[Dictionary, ...]:
        return tuple(dict.fromkeys(part.dictionary for part, _ in self.members if isinstance(part, Feature)))

    def __repr__(self) -> str:
        return repr(
            ([(getattr(part, "digest", str(part)), place) for part, place in self.members], self.whole_prompt)
        )

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        outputs, features = {}, [part for part, _ in self.members if isinstance(part, Feature)]
        sites = [[part] if isinstance(part, Site) else sites_of(part) for part, _ in self.members]
        read = {dictionary: Features.of(dictionary, features) for dictionary in self.dictionaries}
        full = engine.cached(
            batch, "clean", [*dict.fromkeys(site for own in sites for site in own), *read.values()]
        )

        @cache
        def rows_at(position: Position) -> Tensor:
            return engine.tensor(full.rows[batch.mask_at(position)])

        for number, ((part, position), own) in enumerate(zip(self.members, sites, strict=True)):
            if position is None and self.whole_prompt:
                (x,), mask = [full.sites[site].flatten(1).double() for site in own], _own_tokens(batch)
                outputs[str(number)] = torch.stack(
                    [x[engine.tensor(r[m])].mean(0) for r, m in zip(full.rows, mask, strict=True)]
                )
                continue
            # A unit's columns are chosen before its rows are copied, or each of many would copy its whole site.
            rows = rows_at(position or END)
            if isinstance(part, Feature):
                kept = read[part.dictionary]
                start = kept.columns[part.index]
                outputs[str(number)] = full.sites[kept][:, start : None if part.index is None else start + 1][
                    rows
                ]
            elif isinstance(part, Node) and part.unit >= 0:
                units = full.sites[own[0]].flatten(1).unflatten(1, (engine.shape.units(part.kind), -1))
                outputs[str(number)] = units[:, part.unit][rows]
            else:
                x = torch.stack(
                    [full.sites[site][rows].flatten(1) for site in own], 1
                ).double()  # [prompts, sites, d]
                x = x @ torch.tensor(part.basis).to(x).T if isinstance(part, Direction) else x
                outputs[str(number)] = x.flatten(1)
        yield outputs


@dataclass(frozen=True)
class Attention(Readout):
    """Each head's weight from one position to another in the full run: [prompts, heads]."""

    heads: tuple[Node, ...]
    query: Position
    key: Position

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        prompts, query, key = np.arange(len(batch)), batch.index_of(self.query), batch.index_of(self.key)
        layers = sorted({head.layer for head in self.heads})
        weights = attention_weights(
            engine.anatomy, engine.tensor(batch.ids("clean")), layers, (prompts, query, key)
        )
        yield {"attention": torch.stack([weights[head.layer][:, head.unit] for head in self.heads], 1)}


@dataclass(frozen=True)
class Moments(Readout):
    """The sums from which the covariance of these sites' activations follows, each about its own mean."""

    pooled = True
    sites: tuple[Site, ...]

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        full = engine.cached(batch, "clean", self.sites)
        rows, sums, products = engine.tensor(full.rows[_own_tokens(batch)]), [], torch.tensor(0.0)
        for site in self.sites:
            x = full.sites[site][rows].flatten(1).double()  # [tokens, width]
            sums.append(x.sum(0))
            products = x.T @ x + products
        yield {"count": torch.tensor([len(rows)]), "sums": torch.stack(sums), "products": products}


@dataclass(frozen=True)
class Norms(Readout):
    """How many tokens past the first have an activation of each length, by `NORM_BINS`."""

    pooled = True
    site: Site

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        full = engine.cached(batch, "clean", [self.site])
        x = full.sites[self.site][engine.tensor(full.rows[_past_the_first(batch)])].flatten(1)
        bins = NORM_BINS.searchsorted(x.double().norm(dim=1).cpu().numpy())
        yield {"counts": torch.as_tensor(np.bincount(bins, minlength=len(NORM_BINS) + 1))}


@dataclass(frozen=True)
class DictionaryUse(Readout):
    """How often each feature fires at these positions, and the sums that give the variance left unexplained."""

    pooled = True
    dictionary: Dictionary
    positions: tuple[Position | None, ...]
    largest_norm: float  # of a token that counts towards the variance

    @property
    def dictionaries(self) -> tuple[Dictionary, ...]:
        return (self.dictionary,)

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        site, coder, own = self.dictionary.site, engine.coders[self.dictionary], _own_tokens(batch)
        full, named = (
            engine.cached(batch, "clean", [site]),
            np.any([batch.mask_at(p) for p in self.positions], 0),
        )
        x, at_positions = (
            full.sites[site][engine.tensor(full.rows[mask])].flatten(1)
            for mask in (_past_the_first(batch), own & named)
        )
        x = x[x.double().norm(dim=1) <= self.largest_norm]
        yield {
            "activity": coder.activity(at_positions),
            "error": (x.double() - coder.reconstruct(x)).square().sum(0),
            "count": torch.tensor([len(x)]),
            "sum": x.double().sum(0),
            "squares": x.double().square().sum(0),
        }


def _past_the_first(batch: Batch) -> np.ndarray:
    """The first token's activation is huge in most models, start token or not. A lone one is all that there is."""
    return batch.filled & (batch.steps >= (batch.filled.sum(1, keepdims=True) > 1))


def _own_tokens(batch: Batch) -> np.ndarray:
    """All but the start token, whose activations are unlike any other's: [prompts, positions]."""
    return batch.filled & (batch.steps >= np.array([[prompt.start_tokens] for prompt in batch.prompts]))
