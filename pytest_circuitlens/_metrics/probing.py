"""Circuit probing (Lepori et al.), and the ordinary probe that it is compared with."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .._engines.linear import Linear
from .._errors import ClaimError, brief, counted
from .._masks.blocks import gated_block
from .._masks.examples import Examples, block_of
from .._masks.fitting import bytes_to_fit, fit_mask, probe_guesses
from .._masks.mask import NeuronMask
from .._masks.neighbours import draw_references, neighbour_hits
from .._masks.stream import Streams, widened
from .._modules.anatomy import Anatomy
from .._runs.store import Arrays
from .._spec.components import Node
from .._spec.method import whole_number
from .._spec.results import Finding, Quantity
from .._spec.run import Run
from .._study.bootstrap import quantity
from .._study.sample import Sample
from .._study.study import Study

DEFAULT_DRAWS = 5
MAX_EPOCHS, MAX_HIDDEN = 100_000, 65_536
_STREAM_SHARE = 0.2  # of a progress bar, for reaching the block


@dataclass(frozen=True)
class _Question:
    """Does this block compute this variable?"""

    study: Study
    block: Node
    variable: str
    examples: Examples

    @classmethod
    def of(cls, study: Study, variable: str) -> _Question:
        block = block_of(study.circuit, study.shape)
        examples = Examples.of(study.resolved(study.task), variable, study.task.name, study.method.seed)
        return cls(study, block, variable, examples)

    @property
    def key(self) -> tuple[Any, ...]:
        examples = self.examples
        prompts = [prompt.clean_ids for prompt in examples.prompts]
        return self.block, prompts, examples.labels.tolist(), examples.trained_on, self.study.method.seed

    def held_out(self) -> Sample:
        """The prompts that are judged, if there are enough."""
        sample = self.study.subset(
            f"the held-out prompts of {self.study.task._called}", self.examples.held_out
        )
        sample.require_enough_prompts()
        return sample

    def streams(self, *, gated: bool) -> Streams:
        model, prompts = self.study.model, self.examples.prompts
        # Whichever engine runs the ablations, the fit reads plain weights, which must be the whole model.
        with model.opened("auto", max(len(prompt.clean_ids) for prompt in prompts)) as runner:
            if runner.engine_note:
                raise ClaimError(
                    f"Probing works on a block's plain weights, and cannot on {model.name}: "
                    f"{runner.engine_note}. Use a GPT-2, Pythia or Llama-like model with no hooks on it."
                )
            streams = Streams(model.network(), prompts, runner.store, runner.key)
            needed, budget = bytes_to_fit(streams, self.block, gated=gated), runner.engine().memory
        if needed > budget:
            raise ClaimError(
                f"Probing {self.block} holds the features of all {len(prompts):,} prompts of the task "
                f"{self.study.task.name!r} at once, about {needed / 1e6:,.0f} MB, and the memory budget is "
                f"{budget / 1e6:,.0f} MB. Use fewer or shorter prompts, or raise the budget with "
                f"--circuit-memory={math.ceil(needed / 1e9)}GB (outside pytest, CIRCUITLENS_MEMORY)."
            )
        return streams

    def progress(self) -> Any:
        # A total just over 1, so that rounding cannot carry the shares past it.
        return self.study.runner.machine.progress(f"probing {self.block} for {self.variable}", 1.0001)

    def require_finite(self, vectors: torch.Tensor) -> None:
        if not vectors.isfinite().all():
            raise ClaimError(
                f"The model gave NaN or infinity at {self.block}, so nothing can be probed there. "
                "Check its weights; if it runs in half precision, try float32."
            )


def circuit_probe(study: Study, *, variable: str, epochs: int, penalty: float) -> Finding:
    question = _Question.of(study, variable)
    examples, block, sample = question.examples, question.block, question.held_out()
    mask, fit = _fit(question, epochs, penalty)
    draws, notes = _controls(study, mask)
    study.controls_run = len(draws)

    right = _answered_right(study, sample, [mask, mask._whole_block(), *draws], f"ablating in {block}")
    # Rounded, so that 30 prompts in 1,000 are 0.03 and not a hair more; + 0 turns −0 into 0.
    drops = sample.mean(right[0] - right[1:]).round(12) + 0
    knn, drop, whole = (
        sample.bootstrap.share(fit["hits"]),
        quantity(drops[0], drops[2:, 0]),
        quantity(drops[1]),
    )
    knn = replace(knn, value=round(knn.value, 12))
    accuracy, chance, unmasked = right[0].mean(), 1 / len(examples.names), fit["unmasked_hits"].mean()
    if drop.low is not None and drop.low > 0 and whole.value < drop.value / 2:
        notes.append(
            f"Ablating all of {block} costs {whole.value:.3f}, less than its circuit's {drop.value:.3f}: "
            "those neurons can disturb the task, which does not show that the block is needed."
        )
    if unmasked - knn.value > (1 - chance) / 2:
        notes.append(
            f"The unmasked block sorts {unmasked:.1%} of the prompts rightly and the mask only {knn.value:.1%}. "
            "The fit lost what is there, so this does not show that the block lacks the variable."
        )
    explanation = [
        f"The fit found {counted(len(mask), 'neuron')} of {block} for {variable!r}. Their output sorts "
        f"{knn.value:.1%} of {len(examples.held_out):,} held-out prompts rightly; the unmasked block's sorts "
        f"{unmasked:.1%}, and chance is {chance:.1%}.",
        f"The model answers {accuracy:.1%} of them rightly, {right[1].mean():.1%} without those neurons, and "
        f"{right[2].mean():.1%} without the whole block.",
    ]
    if accuracy <= 0.5:
        explanation.append(sample.predictions.advice())
    if not len(mask):
        explanation.append(f"No neuron was worth the penalty of {penalty:g}. A lower one may keep more.")
    return Finding(
        {
            "knn_accuracy": knn,
            "ablation_drop": drop,
            "block_drop": whole,
            "circuit_neurons": Quantity(len(mask)),
        },
        details={
            "block": str(block),
            "chance": chance,
            "unmasked_accuracy": float(unmasked),
            "accuracy_by_label": _by_label(examples, fit["hits"]),
            "model_accuracy": float(accuracy),
            "ablated_accuracy": float(right[1].mean()),
            "control_drops": drops[2:, 0].tolist(),
            "model_accuracy_by_label": _by_label(examples, right[0]),
            "ablated_accuracy_by_label": _by_label(examples, right[1]),
            "neurons_by_matrix": {name: len(units) for name, units in mask.neurons.items()},
            "loss_by_epoch": fit["losses"].tolist(),
        },
        explanation=explanation,
        notes=[*examples.notes, *notes],
    )


def residual_probe(study: Study, *, variable: str, hidden: int) -> Finding:
    question = _Question.of(study, variable)
    examples, hidden = question.examples, whole_number("The option hidden", hidden, 0, MAX_HIDDEN)
    sample = question.held_out()

    def compute() -> Arrays:
        with question.progress() as bar:
            streams = question.streams(gated=False)
            vectors = widened(streams.after(question.block, _part_of(bar, _STREAM_SHARE)))
            question.require_finite(vectors)
            labels = torch.as_tensor(examples.labels[: examples.trained_on], device=vectors.device)
            advance = _part_of(bar, 1 - _STREAM_SHARE)
            return {
                "guesses": probe_guesses(
                    vectors, labels, hidden=hidden, seed=study.method.seed, advance=advance
                )
            }

    guesses = study.remember(("residual_probe", question.key, hidden), compute)["guesses"]
    seen, unseen = np.split(guesses == examples.labels, [examples.trained_on])
    commonest = np.bincount(examples.held_out_labels).max() / len(unseen)
    kind = f"A probe with {hidden} ReLUs" if hidden else "A linear probe"
    return Finding(
        {"probe_accuracy": sample.bootstrap.share(unseen)},
        details={
            "block": str(question.block),
            "chance": float(commonest),
            "train_accuracy": float(seen.mean()),
            "accuracy_by_label": _by_label(examples, unseen),
        },
        explanation=[
            f"{kind} after {question.block} reads {variable!r} on {unseen.mean():.1%} of {len(unseen):,} "
            f"held-out prompts and {seen.mean():.1%} of those it was trained on. "
            f"The commonest value has {commonest:.1%}."
        ],
        notes=examples.notes,
    )


def fitted_mask(study: Study, *, variable: str, epochs: int, penalty: float) -> NeuronMask:
    """The mask that `circuit_probe` judges, without its ablation runs."""
    return _fit(_Question.of(study, variable), epochs, penalty)[0]


def run_without(study: Study, mask: NeuronMask) -> Run:
    """The run that ablates a mask which may have been found in another model."""
    run = Run(silenced=mask._neurons(study.shape))
    parts = Anatomy(study.model.subject()).layers[mask._block.layer].matrices
    try:
        mask._check_matrices({name: len(Linear.of(part).weight) for name, part in parts.items()})
    except TypeError as error:
        raise ClaimError(
            f"A mask cannot be ablated in {study.model.name}: {error}. Use a model with plain weights."
        ) from None
    return run


def _fit(question: _Question, epochs: int, penalty: float) -> tuple[NeuronMask, Arrays]:
    epochs = whole_number("The option epochs", epochs, 1, MAX_EPOCHS)
    if (
        isinstance(penalty, bool)
        or not isinstance(penalty, numbers.Real)
        or not 0 <= float(penalty) < math.inf
    ):
        raise ClaimError(f"The option penalty is {brief(penalty)}. Give a number from 0 up, such as 1e-7.")
    key = ("circuit_probe", question.key, epochs, float(penalty))
    fit = question.study.remember(key, lambda: _train(question, epochs, float(penalty)))
    return NeuronMask(question.block, question.study.shape, fit), fit


def _train(question: _Question, epochs: int, penalty: float) -> Arrays:
    """Each matrix's chosen neurons, the loss by epoch, and the held-out hits with and without the mask."""
    study, examples, streams = question.study, question.examples, question.streams(gated=True)
    with question.progress() as bar:
        stream = streams.into(question.block.layer, _part_of(bar, _STREAM_SHARE))
        gated = gated_block(streams.network, question.block, stream)
        labels = torch.as_tensor(examples.labels, device=stream.x.device)
        seen, unseen = labels.tensor_split([examples.trained_on])
        advance = _part_of(bar, 1 - _STREAM_SHARE)
        chosen, losses = fit_mask(
            gated,
            gated.weights,
            seen,
            epochs=epochs,
            penalty=penalty,
            seed=study.method.seed,
            advance=advance,
        )
    question.require_finite(torch.as_tensor(losses))
    references = draw_references(examples.labels[: examples.trained_on], study.rng("neighbours"))

    def hits(masks: dict[str, np.ndarray]) -> np.ndarray:
        gates = {name: torch.as_tensor(mask).to(gated.weights[name]) for name, mask in masks.items()}
        vectors = gated.outputs(gates, torch.arange(len(labels), device=labels.device))
        question.require_finite(vectors)
        return neighbour_hits(vectors[torch.as_tensor(references)], vectors[examples.trained_on :], unseen)

    unmasked = {name: np.ones_like(mask) for name, mask in chosen.items()}
    return {**chosen, "losses": losses, "hits": hits(chosen), "unmasked_hits": hits(unmasked)}


def _controls(study: Study, mask: NeuronMask) -> tuple[list[NeuronMask], list[str]]:
    """Random masks of the same size, or a note that says why there are none."""
    count = DEFAULT_DRAWS if study.method.controls is None else study.method.controls
    if count and (crowded := mask._crowded()):
        return [], [
            f"There are no controls: the circuit holds over half of the matrix {' and '.join(crowded)}, "
            "so too few other neurons are left to draw as many. A higher penalty gives a smaller circuit."
        ]
    return [mask._control(study.rng("neuron controls", number)) for number in range(count)], []


def _answered_right(study: Study, sample: Sample, masks: Sequence[NeuronMask], label: str) -> np.ndarray:
    """1 where the answer is right: [the full model and then each mask ablated, prompts]."""
    runs = [Run(), *(Run(silenced=mask._neurons(study.shape)) for mask in masks)]
    return (sample.margins(runs, label) > 0).astype(float)


def _by_label(examples: Examples, values: np.ndarray) -> dict[str, float]:
    labels = examples.held_out_labels
    return {examples.names[label]: float(values[labels == label].mean()) for label in np.unique(labels)}


def _part_of(bar: Any, part: float) -> Any:
    return lambda share: bar.update(part * share)
