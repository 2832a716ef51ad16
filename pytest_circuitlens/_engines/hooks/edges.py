"""A run on edges in the hooks engine, which is path patching for many edges at once.

Each receiver reads the live residual stream plus, for each ablated edge into it, the sender's patched output minus
its live one. Along the way the hooks check that the stream really is the sum of the senders' outputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..._errors import ClaimError
from ..._modules.anatomy import Anatomy
from ..._modules.layers import Matrix
from ..._modules.point import Point
from ..._modules.wrappers import applied
from ..._parts.edge import edges_among
from ..._parts.node import LOGITS, Node
from ..._parts.position import Position
from ..._parts.shape import Shape
from ..._parts.site import Site
from ..._spec.run import Run
from ..activations import Activations
from ..batch import Batch
from ..linear import Linear
from .visiting import Hook


class EdgeHooks:
    def __init__(
        self, anatomy: Anatomy, shape: Shape, batch: Batch, run: Run, source: Activations, is_stock: bool
    ) -> None:
        self.anatomy, self.shape, self.source, self.is_stock = anatomy, shape, source, is_stock
        self.only, self.strength = run.kind == "only", run.strength
        self.rows = torch.as_tensor(source.rows, device=source["resid", 0].device)
        self.order = {sender: index for index, sender in enumerate(shape.senders())}
        self.listed: dict[tuple[Node, str], list[tuple[Node, Position | None]]] = defaultdict(list)
        for edge, position in edges_among(run.members):
            self.listed[edge.receiver, edge.port].append((edge.sender, position))
        self.tokens = {position: torch.as_tensor(batch.mask_at(position)) for _, position in run.members}
        # Each sender's patched output minus its live one: [prompts, positions, senders, d_model].
        self.swaps = source["resid", 0].new_zeros(
            *self.rows.shape, len(self.order), source["resid", 0].shape[1]
        )
        self.stream = self.block_input = source["resid", 0]  # the sum of the live outputs so far
        self.turn, self.turns = 0, 1
        self.z_by_turn: list[Tensor] = []
        # For each layer with a norm after attention, by its first head: the norm, and its live input.
        self.normed_later: dict[int, tuple[Module, Tensor]] = {}
        self.inside = False  # whether the modules are being called by these hooks, not by the model

    def install(self, cleanup: ExitStack, point_of: Callable[[Site], Point]) -> list[Hook]:
        hooks: list[Hook] = []
        for number, layer in enumerate(self.anatomy.layers):
            if not {*"qkv"} <= layer.matrices.keys() or layer.attention is None:
                raise ClaimError(
                    f"Edges need a matrix for each of q, k and v, and none is known in layer {number} of a "
                    f"{self.anatomy.config.model_type} model. Test circuit.nodes()."
                )
            if layer.attention_norm is None or self.anatomy.final_norm is None:
                raise self._unsupported(f"the heads of layer {number}")
            if layer.mlp_norm is None:
                raise self._unsupported(f"the MLP of layer {number}")
            if other := self.anatomy.other_reader(layer):
                raise ClaimError(
                    f"Edges are not defined in this model: the heads of layer {number} also read the stream through "
                    f"{other}, which is none of q, k and v. Test circuit.nodes()."
                )
            self.anatomy.require_width(Site("z", number))
            cleanup.enter_context(
                layer.attention.register_forward_pre_hook(self._earlier_turns, with_kwargs=True)
            )
            changes = {
                "resid": self._enter,
                "z": self._heads_send,
                "mlp_in": self._mlp_reads,
                "mlp": self._mlp_sends,
            }
            hooks += [
                self._hook(
                    f"{name} of layer {number}",
                    point_of(Site(name, number)),
                    partial(change, number),
                )
                for name, change in changes.items()
            ]
            for port in "qkv":
                point = Point(layer.matrices[port].module, "output")
                hooks.append(
                    self._hook(f"{port} of layer {number}", point, partial(self._project, number, port))
                )
        return [
            *hooks,
            self._hook("the last norm", Point(self.anatomy.final_norm, "input"), self._logits_read),
        ]

    def _hook(self, name: str, point: Point, change: Callable[[Tensor], Tensor]) -> Hook:
        def on_grid(live: Tensor) -> Tensor:
            if self.inside:
                return live
            if live.shape[:2] != self.rows.shape and len(live) != self.rows.numel():
                raise ClaimError(
                    "Edges are not defined on the tokens that prompt tuning adds. Test circuit.nodes()."
                )
            self.inside = True
            try:
                # With a device_map the layers are on several devices. We track the stream on the first.
                grid = live.reshape(*self.rows.shape, -1).to(self.rows.device)
                return change(grid).to(live.device).reshape(live.shape)
            finally:
                self.inside = False

        return Hook(name, point, on_grid)

    def _input(self, receiver: Node, port: str, stream: Tensor) -> Tensor:
        """The stream as this input reads it. If none of its edges is ablated, that is `stream` itself."""
        listed = torch.zeros(*self.rows.shape, self.shape.fan_in(receiver), dtype=torch.bool)
        for sender, position in self.listed[receiver, port]:
            listed[..., self.order[sender]] |= self.tokens[position]
        cut = self.strength * (~listed if self.only else listed).to(stream)
        if not cut.any():
            return stream
        for first, (norm, summed) in self.normed_later.items():
            # The norm after attention reads the sum of the heads as this receiver gets them.
            if (heads := cut[..., first : first + self.shape.heads]).any():
                swapped = torch.einsum(
                    "bps,bpsd->bpd", heads, self.swaps[:, :, first : first + self.shape.heads]
                )
                stream = stream + applied(norm, summed + swapped) - applied(norm, summed)
                heads.zero_()
        return stream + torch.einsum("bps,bpsd->bpd", cut, self.swaps[:, :, : cut.shape[-1]])

    def _enter(self, layer: int, stream: Tensor) -> Tensor:
        if layer == 0:
            self.swaps[:, :, 0] = self.source["resid", 0][self.rows] - stream
        else:
            self._expect(stream, self.stream, f"layer {layer}")
        self.stream = self.block_input = stream
        return stream

    def _earlier_turns(self, attention: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """With grouped-query attention, run the module once for each query head of a group.

        An edge feeds one head's keys or values alone, so the heads of a group take turns. The model's own call is
        the last turn.
        """
        self.z_by_turn = []
        layer = next(layer for layer in self.anatomy.layers if layer.attention is attention)
        self.inside = True
        values = self._product(layer.matrices["v"], slice(None), self.block_input[:1, :1])
        self.inside = False
        self.turns = self.shape.heads * self.anatomy.d_head // values.shape[-1]
        for turn in range(self.turns):
            self.turn = turn
            if turn < self.turns - 1:
                attention.forward(*arguments, **keywords)

    def _project(self, number: int, port: str, live: Tensor) -> Tensor:
        """Recompute the queries, keys or values of each head that has an ablated edge at this port."""
        layer = self.anatomy.layers[number]
        matrix, norm, live = layer.matrices[port], layer.attention_norm, live.clone()
        assert norm is not None
        own = live[..., matrix.units(live.shape[-1])]
        self._expect(
            own,
            self._product(matrix, slice(None), applied(norm, self.block_input)),
            f"the heads of layer {number}",
        )
        heads = range(self.shape.heads) if port == "q" else range(self.turn, self.shape.heads, self.turns)
        width = own.shape[-1] // len(heads)
        for slot, head in enumerate(heads):
            stream = self._input(Node("head", number, head), port, self.block_input)
            if stream is not self.block_input:
                units = slice(slot * width, (slot + 1) * width)
                own[..., units] = self._product(matrix, units, applied(norm, stream))
        live[..., matrix.units(live.shape[-1])] = own.clone()
        return live

    def _product(self, matrix: Matrix, units: slice, x: Tensor) -> Tensor:
        """Some of a matrix's outputs. A matrix with an adapter or a hook has to compute all of them."""
        try:
            if self.is_stock:
                linear = Linear.of(matrix).part(units)
                return linear(x.to(linear.weight.device)).to(x.device)
        except TypeError:
            pass
        whole = applied(matrix.module, x).flatten(2)
        return whole[..., matrix.units(whole.shape[-1])][..., units]

    def _heads_send(self, layer: int, live: Tensor) -> Tensor:
        written = self.source["z", layer][self.rows].reshape(*self.rows.shape, self.shape.heads, -1)
        self.z_by_turn.append(live.reshape(written.shape))
        if self.turn < self.turns - 1:
            return live
        z = torch.stack(
            [self.z_by_turn[head % self.turns][:, :, head] for head in range(self.shape.heads)], 2
        )
        o, first = self.anatomy.layers[layer].matrices["o"], self.order[Node("head", layer, 0)]
        # Recover the output matrix, [heads, d_head, d_model], by applying its module, so that an adapter counts.
        basis = torch.eye(live.shape[-1] + 1, live.shape[-1]).to(live)[None]
        images = self._product(o, slice(None), basis)[0]
        weight, bias = (images[:-1] - images[-1]).unflatten(0, z.shape[2:]), images[-1]
        self.swaps[:, :, first : first + self.shape.heads] = torch.einsum(
            "bphe,hed->bphd", written - z, weight
        )
        summed = z.flatten(2) @ weight.flatten(0, 1) + bias
        if after := self.anatomy.layers[layer].norms_after:
            self.normed_later[first] = after[0], summed
        self.stream = self.stream + (applied(after[0], summed) if after else summed)
        return z.flatten(2)

    def _mlp_reads(self, layer: int, live: Tensor) -> Tensor:
        norm = self.anatomy.layers[layer].mlp_norm
        assert norm is not None
        stream = self.block_input if self.shape.parallel else self.stream
        self._expect(live, applied(norm, stream), f"the MLP of layer {layer}")
        return applied(norm, self._input(Node("mlp", layer), "", stream))

    def _mlp_sends(self, layer: int, live: Tensor) -> Tensor:
        self.swaps[:, :, self.order[Node("mlp", layer)]] = self.source["mlp", layer][self.rows] - live
        self.stream = self.stream + live
        return live

    def _logits_read(self, stream: Tensor) -> Tensor:
        self._expect(stream, self.stream, "the last norm")
        return self._input(LOGITS, "", stream)

    def _expect(self, actual: Tensor, summed: Tensor, reader: str) -> None:
        tolerance = max(1e-4, 8 * torch.finfo(actual.dtype).eps)
        if actual.shape != summed.shape or (actual - summed).abs().max() > tolerance * summed.abs().max():
            raise self._unsupported(reader)

    @staticmethod
    def _unsupported(reader: str) -> ClaimError:
        return ClaimError(
            f"Edges are not defined in this model: what goes into {reader} is not a norm of the sum of what "
            "earlier heads and MLPs wrote, because of the architecture or a hook. Test circuit.nodes()."
        )
