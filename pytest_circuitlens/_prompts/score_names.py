"""The names of the scores that a task can choose, and what each one needs from the task."""

from collections.abc import Callable
from typing import Any

Score = str | Callable[..., Any]

NEED_WRONG_ANSWERS = ("logit_diff", "mean_logit_diff", "prob_diff")
IGNORE_ANSWERS = ("top_prob",)
SCORES = (*NEED_WRONG_ANSWERS, "prob", *IGNORE_ANSWERS)


def default_score(*, has_wrong_answers: bool) -> str:
    return "logit_diff" if has_wrong_answers else "prob"
