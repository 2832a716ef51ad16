"""Scoring answers of one token, from the logits at each prompt's last token."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._engines.batch import Batch
from ..._engines.engine import Engine
from ..._errors import ClaimError, brief, counted
from ..._spec.run import Run
from ..._spec.scores import SCORES, Score, log_total
from ..readout import Readout, Results, refuse_nan

TOP = 5  # how many of the likeliest tokens are compared with the full run's


@dataclass(frozen=True)
class TokenScores(Readout):
    """The score and, with `summary`, the figures that need the whole vocabulary, such as the KL divergence."""

    score: Score
    summary: bool = False

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        scorer = Scorer(engine, batch, self.score)
        if self.summary:
            compare = against_full(log_softmax(next(engine.logits(batch, [Run()]))))
            return (scorer.summary(logits, compare) for logits in engine.logits(batch, runs))
        if not callable(self.score) and (formula := SCORES[self.score]).takes_logits:
            picked = engine.logits(batch, runs, scorer.columns)
            return ({"score": formula(logits, scorer.is_answer, scorer.is_wrong)} for logits in picked)
        return ({"score": scorer.score(logits)} for logits in engine.logits(batch, runs))


class Scorer:
    """Scores one batch. Its methods take logits of [prompts, vocabulary]."""

    def __init__(self, engine: Engine, batch: Batch, score: Score) -> None:
        self._batch, self._score = batch, score
        sides = [
            [prompt.answer_ids for prompt in batch.prompts],
            [prompt.wrong_ids for prompt in batch.prompts],
        ]
        columns = np.unique([token for side in sides for ids in side for token in ids] or [0])
        self.columns = engine.tensor(columns)  # every token that is an answer or a wrong answer in the batch
        chosen = np.zeros((2, len(batch), len(columns)), bool)
        for side, lists in enumerate(sides):
            rows = np.repeat(np.arange(len(batch)), [len(ids) for ids in lists])
            chosen[side, rows, np.searchsorted(columns, [token for ids in lists for token in ids])] = True
        self.is_answer, self.is_wrong = engine.tensor(chosen)  # each [prompts, columns]
        self._has_wrong = bool(chosen[1].any())
        reads_top = not callable(score) and SCORES[score].own_top
        self._full_top = next(engine.logits(batch, [Run()])).argmax(1, True) if reads_top else None

    def score(self, logits: Tensor) -> Tensor:
        """Each prompt's score. It keeps the logits' gradient."""
        return self._scored(logits, log_softmax(logits))

    def summary(self, logits: Tensor, compare: Callable[[Tensor], Results]) -> Results:
        log_probs = log_softmax(logits)
        results = {"score": self._scored(logits, log_probs), **compare(log_probs)}
        answer, wrong = (
            log_total(log_probs[:, self.columns], side) for side in (self.is_answer, self.is_wrong)
        )
        results["says_answer"] = (self.is_answer & (self.columns == results["top"][:, None])).any(1)
        results |= {"log_answer": answer, "log_wrong": wrong, "centred": answer - log_probs.mean(1)}
        return results | {"margin": answer - wrong if self._has_wrong else self._lead(log_probs)}

    def _scored(self, logits: Tensor, log_probs: Tensor) -> Tensor:
        if callable(self._score):
            # The user's function could hide a NaN, which a built-in score would pass on.
            refuse_nan(log_probs[:, 0].detach().cpu().numpy(), self._batch, "logits")
            return self._users_score(self._score, logits.to(log_probs.dtype))
        if self._full_top is None:
            return SCORES[self._score](log_probs[:, self.columns], self.is_answer, self.is_wrong)
        is_top = torch.ones_like(self._full_top, dtype=torch.bool)
        return SCORES[self._score](log_probs.gather(1, self._full_top), is_top, ~is_top)

    def _lead(self, log_probs: Tensor) -> Tensor:
        """How far the likeliest answer is ahead of every other token. It overwrites `log_probs`."""
        listed = log_probs[:, self.columns]
        log_probs[:, self.columns] = listed.masked_fill(self.is_answer, -torch.inf)
        return listed.masked_fill(~self.is_answer, -torch.inf).amax(1) - log_probs.amax(1)

    def _users_score(self, score: Callable[..., Any], logits: Tensor) -> Tensor:
        given = score(logits, list(self._batch.prompts))
        try:
            scores = torch.as_tensor(given, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError):
            scores = None
        if scores is None or scores.shape != (len(logits),):
            found = brief(given) if scores is None else f"shape {tuple(scores.shape)}"
            raise ClaimError(
                f"The task's score gave {found} for {counted(len(logits), 'prompt')}. "
                "score(logits, prompts) must give one number for each prompt."
            )
        return scores


def log_softmax(logits: Tensor) -> Tensor:
    """In float32 at least."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(1)


def against_full(full: Tensor) -> Callable[[Tensor], Results]:
    """A function that compares a run's log-probabilities, [rows, vocabulary], with those of the full run."""
    full_probs, full_top = full.exp(), full.topk(min(TOP, full.shape[1])).indices

    def compare(log_probs: Tensor) -> Results:
        top = log_probs.topk(full_top.shape[1]).indices
        return {
            "kl": (full - log_probs).mul_(full_probs).nan_to_num_(0, torch.inf).sum(1).clamp_(min=0),
            "top": top[:, 0],
            "top_overlap": (top[:, :, None] == full_top[:, None]).any(2).double().mean(1),
            "same_top": top[:, 0] == full_top[:, 0],
        }

    return compare
