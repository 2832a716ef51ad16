"""The hooks engine: the model's own forward pass, with hooks on its own modules. It is the other engine's oracle."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._errors import ClaimError, first_few
from ..._modules.alterations import users_code
from ..._modules.anatomy import Anatomy, Matrix, Point
from ..._modules.exactness import disagreement
from ..._parts.site import Site
from ..._spec.components import Shape
from ..._spec.prompt import Prompt
from ..._spec.run import Run
from ..activations import Activations
from ..batch import Batch
from ..edit import Edit, edits_of
from ..engine import WORK_SHARE, Engine, Means
from ..linear import Linear
from .edges import EdgeHooks, Hook
from .skipping import first_users_block, skipping

RUNS_WORTH_A_TRIAL = 3  # of a batch against its prompts alone


class HooksEngine(Engine):
    pads = False  # so that a hook of the user's that reads position -1 finds the last token there

    def __init__(self, anatomy: Anatomy, shape: Shape, memory: int) -> None:
        super().__init__(anatomy, shape, memory)
        self._has_users_code = bool(users_code(anatomy.model))
        self._first_users_block = first_users_block(anatomy)
        self._can_skip: bool | None = None
        self._block_outputs: int | None = None
        self._batchable: dict[tuple[tuple[int, ...], ...], bool] = {}

    def logits(self, batch: Batch, runs: Sequence[Run], columns: Tensor | None = None) -> Iterator[Tensor]:
        for run in runs:
            # With the user's code nothing is kept between calls, so caching pays only over several runs.
            start = (
                self._start(batch, run) if not self._has_users_code or len(runs) >= RUNS_WORTH_A_TRIAL else 0
            )
            last = self._intervene(batch, run, start, every_token=False)[:, -1]
            yield last.clone() if columns is None else last[:, columns]

    def token_losses(self, batch: Batch, run: Run) -> Tensor:
        logits, tokens = self._intervene(batch, run, 0, every_token=True), self.tensor(batch.ids("clean"))
        losses = [
            torch.nn.functional.cross_entropy(row[-len(target) : -1].float(), target[1:], reduction="none")
            for row, target in zip(logits, tokens, strict=True)
        ]
        return torch.stack(losses).double()

    def split(self, prompts: Sequence[Prompt], runs: Sequence[Run] = ()) -> list[list[int]]:
        """A user's hook may be written for one prompt at a time, so a batch is used only once that is ruled out."""
        batches = []
        for indices in super().split(prompts, runs):
            ids = tuple(prompts[index].clean_ids for index in indices)
            if self._has_users_code and ids not in self._batchable and len(runs) >= RUNS_WORTH_A_TRIAL:
                self._batchable[ids] = self._same_in_a_batch(torch.tensor(ids))
            together = not self._has_users_code or self._batchable.get(ids)
            batches += [indices] if together else [[index] for index in indices]
        return batches

    @torch.no_grad()
    def _same_in_a_batch(self, tokens: Tensor) -> bool:
        alone = torch.cat([self.anatomy.logits(prompt[None])[:, -1].clone() for prompt in tokens])
        try:
            return not disagreement(self.anatomy.logits(tokens)[:, -1], alone, self.dtype)
        except (RuntimeError, ValueError, AssertionError):
            return False

    @property
    def _cached_width(self) -> int:
        return 2 * self.d_model + self.shape.heads * self.d_head

    def _pass_tokens(self, runs: Sequence[Run]) -> float:
        work = self.d_vocab + 5 * self.d_mlp + 12 * self.d_model
        if any(run.on_edges for run in runs):
            work += (len(self.shape.senders()) + 3 * self.shape.heads) * self.d_model
        return WORK_SHARE / work * self.memory / self.dtype.itemsize

    def _record(self, batch: Batch, which: str, sites: Sequence[Site]) -> Activations:
        always = dict.fromkeys([*self.senders, *(Site("resid", layer) for layer in range(self.shape.layers))])
        rows, extras = np.arange(batch.filled.size).reshape(batch.filled.shape), set(sites) - set(always)
        return Activations(rows, self._site_values(batch, which, None, [*always, *extras]), extras={*extras})

    def _site_values(
        self, batch: Batch, which: str, cached: Activations | None, sites: Sequence[Site]
    ) -> Means:
        seen: Means = {}

        def keep(site: Site, x: Tensor) -> Tensor:
            seen[site] = x.flatten(0, 1).to(self.device, copy=True)  # [tokens, width]
            return x

        hooks = [self._at(site, batch, partial(keep, site)) for site in sites]
        self._forward(batch, which, hooks, every_token=False)
        return seen

    def _intervene(self, batch: Batch, run: Run, start: int, *, every_token: bool) -> Tensor:
        def edited(edit: Edit, live: Tensor) -> Tensor:
            x = live.clone(memory_format=torch.contiguous_format)
            edit.apply(x.flatten(0, 1), batch.all_tokens)
            return x

        source = self.source(batch, [run])
        resumed = [self._resuming(batch, run.reads, start)] if start else []
        with ExitStack() as cleanup:
            cleanup.enter_context(skipping(self.anatomy, start, self._block_outputs))
            if run.on_edges:
                hooks = EdgeHooks(self.anatomy, self.shape, batch, run, source).install(cleanup)
            else:
                edits, zeroes = edits_of(run, self.shape, source, self.coders), run.writes == "zero"
                hooks = [self._at(site, batch, partial(edited, edits[site]), zeroes=zeroes) for site in edits]
            return self._forward(
                batch, run.reads, [*resumed, *hooks, *self._silencers(run)], every_token=every_token
            )

    def _start(self, batch: Batch, run: Run) -> int:
        """The first block that must run."""
        start = (
            0
            if run.on_edges
            else min(run.first_layer(self.shape), self.shape.layers - 1, self._first_users_block)
        )
        if start > 0 and self._can_skip is None:
            self._can_skip = self._same_when_skipping(Batch(batch.prompts[:1]))
        return start if start > 0 and self._can_skip else 0

    def _same_when_skipping(self, batch: Batch) -> bool:
        """Not if blocks hand on more than the stream, as those that share keys and values do."""

        def note(block: Any, inputs: Any, output: Any) -> None:
            self._block_outputs = None if isinstance(output, Tensor) else len(output)

        with self.anatomy.layers[0].block.register_forward_hook(note):
            whole = self._intervene(batch, Run(), 0, every_token=False)
        last = min(self.shape.layers - 1, self._first_users_block)
        try:
            found = [
                self._intervene(batch, Run(), start, every_token=False) for start in {last, (last + 1) // 2}
            ]
        except (AttributeError, KeyError, TypeError, ValueError):
            return False
        return not any(disagreement(logits, whole, self.dtype) for logits in found)

    def _resuming(self, batch: Batch, which: str, start: int) -> Hook:
        stream = self.cached(batch, which)["resid", start].unflatten(0, batch.filled.shape)
        hook = self._at(Site("resid", start), batch, lambda skipped: stream.to(skipped, copy=True))
        return hook._replace(name=f"the start of layer {start}")

    def _silencers(self, run: Run) -> Iterator[Hook]:
        def silence(matrix: Matrix, units: tuple[int, ...], live: Tensor) -> Tensor:
            live, own = live.clone(), matrix.units(live.shape[-1])
            live[..., own] = Linear.of(matrix).without(units).silence(live[..., own])
            return live

        for group in run.silenced:
            matrix = self.anatomy.layers[group.layer].matrices[group.matrix]
            name = f"the matrix {group.matrix} of layer {group.layer}"
            yield Hook(name, Point(matrix.module, "output"), partial(silence, matrix, group.units))

    def _at(
        self, site: Site, batch: Batch, change: Callable[[Tensor], Tensor], *, zeroes: bool = False
    ) -> Hook:
        """`change` gets the prompts' own tokens, as [prompts, positions, width] whatever shape the module has."""

        def on_prompts(live: Tensor) -> Tensor:
            grid = live.reshape(len(batch), -1, live.shape[-1]) if live.dim() < 4 else live.flatten(2)
            # Prompt tuning puts tokens in front. They are the same in every run, so only zero would change them.
            if (virtual := grid.shape[1] - len(batch.steps)) == 0:
                return change(grid).reshape(live.shape)
            if zeroes or virtual < 0:
                raise ClaimError(
                    f"The model runs {grid.shape[1]} positions for a prompt of {len(batch.steps)} tokens, as prompt "
                    "tuning does, and zero ablation is not defined on the others. Use another ablation."
                )
            return torch.cat([grid[:, :virtual], change(grid[:, virtual:])], 1).reshape(live.shape)

        return Hook(
            f"{site.kind} of layer {site.layer}",
            self.anatomy.point(site),
            on_prompts,
        )

    def _forward(self, batch: Batch, which: str, hooks: list[Hook], *, every_token: bool) -> Tensor:
        """Logits, [prompts, positions, vocabulary]. A hook that never fires is an error, not an effect of 0."""
        silent = {hook.name for hook in hooks}

        def call(hook: Hook, value: Tensor) -> Tensor:
            silent.discard(hook.name)
            return hook.change(value)

        with ExitStack() as added:
            for hook in hooks:
                added.enter_context(hook.point.hook(partial(call, hook)))
            if not every_token and self._first_users_block >= 0:
                added.enter_context(Point(self.anatomy.unembed, "input").hook(lambda stream: stream[:, -1:]))
            logits = self.anatomy.logits(self.tensor(batch.ids(which)))
        if silent:
            raise ClaimError(
                f"The model did not pass through {first_few(sorted(silent))}, so it cannot be ablated there. "
                "Either a forward of your own goes round that module, or the Hugging Face model inside a bridge "
                "was wrapped a second time, which disconnects the first bridge."
            )
        return logits.to(self.device)
