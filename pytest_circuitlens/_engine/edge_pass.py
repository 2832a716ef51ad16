"""A run on edges in the incremental engine.

Every receiver reads one common stream plus a correction for each listed edge into it. Under `only` the
stream is the sum of the ablation values and an edge adds (live − ablated). Otherwise the stream is the
live one and an edge adds (written − live). Either way the cost follows the listed edges.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from .._spec.components import EMBED, LOGITS, Edge, Node, Position, Shape
from .._spec.run import Run
from .attention import Layout
from .batch import Batch
from .engine import Outputs
from .network import Network
from .trace import Trace

Input = tuple[Node, str]  # a receiver and its port
Places = frozenset[Position | None]  # of one edge, which counts once where two of them are the same token
EVERYWHERE: Places = frozenset([None])
MIXED_AT_ONCE = 2**21  # numbers; few enough to stay in the processor's cache until they are projected


class EdgePass:
    def __init__(self, network: Network, shape: Shape, run: Run, plain: Trace, source: Outputs) -> None:
        self.network, self.shape, self.run, self.plain, self.source = network, shape, run, plain, source
        self.only = run.kind == "only"
        self.device = plain.embed.device
        edges = [(edge, position) for edge, position in run.members if isinstance(edge, Edge)]
        self.into: dict[Input, dict[Node, Places]] = defaultdict(dict)
        heard = {LOGITS}
        for edge, position in sorted(edges, key=lambda member: -member[0].receiver.depth):
            # Under `only`, a receiver that no kept edge leads on from cannot matter.
            if edge.receiver in heard or not self.only:
                senders = self.into[edge.receiver, edge.port]
                senders[edge.sender] = senders.get(edge.sender, frozenset()) | {position}
                heard.add(edge.sender)
        self.senders = {node: row for row, node in enumerate(n for n in shape.senders() if n in heard)}

    def final_stream(self, batch: Batch, memory: float, *, every_token: bool) -> Tensor:
        """What the logits read at each prompt's last token, or at every cell."""
        cell_bytes = (len(self.senders) + 32) * self.plain.embed[0].nbytes
        parts = min(len(batch), int(batch.filled.size * cell_bytes / memory) + 1)
        bounds = np.linspace(0, len(batch), parts + 1).astype(int)
        return torch.cat([self._part(batch, slice(*bounds[i : i + 2]), every_token) for i in range(parts)])

    def _part(self, batch: Batch, prompts: slice, every_token: bool) -> Tensor:
        network, plain, source = self.network, self.plain, self.source
        self.layout = layout = Layout.of(
            [batch.changed_by(self.run, prompts)], plain.rows, self.device, network.scratch
        )
        cells = layout.prompt, layout.position
        plain_rows, self.source_rows = self._tensor(plain.rows[cells]), self._tensor(source.rows[cells])
        self.rotation = network.rotation(self._tensor(layout.position))
        self.rows_at = {
            places: self._tensor(np.flatnonzero(np.any([batch.cells_at(p)[cells] for p in places], 0)))
            for places in {places for senders in self.into.values() for places in senders.values()}
            - {EVERYWHERE}
        }
        self.gaps = network.scratch.take(
            "gaps", plain.embed, len(self.senders), len(plain_rows), plain.embed.shape[1]
        )
        self.sent = 0  # how many senders' (live − written) are in `gaps`

        start = self.run.first_layer(self.shape)
        self._send(EMBED, plain.embed[plain_rows], source.embed)
        for layer in range(start):
            if self._sending_heads(layer):
                self._send_heads(layer, plain.z[layer][plain_rows])
            if Node("mlp", layer) in self.senders:
                self._send(Node("mlp", layer), plain.mlp[layer][plain_rows], source.mlp[layer])
        x = (
            source.embed[self.source_rows] if self.only else plain.stream[start][plain_rows]
        )  # [rows, d_model]
        needed, place = self.source_rows.unique(return_inverse=True)

        for layer, block in list(enumerate(network.blocks))[start:]:
            mlp = Node("mlp", layer)
            if self._sending_heads(layer) or not self.only:
                z = self._attend(layer, x)
                self._send_heads(layer, z)
            if self.only:
                attended = x + block.matrices["o"](source.z[layer][needed].flatten(1))[place]
            else:
                attended = x + block.matrices["o"](z.flatten(1))
            if layer == self.shape.layers - 1 and not every_token:
                x, attended = x[layout.last], attended[layout.last]
                self._narrow()
            if mlp in self.senders or not self.only:
                output = block.mlp(self._read([(mlp, "")], x if network.parallel else attended)[0])
                self._send(mlp, output, source.mlp[layer])
            x = attended + (source.mlp[layer][self.source_rows] if self.only else output)

        x = self._read([(LOGITS, "")], x)[0]
        return torch.cat([x, plain.stream[-1][layout.kept]])[layout.keys] if every_token else x.clone()

    def _narrow(self) -> None:
        """After the last attention, only each prompt's last token matters."""
        last = self.layout.last
        self.gaps, self.source_rows = self.gaps[:, last], self.source_rows[last]
        self.rows_at = {places: torch.isin(last, at).nonzero()[:, 0] for places, at in self.rows_at.items()}

    def _attend(self, layer: int, x: Tensor) -> Tensor:
        """z, [rows, heads, d_head]. Under `only` it is right just for the heads that send."""
        block, heads = self.network.blocks[layer], self.shape.heads
        own = [(Node("head", layer, head), port) for port in "qkv" for head in range(heads)]
        if self.only:
            own = [(node, port) for node, port in own if node in self.senders]
            projected = {port: x.new_zeros(len(x), heads, block.d_head) for port in "qkv"}
        else:
            own = [key for key in own if key in self.into]
            normed = block.attention_norm(x)
            shared = {port: block.matrices[port](normed).unflatten(1, (-1, block.d_head)) for port in "qkv"}
            # Each query head gets keys and values of its own, since an edge feeds that head alone.
            projected = {port: y.repeat_interleave(heads // y.shape[1], 1) for port, y in shared.items()}
        if own:
            for (node, port), y in zip(own, self._project(layer, own, x), strict=True):
                projected[port][:, node.head] = y
        q, k, v = (block.position(port, projected[port], self.rotation) for port in "qkv")
        keys = self.layout.with_kept("k", k, self.plain.keys[layer])
        return self.layout.attend(
            q, keys, self.layout.with_kept("v", v, self.plain.values[layer]), block.scale
        )

    def _project(self, layer: int, inputs: list[Input], x: Tensor) -> Tensor:
        """Each input's own stream through the norm and its head's matrix: [inputs, rows, d_head]."""
        norm, mixing = self.network.blocks[layer].attention_norm, self._mixing(inputs)
        weights, biases = zip(*(self._head_matrix(layer, *key) for key in inputs), strict=True)
        weight, bias = torch.stack(weights), torch.stack(biases)  # [inputs, d_head, d_model]
        bias = (bias if norm.bias is None else bias + weight @ norm.bias)[:, None]
        weight = norm.folded_into(weight).mT
        projected = self.network.scratch.take("projected", x, len(inputs), len(x), weight.shape[2])
        step = max(1, MIXED_AT_ONCE // (len(inputs) * x.shape[1])) if x.is_cpu else len(x) // 8 + 1
        for rows in (slice(start, start + step) for start in range(0, len(x), step)):
            mixed = self._mix(mixing, x, rows)
            projected[:, rows] = torch.addcmul(bias, mixed @ weight, norm.scale(mixed))
        return projected

    def _head_matrix(self, layer: int, node: Node, port: str) -> tuple[Tensor, Tensor]:
        block = self.network.blocks[layer]
        matrix = block.matrices[port]
        head = node.head * (len(matrix.weight) // block.d_head) // self.shape.heads
        units = slice(head * block.d_head, (head + 1) * block.d_head)
        return matrix.weight[units], matrix.weight.new_zeros(
            block.d_head
        ) if matrix.bias is None else matrix.bias[units]

    def _read(self, inputs: list[Input], x: Tensor) -> Tensor:
        return self._mix(self._mixing(inputs), x, slice(0, len(x)))

    def _mixing(self, inputs: list[Input]) -> dict[Places, Tensor]:
        """For each set of places, the sign with which each input takes each sender's gap: [inputs, senders so far]."""
        signs: dict[Places, np.ndarray] = {EVERYWHERE: np.zeros((len(inputs), self.sent))}
        for row, key in enumerate(inputs):
            for sender, places in self.into.get(key, {}).items():
                if places not in signs:
                    signs[places] = np.zeros_like(signs[EVERYWHERE])
                signs[places][row, self.senders[sender]] = 1
        return {
            places: self._tensor(sign if self.only else -sign).to(self.gaps) for places, sign in signs.items()
        }

    def _mix(self, mixing: dict[Places, Tensor], x: Tensor, rows: slice) -> Tensor:
        """What each input reads at these rows, until the next call: [inputs, rows, d_model]."""
        gaps, x = self.gaps[: self.sent, rows], x[rows]
        room = self.network.scratch.take("mixed", x, len(mixing[EVERYWHERE]), x.numel())
        mixed = torch.addmm(x.flatten(), mixing[EVERYWHERE], gaps.flatten(1), out=room).unflatten(1, x.shape)
        for places, at in self.rows_at.items():
            if places in mixing:
                at = at[(at >= rows.start) & (at < rows.stop)] - rows.start
                mixed[:, at] += torch.tensordot(mixing[places], gaps[:, at], 1)
        return mixed

    def _sending_heads(self, layer: int) -> list[int]:
        return [head for head in range(self.shape.heads) if Node("head", layer, head) in self.senders]

    def _send_heads(self, layer: int, z: Tensor) -> None:
        if heads := self._sending_heads(layer):
            gap = (z - self.source.z[layer][self.source_rows])[:, heads].transpose(
                0, 1
            )  # [heads, rows, d_head]
            w_o = self.network.blocks[layer].matrices["o"].weight.T.unflatten(0, z.shape[1:])[heads]
            torch.bmm(gap, w_o, out=self.gaps[self.sent : self.sent + len(heads)])
            self.sent += len(heads)

    def _send(self, sender: Node, live: Tensor, written: Tensor) -> None:
        if sender in self.senders:
            torch.sub(live, written[self.source_rows], out=self.gaps[self.sent])
            self.sent += 1

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)
