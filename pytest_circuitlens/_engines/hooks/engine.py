"""The hooks engine: the model's own forward pass, with hooks on its own modules. It is the other engine's oracle."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._errors import ClaimError, first_few
from ..._machine import is_out_of_memory
from ..._modules.alterations import scales_by_batch, users_blocks
from ..._modules.anatomy import Anatomy, Matrix
from ..._modules.exactness import disagreement, probe_tokens
from ..._modules.point import Point
from ..._modules.wiring import WRITTEN, Wiring, wiring_of
from ..._parts.site import Site
from ..._spec.components import Shape
from ..._spec.prompt import Prompt
from ..._spec.run import Run
from ..activations import Activations, Features, Key
from ..batch import Batch
from ..edit import Edit, edits_of
from ..engine import WORK_SHARE, Engine, Means
from ..linear import Linear
from .batching import Call, UsersCalls, keeps_apart, same_as_alone
from .edges import EdgeHooks, Hook
from .skipping import Shortcuts, last_token_only, resuming

TOLERANCE = 1e-4  # of a trial, as a share of a logit or of a token's norm


class HooksEngine(Engine):
    pads = False  # so that a hook of the user's that reads position -1 finds the last token there

    def __init__(self, anatomy: Anatomy, shape: Shape, memory: int) -> None:
        super().__init__(anatomy, shape, memory)
        self._users = users_blocks(anatomy)
        self._block_outputs: int | None = None
        # What trials have shown.
        self._shown: Shortcuts | None = None
        self._batchable: dict[str, bool] = {}
        # The user's code may suit only the user's prompts, and an engine on offloaded weights serves one call. So
        # for those the wiring waits for a run that needs it.
        waits = self._users or any(weight.is_meta for weight in anatomy.core.parameters())
        self._wire(None if waits else wiring_of(anatomy, probe_tokens(anatomy.config), is_stock=True))
        # Where tokens sway each other, as under dynamic quantisation, each prompt gets a whole pass of its own.
        self._alone = bool(scales_by_batch(anatomy.model)) or not (self._users or same_as_alone(anatomy))

    @property
    def routine(self) -> list[Site]:
        return [site for site in self.senders if site in self._kept]

    @property
    def takes_batches(self) -> bool:
        return not (self._users or self._alone)

    def prepare(self, batch: Batch, sites: Sequence[Site]) -> None:
        if self._wiring is None and any(site.kind in WRITTEN for site in sites):
            self._wire(
                wiring_of(self.anatomy, self.tensor(Batch(batch.prompts[:1]).ids("clean")), is_stock=False)
            )

    def point(self, site: Site, *, vectors: bool = False) -> Point:
        return (self._wiring or Wiring()).point(self.anatomy, site, vectors=vectors)

    def _wire(self, wiring: Wiring | None) -> None:
        """A site that cannot be used is refused when a run asks for it, and stands in no other run's way."""
        self._wiring, self._kept = wiring, dict[Site, None]()
        for site in (*self.senders, *(Site("resid", n) for n in range(self.shape.layers))):
            with suppress(ClaimError):
                if (wiring or site.kind not in WRITTEN) and self.point(site):
                    self._kept[site] = None

    def forget_users_work(self) -> None:
        """The user's code may read any state, so only what was computed before it serves another call."""

        def earlier(sites: Means) -> Means:
            first = self._users.start
            return {
                key: value
                for key, value in sites.items()
                if isinstance(key, Site) and (key.layer < first or key == Site("resid", first))
            }

        for cached in self._cache.values():
            cached.sites = earlier(cached.sites)
            cached.extras &= cached.sites.keys()
        self._means.update({name: earlier(means) for name, means in [*self._means.items()]})
        self._shown, self._batchable = None, {}
        self._wire(None)

    def cached(self, batch: Batch, which: str, keys: Sequence[Key] = ()) -> Activations:
        self.prepare(batch, [key for key in keys if isinstance(key, Site)])
        for key in keys:
            if isinstance(key, Features):
                self.point(key.dictionary.site, vectors=True)
        kept = self._cache.get((batch.digest, which))
        forgotten = [site for site in self._kept if site not in kept.sites] if kept else []
        if kept and set(forgotten) & set(keys):
            kept.sites |= self._site_values(batch, which, kept, forgotten)
        return super().cached(batch, which, keys)

    def logits(self, batch: Batch, runs: Sequence[Run], columns: Tensor | None = None) -> Iterator[Tensor]:
        allowed = self._shortcuts(batch)
        picked = columns if allowed.pick_logits else None
        for run in runs:
            start = 0 if run.on_edges else self._start(batch, run.first_layer(self.shape))
            reads_last_mlp = (
                run.on_edges or run.silenced or Site("neurons", self.shape.layers - 1) in run.sites
            )
            narrow = allowed.narrow and not reads_last_mlp
            last = self._intervene(batch, run, start, narrow=narrow, columns=picked)[:, -1]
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
        if self._alone:
            return [[index] for index in range(len(prompts))]
        if not self._users:
            return super().split(prompts, runs)
        batches = []
        for indices in super().split(prompts, runs):
            batch = Batch([prompts[index] for index in indices])
            if batch.digest not in self._batchable and len(batch) > 1:
                self._batchable[batch.digest] = self._same_in_a_batch(batch)
            batches += [indices] if self._batchable.get(batch.digest) else [[index] for index in indices]
        return batches

    @torch.no_grad()
    def _same_in_a_batch(self, batch: Batch) -> bool:
        def same(together: Tensor, alone: Tensor) -> bool:
            if self._users.start < 0:
                return not disagreement(together, alone, self.dtype)
            return bool(((together - alone).norm(dim=-1) <= TOLERANCE * alone.norm(dim=-1)).all())

        try:
            together, calls = self._after_users_code(batch, slice(None))
            for rows in (slice(0, 1), slice(-1, None)):
                alone, own_calls = self._after_users_code(batch, rows)
                if not (keeps_apart(calls, own_calls, len(batch)) and same(together[rows], alone)):
                    return False
        except Exception as error:  # whatever the user's code raises on a batch
            if is_out_of_memory(error):
                raise
            return False
        return True

    def _after_users_code(self, batch: Batch, rows: slice) -> tuple[Tensor, list[Call]]:
        """These clean prompts' stream as it leaves the user's blocks, or else their logits, and that code's calls."""
        tokens = self.tensor(batch.ids("clean")[rows])
        with self._resumed(batch, "clean", self._start(batch, self._users.start), rows), UsersCalls() as seen:
            if self._users.start < 0:
                return self.anatomy.logits(tokens)[:, -1].clone(), seen.calls
            end = Point(self.anatomy.layers[self._users[-1]].block, "output")
            return self.anatomy.activation(tokens, end), seen.calls

    @property
    def _cached_width(self) -> int:
        return 2 * self.d_model + self.shape.heads * self.d_head

    def _pass_tokens(self, runs: Sequence[Run]) -> float:
        work = self.d_vocab + 5 * self.d_mlp + 12 * self.d_model
        if any(run.on_edges for run in runs):
            work += (len(self.shape.senders()) + 3 * self.shape.heads) * self.d_model
        return WORK_SHARE / work * self.memory / self.dtype.itemsize

    def _record(self, batch: Batch, which: str, sites: Sequence[Site]) -> Activations:
        rows, extras = np.arange(batch.filled.size).reshape(batch.filled.shape), {*sites} - {*self._kept}
        return Activations(
            rows, self._site_values(batch, which, None, [*self._kept, *extras]), extras={*extras}
        )

    def _site_values(
        self, batch: Batch, which: str, cached: Activations | None, sites: Sequence[Site]
    ) -> Means:
        seen: Means = {}

        def keep(site: Site, x: Tensor) -> Tensor:
            seen[site] = x.flatten(0, 1).to(self.device, copy=True)  # [tokens, width]
            return x

        start = self._start(batch, min(site.layer for site in sites)) if cached else 0
        with self._resumed(batch, which, start):
            self._forward(batch, which, [self._at(site, batch, partial(keep, site)) for site in sites])
        return seen

    def _intervene(
        self,
        batch: Batch,
        run: Run,
        start: int,
        *,
        every_token: bool = False,
        narrow: bool = False,
        columns: Tensor | None = None,
    ) -> Tensor:
        def edited(edit: Edit, live: Tensor) -> Tensor:
            x = live.clone(memory_format=torch.contiguous_format)
            edit.apply(x.flatten(0, 1), batch.all_tokens)
            if run.writes == "overall_mean":
                x[:, 0] = live[:, 0]
            return x

        self.prepare(batch, self.senders if run.on_edges else run.sites)
        source = self.source(batch, [run])
        with ExitStack() as cleanup:
            cleanup.enter_context(self._resumed(batch, run.reads, start))
            if run.on_edges:
                edges = EdgeHooks(self.anatomy, self.shape, batch, run, source, not self._users)
                hooks = edges.install(cleanup, self.point)
            else:
                edits, zeroes = edits_of(run, self.shape, source, self.coders), run.writes == "zero"
                hooks = [
                    self._at(site, batch, partial(edited, edit), zeroes=zeroes, vectors=edit.has_vectors)
                    for site, edit in edits.items()
                ]
            hooks += self._silencers(run)
            return self._forward(
                batch, run.reads, hooks, every_token=every_token, narrow=narrow, columns=columns
            )

    @property
    def _latest_start(self) -> int:
        return max(0, min(self.shape.layers - 1, self._users.start))

    def _start(self, batch: Batch, layer: int) -> int:
        """The first block that must run, when nothing changes before `layer`."""
        return max(0, min(layer, self._latest_start)) if self._shortcuts(batch).skip else 0

    def _shortcuts(self, batch: Batch) -> Shortcuts:
        """They are tried on first use, on one prompt."""
        if self._shown is None:
            blocks = {layer.block for layer in self.anatomy.layers}
            possible = self._users.start >= 0 and not self._alone and len(blocks) == self.shape.layers
            self._shown = self._tried(Batch(batch.prompts[:1])) if possible else Shortcuts()
        return self._shown

    def _tried(self, batch: Batch) -> Shortcuts:
        """Blocks may hand on more than the stream, an MLP may mix tokens, and logits may be normalised."""

        def note(block: Any, inputs: Any, output: Any) -> None:
            self._block_outputs = None if isinstance(output, Tensor) else len(output)

        def same(narrow: bool) -> bool:
            try:
                starts = {self._latest_start, (self._latest_start + 1) // 2}
                found = [self._intervene(batch, Run(), start, narrow=narrow) for start in starts]
            except Exception as error:  # the model's code, which need not expect this, may raise anything
                if is_out_of_memory(error):
                    raise
                return False
            return not any(disagreement(logits, whole, self.dtype) for logits in found)

        with self.anatomy.layers[0].block.register_forward_hook(note):
            whole = self._intervene(batch, Run(), 0)
        narrow = self.shape.layers - 1 not in self._users and same(narrow=True)
        skip, some = narrow or same(narrow=False), whole[0, -1].topk(2).indices
        picked = self._intervene(batch, Run(), self._latest_start if skip else 0, columns=some)
        return Shortcuts(
            skip, narrow, torch.allclose(picked[..., some], whole[..., some], TOLERANCE, TOLERANCE)
        )

    def _resumed(
        self, batch: Batch, which: str, start: int, rows: slice = slice(None)
    ) -> AbstractContextManager[None]:
        """Inside it a pass starts at this block, from its cached input."""
        if not start:
            return nullcontext()
        stream = self.cached(batch, which)["resid", start].unflatten(0, batch.filled.shape)[rows]
        return resuming(self.anatomy, start, stream, self._block_outputs)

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
        self,
        site: Site,
        batch: Batch,
        change: Callable[[Tensor], Tensor],
        *,
        zeroes: bool = False,
        vectors: bool = False,
    ) -> Hook:
        """`change` gets the prompts' own tokens, as [prompts, positions, width] whatever shape the module has."""

        def on_prompts(live: Tensor) -> Tensor:
            if site.kind not in ("z", "neurons") and (live.dim() > 3 or live.shape[-1] != self.d_model):
                raise ClaimError(
                    f"The site {site} holds {list(live.shape)}, and not one vector a token. Take your own code off "
                    "the model, and name its heads."
                )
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

        return Hook(f"{site.kind} of layer {site.layer}", self.point(site, vectors=vectors), on_prompts)

    def _forward(
        self,
        batch: Batch,
        which: str,
        hooks: list[Hook],
        *,
        every_token: bool = False,
        narrow: bool = False,
        columns: Tensor | None = None,
    ) -> Tensor:
        """Logits, [prompts, positions, vocabulary]. A hook that never fires is an error, not an effect of 0."""
        silent = {hook.name for hook in hooks}

        def call(hook: Hook, value: Tensor) -> Tensor:
            silent.discard(hook.name)
            return hook.change(value)

        with ExitStack() as added:
            if not every_token and self._users.start >= 0 and not self._alone:
                added.enter_context(
                    last_token_only(self.anatomy, self._users, len(batch), narrow=narrow, columns=columns)
                )
            for hook in hooks:
                added.enter_context(hook.point.hook(partial(call, hook)))
            logits = self.anatomy.logits(self.tensor(batch.ids(which)))
        if silent:
            raise ClaimError(
                f"The model did not pass through {first_few(sorted(silent))}, so it cannot be ablated there. "
                "Either a forward of your own goes round that module, or the Hugging Face model inside a bridge "
                "was wrapped a second time, which disconnects the first bridge."
            )
        return logits.to(self.device)
