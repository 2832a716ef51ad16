"""The forward pass with no edit, which caches all that an edited run may start from."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..._parts.site import Site
from ..activations import Activations
from ..batch import Batch
from ..transfer import sent
from .attention import Layout
from .network import Network


@dataclass
class Trace(Activations):
    """A cached run with its keys and values. It has the stream into each layer, and out of the last."""

    keys: list[Tensor]  # for each layer, [rows, key heads, d_head]
    values: list[Tensor]


class ForwardPass:
    """Runs a batch's clean or corrupt prompts with no edit, half a block at a time."""

    def __init__(self, network: Network, batch: Batch, which: str) -> None:
        device, packing = network.device, batch.prefixes(which)
        self.network, self.rows = network, packing.rows
        self.layout = Layout.of([packing], packing.rows, device, network.scratch)
        positions = sent(packing.position, device)
        tokens = sent(batch.ids(which)[packing.prompt, packing.position], device)
        self.embedded, self.positions = network.embed(tokens, positions), positions

    def attend(self, layer: int, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The stream after this layer's attention, and its keys, values and z."""
        block, layout = self.network.blocks[layer], self.layout
        normed = block.normed("attention", x)
        rotation = self.network.rotation(self.positions, layer)
        q, k, v = (block.project(port, normed, rotation) for port in "qkv")
        z = layout.attend(q, layout.with_kept("k", k, None), layout.with_kept("v", v, None), block.scoring)
        return block.attention_output(z.flatten(1)).add_(x), k, v, z.clone()

    def mlp(self, layer: int, x: Tensor, attended: Tensor) -> Tensor:
        return self.network.blocks[layer].mlp(x if self.network.parallel else attended)


def trace(network: Network, batch: Batch, which: str) -> Trace:
    steps = ForwardPass(network, batch, which)
    x = steps.embedded  # [rows, d_model]
    kept = Trace(steps.rows, {Site("resid", 0): x}, keys=[], values=[])
    for layer in range(len(network.blocks)):
        attended, keys, values, z = steps.attend(layer, x)
        mlp = steps.mlp(layer, x, attended)
        x = attended.add_(mlp)
        kept.keys.append(keys)
        kept.values.append(values)
        kept.sites |= {Site("z", layer): z, Site("mlp", layer): mlp, Site("resid", layer + 1): x}
    return kept
