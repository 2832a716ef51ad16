"""The table of built-in scores. Runs, answers of several tokens and attribution all compute a score from it.

The formulas use tensor methods alone, so that this module need not import torch. They keep gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

Tensor = Any
Score = str | Callable[..., Any]  # a key of SCORES, or the user's function of (logits, prompts)


def log_total(log_probs: Tensor, chosen: Tensor) -> Tensor:
    """The log of the summed probability of the chosen columns."""
    return log_probs.double().masked_fill(~chosen, -math.inf).logsumexp(-1)


def _total(log_probs: Tensor, chosen: Tensor) -> Tensor:
    return log_total(log_probs, chosen).exp()


def _mean(log_probs: Tensor, chosen: Tensor) -> Tensor:
    return log_probs.double().masked_fill(~chosen, 0).sum(-1) / chosen.sum(-1)


class Formula(NamedTuple):
    pooled: Callable[[Tensor, Tensor], Tensor]  # reduces a prompt's answers to one number
    needs_wrong: bool = False  # the same number for the wrong answers is subtracted
    takes_logits: bool = False  # the softmax's denominator cancels, so only the answers' logits are needed
    own_top: bool = False  # the answer is the full model's top token, so the task needs no answers

    def __call__(self, log_probs: Tensor, is_answer: Tensor, is_wrong: Tensor) -> Tensor:
        """Each prompt's score. All three arguments are [prompts, candidate answers]."""
        answer = self.pooled(log_probs, is_answer)
        return answer - self.pooled(log_probs, is_wrong) if self.needs_wrong else answer


SCORES = {
    "logit_diff": Formula(log_total, needs_wrong=True, takes_logits=True),
    "mean_logit_diff": Formula(_mean, needs_wrong=True, takes_logits=True),
    "prob_diff": Formula(_total, needs_wrong=True),
    "prob": Formula(_total),
    "top_prob": Formula(_total, own_top=True),
}


def reads_answers(score: Score) -> bool:
    """Whether this is a built-in score of the task's own answers."""
    return not callable(score) and not SCORES[score].own_top


def needs_wrong_answers(score: Score) -> bool:
    return not callable(score) and SCORES[score].needs_wrong
