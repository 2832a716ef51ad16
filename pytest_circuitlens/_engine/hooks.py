"""The hooks engine: whole forward passes of any TransformerLens model. It is the incremental engine's oracle."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import ClaimError, first_few
from .._spec.components import Shape
from .._spec.run import Run
from .batch import Batch
from .edge_hooks import EdgeHooks, Hook
from .engine import KEPT_SHARE, WORK_SHARE, Engine, Outputs, overwritten
from .linear import Linear
from .network import matrix_components


def foreign_hooks(model: torch.nn.Module) -> list[int]:
    """The ids of the forward hooks, and of the replaced `forward` methods, that are the user's own."""
    found = list(
        torch.nn.modules.module._global_forward_hooks | torch.nn.modules.module._global_forward_pre_hooks
    )
    for module in model.modules():
        for number, hook in (module._forward_hooks | module._forward_pre_hooks).items():
            if type(module).__name__ == "HookPoint" or not _is_a_librarys(hook):
                found.append(number)
        if "forward" in vars(module) and not _is_a_librarys(module.forward):
            found.append(id(module.forward))
    return found


def _is_a_librarys(function: Any) -> bool:
    # By where its code lives, since functools.wraps gives a user's wrapper the library's __module__.
    home = getattr(getattr(function, "func", function), "__globals__", {}).get("__name__", "")
    return home.startswith(("transformer_lens.", "transformers.", "torch.", "accelerate."))


class HooksEngine(Engine):
    pads = False  # so that a hook of the user's that reads position -1 finds the last token there

    def __init__(self, bridge: Any, shape: Shape, memory: int) -> None:
        super().__init__(bridge, shape, memory)
        self.bridge = bridge
        self._points = bridge.hook_dict
        self._hooked_by_user = bool(foreign_hooks(bridge))
        self._z_names = [f"blocks.{layer}.attn.hook_z" for layer in range(shape.layers)]
        self._mlp_names = [f"blocks.{layer}.hook_mlp_out" for layer in range(shape.layers)]

    def logits(self, batch: Batch, runs: Sequence[Run], columns: Tensor | None = None) -> Iterator[Tensor]:
        for run in runs:
            yield self._intervene(batch, run, every_token=False)[
                :, -1, slice(None) if columns is None else columns
            ].clone()

    def token_losses(self, batch: Batch, run: Run) -> Tensor:
        logits, tokens = self._intervene(batch, run, every_token=True), self.tensor(batch.tokens("clean"))
        losses = [
            torch.nn.functional.cross_entropy(row[:-1].float(), target[1:], reduction="none")
            for row, target in zip(logits, tokens, strict=True)
        ]
        return torch.stack(losses).double()

    def _max_cells(self, runs: Sequence[Run]) -> float:
        kept = 2 * self.shape.layers * (self.d_model + self.shape.heads * self.d_head)
        work = self.d_vocab + 5 * self.d_mlp + 12 * self.d_model
        if any(run.scope == "edges" for run in runs):
            work += (len(self.shape.senders()) + 3 * self.shape.heads) * self.d_model
        return min(KEPT_SHARE / kept, WORK_SHARE / work) * self.memory / self.dtype.itemsize

    def _record(self, batch: Batch, which: str) -> Outputs:
        seen: dict[str, Tensor] = {}

        def keep(name: str, value: Tensor) -> Tensor:
            seen[name] = value.flatten(0, 1).clone()
            return value

        names = [
            "blocks.0.hook_resid_pre",
            *self._z_names,
            *(n for n in self._mlp_names if n in self._points),
        ]
        self._forward(batch, which, [(name, partial(keep, name)) for name in names], every_token=False)
        embed = seen[names[0]]
        z = [seen[name].view(len(embed), self.shape.heads, -1) for name in self._z_names]
        mlp = [seen[name] if name in seen else torch.zeros_like(embed) for name in self._mlp_names]
        return Outputs(np.arange(len(embed)).reshape(batch.filled.shape), embed, z, mlp)

    def _intervene(self, batch: Batch, run: Run, *, every_token: bool) -> Tensor:
        source = self.written(batch, run.writes)
        with ExitStack() as cleanup:
            if run.scope == "edges":
                hooks = EdgeHooks(self.bridge, self.shape, batch, run, source).install(cleanup)
            else:
                hooks = [*self._writers(batch, run, source), *self._silencers(run)]
            return self._forward(batch, run.reads, hooks, every_token=every_token)

    def _writers(self, batch: Batch, run: Run, source: Outputs) -> Iterator[Hook]:
        rows = self.tensor(source.rows)

        def write(values: Tensor, where: np.ndarray, live: Tensor) -> Tensor:
            written = values[rows]  # [prompts, positions, ...]
            chosen = self.tensor(where).view(*written.shape[:-1], 1)
            return torch.where(chosen, written, live.reshape(written.shape)).reshape(live.shape)

        for layer, mask in enumerate(overwritten(run, self.shape, batch, *batch.filled.nonzero())):
            if mask[:, :-1].any():
                yield self._z_names[layer], partial(write, source.z[layer], mask[:, :-1].copy())
            if mask[:, -1].any():
                yield self._mlp_names[layer], partial(write, source.mlp[layer], mask[:, -1].copy())

    def _silencers(self, run: Run) -> Iterator[Hook]:
        def silence(matrix: Linear, live: Tensor) -> Tensor:
            return matrix.silence(live.flatten(2).clone()).view(live.shape)

        for layer, name, units in ((group.layer, group.matrix, group.units) for group in run.neurons):
            matrix = Linear.of(matrix_components(self.bridge.blocks[layer])[name]).without(units)
            owner = "attn" if name in ("q", "k", "v", "o") else "mlp"
            yield f"blocks.{layer}.{owner}.{name}.hook_out", partial(silence, matrix)

    def _forward(self, batch: Batch, which: str, hooks: list[Hook], *, every_token: bool) -> Tensor:
        """Logits, [prompts, positions, vocabulary]. A hook that never fires is an error, not an effect of 0."""
        silent = {name for name, _ in hooks}

        def call(name: str, function: Callable[[Tensor], Tensor], value: Tensor, hook: Any) -> Tensor:
            silent.discard(name)
            return function(value)

        if not every_token and not self._hooked_by_user:
            hooks = [*hooks, ("unembed.hook_in", lambda stream: stream[:, -1:])]
        present = [(name, partial(call, name, function)) for name, function in hooks if name in self._points]
        with self.bridge.hooks(fwd_hooks=present):
            logits = self.bridge(self.tensor(batch.tokens(which)), use_cache=False)
        if silent:
            raise ClaimError(
                f"The model did not pass through {first_few(sorted(silent))}, so it cannot be ablated there. "
                "Either it has no such component, or its Hugging Face model was wrapped a second time, "
                "which disconnects the first bridge. Load it afresh with load_model."
            )
        return logits
