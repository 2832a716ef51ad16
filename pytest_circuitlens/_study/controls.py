"""Random circuits to compare a circuit with. Each kind of part names its sampler in the table of kinds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .._deferred import np
from .._parts.dictionary import Dictionary, Feature
from .._parts.direction import Direction
from .._parts.kinds import KINDS
from .._parts.position import Position
from .._spec.circuit import Circuit
from .._spec.components import EMBED, LOGITS, Component, Edge, Member, Shape, ports
from .._spec.scope import Scope

DEFAULT_CONTROLS = 10
FRUITLESS_PATHS = 2000  # in a row, after which no new edge is within reach
NEGLIGIBLE = 1e-3  # of a drawn direction's length, left once the circuit's span is taken out

Pairs = list[tuple[Component, Component]]  # each of a circuit's components with its stand-in


class Statistics(Protocol):
    """What the samplers need to know of the model's activations on the task."""

    def active(self, dictionary: Dictionary) -> np.ndarray: ...

    def spread(self, direction: Direction) -> np.ndarray: ...


@dataclass(frozen=True)
class Draw:
    scope: Scope
    rng: np.random.Generator
    overlap: bool
    statistics: Any

    def shuffled(self, items: Sequence[Any]) -> list[Any]:
        return [items[index] for index in self.rng.permutation(len(items))]


def random_circuit(
    circuit: Circuit,
    scope: Scope,
    rng: np.random.Generator,
    *,
    overlap: bool = False,
    statistics: Statistics | None = None,
) -> Circuit:
    """Like `circuit` in size, kinds and positions: outside it and in its layers, or with `overlap` anywhere.

    Features and directions need `statistics`.
    """
    positions: dict[Component, list[Position | None]] = defaultdict(list)
    for component, position in sorted(circuit._members, key=str):
        positions[component].append(position)
    draw, pairs = Draw(scope, rng, overlap, statistics), Pairs()
    for name in scope.kinds:
        pairs += SAMPLERS[KINDS[name].controls](name, [part for part in positions if part.kind == name], draw)
    members = [Member(new, position) for old, new in pairs for position in positions[old]]
    return Circuit(members, mlps=circuit.mlps)


def random_edges(
    shape: Shape, outside: Circuit, rng: np.random.Generator, *, attached: bool = False
) -> Iterator[Edge]:
    """The edges outside a circuit, in a random order. `attached` ones lead into its senders or the logits."""
    taken, senders = set(outside._edges), shape.senders()
    heard = {edge.sender for edge in taken} | {LOGITS}
    inputs = [(receiver, port) for receiver, port in shape.inputs() if receiver in heard or not attached]
    starts = np.cumsum([0, *(shape.fan_in(receiver) for receiver, _ in inputs)])
    for index in rng.permutation(starts[-1]):
        slot = int(starts.searchsorted(index, "right")) - 1
        if (edge := Edge(senders[index - starts[slot]], *inputs[slot])) not in taken:
            yield edge


def _same_layers(kind: str, originals: list[Any], draw: Draw) -> Pairs:
    barred = set() if draw.overlap else set(originals)
    free = [node for node in draw.shuffled(draw.scope.nodes(kind)) if node not in barred]
    waiting = draw.shuffled(originals)
    if draw.overlap:
        return list(zip(waiting, free, strict=False))
    by_layer, pairs = defaultdict(list), Pairs()
    for order, node in reversed(list(enumerate(free))):
        by_layer[node.layer].append((order, node))
    # Every layer serves its own members before it lends to its neighbours.
    for distance in range(draw.scope.shape.layers):
        left, waiting = waiting, []
        for original in left:
            if near := [
                by_layer[original.layer + step]
                for step in (-distance, distance)
                if by_layer[original.layer + step]
            ]:
                pairs.append((original, min(near, key=lambda nodes: nodes[-1]).pop()[1]))
            else:
                waiting.append(original)
    return pairs


def _paths(kind: str, originals: list[Any], draw: Draw) -> Pairs:
    """Walks back from the logits, so that every edge is connected to them wherever the count runs out."""
    size, barred, shape = len(originals), set() if draw.overlap else set(originals), draw.scope.shape
    senders, edges, fruitless = shape.senders(), dict[Edge, None](), 0
    while len(edges) < size and fruitless < FRUITLESS_PATHS:
        receiver, before = LOGITS, len(edges)
        while receiver != EMBED and len(edges) < size:
            inputs = ports(receiver)
            for _ in range(20):
                sender, port = divmod(
                    int(draw.rng.integers(shape.fan_in(receiver) * len(inputs))), len(inputs)
                )
                if (edge := Edge(senders[sender], receiver, inputs[port])) not in barred:
                    break
            else:
                break
            edges[edge], receiver = None, edge.sender
        fruitless = 0 if len(edges) > before else fruitless + 1
    return list(zip(draw.shuffled(originals), edges, strict=False))


def _active(kind: str, originals: list[Any], draw: Draw) -> Pairs:
    """Features that fire on the task, since dead ones would flatter any circuit. The error has no like but itself."""
    pairs: Pairs = [(feature, feature) for feature in originals if feature.index is None]
    for dictionary in dict.fromkeys(feature.dictionary for feature in originals):
        own = [
            feature for feature in originals if feature.dictionary == dictionary and feature.index is not None
        ]
        barred = set() if draw.overlap else {feature.index for feature in own}
        # Every feature draws a place, so a checkpoint in which one has gone quiet keeps nearly the same controls.
        active, places = np.asarray(draw.statistics.active(dictionary), int), draw.rng.random(dictionary.size)
        free = (int(n) for n in active[places[active].argsort()] if n not in barred)
        pairs += zip(draw.shuffled(own), (Feature(dictionary, index) for index in free), strict=False)
    return pairs


def _like_activations(kind: str, originals: list[Any], draw: Draw) -> Pairs:
    """Directions with the covariance of the activations, since isotropic ones are too easy to beat."""
    pairs = Pairs()
    for direction in originals:
        rank = len(direction.basis)
        drawn = draw.rng.standard_normal((rank, direction.width)) @ draw.statistics.spread(direction)
        lengths = np.linalg.norm(drawn, axis=1)
        if not draw.overlap:
            beside = [other.basis for other in originals if set(other.sites) & set(direction.sites)]
            span = Direction.span_of(np.concatenate(beside))
            drawn -= drawn @ span.T @ span
        left = np.linalg.norm(drawn, axis=1)
        if (left > NEGLIGIBLE * lengths).all():
            norms = np.linalg.norm(np.atleast_2d(direction.vector), axis=1)
            vector = drawn * (norms[norms > 0][:rank] / left)[:, None]
            name = f"random_{direction.name}"
            pairs.append(
                (direction, Direction(vector if rank > 1 else vector[0], direction.sites, name=name))
            )
    return pairs


SAMPLERS = {"same layers": _same_layers, "paths": _paths, "active": _active, "covariance": _like_activations}
