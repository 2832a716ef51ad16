"""Heads, MLPs, edges and positions, and the names by which people write them."""

from __future__ import annotations

import numbers
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .._errors import ClaimError, brief, counted


class Node(NamedTuple):
    """A place in the network. `attn` stands for every head of a layer until a model is known."""

    kind: Literal["embed", "head", "attn", "mlp", "logits"]
    layer: int = -1
    head: int = -1

    def __str__(self) -> str:
        names = {"head": f"{self.layer}.{self.head}", "mlp": f"m{self.layer}", "attn": f"attn{self.layer}"}
        return names.get(self.kind, self.kind)

    @property
    def depth(self) -> float:
        """Where the node comes in a forward pass, with attention before its layer's MLP."""
        return {"embed": -1, "logits": float("inf"), "mlp": self.layer + 0.5}.get(self.kind, self.layer)


EMBED = Node("embed")
LOGITS = Node("logits")


class Edge(NamedTuple):
    """A sender's output as one receiver reads it. `port` is q, k or v for a head and empty otherwise."""

    sender: Node
    receiver: Node
    port: str = ""

    def __str__(self) -> str:
        return f"{self.sender}->{self.receiver}" + (f":{self.port}" if self.port else "")


Component = Node | Edge


class Position(NamedTuple):
    """A token: `offset` after a named one, or with no name, counted from the first after the start token."""

    name: str
    offset: int = 0

    def __str__(self) -> str:
        if not self.name:
            return str(self.offset)
        return f"{self.name}{self.offset:+d}" if self.offset else self.name


class Member(NamedTuple):
    """A component at one position, or with None at every position."""

    component: Component
    position: Position | None = None

    def __str__(self) -> str:
        return f"{self.component}@{self.position}" if self.position else str(self.component)


@dataclass(frozen=True)
class Shape:
    """What a component's name needs to know of a model. In parallel blocks the MLP does not read the heads."""

    layers: int
    heads: int
    width: int | None = None
    parallel: bool = False
    absent: tuple[Node, ...] = ()  # the attention blocks and MLPs that a hybrid's layers lack

    def __str__(self) -> str:
        width = f", width {self.width}" if self.width else ""
        size = f"{counted(self.layers, 'layer')} of {counted(self.heads, 'head')}"
        return size + width + ", parallel blocks" * self.parallel

    def all_heads(self) -> list[Node]:
        layers = (layer for layer in range(self.layers) if Node("attn", layer) not in self.absent)
        return [Node("head", layer, head) for layer in layers for head in range(self.heads)]

    def all_mlps(self) -> list[Node]:
        return [mlp for layer in range(self.layers) if (mlp := Node("mlp", layer)) not in self.absent]

    def senders(self) -> list[Node]:
        """Every sender, in the order of the forward pass."""
        return sorted([EMBED, *self.all_heads(), *self.all_mlps()], key=lambda node: node.depth)

    def fan_in(self, receiver: Node) -> int:
        """A receiver reads the first this many of `senders()`."""
        layer = self.layers if receiver == LOGITS else receiver.layer
        reads_own_heads = receiver.kind == "mlp" and not self.parallel
        return 1 + layer * (self.heads + 1) + self.heads * reads_own_heads

    def inputs(self) -> list[tuple[Node, str]]:
        """Every receiver with each of its ports."""
        receivers = [*self.senders()[1:], LOGITS]
        return [(receiver, port) for receiver in receivers for port in ports(receiver)]

    def edge_count(self) -> int:
        return sum(self.fan_in(receiver) for receiver, _ in self.inputs())


def ports(receiver: Node) -> tuple[str, ...]:
    return ("q", "k", "v") if receiver.kind in ("head", "attn") else ("",)


_INDEX = r"([0-9]{1,5})"
_HEAD = re.compile(rf"(?:a?{_INDEX}\.h?{_INDEX}|l{_INDEX} ?h{_INDEX}|\( ?{_INDEX}, ?{_INDEX} ?\))")
_BLOCK = re.compile(rf"(m|mlp|attn) ?{_INDEX}")
_ENDS = {"embed": EMBED, "input": EMBED, "resid start": EMBED, "logits": LOGITS, "resid end": LOGITS}
_PORT = re.compile(r"(.*?) ?(?:[:.]([qkv])|<([qkv])>)")
_POSITION = re.compile(r"([^\W\d]\w*)(?: ?([+-]) ?([0-9]{1,6}))?|([0-9]{1,6})")
_EXAMPLES = "Write a head as '9.6', an MLP as 'm10', a position as '9.6@end' and an edge as '5.5->8.6:v'."


def is_pair(name: object) -> bool:
    """Whether this is a name of the form (layer, head) or (layer, None)."""
    return (
        isinstance(name, tuple | list)
        and len(name) == 2
        and _is_index(name[0])
        and (name[1] is None or _is_index(name[1]))
    )


def parse(name: object) -> list[Member]:
    """The members that a name stands for: one, or three for an edge into a head that names no input."""
    if isinstance(name, Member):
        return [name]
    if isinstance(name, tuple | list) and is_pair(name):
        layer, head = name
        return [Member(Node("mlp", int(layer)) if head is None else Node("head", int(layer), int(head)))]
    if isinstance(name, numbers.Number):
        raise ClaimError(
            f"The component {name!r} is a number, and as numbers 9.10 and 9.1 are the same. "
            "Put each name in quotes, like '9.10'."
        )
    if not isinstance(name, str):
        raise ClaimError(f"{brief(name)} is not a component's name. {_EXAMPLES}")
    text, at, place = " ".join(name.split()).partition("@")
    position = _position(place.strip(), name) if at else None
    components = _edges(text.lower(), name) if "->" in text else [_node(text.lower(), name)]
    if components[0] in (EMBED, LOGITS):
        raise ClaimError(f"{name!r} can only be one end of an edge, as in 'embed->m0' or '9.9->logits'.")
    return [Member(component, position) for component in components]


def _is_index(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def _node(text: str, name: str) -> Node:
    text = text.strip()
    if text in _ENDS:
        return _ENDS[text]
    if head := _HEAD.fullmatch(text):
        return Node("head", *(int(number) for number in head.groups() if number))
    if block := _BLOCK.fullmatch(text):
        return Node("attn" if block[1] == "attn" else "mlp", int(block[2]))
    raise ClaimError(f"{brief(name)} is not a component's name. {_EXAMPLES}")


def _edges(text: str, name: str) -> list[Component]:
    source, _, target = text.partition("->")
    with_port = _PORT.fullmatch(target.strip())
    sender, receiver = _node(source, name), _node(with_port[1] if with_port else target, name)
    if "attn" in (sender.kind, receiver.kind):
        raise ClaimError(f"The edge {name!r} names a whole attention block. Name one head at each end.")
    if sender.depth >= receiver.depth:
        raise ClaimError(
            f"The edge {name!r} runs backwards: {receiver} does not come after {sender}, so it cannot "
            "read it. Write the earlier component first."
        )
    if with_port and receiver.kind != "head":
        raise ClaimError(f"The edge {name!r} names an input, but only a head has q, k and v. Leave it out.")
    chosen = [with_port[2] or with_port[3]] if with_port else ports(receiver)
    return [Edge(sender, receiver, port) for port in chosen]


def _position(text: str, name: str) -> Position:
    match = _POSITION.fullmatch(text)
    if not match:
        raise ClaimError(
            f"{brief(name)} has no position after its '@'. Write a name (@end, @S2), a name and an "
            "offset in tokens (@S1+1), or an index from 0 (@4)."
        )
    label, sign, offset, index = match.groups()
    return Position(label, int(sign + offset) if offset else 0) if label else Position("", int(index))
