"""One block's output at the last token, as a function of a gate on each of its neurons.

A gate scales a matrix's output, so the matrices that read the residual stream are applied only once. Each training
step then computes just the last token's attention, or the MLP's activation, and one projection.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from .._engines.incremental.network import Block, Network, Rotation
from .._modules.precision import widened
from .._parts.node import Node
from .stream import Stream, mlp_input

Gates = Mapping[str, Tensor]  # a matrix's name -> one gate for each of its output units
_CHUNK = 500


class GatedBlock(ABC):
    def __init__(self, block: Block, names: tuple[str, ...]) -> None:
        self.block = block
        self.weights = {name: widened(block.matrices[name].weight) for name in names}  # [outputs, inputs]
        self.biases = {}
        for name, weight in self.weights.items():
            bias = block.matrices[name].bias
            self.biases[name] = weight.new_zeros(len(weight)) if bias is None else widened(bias)

    @abstractmethod
    def __call__(self, gates: Gates, prompts: Tensor) -> Tensor:
        """The block's output for the prompts with these indices: [prompts, d_model]."""

    @torch.no_grad()
    def outputs(self, gates: Gates, prompts: Tensor) -> Tensor:
        """The block's output for any number of prompts, in chunks and with no gradient."""
        return torch.cat([self(gates, chunk) for chunk in prompts.split(_CHUNK)])

    def _product(self, name: str, x: Tensor) -> Tensor:
        return F.linear(widened(x), self.weights[name])

    def _gated(self, name: str, gates: Gates, product: Tensor) -> Tensor:
        return torch.addcmul(self.biases[name], product, gates[name])


class GatedMLP(GatedBlock):
    def __init__(self, network: Network, layer: int, stream: Stream) -> None:
        block = network.blocks[layer]
        super().__init__(block, (*block.mlp_inputs, "out"))
        normed = block.normed("mlp", mlp_input(network, stream))
        self._products = {name: self._product(name, normed) for name in block.mlp_inputs}

    def __call__(self, gates: Gates, prompts: Tensor) -> Tensor:
        pre = {
            name: self._gated(name, gates, kept.index_select(0, prompts))
            for name, kept in self._products.items()
        }
        return self._gated("out", gates, self._product("out", self.block.activate(pre)))


class GatedAttention(GatedBlock):
    def __init__(self, network: Network, layer: int, stream: Stream) -> None:
        block = network.blocks[layer]
        super().__init__(block, ("q", "k", "v", "o"))
        normed = block.normed("attention", stream.x)
        self._queries = self._product("q", normed[stream.last])  # [prompts, heads * d_head]
        self._keys, self._values = (self._product(name, normed).view(-1, block.d_head) for name in "kv")
        # The number of key heads, which query heads may share.
        self._groups = len(self.weights["k"]) // block.d_head
        self._token_rows = stream.token_rows
        self._rotation = network.rotation(
            torch.arange(stream.token_rows.shape[1], device=normed.device), layer
        )

    def __call__(self, gates: Gates, prompts: Tensor) -> Tensor:
        block, groups, token_rows = self.block, self._groups, self._token_rows[prompts]
        n, d_head, present = len(prompts), block.d_head, token_rows >= 0
        slots = (
            token_rows.clamp(min=0)[:, None] * groups
            + torch.arange(groups, device=token_rows.device)[:, None]
        )
        # [n, groups, positions, d_head]
        keys = self._keys.index_select(0, slots.flatten()).view(n, groups, -1, d_head)
        values = self._values.index_select(0, slots.flatten()).view(n, groups, -1, d_head)
        q = self._gated("q", gates, self._queries.index_select(0, prompts)).view(n, groups, -1, d_head)
        key_gates, key_bias = (vector.view(groups, 1, d_head) for vector in (gates["k"], self.biases["k"]))
        if self._rotation is None and "q" not in block.norms:
            # The keys' bias shifts every score equally, so drop it, and gate the one query in place of every key.
            q = q * key_gates
        else:
            q, keys = self._positioned(q, torch.addcmul(key_bias, keys, key_gates), present.sum(1) - 1)
        scores = (q @ keys.mT * block.scoring.scale).masked_fill(~present[:, None, None], -torch.inf)
        # Positions first: a softmax over a short last dimension is slow on a CPU.
        pattern = scores.movedim(-1, 0).contiguous().softmax(0).movedim(0, -1).contiguous()
        # An attention pattern sums to 1, so the values' gates and bias can be applied after the weighted sum.
        value_gates, value_bias = (
            vector.view(groups, 1, d_head) for vector in (gates["v"], self.biases["v"])
        )
        z = torch.addcmul(value_bias, pattern @ values, value_gates)
        return self._gated("o", gates, self._product("o", z.flatten(1)))

    def _positioned(self, q: Tensor, keys: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the query and key norms and the rotary embedding. Each query is at its prompt's last position."""
        of_query = of_keys = None
        if (rotation := self._rotation) is not None:
            of_query = Rotation(rotation.cos[ends, None], rotation.sin[ends, None])
            of_keys = Rotation(rotation.cos[:, 0], rotation.sin[:, 0])
        return self.block.position("q", q, of_query), self.block.position("k", keys, of_keys)


@torch.no_grad()
def gated_block(network: Network, block: Node, stream: Stream) -> GatedBlock:
    return (GatedAttention if block.kind == "attn" else GatedMLP)(network, block.layer, stream)
