"""From a run's logits to each prompt's score, and to a summary of the whole vocabulary."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._engines.batch import Batch
from .._engines.engine import Engine
from .._errors import ClaimError, brief, counted
from .._prompts.task import Score
from .._spec.run import Run

TOP = 5


def refuse_nan(array: np.ndarray, batch: Batch, name: str) -> None:
    bad = np.isnan(array) if name != "score" else ~np.isfinite(array)
    if bad.any():
        prompt = batch.prompts[bad.reshape(len(batch), -1).any(1).argmax() if len(bad) == len(batch) else 0]
        raise ClaimError(
            f"The model gave NaN or infinity on {prompt}, so nothing can be judged. Check its weights, its "
            "hooks and the task's score; if it runs in half precision, try float32."
        )


def against_full(full: Tensor) -> Callable[[Tensor], dict[str, Tensor]]:
    """How a run's log-probabilities, [rows, vocabulary], differ from these of the full run."""
    full_probs, full_top = full.exp(), full.topk(min(TOP, full.shape[1])).indices

    def compare(log_probs: Tensor) -> dict[str, Tensor]:
        top = log_probs.topk(full_top.shape[1]).indices
        return {
            "kl": (full - log_probs).mul_(full_probs).nan_to_num_(0, torch.inf).sum(1).clamp_(min=0),
            "top": top[:, 0],
            "top_overlap": (top[:, :, None] == full_top[:, None]).any(2).double().mean(1),
            "same_top": top[:, 0] == full_top[:, 0],
        }

    return compare


class Scorer:
    def __init__(self, engine: Engine, batch: Batch, score: Score) -> None:
        self.engine, self.batch, self.score = engine, batch, score
        sides = [
            [prompt.answer_ids for prompt in batch.prompts],
            [prompt.wrong_ids for prompt in batch.prompts],
        ]
        columns = np.unique([token for side in sides for ids in side for token in ids] or [0])
        self.columns = engine.tensor(columns)
        # Which of the columns are each prompt's answers, and which its wrong ones.
        chosen = np.zeros((2, len(batch), len(columns)), bool)
        for side, lists in enumerate(sides):
            rows = np.repeat(np.arange(len(batch)), [len(ids) for ids in lists])
            chosen[side, rows, np.searchsorted(columns, [token for ids in lists for token in ids])] = True
        self.is_answer, self.is_wrong = engine.tensor(chosen)
        self.has_wrong = bool(chosen[1].any())
        self._own_top = next(engine.logits(batch, [Run()])).argmax(1, True) if score == "top_prob" else None

    def read(self, runs: Sequence[Run], *, summary: bool) -> Iterator[dict[str, Tensor]]:
        engine, batch = self.engine, self.batch
        if not summary and self.score in ("logit_diff", "mean_logit_diff"):
            for logits in engine.logits(batch, runs, self.columns):
                yield {"score": self._difference(logits)}
            return
        if not summary:
            yield from (self._scored(logits)[0] for logits in engine.logits(batch, runs))
            return
        compare = against_full(self._scored(next(engine.logits(batch, [Run()])))[1])
        for logits in engine.logits(batch, runs):
            results, log_probs = self._scored(logits)
            answer, wrong = self._sides(log_probs[:, self.columns])
            results |= compare(log_probs)
            results["says_answer"] = (self.is_answer & (self.columns == results["top"][:, None])).any(1)
            results |= {"log_answer": answer, "log_wrong": wrong, "centred": answer - log_probs.mean(1)}
            yield results | {"margin": answer - wrong if self.has_wrong else self._lead(log_probs)}

    def of(self, logits: Tensor) -> Tensor:
        """Each prompt's score from these logits, with their gradient."""
        return self._scored(logits)[0]["score"]

    def _scored(self, logits: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        log_probs = logits.log_softmax(1)
        if callable(self.score):
            # That score may hide a NaN, which any other passes on.
            refuse_nan(log_probs[:, 0].detach().cpu().numpy(), self.batch, "logits")
            return {"score": self._users_score(self.score, logits)}, log_probs
        if self._own_top is not None:
            return {"score": log_probs.gather(1, self._own_top)[:, 0].exp()}, log_probs
        listed = log_probs[:, self.columns]
        answer, wrong = (side.exp() for side in self._sides(listed))
        by_probability = {"prob_diff": answer - wrong, "prob": answer}
        score = by_probability[self.score] if self.score in by_probability else self._difference(listed)
        return {"score": score}, log_probs

    def _difference(self, logits: Tensor) -> Tensor:
        """Of the answers and the wrong ones. It needs only their columns, since the softmax's sum cancels."""
        answer, wrong = self._means(logits) if self.score == "mean_logit_diff" else self._sides(logits)
        return answer - wrong

    def _means(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The answers' mean logit, and the wrong answers'."""
        answer, wrong = (
            torch.where(side, logits.double(), 0).sum(1) / side.sum(1)
            for side in (self.is_answer, self.is_wrong)
        )
        return answer, wrong

    def _sides(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The answers' and the wrong answers' logits, each summed as probabilities."""
        answer, wrong = (
            torch.where(side, logits.double(), -torch.inf) for side in (self.is_answer, self.is_wrong)
        )
        return answer.logsumexp(1), wrong.logsumexp(1)

    def _lead(self, log_probs: Tensor) -> Tensor:
        """How far the likeliest answer is ahead of every other token. Overwrites `log_probs`."""
        listed = log_probs[:, self.columns]
        log_probs[:, self.columns] = listed.masked_fill(self.is_answer, -torch.inf)
        return listed.masked_fill(~self.is_answer, -torch.inf).amax(1) - log_probs.amax(1)

    def _users_score(self, score: Callable[..., Any], logits: Tensor) -> Tensor:
        given = score(logits, list(self.batch.prompts))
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
