"""Circuit: a set of components, with their roles and positions."""

from __future__ import annotations

import copy
import itertools
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from .._errors import ClaimError, counted, first_few, plain, suggestion
from .._parts.dictionary import Dictionary, Feature
from .._parts.direction import Direction
from .._parts.kinds import KINDS
from .._parts.site import Site
from .components import EMBED, LOGITS, Component, Edge, Member, Name, Node, Shape, is_pair, parse, sites_of

MAX_MEMBERS = 1_000_000
NO_ROLE = ""
_AUTO_CIRCUIT_EDGE = re.compile(r"(Resid Start|A\d+\.\d+|MLP \d+)->(Resid End|A\d+\.\d+(\.[QKV])?|MLP \d+)")


class Circuit:
    """Heads, MLPs, neurons, directions and features in any mix, or edges, each at one position or at all.

    Give a list of names, or a mapping from each role to a list. `mlps=True` puts the MLPs in scope
    although the circuit names none. Iterating gives the names; `len` counts components, and a
    component that is listed at several positions counts once.
    """

    _roles: dict[str, tuple[Member, ...]]
    _mlps: bool

    def __init__(self, components: Any = (), *, mlps: bool = False) -> None:
        # What a graph file says beyond its edges: their order of importance and the model it was made for.
        self._ranked = False
        self._shape: Shape | None = None
        self._chosen_on: frozenset[str] = frozenset()  # the identities of the prompts that it was chosen on
        self._scores: Mapping[Any, float] = {}  # of all that was ranked, by component or by name
        self._notes: tuple[str, ...] = ()  # on how its claim file was decoded, for the report
        if not isinstance(mlps := plain(mlps), bool):
            raise ClaimError(f"A circuit's mlps is true or false, not {mlps!r}.")
        if isinstance(components, Circuit):
            self._ranked, self._shape, mlps = components._ranked, components._shape, mlps or components._mlps
            self._scores = components._scores
            self._notes, self._chosen_on, components = (
                components._notes,
                components._chosen_on,
                components._roles,
            )
        roles = components if isinstance(components, Mapping) else {NO_ROLE: components}
        _check_size(sum(len(names) for names in roles.values() if isinstance(names, list)))
        self._roles = _distinctly_named({role: _read_role(role, names) for role, names in roles.items()})
        self._mlps = mlps or any(isinstance(part, Circuit) and part._mlps for part in roles.values())
        self._chosen_on = self._chosen_on.union(*(getattr(part, "_chosen_on", ()) for part in roles.values()))
        if 0 < len(self._edges) < len(self):
            raise ClaimError(
                "A circuit holds either heads, MLPs and other parts, or edges, and this one has both. "
                "List only edges, or use circuit.nodes() for the components that they join."
            )

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, top_k: int | None = None) -> Circuit:
        """Read from `path` a list, a mapping from roles to lists or from names to scores, or an EAP-IG or MIB graph.

        `top_k` takes the parts with the largest absolute scores. Without it, a graph gives those marked `in_graph`.
        """
        from .circuit_file import read_circuit

        found = read_circuit(path, top_k=top_k)
        try:
            circuit = cls(found.roles, mlps=found.mlps)
        except ClaimError as error:
            raise ClaimError(f"{path}: {error}") from None
        circuit._ranked, circuit._scores = found.ranked, found.scores
        circuit._shape = Shape(**found.shape) if found.shape else None
        if circuit._has_edges and circuit._dangling:
            warnings.warn(f"{path}: {circuit._census()}", stacklevel=2)
        elif circuit._has_edges:
            print(f"{path}: {circuit._census()}")
        return circuit

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(role for role in self._roles if role != NO_ROLE)

    @property
    def mlps(self) -> bool:
        """Whether the MLPs are in scope."""
        return self._mlps or any(c.kind == "mlp" for c in self._components)

    def nodes(self) -> Circuit:
        """The heads and MLPs at the ends of the edges, at every position, with the MLPs in scope."""
        if not self._has_edges:
            return self
        ends = {end for edge in self._edges for end in (edge.sender, edge.receiver)} - {EMBED, LOGITS}
        nodes = Circuit([Member(node) for node in sorted(ends, key=lambda n: (n.depth, n.unit))], mlps=True)
        nodes._chosen_on = self._chosen_on
        return nodes

    def __getitem__(self, role: str) -> Circuit:
        if role not in self.roles:
            hint = suggestion(role, self.roles) if self.roles else "Give Circuit a mapping of roles to names."
            raise ClaimError(f"The circuit has no role {role!r}. {hint}")
        return self._with({role: self._roles[role]})

    def __or__(self, other: Any) -> Circuit:
        added = self._read(other)
        roles = dict(self._roles)
        for role, members in added._roles.items():
            roles[role] = (*roles.get(role, ()), *members)
        union = self._with(roles)
        union._mlps |= added._mlps
        union._chosen_on |= added._chosen_on
        union._shape = self._shape or added._shape
        return union

    def __sub__(self, other: Any) -> Circuit:
        """Without these members. A name with no position removes its component at every position."""
        removed = set(self._read(other)._members)
        for member in removed:
            if member.position and Member(member.component) in self._members:
                raise ClaimError(
                    f"Cannot take {member} out: the circuit has {member.component} at every position. "
                    f"Take out '{member.component}', or list the positions to keep."
                )
            if block := self._block_holding(member.component):
                raise ClaimError(f"Cannot take {member} out of {block}. List that layer's heads one by one.")
        # A mistyped name that removed nothing would silently test the wrong circuit.
        absent = sorted(str(member) for member in removed if member not in self)
        if absent and not isinstance(other, Circuit):
            raise ClaimError(
                f"Cannot take out {first_few(absent)}: the circuit has {first_few(list(self), 30)}."
            )
        gone = {member for member in self._members if _covered(member, removed)}
        return self._with(
            {role: [m for m in members if m not in gone] for role, members in self._roles.items()}
        )

    def __contains__(self, name: object) -> bool:
        return all(
            _covered(member, self._members)
            or (member.position is None and any(_covered(own, {member}) for own in self._members))
            for member in parse(name, self._named)
        )

    def __iter__(self) -> Iterator[str]:
        return map(Name.of, self._members)

    def __len__(self) -> int:
        return len(self._components)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Circuit)
            and self._members.keys() == other._members.keys()
            and self.mlps == other.mlps
        )

    def __hash__(self) -> int:
        return hash(frozenset(self._members))

    def __repr__(self) -> str:
        if self._has_edges:
            return f"<Circuit: {self._census()}>"
        roles = self._listing()
        rest = roles.pop(NO_ROLE, [])
        text = f"Circuit({roles or list(self)!r}{', mlps=True' * self._mlps})"
        return f"{text} | {rest!r}" if roles and rest else text

    @cached_property
    def _members(self) -> dict[Member, None]:
        """In the order given, less those that the same component at every position covers."""
        listed = dict.fromkeys(member for members in self._roles.values() for member in members)
        return {m: None for m in listed if m.position is None or Member(m.component) not in listed}

    @cached_property
    def _components(self) -> tuple[Component, ...]:
        return tuple(dict.fromkeys(member.component for member in self._members))

    @cached_property
    def _named(self) -> dict[str, Direction | Dictionary]:
        """The directions and dictionaries, by the names that reports and claim files use."""
        return {holder.name: holder for holder in filter(None, map(_holder, self._components))}

    @property
    def _fitted_on(self) -> frozenset[str]:
        """The identities of the prompts that it, or a direction in it, was fitted or chosen on."""
        parts = (member.component for members in self._roles.values() for member in members)
        return self._chosen_on.union(*(part.fitted_on for part in parts if isinstance(part, Direction)))

    @property
    def _weight(self) -> int:
        """Its size as a share of a scope counts it, where a subspace has as many parts as dimensions."""
        return sum(
            len(c.basis) * len(sites_of(c)) if isinstance(c, Direction) else 1 for c in self._components
        )

    def _read(self, other: Any) -> Circuit:
        """`other` as a circuit, in which text may name this one's directions and dictionaries."""
        if not self._named or not isinstance(other, str | list | tuple) or is_pair(other):
            return Circuit(other)
        return Circuit(
            [m for name in ([other] if isinstance(other, str) else other) for m in parse(name, self._named)]
        )

    @cached_property
    def _edges(self) -> list[Edge]:
        return [component for component in self._components if isinstance(component, Edge)]

    @property
    def _has_edges(self) -> bool:
        return bool(self._edges)

    @cached_property
    def _dangling(self) -> list[Edge]:
        """The edges that lie on no path from the embedding to the logits."""
        fed, heard = {EMBED}, {LOGITS}
        forward = sorted(self._edges, key=lambda edge: edge.sender.depth)
        fed.update(edge.receiver for edge in forward if edge.sender in fed)
        heard.update(edge.sender for edge in reversed(forward) if edge.receiver in heard)
        return [edge for edge in self._edges if edge.sender not in fed or edge.receiver not in heard]

    def _census(self) -> str:
        found = counted(len(self), "edge")
        if not self._dangling:
            return f"{found}, none dangling"
        return (
            f"{found}, {len(self._dangling):,} dangling (on no path from embed to logits): "
            f"{first_few([str(edge) for edge in self._dangling])}"
        )

    def _listing(self) -> dict[str, list[str]]:
        return {role: [str(member) for member in members] for role, members in self._roles.items()}

    def _block_holding(self, component: Component) -> Node | None:
        block = _block_of(component)
        return block if block and block in self._components else None

    def _with(self, roles: Mapping[str, Iterable[Member]]) -> Circuit:
        """Other members in the same scope, which stays although the last MLP may go."""
        circuit = Circuit(roles, mlps=self._mlps)
        if self.mlps and not circuit.mlps:
            circuit._mlps = True
        circuit._shape, circuit._notes = self._shape, self._notes
        circuit._chosen_on, circuit._scores = self._chosen_on, self._scores
        circuit._ranked = self._ranked and circuit._members.keys() <= self._members.keys()
        return circuit

    def _subset(self, components: Iterable[Component]) -> Circuit:
        """These components, each at the positions that it has here."""
        kept = set(components)
        subset = Circuit([member for member in self._members if member.component in kept], mlps=self.mlps)
        subset._chosen_on = self._chosen_on
        return subset

    def _fitted(self, shape: Shape, model: str) -> Circuit:
        """With whole attention blocks and "all" spelt out, after checking that the model has every component."""
        made_for = self._shape
        if made_for and made_for != Shape(
            shape.layers, shape.heads, made_for.width and shape.width, shape.parallel
        ):
            raise ClaimError(
                f"The circuit's graph was made for a model with {made_for}, and {model} has {shape}. "
                "Run the claim on the model that the graph was found in."
            )
        faults = [fault for component in self._components if (fault := _misfit(component, shape))]
        faults = list(dict.fromkeys(faults))
        if faults:
            raise ClaimError(
                f"The circuit does not fit {model}, which has {shape}, counted from 0: "
                f"{first_few(faults, separator='; ')}. Correct these, or name the model that has them."
            )
        for part in self._named.values():
            _require_no_layer_rows(part, shape)
        if not any(c.kind == "attn" or not sites_of(c) for c in self._components):
            return self
        return self._with({role: list(_spelt_out(members, shape)) for role, members in self._roles.items()})


def _read_role(role: object, names: Any) -> tuple[Member, ...]:
    if not isinstance(role, str):
        raise ClaimError(f"A role's name is text, not {role!r}. For head 6 of layer 9, write '9.6'.")
    if isinstance(names, Circuit):
        return tuple(names._members)
    if hasattr(names, "_neurons"):
        raise ClaimError(
            "A neuron mask is not a circuit. To ablate its neurons, write claim.scores(without=mask)."
        )
    # [9, 6] could be a head or two layers, so only a tuple is read as a pair.
    single = isinstance(names, str | Member | Dictionary) or (isinstance(names, tuple) and is_pair(names))
    listed = [names] if single or not isinstance(names, Iterable) else list(names)
    _check_size(len(listed))
    for name, count in Counter(name for name in listed if isinstance(name, str)).items():
        if count > 1 and _AUTO_CIRCUIT_EDGE.fullmatch(name):
            raise ClaimError(
                f"The edge {name!r} is listed {count} times. auto-circuit gives an edge the same name at every "
                "token, so its positions would be lost and a larger circuit tested. Write each edge as "
                'f"{edge.name}@end-{model.seq_len - 1 - edge.seq_idx}", or list it once to mean every position.'
            )
    members = [member for name in _flattened(listed) for member in parse(name)]
    # A set has no order, and controls are drawn in the circuit's order.
    return tuple(sorted(members, key=str) if isinstance(names, set | frozenset) else dict.fromkeys(members))


def _flattened(names: list[Any]) -> Iterator[Any]:
    """So that a list may hold `sae[1, 2]`, which is a list of features."""
    for name in names:
        is_features = isinstance(name, list) and name and isinstance(name[0], Feature)
        yield from name if is_features else [name]


def _holder(component: Component) -> Direction | Dictionary | None:
    if isinstance(component, Feature):
        return component.dictionary
    return component if isinstance(component, Direction) else None


def _distinctly_named(roles: dict[str, tuple[Member, ...]]) -> dict[str, tuple[Member, ...]]:
    """Two directions or dictionaries of one name would be one in a report, so the later gets a number."""
    named: dict[Any, Any] = {}

    def renamed(member: Member) -> Member:
        if (holder := _holder(member.component)) is None:
            return member
        if holder not in named:
            taken = {other.name for other in named.values()}
            names = (
                f"{holder.name}_{number}" if number > 1 else holder.name for number in itertools.count(1)
            )
            named[holder] = holder if holder.name not in taken else copy.copy(holder)
            vars(named[holder])["name"] = next(name for name in names if name not in taken)
        if isinstance(member.component, Feature):
            return Member(Feature(named[holder], member.component.index), member.position)
        return member if named[holder].name == holder.name else Member(named[holder], member.position)

    return {role: tuple(map(renamed, members)) for role, members in roles.items()}


def _check_size(count: int) -> None:
    if count > MAX_MEMBERS:
        raise ClaimError(f"A circuit may list {MAX_MEMBERS:,} components, and this one has {count:,}.")


def _block_of(component: Component) -> Node | None:
    return Node("attn", component.layer) if isinstance(component, Node) and component.kind == "head" else None


def _covered(member: Member, members: Mapping[Member, None] | set[Member]) -> bool:
    holders = filter(None, (member.component, _block_of(member.component)))
    return any(
        Member(holder, position) in members for holder in holders for position in (member.position, None)
    )


def _spelt_out(members: Iterable[Member], shape: Shape) -> Iterator[Member]:
    for member in members:
        component = member.component
        if isinstance(component, Node) and component.kind == "attn":
            yield from (Member(Node("head", component.layer, h), member.position) for h in range(shape.heads))
        elif isinstance(component, Direction) and component.sites == "all":
            everywhere = [Site("resid", layer) for layer in range(shape.layers + 1)]
            yield Member(Direction(component, everywhere), member.position)
        else:
            yield member


def _misfit(component: Component, shape: Shape) -> str | None:
    if isinstance(component, Direction | Feature):
        return _misplaced(component, shape)
    ends = (component.sender, component.receiver) if isinstance(component, Edge) else (component,)
    if shape.is_hybrid and len(ends) > 1:
        return "edges are not defined, since some layers lack heads or an MLP"
    for node in ends:
        if node.site in shape.absent:
            return f"there is no {node}, since {shape.lacks(node.site)}"
        if node.kind == "neuron" and node.layer < shape.layers and node.unit >= shape.neurons:
            return f"there is no {node}, since an MLP has {counted(shape.neurons, 'neuron')}"
        if node.layer >= shape.layers or (node.kind in KINDS and node.unit >= shape.units(node.kind)):
            return f"there is no {node}" + (f" for {component}" if len(ends) > 1 else "")
    if shape.parallel and len(ends) > 1 and ends[0].layer == ends[1].layer >= 0:
        return (
            f"{component} does not exist, because an MLP here runs beside its layer's heads, not after them"
        )
    return None


def _misplaced(part: Direction | Feature, shape: Shape) -> str | None:
    holder = part.dictionary if isinstance(part, Feature) else part
    called = f"the {'dictionary' if isinstance(part, Feature) else 'direction'} {holder.name}"
    if origin := getattr(holder, "model_name", None):
        called += f", which was trained on {origin},"
    for site in sites_of(part) or [Site("resid", 0)]:
        if cause := shape.lacks(site):
            return f"{called} is at {site}, and there is no such site, since {cause}"
        if holder.width not in (None, shape.width_of(site)):
            return f"{called} has width {holder.width}, and {site} has width {shape.width_of(site)}"
    return None


def _require_no_layer_rows(part: Direction | Dictionary, shape: Shape) -> None:
    """Published vectors have a row for each layer, and the sum of them all at every layer is what nobody means."""
    if not isinstance(part, Direction) or 0 < len(sites_of(part)) < shape.layers:
        return
    if part._has_a_row_a_layer(shape.layers):
        raise ClaimError(
            f"The direction {part.name} has {len(part.vector)} rows and the model {shape.layers} layers, so it looks "
            "like one vector a layer. Read it with Direction.load_layers, or take one with row=. If it is a subspace, "
            "list a Direction for each site."
        )
