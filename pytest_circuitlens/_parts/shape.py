"""Shape: a model's dimensions, with lists of the nodes and edges that it has."""

from __future__ import annotations

from collections.abc import Iterable

from .dimensions import Dimensions
from .edge import Edge, fan_in, ports
from .kinds import KINDS
from .node import EMBED, LOGITS, Node
from .site import Site


class Shape(Dimensions):
    def nodes(self, kind: str, layers: Iterable[int] | None = None) -> list[Node]:
        """Every head, MLP or neuron, in these layers or in all."""
        units = range(self.units(kind)) if KINDS[kind].units else [-1]
        chosen = range(self.layers) if layers is None else layers
        present = (layer for layer in chosen if Site(KINDS[kind].site, layer) not in self.absent)
        return [Node(kind, layer, unit) for layer in present for unit in units]

    def senders(self) -> list[Node]:
        """Every node that writes to the residual stream, in the order of the forward pass."""
        return sorted([EMBED, *self.nodes("head"), *self.nodes("mlp")], key=lambda node: node.depth)

    def fan_in(self, receiver: Node) -> int:
        """A receiver reads the first this many of `senders()`."""
        return fan_in(receiver, self)

    def inputs(self) -> list[tuple[Node, str]]:
        """Every node that reads the stream, once for each of its ports."""
        receivers = [*self.senders()[1:], LOGITS]
        return [(receiver, port) for receiver in receivers for port in ports(receiver)]

    def edges(self) -> list[Edge]:
        """Every edge, input by input."""
        senders = self.senders()
        return [Edge(s, to, port) for to, port in self.inputs() for s in senders[: self.fan_in(to)]]
