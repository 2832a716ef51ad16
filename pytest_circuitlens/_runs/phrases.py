"""Scoring answers of several tokens: P(answer) is the product over its tokens, each given the true ones before it.

Each prompt is run once for each beginning of its answers. The incremental engine computes what they share once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import logsumexp

from .._engines.batch import Batch
from .._engines.engine import Engine
from .._prompts.prompt_set import PromptSet
from .._prompts.task import Score
from .._spec.prompt import Prompt
from .._spec.run import Run
from .readouts import Readout, Results, Scores
from .scoring import against_full
from .store import Arrays


@dataclass(frozen=True)
class PhraseScores(Readout):
    score: str
    summary: bool
    width: int  # the most tokens that can follow one step

    def sequences(self, prompts: PromptSet) -> Sequence[Prompt]:
        return prompts.steps

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        padded = [
            step.answer_ids + step.answer_ids[:1] * (self.width - len(step.answer_ids))
            for step in batch.prompts
        ]
        following = engine.tensor(np.array(padded))  # [steps, width]
        compare = against_full(_log_probs(next(engine.logits(batch, [Run()])))) if self.summary else None
        for logits in engine.logits(batch, runs):
            log_probs = _log_probs(logits)  # [steps, vocabulary]
            results = {"next": log_probs.gather(1, following)}
            if compare:
                results |= compare(log_probs) | {"mean": log_probs.mean(1)}
                results["other"] = log_probs.scatter(1, following, -torch.inf).amax(1)
            yield results

    def combined(self, results: Arrays, prompts: PromptSet) -> Arrays:
        rows, start = [], 0
        for prompt in prompts.prompts:
            own = {name: values[start : start + len(prompt.steps)] for name, values in results.items()}
            rows.append(self._of_prompt(prompt, own))
            start += len(prompt.steps)
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}

    def _of_prompt(self, prompt: Prompt, steps: Arrays) -> dict[str, float]:
        number = {step.clean_ids[len(prompt.clean_ids) :]: n for n, step in enumerate(prompt.steps)}

        def path(phrase: tuple[int, ...]) -> tuple[list[int], np.ndarray]:
            """The step before each of its tokens, and that token's log-probability."""
            at = [number[phrase[:length]] for length in range(len(phrase))]
            columns = [prompt.steps[n].answer_ids.index(token) for n, token in zip(at, phrase, strict=True)]
            return at, steps["next"][at, columns]

        answers, wrong = (
            [path(phrase) for phrase in side] for side in (prompt.answer_phrases, prompt.wrong_phrases)
        )
        totals = [np.array([log_probs.sum() for _, log_probs in side]) for side in (answers, wrong)]
        log_answer, log_wrong = (float(logsumexp(side)) if len(side) else -np.inf for side in totals)
        scores = {
            "logit_diff": lambda: log_answer - log_wrong,
            "mean_logit_diff": lambda: totals[0].mean() - totals[1].mean(),
            "prob_diff": lambda: np.exp(log_answer) - np.exp(log_wrong),
            "prob": lambda: np.exp(log_answer),
        }
        if not self.summary:
            return {"score": scores[self.score]()}
        predicting = sorted({n for at, _ in answers for n in at})
        # With no wrong answer, a prompt is right if an answer leads at each of its tokens.
        lead = max((log_probs - steps["other"][at]).min() for at, log_probs in answers)
        return {name: steps[name][predicting].mean() for name in ("kl", "top_overlap", "same_top")} | {
            "score": scores[self.score](),
            "log_answer": log_answer,
            "log_wrong": log_wrong,
            "margin": log_answer - log_wrong if wrong else lead,
            "centred": logsumexp([(log_probs - steps["mean"][at]).mean() for at, log_probs in answers]),
            "top": steps["top"][0],
            "says_answer": any(
                tuple(steps["top"][at]) == phrase
                for (at, _), phrase in zip(answers, prompt.answer_phrases, strict=True)
            ),
        }


def score_readouts(score: Score, prompts: PromptSet) -> tuple[Readout, Readout]:
    """For these prompts, the readout of the score alone, and that of the whole summary."""
    if not prompts.prompts[0].answer_phrases:
        return Scores(score), Scores(score, summary=True)
    width = max(len(step.answer_ids) for step in prompts.steps)
    return PhraseScores(str(score), False, width), PhraseScores(str(score), True, width)


def _log_probs(logits: torch.Tensor) -> torch.Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(1)
