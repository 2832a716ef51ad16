"""From logits to each prompt's score, by the formulas of `_spec.scores`.

`tokens` scores answers of one token and `phrases` answers of several. `gradient` gives the sum of either as a
differentiable tensor, for attribution.
"""

from __future__ import annotations

from ..._prompts.prompt_set import PromptSet
from ..._spec.scores import Score
from ..readout import Readout
from .phrases import PhraseScores
from .tokens import TokenScores


def score_readouts(score: Score, prompts: PromptSet) -> tuple[Readout, Readout]:
    """Two readouts for these prompts: the score alone, and the score with a summary of the whole vocabulary."""
    if not prompts.prompts[0].answer_phrases:
        return TokenScores(score), TokenScores(score, summary=True)
    width = max(len(step.answer_ids) for step in prompts.steps)
    return PhraseScores(str(score), False, width), PhraseScores(str(score), True, width)
