"""The hooks engine: the model's own forward pass, with hooks on its own modules. It is the other engine's oracle."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .._errors import ClaimError, first_few
from .._spec.components import Shape
from .._spec.prompt import Prompt
from .._spec.run import Run
from .alterations import users_code
from .anatomy import Anatomy, Matrix, Point
from .batch import Batch
from .edge_hooks import EdgeHooks, Hook
from .engine import KEPT_SHARE, WORK_SHARE, Engine, Outputs, overwritten
from .exactness import disagreement
from .linear import Linear


class HooksEngine(Engine):
    pads = False  # so that a hook of the user's that reads position -1 finds the last token there

    def __init__(self, anatomy: Anatomy, shape: Shape, memory: int) -> None:
        super().__init__(anatomy, shape, memory)
        self.anatomy = anatomy
        self._has_users_code = bool(users_code(anatomy.model))
        self._takes_batches: bool | None = None if self._has_users_code else True

    def logits(self, batch: Batch, runs: Sequence[Run], columns: Tensor | None = None) -> Iterator[Tensor]:
        for run in runs:
            last = self._intervene(batch, run, every_token=False)[:, -1]
            yield last.clone() if columns is None else last[:, columns]

    def token_losses(self, batch: Batch, run: Run) -> Tensor:
        logits, tokens = self._intervene(batch, run, every_token=True), self.tensor(batch.tokens("clean"))
        losses = [
            torch.nn.functional.cross_entropy(row[-len(target) : -1].float(), target[1:], reduction="none")
            for row, target in zip(logits, tokens, strict=True)
        ]
        return torch.stack(losses).double()

    def split(self, prompts: Sequence[Prompt], runs: Sequence[Run] = ()) -> list[list[int]]:
        """A user's hook may be written for one prompt at a time, and then each is run alone."""
        batches = super().split(prompts, runs)
        if self._takes_batches is None and len(largest := max(batches, key=len)) > 1:
            tokens = torch.tensor([prompts[index].clean_ids for index in (largest[0], largest[-1])])
            with torch.no_grad():
                alone = torch.cat([self.anatomy.logits(prompt[None])[:, -1] for prompt in tokens])
                try:
                    together = self.anatomy.logits(tokens)[:, -1]
                except (RuntimeError, ValueError, AssertionError):
                    together = alone[:0]
            self._takes_batches = not disagreement(together, alone, self.dtype)
        return batches if self._takes_batches else [[index] for batch in batches for index in batch]

    def _max_cells(self, runs: Sequence[Run]) -> float:
        kept = 2 * self.shape.layers * (self.d_model + self.shape.heads * self.d_head)
        work = self.d_vocab + 5 * self.d_mlp + 12 * self.d_model
        if any(run.scope == "edges" for run in runs):
            work += (len(self.shape.senders()) + 3 * self.shape.heads) * self.d_model
        return min(KEPT_SHARE / kept, WORK_SHARE / work) * self.memory / self.dtype.itemsize

    def _record(self, batch: Batch, which: str) -> Outputs:
        seen: dict[tuple[str, int], Tensor] = {}

        def keep(place: tuple[str, int], value: Tensor) -> Tensor:
            seen[place] = value.flatten(0, 1).to(self.device, copy=True)
            return value

        layers = range(self.shape.layers)
        places = [("resid", 0), *((name, layer) for layer in layers for name in ("z", "mlp"))]
        hooks = [self._at(*place, batch, partial(keep, place)) for place in places if self._has(*place)]
        self._forward(batch, which, hooks, every_token=False)
        embed = seen["resid", 0]
        nothing = embed.new_zeros(len(embed), self.shape.heads)
        z = [seen.get(("z", layer), nothing).unflatten(1, (self.shape.heads, -1)) for layer in layers]
        mlp = [seen.get(("mlp", layer), nothing) for layer in layers]
        return Outputs(np.arange(len(embed)).reshape(batch.filled.shape), embed, z, mlp)

    def _intervene(self, batch: Batch, run: Run, *, every_token: bool) -> Tensor:
        source = self.written(batch, run.writes)
        with ExitStack() as cleanup:
            if run.scope == "edges":
                hooks = EdgeHooks(self.anatomy, self.shape, batch, run, source).install(cleanup)
            else:
                hooks = [*self._writers(batch, run, source), *self._silencers(run)]
            return self._forward(batch, run.reads, hooks, every_token=every_token)

    def _writers(self, batch: Batch, run: Run, source: Outputs) -> Iterator[Hook]:
        rows = self.tensor(source.rows)

        def write(values: Tensor, where: np.ndarray, live: Tensor) -> Tensor:
            chosen = torch.as_tensor(where, device=live.device).view(*rows.shape, -1, 1)
            parts = live.unflatten(2, (chosen.shape[2], -1))  # [prompts, positions, heads or 1, width]
            written = values[rows].to(live).view(*chosen.shape[:3], -1)
            return torch.where(chosen, written, parts).flatten(2)

        for layer, mask in enumerate(overwritten(run, self.shape, batch, *batch.filled.nonzero())):
            for name, values, where in (("z", source.z, mask[:, :-1]), ("mlp", source.mlp, mask[:, -1])):
                if where.any() and self._has(name, layer):
                    edit = partial(write, values[layer], where.copy())
                    yield self._at(name, layer, batch, edit, zeroes=run.writes == "zero")

    def _silencers(self, run: Run) -> Iterator[Hook]:
        def silence(matrix: Matrix, units: tuple[int, ...], live: Tensor) -> Tensor:
            live, own = live.clone(), matrix.units(live.shape[-1])
            live[..., own] = Linear.of(matrix).without(units).silence(live[..., own])
            return live

        for group in run.neurons:
            matrix = self.anatomy.layers[group.layer].matrices[group.matrix]
            name = f"the matrix {group.matrix} of layer {group.layer}"
            yield Hook(name, Point(matrix.module, "output"), partial(silence, matrix, group.units))

    def _has(self, name: str, layer: int) -> bool:
        return name in self.anatomy.layers[layer].points

    def _at(
        self, name: str, layer: int, batch: Batch, change: Callable[[Tensor], Tensor], *, zeroes: bool = False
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

        return Hook(f"{name} of layer {layer}", self.anatomy.layers[layer].points[name], on_prompts)

    def _forward(self, batch: Batch, which: str, hooks: list[Hook], *, every_token: bool) -> Tensor:
        """Logits, [prompts, positions, vocabulary]. A hook that never fires is an error, not an effect of 0."""
        silent = {hook.name for hook in hooks}

        def call(hook: Hook, value: Tensor) -> Tensor:
            silent.discard(hook.name)
            return hook.change(value)

        with ExitStack() as added:
            for hook in hooks:
                added.enter_context(hook.point.hook(partial(call, hook)))
            if not every_token and not self._has_users_code:
                added.enter_context(Point(self.anatomy.unembed, "input").hook(lambda stream: stream[:, -1:]))
            logits = self.anatomy.logits(self.tensor(batch.tokens(which)))
        if silent:
            raise ClaimError(
                f"The model did not pass through {first_few(sorted(silent))}, so it cannot be ablated there. "
                "Either a forward of your own goes round that module, or the Hugging Face model inside a bridge "
                "was wrapped a second time, which disconnects the first bridge."
            )
        return logits.to(self.device)
