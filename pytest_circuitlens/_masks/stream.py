"""Computing the residual stream of many prompts up to one block. Prompts that share a prefix share its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._digest import digest
from .._engines.batch import Batch, split
from .._engines.incremental.network import Network
from .._engines.incremental.trace import ForwardPass
from .._modules.precision import widened
from .._parts.node import Node
from .._runs.store import Store
from .._spec.prompt import Prompt

CHUNK_TOKENS = 2048  # tokens in one pass, before shared prefixes are merged


@dataclass(frozen=True)
class Stream:
    """The residual stream at the input of one layer."""

    x: Tensor  # [rows, d_model]
    token_rows: Tensor  # [prompts, positions]: each token's row, or -1 past the prompt's end
    last: Tensor  # [prompts]: the last token's row
    attended: Tensor  # [prompts, d_model]: the last token's stream after this layer's attention


@dataclass(frozen=True)
class Streams:
    """Computes any layer's input for these prompts. `key` identifies the model's weights.

    Each result stays in the store's memory while it fits, and a later layer continues from it. So a search of every
    block runs each layer once.
    """

    network: Network
    prompts: Sequence[Prompt]
    store: Store
    key: str

    @torch.no_grad()
    def into(self, layer: int, advance: Callable[[float], object] = float) -> Stream:
        """The input of this layer. `advance` moves a progress bar by a fraction of the work."""
        device = self.network.device
        token_rows = np.full((len(self.prompts), max(len(p.clean_ids) for p in self.prompts)), -1)
        parts, attended, order, rows = [], [], [], 0
        for indices, batch in self._batches():
            packing = batch.prefixes("clean")
            x, at_end = self._run(batch, layer)
            token_rows[indices, : len(batch.steps)] = np.where(batch.filled, packing.rows + rows, -1)
            parts.append(x)
            attended.append(at_end)
            order += indices
            rows += len(x)
            advance(len(indices) / len(self.prompts))
        last = token_rows[np.arange(len(token_rows)), (token_rows >= 0).sum(1) - 1]
        grid, ends = torch.as_tensor(token_rows, device=device), torch.as_tensor(last, device=device)
        return Stream(torch.cat(parts), grid, ends, torch.cat(attended)[np.argsort(order).tolist()])

    @torch.no_grad()
    def after(self, block: Node, advance: Callable[[float], object] = float) -> Tensor:
        """The residual stream at the last token, after this block's output is added: [prompts, d_model]."""
        stream = self.into(block.layer, advance)
        if block.kind == "attn":
            return stream.attended
        chunks = mlp_input(self.network, stream).split(CHUNK_TOKENS)
        return stream.attended + torch.cat([self.network.blocks[block.layer].mlp(x) for x in chunks])

    def rows(self) -> int:
        return sum(len(batch.prefixes("clean")) for _, batch in self._batches())

    def _batches(self) -> Iterator[tuple[list[int], Batch]]:
        for indices in split(self.prompts, max_tokens=CHUNK_TOKENS, max_prompts=CHUNK_TOKENS, pad=True):
            yield indices, Batch([self.prompts[index] for index in indices])

    def _run(self, batch: Batch, layer: int) -> tuple[Tensor, Tensor]:
        """For one batch, the layer's input rows, and the last tokens' stream after the layer's attention."""
        steps = ForwardPass(self.network, batch, "clean")
        x = steps.embedded
        keys = [digest("stream", self.key, batch.digest, depth) for depth in range(layer + 1)]
        start = next((depth for depth in reversed(range(layer + 1)) if self.store.get(keys[depth])), 0)
        if kept := self.store.get(keys[start]):
            x, attended = (torch.tensor(kept[name]).to(x) for name in ("x", "attended"))
        else:
            attended = steps.attend(0, x)[0]
        for depth in range(start, layer):
            x = attended + steps.mlp(depth, x, attended)
            attended = steps.attend(depth + 1, x)[0]
        if not kept or start < layer:
            arrays = {"x": widened(x).cpu().numpy(), "attended": widened(attended).cpu().numpy()}
            self.store.put(keys[layer], arrays, durable=False)
        return x, attended[steps.layout.last]


def mlp_input(network: Network, stream: Stream) -> Tensor:
    """What the layer's MLP reads at each last token, before its norm."""
    return stream.x[stream.last] if network.parallel else stream.attended
