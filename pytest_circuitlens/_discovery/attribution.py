"""Attribution with integrated gradients over the inputs (EAP-IG, Hanna et al. 2024), as a readout of the full run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._engines.batch import Batch, split
from .._engines.engine import Engine
from .._errors import ClaimError
from .._modules.alterations import scales_by_batch
from .._modules.families import first_layers
from .._modules.precision import arithmetic_for
from .._parts.dictionary import Dictionary
from .._parts.kinds import KINDS
from .._parts.site import Site
from .._prompts.task import Score
from .._runs.readouts import Readout, Results
from .._spec.prompt import Prompt
from .._spec.run import Run
from .gradients import EMBEDDING, Pass, Values, differentiable, sequences_of, total_score
from .targets import Edges, Features, Target, Units

GRAPH_SHARE = 0.8  # of the memory budget, since the engine's cached runs are dropped first


@dataclass(frozen=True)
class Attribution(Readout):
    """Each part's score, summed over the prompts."""

    pooled = True
    score: Score
    kinds: tuple[str, ...]
    steps: int
    dictionary: Dictionary | None = None

    @property
    def dictionaries(self) -> tuple[Dictionary, ...]:
        return (self.dictionary,) if self.dictionary else ()

    def batches(self, engine: Engine, sequences: Sequence[Prompt], runs: Sequence[Run]) -> list[list[int]]:
        if rounding := scales_by_batch(engine.anatomy.model):
            raise ClaimError(
                f"Ranking takes gradients, and {rounding} rounds its input to integers, which have none. Rank on "
                "the model before it is quantised, and judge the circuit on this one."
            )
        if not engine.takes_batches:
            return [[index] for index in range(len(sequences))]
        shape, longest = engine.shape, max(prompt.longest for prompt in sequences)
        # How many numbers are kept for the way back: for each token, and for each that is unembedded.
        experts = getattr(first_layers(engine.anatomy.config), "num_experts_per_tok", None) or 1
        width = shape.layers * (9 * shape.neurons * experts + 20 * engine.d_model + 3 * shape.heads * longest)
        if self.kinds == ("edge",):
            width += (len(shape.senders()) + 6 * shape.heads + 12 * shape.layers) * engine.d_model
        runs_each = max(len(sequences_of(prompt, True)) for prompt in sequences)
        added = max(prompt.longest - len(prompt.clean_ids) for prompt in sequences)
        shortest = min(len(prompt.clean_ids) for prompt in sequences)
        each = runs_each * (width * (shortest + added) + 8 * engine.d_vocab * (1 + added)) / shortest
        tokens = GRAPH_SHARE * engine.memory / (each * engine.dtype.itemsize)
        return list(split(sequences, max_tokens=int(tokens), max_prompts=len(sequences), pad=engine.pads))

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        with torch.inference_mode(False), torch.no_grad():
            is_stock = engine.takes_batches
            kinds = (
                [self.dictionary.site.kind] if self.dictionary else [KINDS[kind].site for kind in self.kinds]
            )
            engine.prepare(batch, [Site(kind, 0) for kind in kinds])
            total = total_score(engine, batch, self.score, is_stock)
            engine.drop_cached()
            with differentiable(engine.anatomy), arithmetic_for(engine.anatomy.dtype), torch.no_grad():
                scores = self._scores(engine, batch, total, is_stock)
        yield {"attribution": scores / self.steps}

    def _scores(
        self, engine: Engine, batch: Batch, total: Callable[[list[Tensor]], Tensor], is_stock: bool
    ) -> Tensor:
        anatomy, entry = engine.anatomy, engine.point(EMBEDDING)
        sequences = [sequence for prompt in batch.prompts for sequence in sequences_of(prompt, is_stock)]
        batches = [Batch(sequences)] if is_stock else [Batch([sequence]) for sequence in sequences]

        def passes() -> list[Pass]:
            return [Pass(anatomy, own, is_stock=is_stock) for own in batches]

        def ends(which: str) -> Iterator[Values]:
            for one in passes():
                one.run(which, points)
                yield one.values

        points = self._target(engine, {}).points
        targets = [self._target(engine, values) for values in ends("clean")]
        clean, corrupt = [target.clean[entry] for target in targets], list[Tensor]()
        if self.steps == 1:
            for target, values in zip(targets, ends("corrupt"), strict=True):
                target.compare(values)
        for step in range(self.steps):
            which = "corrupt" if step == 0 and self.steps > 1 else "clean"
            between = [start.lerp(end, step / self.steps) for start, end in zip(corrupt, clean, strict=False)]
            running = passes()
            with torch.enable_grad():
                starts: Sequence[Tensor | None] = [*between] or [None for _ in running]
                score = total(
                    [row for one, x in zip(running, starts, strict=True) for row in one.run(which, points, x)]
                )
            probes = [one.probes[point] for one in running for point in points]
            found = iter(
                torch.autograd.grad(
                    score, probes, retain_graph=targets[0].keeps_graph, materialize_grads=True
                )
            )
            for target, one in zip(targets, running, strict=True):
                if which == "corrupt":  # the first step is the corrupt run
                    corrupt.append(one.values[entry])
                    target.compare(one.values)
                target.add(one, {point: one.grid(next(found)) for point in points})
            del score, found, one
        return torch.stack([target.scores() for target in targets]).sum(0)

    def _target(self, engine: Engine, clean: Values) -> Target:
        if self.dictionary:
            return Features(engine, clean, self.dictionary)
        return Edges(engine, clean) if self.kinds == ("edge",) else Units(engine, clean, self.kinds)
