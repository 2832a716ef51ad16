"""The sum of a batch's scores as a tensor with a gradient, from the logits of a differentiable pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..._engines.batch import Batch
from ..._engines.engine import Engine
from ..._errors import ClaimError, gist
from ..._spec.prompt import Prompt
from ..._spec.scores import Score
from ..readout import refuse_nan
from .phrases import phrase_score
from .tokens import Scorer


def sequences_of(prompt: Prompt, is_stock: bool) -> list[Prompt]:
    """The fewest sequences whose positions predict every token of the prompt's answers."""
    if not is_stock:  # the user's code may treat the last position specially, so each token gets its own run
        return list(prompt.steps) or [prompt]
    longer = {sequence.clean_ids: sequence for sequence in prompt.continuations}
    prefixes = {ids[:length] for ids in longer for length in range(len(ids))}
    return [sequence for ids, sequence in longer.items() if ids not in prefixes] or [prompt]


def total_score(engine: Engine, batch: Batch, score: Score) -> Callable[[list[Tensor]], Tensor]:
    """A function from the logits of all the prompts' `sequences_of`, in order, to the sum of the prompts' scores."""
    if batch.prompts[0].answer_phrases:
        return partial(_total_of_phrases, batch.prompts, str(score), engine.takes_batches)
    scorer = Scorer(engine, batch, score)

    def total(logits: list[Tensor]) -> Tensor:
        try:
            scores = scorer.score(torch.cat(logits))
        except RuntimeError as error:
            if "requires grad" not in str(error):
                raise
            raise _no_gradient(f"It raised {gist(error)} ") from None
        refuse_nan(scores.detach().cpu().numpy(), batch, "score")
        if not scores.requires_grad:
            raise _no_gradient()
        return scores.sum()

    return total


def _total_of_phrases(prompts: Sequence[Prompt], score: str, is_stock: bool, logits: list[Tensor]) -> Tensor:
    remaining, scores = iter(logits), []
    for prompt in prompts:
        after: dict[tuple[int, ...], Tensor] = {}  # the log-probabilities after each prefix of an answer
        for sequence in sequences_of(prompt, is_stock):
            tokens = sequence.clean_ids[len(prompt.clean_ids) :]
            rows = next(remaining)[-1 - len(tokens) :].double().log_softmax(1)
            after = {tokens[:length]: row for length, row in enumerate(rows)} | after
        totals = [
            torch.stack([after[phrase[:n]][token] for n, token in enumerate(phrase)]).sum()
            for phrase in (*prompt.answer_phrases, *prompt.wrong_phrases)
        ]
        scores.append(phrase_score(score, prompt, torch.stack(totals)))
    return torch.stack(scores).sum()


def _no_gradient(cause: str = "") -> ClaimError:
    return ClaimError(
        f"The task's score has no gradient, so nothing can be ranked by it. {cause}Compute it from the logits "
        "with torch operations alone, with no .item(), .numpy(), .detach(), argmax or comparison, or use a "
        "named score."
    )
