"""Random circuits to compare a circuit with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from .._spec.circuit import Circuit
from .._spec.components import EMBED, LOGITS, Component, Edge, Member, Node, Position, Shape, ports

FRUITLESS_PATHS = 2000  # in a row, after which no new edge is within reach


def random_circuit(
    circuit: Circuit, shape: Shape, rng: np.random.Generator, *, overlap: bool = False
) -> Circuit:
    """Like `circuit` in size, kinds and positions: outside it and in its layers, or with `overlap` anywhere."""
    positions: dict[Component, list[Position | None]] = defaultdict(list)
    for component, position in sorted(circuit._members, key=str):
        positions[component].append(position)
    originals = [component for component in positions if isinstance(component, Node)]
    pairs: Sequence[tuple[Component, Component]]
    if circuit._has_edges:
        edges = _paths(len(circuit), set() if overlap else set(circuit._edges), shape, rng)
        pairs = list(zip(_shuffled(list(positions), rng), edges, strict=False))
    else:
        pairs = [
            pair
            for kind in filter(None, (shape.all_heads(), shape.all_mlps()))
            for pair in _stand_ins(
                [node for node in originals if node.kind == kind[0].kind], kind, rng, overlap
            )
        ]
    return Circuit(
        [Member(new, position) for old, new in pairs for position in positions[old]], mlps=circuit.mlps
    )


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


def _shuffled(items: list[Component], rng: np.random.Generator) -> list[Component]:
    return [items[index] for index in rng.permutation(len(items))]


def _stand_ins(
    originals: list[Node], kind: list[Node], rng: np.random.Generator, overlap: bool
) -> list[tuple[Node, Node]]:
    free = [kind[index] for index in rng.permutation(len(kind)) if overlap or kind[index] not in originals]
    waiting = [originals[index] for index in rng.permutation(len(originals))]
    if overlap:
        return list(zip(waiting, free, strict=False))
    pairs = []
    # Every layer serves its own members before it lends to its neighbours.
    for distance in range(kind[-1].layer + 1):
        for original in list(waiting):
            if found := next((node for node in free if abs(node.layer - original.layer) == distance), None):
                pairs.append((original, found))
                free.remove(found)
                waiting.remove(original)
    return pairs


def _paths(size: int, barred: set[Edge], shape: Shape, rng: np.random.Generator) -> list[Edge]:
    """Walks back from the logits, so that every edge is connected to them wherever the count runs out."""
    senders, edges, fruitless = shape.senders(), dict[Edge, None](), 0
    while len(edges) < size and fruitless < FRUITLESS_PATHS:
        receiver, before = LOGITS, len(edges)
        while receiver != EMBED and len(edges) < size:
            inputs = ports(receiver)
            for _ in range(20):
                sender, port = divmod(int(rng.integers(shape.fan_in(receiver) * len(inputs))), len(inputs))
                if (edge := Edge(senders[sender], receiver, inputs[port])) not in barred:
                    break
            else:
                break
            edges[edge], receiver = None, edge.sender
        fruitless = 0 if len(edges) > before else fruitless + 1
    return list(edges)
