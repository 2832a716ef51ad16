"""The readouts of anything but the score: losses, activations, attention, and statistics of activations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._engines.activations import Key, feature_keys
from .._engines.arithmetic import ARITHMETIC
from .._engines.batch import Batch
from .._engines.engine import Engine
from .._modules.patterns import attention_weights
from .._modules.unembedding import stream_axes
from .._parts.dictionary import Dictionary
from .._parts.direction_part import DirectionPart
from .._parts.feature_part import dictionaries_of
from .._parts.node import Node
from .._parts.part import Member, Part
from .._parts.position import END, Position
from .._parts.site import Site
from .._spec.prompt import Prompt
from .._spec.run import Run
from .readout import Readout, Results

NORM_BINS = np.array([0, *2 ** np.arange(-30, 40, 0.125), np.inf])  # the upper end of each bin


@dataclass(frozen=True)
class TokenLosses(Readout):
    """The loss on each token after the first."""

    longest: int  # the length of the longest prompt, to which the others are padded with 0

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        for run in runs:
            yield {"losses": F.pad(engine.token_losses(batch, run), (0, self.longest - len(batch.steps)))}


@dataclass(frozen=True)
class Outputs(Readout):
    """Each member's activation, [prompts, width], under its index.

    With no position it is read at the last token, and of a span it is the mean.
    """

    members: tuple[Member, ...]

    @property
    def dictionaries(self) -> tuple[Dictionary, ...]:
        return dictionaries_of(part for part, _ in self.members)

    def __repr__(self) -> str:
        return f"Outputs({[(part.digest, position) for part, position in self.members]})"

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        parts = [part for part, _ in self.members]
        keys: list[Key] = [
            *dict.fromkeys(site for part in parts for site in part.sites),
            *feature_keys(parts),
        ]
        return (self._of_run(engine, batch, run, keys) for run in runs)

    def _of_run(self, engine: Engine, batch: Batch, run: Run, keys: list[Key]) -> Results:
        found = engine.activations(batch, run, keys)

        @cache
        def rows_at(position: Position) -> tuple[Tensor, list[int]]:
            chosen = batch.mask_at(position)
            return engine.tensor(found.rows[chosen]), chosen.sum(1).tolist()

        def read(part: Part, position: Position | None) -> Tensor:
            rows, counts = rows_at(position or END)
            values = ARITHMETIC[part.kind].read(part, found, rows, engine.shape)
            return (
                values
                if len(rows) == len(batch)
                else torch.stack([own.mean(0) for own in values.split(counts)])
            )

        return {str(number): read(*member) for number, member in enumerate(self.members)}


@dataclass(frozen=True)
class SiteOutput(Readout):
    """A whole site's activation, [prompts, width]. With no position it is the mean over all but the start token."""

    site: Site
    position: Position | None

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        chosen = _own_tokens(batch) if self.position is None else batch.mask_at(self.position)
        for run in runs:
            found = engine.activations(batch, run, [self.site])
            x = found.sites[self.site].flatten(1)
            means = [
                x[engine.tensor(rows[own])].double().mean(0)
                for rows, own in zip(found.rows, chosen, strict=True)
            ]
            yield {"output": torch.stack(means)}


@dataclass(frozen=True)
class Attention(Readout):
    """Each head's attention weight from `query` to `key` in the full run: [prompts, heads].

    It is summed over a span of keys, and averaged over a span of queries.
    """

    heads: tuple[Node, ...]
    query: Position
    key: Position

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        queries, keys = batch.mask_at(self.query), batch.mask_at(self.key)
        pooling = (queries / queries.sum(1, keepdims=True))[:, :, None] * keys[:, None]
        layers, tokens = sorted({head.layer for head in self.heads}), engine.tensor(batch.ids("clean"))
        weights = attention_weights(engine.anatomy, tokens, layers, engine.tensor(pooling))
        yield {"attention": torch.stack([weights[head.layer][:, head.unit] for head in self.heads], 1)}


@dataclass(frozen=True)
class AnswerCosine(Readout):
    """For each prompt, the cosine between a direction's span and the axis of the stream that the logits read.

    That axis is the answers' mean unembedding minus the wrong answers', times the gain of the last norm.
    """

    part: DirectionPart

    def __repr__(self) -> str:
        return f"AnswerCosine({self.part.digest})"

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        axes = stream_axes(engine.anatomy, engine.tensor(answer_weights(batch.prompts, engine.d_vocab)))
        if axes is None:
            axes = torch.zeros(len(batch), engine.d_model)
        axes = F.normalize(axes.double(), dim=1)
        yield {"cosine": (axes @ torch.tensor(self.part.holder.basis).to(axes).T).norm(dim=1)}


@dataclass(frozen=True)
class Moments(Readout):
    """The sums that give the covariance of the activations, pooled over these sites, each about its own mean.

    Corrupt prompts count too. If the clean ones are all of one class, only they show the variance that matters.
    """

    pooled = True
    sites: tuple[Site, ...]
    positions: tuple[Position | None, ...]  # None is every token but the first

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        chosen = np.any([batch.mask_at(one) if one else _past_the_first(batch) for one in self.positions], 0)
        inputs = ("clean", "corrupt") if batch.prompts[0].corrupt_ids else ("clean",)
        sums = products = torch.tensor(0.0)
        for which in inputs:
            run, own = engine.cached(batch, which, self.sites), []
            for site in self.sites:
                x = run.sites[site][engine.tensor(run.rows[chosen])].flatten(1).double()  # [tokens, width]
                own.append(x.sum(0))
                products = x.T @ x + products
            sums = torch.stack(own) + sums
        yield {"count": torch.tensor([len(inputs) * chosen.sum()]), "sums": sums, "products": products}


@dataclass(frozen=True)
class Norms(Readout):
    """A histogram of the activations' norms, over `NORM_BINS`. The first token is left out."""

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
    largest_norm: float  # tokens with a larger norm are left out of the variance

    @property
    def dictionaries(self) -> tuple[Dictionary, ...]:
        return (self.dictionary,)

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        site, coder, own = self.dictionary.site, engine.coders[self.dictionary], _own_tokens(batch)
        full = engine.cached(batch, "clean", [site])
        named = np.any([batch.mask_at(position) for position in self.positions], 0)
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


def answer_weights(
    prompts: Sequence[Prompt], vocabulary: int, *, first_tokens: bool = False, centred: bool = False
) -> np.ndarray:
    """[prompts, vocabulary]: the weights that give the answers' mean logit less the wrong answers'.

    With `centred`, the whole vocabulary stands in for a missing wrong answer.
    """
    weights = np.zeros((len(prompts), vocabulary))
    for row, prompt in zip(weights, prompts, strict=True):
        answers, wrong = (prompt.answer_ids, prompt.wrong_ids) if first_tokens else _deciding_tokens(prompt)
        row[[*set(answers)]] += 1 / max(len(set(answers)), 1)
        row[[*set(wrong)]] -= 1 / max(len(set(wrong)), 1)
        row -= (centred and not wrong) / vocabulary
    return weights


def _deciding_tokens(prompt: Prompt) -> tuple[list[int], list[int]]:
    """The answers' tokens and the wrong ones'. Of phrases, these are the first that they do not all share."""
    if not prompt.answer_phrases:
        return [*prompt.answer_ids], [*prompt.wrong_ids]
    columns = zip(*prompt.answer_phrases, *prompt.wrong_phrases, strict=False) if prompt.wrong_phrases else ()
    shared = len([*takewhile(lambda tokens: len(set(tokens)) == 1, columns)])
    answers, wrong = (
        [*{token for phrase in side for token in phrase[shared : shared + 1]}]
        for side in (prompt.answer_phrases, prompt.wrong_phrases)
    )
    return answers, wrong


def _past_the_first(batch: Batch) -> np.ndarray:
    """All but the first token, whose activation is huge in most models. A prompt of one token keeps it."""
    return batch.filled & (batch.steps >= (batch.filled.sum(1, keepdims=True) > 1))


def _own_tokens(batch: Batch) -> np.ndarray:
    """All but the start token, whose activations are unlike any other's: [prompts, positions]."""
    return batch.filled & (batch.steps >= np.array([[prompt.start_tokens] for prompt in batch.prompts]))
