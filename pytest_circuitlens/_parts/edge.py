"""Edge: the output of one node, as one later node reads it from the residual stream."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from .dimensions import Dimensions
from .node import EMBED, LOGITS, Node
from .part import Holder, Member, Region
from .position import Position
from .site import Site


class Edge(NamedTuple):
    sender: Node
    receiver: Node
    port: str = ""  # which input of a head reads it: q, k or v

    def __str__(self) -> str:
        return f"{self.sender}->{self.receiver}" + (f":{self.port}" if self.port else "")

    @property
    def kind(self) -> str:
        return "edge"

    @property
    def sites(self) -> tuple[Site, ...]:
        return self.receiver.sites

    @property
    def output(self) -> Node:
        return self.sender

    @property
    def digest(self) -> str:
        return str(self)

    @property
    def size(self) -> int:
        return 1

    @property
    def holder(self) -> None:
        return None

    @property
    def has_vector(self) -> bool:
        return False

    def held_by(self, holder: Holder) -> Edge:
        return self

    def misfit(self, model: Dimensions) -> str | None:
        if model.is_hybrid:
            return "edges are not defined, since some layers lack heads or an MLP"
        if fault := self.sender.misfit(model) or self.receiver.misfit(model):
            return f"{fault} for {self}"
        if model.parallel and self.sender.layer == self.receiver.layer >= 0:
            return f"{self} does not exist, because an MLP here runs beside its layer's heads, not after them"
        return None

    def expanded(self, model: Dimensions) -> Sequence[Edge]:
        return [self]

    def regions(self, model: Dimensions) -> list[Region]:
        return [Region("edge", None, edge_count(model))]


def edges_among(members: Iterable[Member]) -> list[tuple[Edge, Position | None]]:
    return [(part, position) for part, position in members if isinstance(part, Edge)]


def ports(receiver: Node) -> tuple[str, ...]:
    """The inputs through which a node reads the stream."""
    return ("q", "k", "v") if receiver.kind in ("head", "attn") else ("",)


def fan_in(receiver: Node, model: Dimensions) -> int:
    """How many senders come before this receiver: the embedding, and all earlier heads and MLPs."""
    layer = model.layers if receiver == LOGITS else receiver.layer
    reads_own_heads = receiver.kind == "mlp" and not model.parallel
    return 1 + layer * (model.heads + 1) + model.heads * reads_own_heads


@lru_cache(maxsize=16)
def edge_count(model: Dimensions) -> int:
    into_heads = sum(fan_in(Node("head", layer), model) for layer in range(model.layers))
    into_mlps = sum(fan_in(Node("mlp", layer), model) for layer in range(model.layers))
    return 3 * model.heads * into_heads + into_mlps + fan_in(LOGITS, model)


def dangling(edges: Sequence[Edge]) -> list[Edge]:
    """The edges that lie on no path from the embedding to the logits."""
    reached, leads_to_logits = {EMBED}, {LOGITS}
    forward = sorted(edges, key=lambda edge: edge.sender.depth)
    reached.update(edge.receiver for edge in forward if edge.sender in reached)
    leads_to_logits.update(edge.sender for edge in reversed(forward) if edge.receiver in leads_to_logits)
    return [edge for edge in edges if edge.sender not in reached or edge.receiver not in leads_to_logits]
