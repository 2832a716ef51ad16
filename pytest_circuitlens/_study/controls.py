"""Random circuits to compare a circuit with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from .._deferred import np
from .._spec.circuit import Circuit
from .._spec.components import EMBED, LOGITS, Component, Edge, Member, Position, Shape, ports
from .._spec.kinds import KINDS
from .._spec.scope import Scope

DEFAULT_CONTROLS = 10
FRUITLESS_PATHS = 2000  # in a row, after which no new edge is within reach


Pairs = list[tuple[Component, Component]]  # each of a circuit's components with its stand-in


def random_circuit(
    circuit: Circuit, scope: Scope, rng: np.random.Generator, *, overlap: bool = False
) -> Circuit:
    """Like `circuit` in size, kinds and positions: outside it and in its layers, or with `overlap` anywhere."""
    positions: dict[Component, list[Position | None]] = defaultdict(list)
    for component, position in sorted(circuit._members, key=str):
        positions[component].append(position)
    pairs: Pairs = []
    for name, kind in KINDS.items():
        if name in scope.kinds:
            pairs += SAMPLERS[kind.controls](
                name, [c for c in positions if c.kind == name], scope, rng, overlap
            )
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


def _shuffled(items: Sequence[Any], rng: np.random.Generator) -> list[Any]:
    return [items[index] for index in rng.permutation(len(items))]


def _same_layers(
    kind: str, originals: list[Any], scope: Scope, rng: np.random.Generator, overlap: bool
) -> Pairs:
    barred = set() if overlap else set(originals)
    free = [node for node in _shuffled(scope.nodes(kind), rng) if node not in barred]
    waiting = _shuffled(originals, rng)
    if overlap:
        return list(zip(waiting, free, strict=False))
    pairs: Pairs = []
    # Every layer serves its own members before it lends to its neighbours.
    for distance in range(scope.shape.layers):
        for original in list(waiting):
            if found := next((node for node in free if abs(node.layer - original.layer) == distance), None):
                pairs.append((original, found))
                free.remove(found)
                waiting.remove(original)
    return pairs


def _paths(kind: str, originals: list[Any], scope: Scope, rng: np.random.Generator, overlap: bool) -> Pairs:
    """Walks back from the logits, so that every edge is connected to them wherever the count runs out."""
    size, barred, shape = len(originals), set() if overlap else set(originals), scope.shape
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
    return list(zip(_shuffled(originals, rng), edges, strict=False))


SAMPLERS = {"same layers": _same_layers, "paths": _paths}
