"""A run on edges in the incremental engine.

Every receiver reads one common stream, plus a correction for each of the run's edges into it. When the circuit runs
alone, the common stream is the sum of the ablation values, and an edge adds (live − ablated). In other runs it is
the live stream, and an edge adds (patched − live). So the cost grows with the number of edges that the run lists.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._modules.precision import widened
from ..._parts.edge import edges_among
from ..._parts.node import EMBED, LOGITS, Node
from ..._parts.position import Position
from ..._parts.shape import Shape
from ..._spec.run import Run
from ..activations import Activations
from ..batch import Batch
from ..transfer import sent
from .attention import Layout
from .network import Network
from .trace import Trace

Input = tuple[Node, str]  # a receiver and its port
Places = frozenset[Position | None]  # an edge's positions; it counts once if two of them are the same token
MIXED_AT_ONCE = 2**21  # few enough numbers to stay in the CPU's cache until they are projected


class EdgePass:
    def __init__(self, network: Network, shape: Shape, run: Run, cached: Trace, source: Activations) -> None:
        if not network.is_a_plain_sum:
            raise ValueError("A norm follows attention in this model, so its edges need the hooks engine.")
        self.network, self.shape, self.run, self.cached, self.source = network, shape, run, cached, source
        # At less than full strength every sender is live, and the common stream holds a blend.
        self.only = run.kind == "only" and run.strength == 1
        self.blend = run.strength if run.kind == "only" and not self.only else 0
        self.device = network.device
        edges = edges_among(run.members)
        self.into: dict[Input, dict[Node, Places]] = defaultdict(dict)
        needed = {LOGITS}
        for edge, position in sorted(edges, key=lambda member: -member[0].receiver.depth):
            # Under `only`, a receiver with no kept edge out of it cannot affect the logits.
            if edge.receiver in needed or not self.only:
                senders = self.into[edge.receiver, edge.port]
                senders[edge.sender] = senders.get(edge.sender, frozenset()) | {position}
                needed.add(edge.sender)
        # Slot 0 of `gaps` is for the common stream.
        self.senders = {
            node: slot for slot, node in enumerate((n for n in shape.senders() if n in needed), 1)
        }
        listed = (places for senders in self.into.values() for places in senders.values())
        self.places = {
            places: index for index, places in enumerate(dict.fromkeys([frozenset([None]), *listed]))
        }

    def final_stream(self, batch: Batch, memory: float, *, every_token: bool) -> Tensor:
        """The stream that the logits read, at each prompt's last token or at every token."""
        token_bytes = (len(self.senders) + 32) * self.cached["resid", 0][0].nbytes
        parts = min(len(batch), int(batch.filled.size * token_bytes / memory) + 1)
        bounds = np.linspace(0, len(batch), parts + 1).astype(int)
        return torch.cat([self._part(batch, slice(*bounds[i : i + 2]), every_token) for i in range(parts)])

    def _part(self, batch: Batch, prompts: slice, every_token: bool) -> Tensor:
        network, cached, source = self.network, self.cached, self.source
        self.layout = layout = Layout.of(
            [batch.changed_by(self.run, prompts)], cached.rows, self.device, network.scratch
        )
        tokens = layout.prompt, layout.position
        cached_rows, self.source_rows = self._tensor(cached.rows[tokens]), self._tensor(source.rows[tokens])
        self.positions = self._tensor(layout.position)
        at = [np.any([batch.mask_at(p)[tokens] for p in places], 0) for places in self.places]
        self.present = self._tensor(np.stack(at, 1)).to(cached["resid", 0])  # [rows, places]
        # Each sender's live output minus its patched one: [slots, rows, d_model].
        self.gaps = network.scratch.take(
            "gaps", cached["resid", 0], 1 + len(self.senders), len(cached_rows), cached["resid", 0].shape[1]
        )

        start = self.run.first_layer(self.shape)
        self._send(EMBED, cached["resid", 0][cached_rows], source["resid", 0])
        for layer in range(start):
            if self._sending_heads(layer):
                self._send_heads(layer, cached["z", layer][cached_rows])
            if Node("mlp", layer) in self.senders:
                self._send(Node("mlp", layer), cached["mlp", layer][cached_rows], source["mlp", layer])
        x = (
            source["resid", 0][self.source_rows]
            if self.only
            else self._blended(cached["resid", start][cached_rows], "resid", 0)
        )
        used, place = map(self._tensor, np.unique(source.rows[tokens], return_inverse=True))

        for layer, block in list(enumerate(network.blocks))[start:]:
            mlp = Node("mlp", layer)
            if self._sending_heads(layer) or not self.only:
                z = self._attend(layer, x)
                self._send_heads(layer, z)
            if self.only:
                attended = x + block.matrices["o"](source["z", layer][used].flatten(1))[place]
            else:
                attended = x + block.matrices["o"](self._blended(z, "z", layer).flatten(1))
            if layer == self.shape.layers - 1 and not every_token:
                x, attended = x[layout.last], attended[layout.last]
                self._narrow()
            if mlp in self.senders or not self.only:
                output = block.mlp(self._read(mlp, x if network.parallel else attended))
                self._send(mlp, output, source["mlp", layer])
            x = attended + (
                source["mlp", layer][self.source_rows] if self.only else self._blended(output, "mlp", layer)
            )

        x = self._read(LOGITS, x)
        return (
            torch.cat([x, cached["resid", self.shape.layers][layout.kept]])[layout.keys] if every_token else x
        )

    def _blended(self, live: Tensor, kind: str, layer: int) -> Tensor:
        return live.lerp(self.source[kind, layer][self.source_rows], self.blend) if self.blend else live

    def _narrow(self) -> None:
        """After the last attention, only each prompt's last token matters."""
        last = self.layout.last
        self.gaps, self.source_rows, self.present = (
            self.gaps[:, last],
            self.source_rows[last],
            self.present[last],
        )

    def _attend(self, layer: int, x: Tensor) -> Tensor:
        """z, [rows, heads, d_head]. Under `only`, only heads with a kept edge out of them are computed."""
        block, heads = self.network.blocks[layer], self.shape.heads
        own = [(Node("head", layer, head), port) for port in "qkv" for head in range(heads)]
        if self.only:
            own = [(node, port) for node, port in own if node in self.senders]
            projected = {port: x.new_zeros(len(x), heads, block.d_head) for port in "qkv"}
        else:
            own = [key for key in own if key in self.into]
            normed = block.normed("attention", x)
            shared = {port: block.matrices[port](normed).unflatten(1, (-1, block.d_head)) for port in "qkv"}
            # Each query head gets keys and values of its own, since an edge feeds that head alone.
            projected = {port: y.repeat_interleave(heads // y.shape[1], 1) for port, y in shared.items()}
        if own:
            for (node, port), y in zip(own, self._project(layer, own, x), strict=True):
                projected[port][:, node.unit] = y
        rotation = self.network.rotation(self.positions, layer)
        q, k, v = (block.position(port, projected[port], rotation) for port in "qkv")
        keys = self.layout.with_kept("k", k, self.cached.keys[layer])
        return self.layout.attend(
            q, keys, self.layout.with_kept("v", v, self.cached.values[layer]), block.scoring
        )

    def _project(self, layer: int, inputs: list[Input], x: Tensor) -> Tensor:
        """Each input's own stream through the norm and its head's matrix: [inputs, rows, d_head]."""
        norm = self.network.blocks[layer].norms["attention"]
        weights, biases = zip(*(self._head_matrix(layer, *key) for key in inputs), strict=True)
        weight, bias = torch.stack(weights), torch.stack(biases)  # [inputs, d_head, d_model]
        bias = (bias if norm.bias is None else bias + weight @ norm.bias)[:, None]
        weight = norm.folded_into(weight).mT.contiguous()
        projected = self.network.scratch.take("projected", x, len(inputs), len(x), weight.shape[2])
        step = max(1, MIXED_AT_ONCE // (len(inputs) * x.shape[1])) if x.is_cpu else len(x) // 8 + 1
        for rows, mixed in self._mixed(inputs, x, step):
            mixed, scale = mixed.transpose(0, 1), norm.scale(mixed).transpose(0, 1)
            projected[:, rows] = torch.addcmul(bias, torch.bmm(mixed, weight), scale)
        return projected

    def _head_matrix(self, layer: int, node: Node, port: str) -> tuple[Tensor, Tensor]:
        block = self.network.blocks[layer]
        matrix = block.matrices[port]
        head = node.unit * (len(matrix.weight) // block.d_head) // self.shape.heads
        units = slice(head * block.d_head, (head + 1) * block.d_head)
        bias = widened(matrix.weight.new_zeros(block.d_head)) if matrix.bias is None else matrix.bias[units]
        return widened(matrix.weight[units]), bias

    def _read(self, receiver: Node, x: Tensor) -> Tensor:
        return next(self._mixed([(receiver, "")], x, len(x)))[1][:, 0]

    def _mixed(self, inputs: list[Input], x: Tensor, step: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `step` rows at a time, with the stream that each input reads there: [rows, inputs, d_model]."""
        terms, starts, sign = list[tuple[int, int, int]](), [], 1 if self.run.kind == "only" else -1
        for key in inputs:
            starts.append(len(terms))
            edges = self.into.get(key, {}).items()
            terms += [
                (0, 0, 1),
                *sorted((self.senders[node], self.places[places], sign) for node, places in edges),
            ]
        (slots, places, signs), offsets = self._tensor(np.array(terms).T), self._tensor(np.array(starts))
        weights = torch.where(slots == 0, 1.0, self.run.strength * signs.double()).to(x)
        self.gaps[0] = x
        for rows in torch.arange(len(x), device=self.device).split(step):
            # embedding_bag computes a sparse weighted sum of a table's rows, which is what each input needs.
            mixed = F.embedding_bag(
                (slots * len(x) + rows[:, None]).flatten(),
                self.gaps.flatten(0, 1),
                (offsets + len(terms) * (rows - rows[0])[:, None]).flatten(),
                mode="sum",
                per_sample_weights=(self.present[rows][:, places] * weights).flatten(),
            )
            yield rows, mixed.unflatten(0, (len(rows), -1))

    def _sending_heads(self, layer: int) -> list[int]:
        return [head for head in range(self.shape.heads) if Node("head", layer, head) in self.senders]

    def _send_heads(self, layer: int, z: Tensor) -> None:
        if heads := self._sending_heads(layer):
            index = self._tensor(np.array(heads))
            gap = (z - self.source["z", layer][self.source_rows])[:, index]  # [rows, heads, d_head]
            w_o = self.network.blocks[layer].matrices["o"].wide.T.unflatten(0, z.shape[1:])[index]
            first = self.senders[Node("head", layer, heads[0])]
            torch.bmm(gap.transpose(0, 1), w_o, out=self.gaps[first : first + len(heads)])

    def _send(self, sender: Node, live: Tensor, written: Tensor) -> None:
        if sender in self.senders:
            torch.sub(live, written[self.source_rows], out=self.gaps[self.senders[sender]])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return sent(array, self.device)
