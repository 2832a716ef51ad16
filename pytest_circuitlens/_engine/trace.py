"""The plain forward pass, keeping all that a later run may start from."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .attention import Layout
from .batch import Batch
from .engine import Outputs
from .network import Network


@dataclass
class Trace(Outputs):
    """One row for each distinct prefix."""

    stream: list[Tensor]  # the residual stream into each layer and out of the last, [rows, d_model]
    keys: list[Tensor]  # for each layer, [rows, key heads, d_head]
    values: list[Tensor]


def trace(network: Network, batch: Batch, which: str) -> Trace:
    """Run the clean or the corrupt prompts ."""
    device, packing = network.final_norm.weight.device, batch.prefixes(which)
    layout = Layout.of([packing], packing.rows, device, network.scratch)
    positions = torch.as_tensor(packing.position, device=device)
    tokens = torch.as_tensor(batch.tokens(which)[packing.prompt, packing.position], device=device)
    x, rotation = network.embed(tokens, positions), network.rotation(positions)  # [rows, d_model]
    kept = Trace(packing.rows, x, z=[], mlp=[], stream=[x], keys=[], values=[])
    for block in network.blocks:
        normed = block.attention_norm(x)
        q, k, v = (block.project(port, normed, rotation) for port in "qkv")
        z = layout.attend(q, layout.with_kept("k", k, None), layout.with_kept("v", v, None), block.scale)
        attended = x + block.matrices["o"](z.flatten(1))
        mlp = block.mlp(x if network.parallel else attended)
        x = attended + mlp
        for record, value in (
            (kept.z, z),
            (kept.mlp, mlp),
            (kept.stream, x),
            (kept.keys, k),
            (kept.values, v),
        ):
            record.append(value)
    return kept
