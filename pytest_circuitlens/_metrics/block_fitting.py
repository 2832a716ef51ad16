"""Training the masks and probes of the probing metrics. This imports torch, so they import it only when they run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from .._engines.incremental.network import Network
from .._engines.linear import Linear
from .._errors import ClaimError, brief, is_number, plain
from .._masks.blocks import gated_block
from .._masks.examples import Examples, block_of
from .._masks.fitting import Advance, bytes_to_fit, fit_mask, probe_guesses
from .._masks.mask import NeuronMask, units_of
from .._masks.neighbours import draw_references, neighbour_hits
from .._masks.stream import Streams
from .._modules.precision import widened
from .._prompts.task import definition_of
from .._runs.store import Arrays
from .._spec.method import whole_number
from .._spec.run import Needs, Run
from .._study.sample import Sample
from .._study.study import Study

MAX_EPOCHS = 100_000
_STREAM_SHARE = 0.2  # the share of the progress bar for running the model up to the block


class Question:
    """The question "does this block compute this variable?", with the prompts and labels that answer it."""

    def __init__(self, study: Study, variable: str) -> None:
        self.study, self.variable, self.seed = study, variable, study.method.seed
        self.block = block_of(study.circuit, study.shape)
        self.examples = examples = Examples(study.resolved(study.task), variable, study.task.name, self.seed)
        prompts = [prompt.clean_ids for prompt in examples.prompts]
        self.key = self.block, prompts, examples.labels.tolist(), examples.trained_on, self.seed

    def held_out(self) -> Sample:
        """Return the held-out prompts, which are the ones that are judged. With too few, the test is inconclusive."""
        sample = self.study.subset(
            f"the held-out prompts of {definition_of(self.study.task).name_in_sentence}",
            self.examples.held_out,
        )
        sample.require_enough_prompts()
        return sample

    def streams(self, *, gated: bool) -> Streams:
        """Prepare to compute the residual stream at the block, after checking the model and the memory budget."""
        model, prompts = self.study.model, self.examples.prompts
        # Fitting reads the weights directly, whichever engine runs the ablations. So they must be all that the model
        # computes with: no hooks and no adapters.
        longest = max(len(prompt.clean_ids) for prompt in prompts)
        with model.opened("auto", Needs(longest)) as runner:
            if obstacle := runner.default.note or _why_unmaskable(model.network(), longest):
                raise ClaimError(
                    f"Probing works on a block's plain weights, and cannot on {model.name}: "
                    f"{obstacle}. Use a GPT-2, Pythia or Llama-like model with no hooks on it."
                )
            streams = Streams(model.network(), prompts, runner.store, runner.default.key)
            needed, budget = bytes_to_fit(streams, self.block, gated=gated), runner.default.load().memory
        if needed > budget:
            raise ClaimError(
                f"Probing {self.block} holds the features of all {len(prompts):,} prompts of the task "
                f"{self.study.task.name!r} at once, about {needed / 1e6:,.0f} MB, and the memory budget is "
                f"{budget / 1e6:,.0f} MB. Use fewer or shorter prompts, or raise the budget with "
                f"--circuit-memory={math.ceil(needed / 1e9)}GB (outside pytest, CIRCUITLENS_MEMORY)."
            )
        return streams

    @contextmanager
    def progress(self) -> Iterator[tuple[Advance, Advance]]:
        """Show one progress bar. Yields two callbacks: one for reaching the block, and one for fitting."""
        # The total is just over 1, so that rounding errors in the shares cannot overshoot it.
        with self.study.runner.machine.progress(f"probing {self.block} for {self.variable}", 1.0001) as bar:
            yield lambda x: bar.update(_STREAM_SHARE * x), lambda x: bar.update((1 - _STREAM_SHARE) * x)

    def require_finite(self, vectors: torch.Tensor) -> None:
        if not vectors.isfinite().all():
            raise ClaimError(
                f"The model gave NaN or infinity at {self.block}, so nothing can be probed there. "
                "Check its weights; if it runs in half precision, try float32."
            )

    def fit(self, epochs: int, penalty: float) -> tuple[NeuronMask, Arrays]:
        epochs = whole_number("The option epochs", epochs, 1, MAX_EPOCHS)
        if not is_number(penalty := plain(penalty)) or penalty < 0:
            raise ClaimError(
                f"The option penalty is {brief(penalty)}. Give a number from 0 up, such as 1e-7."
            )
        key = ("circuit_probe", self.key, epochs, float(penalty))
        fit = self.study.remember(key, lambda: self._train(epochs, float(penalty)))
        return NeuronMask(self.block, self.study.shape, fit), fit

    def _train(self, epochs: int, penalty: float) -> Arrays:
        """Train the mask.

        Returns each matrix's chosen neurons, each epoch's loss, and the held-out hits with and without it.
        """
        study, examples, streams = self.study, self.examples, self.streams(gated=True)
        with self.progress() as (reaching, fitting):
            stream = streams.into(self.block.layer, reaching)
            gated = gated_block(streams.network, self.block, stream)
            labels = torch.as_tensor(examples.labels, device=stream.x.device)
            seen, unseen = labels.tensor_split([examples.trained_on])
            chosen, losses = fit_mask(
                gated, gated.weights, seen, epochs=epochs, penalty=penalty, seed=self.seed, advance=fitting
            )
        self.require_finite(torch.as_tensor(losses))
        references = draw_references(examples.trained_labels, study.rng("neighbours"))

        def hits(masks: dict[str, np.ndarray]) -> np.ndarray:
            gates = {name: torch.as_tensor(mask).to(gated.weights[name]) for name, mask in masks.items()}
            vectors = gated.outputs(gates, torch.arange(len(labels), device=labels.device))
            self.require_finite(vectors)
            return neighbour_hits(
                vectors[torch.as_tensor(references)], vectors[examples.trained_on :], unseen
            )

        unmasked = {name: np.ones_like(mask) for name, mask in chosen.items()}
        return {**chosen, "losses": losses, "hits": hits(chosen), "unmasked_hits": hits(unmasked)}

    def guesses(self, hidden: int) -> np.ndarray:
        """Return a probe's prediction of each prompt's label, from the residual stream after the block."""

        def compute() -> Arrays:
            with self.progress() as (reaching, fitting):
                vectors = widened(self.streams(gated=False).after(self.block, reaching))
                self.require_finite(vectors)
                labels = torch.as_tensor(self.examples.trained_labels, device=vectors.device)
                guesses = probe_guesses(vectors, labels, hidden=hidden, seed=self.seed, advance=fitting)
                return {"guesses": guesses}

        return self.study.remember(("residual_probe", self.key, hidden), compute)["guesses"]


def run_without(study: Study, mask: NeuronMask) -> Run:
    """Return the run that ablates a neuron mask, after checking that the mask fits this model."""
    units = units_of(mask)
    run = Run(silenced=units.silenced(study.shape))
    parts = study.model.anatomy().layers[units.block.layer].matrices
    try:
        units.check_matrices({name: len(Linear.of(part).weight) for name, part in parts.items()})
    except TypeError as error:
        raise ClaimError(
            f"A mask cannot be ablated in {study.model.name}: {error}. Use a model with plain weights."
        ) from None
    return run


def _why_unmaskable(network: Network, longest: int) -> str | None:
    """Say why a masked block would not compute what this network does, or return None if it would."""
    if not network.is_a_plain_sum:
        return "its blocks end in a norm, so a neuron has no output of its own"
    windows = [block.scoring.window for block in network.blocks if block.scoring.window]
    return "the prompts outrun its sliding window" if longest > min(windows, default=longest) else None
