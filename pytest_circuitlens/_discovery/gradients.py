"""Passes of the model's own modules that give a score's gradient at some activations, and leave nothing behind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .._engines.batch import Batch
from .._engines.engine import Engine
from .._errors import ClaimError, gist
from .._modules.anatomy import Anatomy
from .._modules.point import Point
from .._parts.site import Site
from .._prompts.task import Score
from .._runs.scoring import Scorer, refuse_nan
from .._spec.prompt import Prompt

Values = dict[Point, Tensor]  # each [sequences, positions, width]
EMBEDDING = Site("resid", 0)


def sequences_of(prompt: Prompt, is_stock: bool) -> list[Prompt]:
    """The fewest sequences whose positions predict every token of the prompt's answers, the shorter first."""
    if not is_stock:  # the user's code may treat the last position apart, so each token gets its own run
        return list(prompt.steps) or [prompt]
    longer = {sequence.clean_ids: sequence for sequence in prompt.continuations}
    beginnings = {ids[:length] for ids in longer for length in range(len(ids))}
    return [sequence for ids, sequence in longer.items() if ids not in beginnings] or [prompt]


class Pass:
    """One forward pass. With gradients on, each point gets a zero added, whose gradient is the activation's."""

    def __init__(self, anatomy: Anatomy, batch: Batch, *, is_stock: bool) -> None:
        self.anatomy, self.batch, self.is_stock = anatomy, batch, is_stock
        self.values: Values = {}
        self.probes: Values = {}
        self.outputs: Values = {}  # the activations as the graph has them

    def run(self, which: str, points: Sequence[Point], embedding: Tensor | None = None) -> Tensor:
        """Logits at the last positions, as many as an answer has tokens: [sequences, positions, vocabulary]."""
        anatomy, entry = self.anatomy, self.anatomy.point(EMBEDDING)
        with ExitStack() as hooks:
            if embedding is not None:
                hooks.enter_context(
                    entry.hook(lambda live: embedding.reshape(live.shape).to(live, copy=True))
                )
            for point in dict.fromkeys([entry, *points]):
                hooks.enter_context(point.hook(partial(self._tap, point, point in points)))
            if self.is_stock:  # the user's code may read the logits of any position
                hooks.enter_context(Point(anatomy.unembed, "input").hook(self._last))
            logits = anatomy.logits(torch.as_tensor(self.batch.ids(which)))
        if any(point not in self.values for point in points):
            raise ClaimError(
                "The model did not pass through every part that is ranked. Either a forward of your own goes "
                "round a module, or the model inside a bridge was wrapped a second time."
            )
        if torch.is_grad_enabled() and any(point not in self.probes for point in points):
            raise ClaimError(
                "The model runs its blocks with gradients off, so nothing can be ranked. Take any torch.no_grad "
                "out of its forward pass, or name the circuit yourself."
            )
        return (logits if self.is_stock else self._last(logits)).to(anatomy.device)

    def grid(self, x: Tensor) -> Tensor:
        """[sequences, positions, width] on the first layer's device, whatever shape and device the module has."""
        x = x.to(self.anatomy.device)
        return x.reshape(len(self.batch), -1, x.shape[-1]) if x.dim() < 4 else x.flatten(2)

    def _tap(self, point: Point, probed: bool, live: Tensor) -> Tensor:
        self.values[point] = self.grid(live.detach())
        if not probed or not torch.is_grad_enabled():
            return live.clone()  # what follows may work in place
        self.probes[point] = live.new_zeros(()).expand(live.shape).requires_grad_()
        self.outputs[point] = live + self.probes[point]
        return self.outputs[point]

    def _last(self, x: Tensor) -> Tensor:
        batch = self.batch
        back = np.arange(-1 - max(sequence.continued for sequence in batch.prompts), 0)
        # Counted from the right, since prompt tuning puts tokens in front.
        positions = np.maximum(batch.lengths[:, None] + back, 0) - len(batch.steps)
        return x[torch.arange(len(batch))[:, None], torch.as_tensor(positions)]


def total_score(
    engine: Engine, batch: Batch, score: Score, is_stock: bool
) -> Callable[[list[Tensor]], Tensor]:
    """From the logits of each of the prompts' `sequences_of`, as a Pass gives them, to the sum of their scores."""
    if batch.prompts[0].answer_phrases:
        return partial(_phrase_scores, batch.prompts, str(score), is_stock)
    scorer = Scorer(engine, batch, score)

    def total(logits: list[Tensor]) -> Tensor:
        try:
            scores = scorer.of(torch.cat(logits))
        except RuntimeError as error:
            if "requires grad" not in str(error):
                raise
            raise _no_gradient(f"It raised {gist(error)} ") from None
        refuse_nan(scores.detach().cpu().numpy(), batch, "score")
        if not scores.requires_grad:
            raise _no_gradient()
        return scores.sum()

    return total


def _no_gradient(cause: str = "") -> ClaimError:
    return ClaimError(
        f"The task's score has no gradient, so nothing can be ranked by it. {cause}Compute it from the logits "
        "with torch operations alone, with no .item(), .numpy(), .detach(), argmax or comparison, or use a "
        "named score."
    )


def _phrase_scores(prompts: Sequence[Prompt], score: str, is_stock: bool, logits: list[Tensor]) -> Tensor:
    remaining, scores = iter(logits), []
    for prompt in prompts:
        after: dict[tuple[int, ...], Tensor] = {}  # the log-probabilities after each beginning of an answer
        for sequence in sequences_of(prompt, is_stock):
            tokens = sequence.clean_ids[len(prompt.clean_ids) :]
            rows = next(remaining)[-1 - len(tokens) :].double().log_softmax(1)
            after = {tokens[:length]: row for length, row in enumerate(rows)} | after
        answer, *wrong = (
            torch.stack([torch.stack([after[p[:n]][token] for n, token in enumerate(p)]).sum() for p in side])
            for side in (prompt.answer_phrases, prompt.wrong_phrases)
            if side
        )
        scores.append(_SIDE[score](answer) - (0 if score == "prob" else _SIDE[score](wrong[0])))
    return torch.stack(scores).sum()


# What each score takes of the answers' log-probabilities, and of the wrong answers'.
_SIDE: dict[str, Callable[[Tensor], Tensor]] = {
    "logit_diff": lambda side: side.logsumexp(0),
    "mean_logit_diff": Tensor.mean,
    "prob_diff": lambda side: side.exp().sum(),
    "prob": lambda side: side.exp().sum(),
}


@contextmanager
def differentiable(anatomy: Anatomy) -> Iterator[None]:
    """Gradients can be taken inside this block, whatever mode the caller is in or the model was made in."""
    tensors = chain(anatomy.core.parameters(), anatomy.core.buffers())
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        _Ordinary() if any(tensor.is_inference() for tensor in tensors) else nullcontext(),
    ):
        yield


class _Ordinary(TorchFunctionMode):
    """Autograd refuses to keep a tensor that was made in inference mode, so it gets another on the same memory."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def ordinary(x: Tensor) -> Tensor:
            if not x.is_inference():
                return x
            empty = torch.empty(0, dtype=x.dtype, device=x.device)
            return empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())

        args, kwargs = tree_map_only(Tensor, ordinary, (args, kwargs or {}))
        return function(*args, **kwargs)
