"""Heads, MLPs, edges and positions, and the names by which people write them."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._errors import ClaimError, brief, counted, plain
from .._parts.dictionary import Dictionary, Feature
from .._parts.direction import Direction
from .._parts.kinds import KINDS
from .._parts.position import Position, parse_position
from .._parts.site import Site


class Node(NamedTuple):
    """A unit of a site, or an end of the network. `attn` stands for every head of a layer until a model is known."""

    kind: str  # a key of KINDS, or embed, logits or attn
    layer: int = -1
    unit: int = -1

    def __str__(self) -> str:
        if self.kind in KINDS:
            return KINDS[self.kind].name.format(layer=self.layer, unit=self.unit)
        return f"attn{self.layer}" if self.kind == "attn" else self.kind

    @property
    def site(self) -> Site:
        if self.kind in KINDS:
            return Site(KINDS[self.kind].site, self.layer)
        return Site("resid", 0) if self == EMBED else Site("z", self.layer)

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

    @property
    def kind(self) -> str:
        return "edge"

    @property
    def site(self) -> Site:
        return self.receiver.site

    def __str__(self) -> str:
        return f"{self.sender}->{self.receiver}" + (f":{self.port}" if self.port else "")


Component = Node | Edge | Direction | Feature  # the last two without a position, which a Member adds


def sites_of(component: Component) -> tuple[Site, ...]:
    """Where a part is edited; for an edge, its receiver's site. "all" has none until a model is known."""
    if isinstance(component, Direction):
        return () if component.sites == "all" else component.sites
    return (component.dictionary.site if isinstance(component, Feature) else component.site,)


class Member(NamedTuple):
    """A component at one position, or with None at every position."""

    component: Component
    position: Position | None = None

    def __str__(self) -> str:
        return f"{self.component}@{self.position}" if self.position else str(self.component)


class Name(str):
    """A member's name that leads back to it, which the text alone cannot for a direction or a feature."""

    member: Member

    @classmethod
    def of(cls, member: Member) -> str:
        if isinstance(member.component, Node | Edge):
            return str(member)
        name = cls(member)
        name.member = member
        return name


@dataclass(frozen=True)
class Shape:
    """What a component's name needs to know of a model. In parallel blocks the MLP does not read the heads."""

    layers: int
    heads: int
    width: int | None = None
    parallel: bool = False
    absent: tuple[Site, ...] = ()  # those that a hybrid's layers lack
    # A graph file or a mask does not give these.
    neurons: int = field(default=0, compare=False)
    d_head: int = field(default=0, compare=False)

    def __str__(self) -> str:
        width = f", width {self.width}" if self.width else ""
        size = f"{counted(self.layers, 'layer')} of {counted(self.heads, 'head')}"
        return size + width + ", parallel blocks" * self.parallel

    @property
    def is_hybrid(self) -> bool:
        return any(site.kind in ("z", "mlp") for site in self.absent)

    def width_of(self, site: Site) -> int:
        return {"z": self.heads * self.d_head, "neurons": self.neurons}.get(site.kind, self.width or 0)

    def lacks(self, site: Site) -> str | None:
        """Why the model has no such site, if it has none."""
        if site.layer >= self.layers + (site.kind == "resid"):
            return f"the last is {site.kind}{self.layers - (site.kind != 'resid')}"
        what = {"z": "attention", "attn": "attention", "mlp": "MLP", "neurons": "single MLP with neurons"}
        return (
            f"layer {site.layer} has no {what[site.kind]}, or none under a name that is known"
            if site in self.absent
            else None
        )

    def require(self, site: Site, model: str) -> None:
        if cause := self.lacks(site):
            raise ClaimError(f"There is no site {site} in {model}, since {cause}. Name another.")

    def units(self, kind: str) -> int:
        """How many parts of this kind a layer has."""
        return getattr(self, KINDS[kind].units, 1)

    def nodes(self, kind: str, layers: Iterable[int] | None = None) -> list[Node]:
        """Every part of this kind, in these layers or in all."""
        units = range(self.units(kind)) if KINDS[kind].units else [-1]
        chosen = range(self.layers) if layers is None else layers
        return [
            Node(kind, n, unit)
            for n in chosen
            if Site(KINDS[kind].site, n) not in self.absent
            for unit in units
        ]

    def senders(self) -> list[Node]:
        """Every sender, in the order of the forward pass."""
        return sorted([EMBED, *self.nodes("head"), *self.nodes("mlp")], key=lambda node: node.depth)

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


_PATTERNS = {name: kind.pattern for name, kind in KINDS.items() if kind.pattern} | {"attn": "attn ?#"}
_NODES = {name: re.compile(pattern.replace("#", "([0-9]{1,6})")) for name, pattern in _PATTERNS.items()}
_ENDS = {"embed": EMBED, "input": EMBED, "resid start": EMBED, "logits": LOGITS, "resid end": LOGITS}
_PORT = re.compile(r"(.*?) ?(?:[:.]([qkv])|<([qkv])>)")
_EXAMPLES = (
    "Write a head as '9.6', an MLP as 'm10', a neuron as 'm8.90', a position as '9.6@end' and an edge as "
    "'5.5->8.6:v'."
)


def is_pair(name: object) -> bool:
    """Whether this is a name of the form (layer, head) or (layer, None)."""
    name = plain(name)
    return (
        isinstance(name, tuple | list)
        and len(name) == 2
        and _is_index(name[0])
        and (name[1] is None or _is_index(name[1]))
    )


def parse(name: object, known: Mapping[str, Direction | Dictionary] | None = None) -> list[Member]:
    """The members that a name stands for: one, or three for an edge into a head that names no input.

    `known` are the directions and dictionaries that text may name, as in "mood@word", "sae.21" and "sae.error".
    """
    name = plain(name)
    if isinstance(name, Member | Name):
        return [name if isinstance(name, Member) else name.member]
    if isinstance(name, Direction | Feature):
        return [Member(name.at(None), name.position)]
    if isinstance(name, Dictionary):
        raise ClaimError(
            f"A dictionary is not a part. Name its features, as in {name.name}[21], or its .error."
        )
    if isinstance(name, tuple | list) and is_pair(name):
        layer, head = name
        return [Member(Node("mlp", int(layer)) if head is None else Node("head", int(layer), int(head)))]
    if isinstance(name, numbers.Number):
        raise ClaimError(
            f"The component {name!r} is a number, and as numbers 9.10 and 9.1 are the same. "
            "Put each name in quotes, like '9.10'. For a vector, give Direction(vector, site)."
        )
    if not isinstance(name, str):
        raise ClaimError(f"{brief(name)} is not a component's name. {_EXAMPLES}")
    text, at, place = " ".join(name.split()).partition("@")
    position = parse_position(place.strip(), name) if at else None
    holder, _, index = text.strip().rpartition(".")
    if isinstance(direction := (known or {}).get(text.strip()), Direction):
        return parse(direction.at(position or direction.position))
    if isinstance(dictionary := (known or {}).get(holder), Dictionary):
        number: Any = int(index) if index.isdecimal() else index
        return parse((dictionary.error if index == "error" else dictionary[number]).at(position))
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
    for kind, pattern in _NODES.items():
        if match := pattern.fullmatch(text):
            return Node(kind, *(int(number) for number in match.groups() if number))
    raise ClaimError(f"{brief(name)} is not a component's name. {_EXAMPLES}")


def _edges(text: str, name: str) -> list[Component]:
    source, _, target = text.partition("->")
    with_port = _PORT.fullmatch(target.strip())
    sender, receiver = _node(source, name), _node(with_port[1] if with_port else target, name)
    if "attn" in (sender.kind, receiver.kind):
        raise ClaimError(f"The edge {name!r} names a whole attention block. Name one head at each end.")
    if odd := [end for end in (sender, receiver) if end.kind not in ("embed", "head", "mlp", "logits")]:
        raise ClaimError(
            f"The edge {name!r} has the {odd[0].kind} {odd[0]} at one end. Edges join the embedding, heads, whole "
            f"MLPs and the logits, so write m{odd[0].layer}, or list {odd[0]} by itself."
        )
    if sender.depth >= receiver.depth:
        raise ClaimError(
            f"The edge {name!r} runs backwards: {receiver} does not come after {sender}, so it cannot "
            "read it. Write the earlier component first."
        )
    if with_port and receiver.kind != "head":
        raise ClaimError(f"The edge {name!r} names an input, but only a head has q, k and v. Leave it out.")
    chosen = [with_port[2] or with_port[3]] if with_port else ports(receiver)
    return [Edge(sender, receiver, port) for port in chosen]
