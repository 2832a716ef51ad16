"""The plots of a circuit in its network: the damage map, and the graph of an edge circuit."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection, PolyCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from ..._errors import counted
from ..._parts.kinds import KINDS
from ..._record.record import Description, Entry
from ..._spec.components import Edge, Node, parse
from .chart import BLUE, FILL, GREEN, GREY, HEIGHT, INK, ORANGE, PALE, WIDTH, Chart, chart, claim_of, legend
from .mechanisms import direction_damage
from .metrics import MAX_BARS, bars

MAX_EDGES = 60  # in the graph; more cannot be followed by eye
MAX_IN_ROW = 9
MAX_NUMBERED = 17  # columns or rows of a grid whose squares have room for a number
_ON_GRID = [name for name, kind in KINDS.items() if kind.chart == "grid"]
_PORTS = {"q": (ORANGE, (0, (4, 1.5))), "k": (GREEN, (0, (1, 1.3))), "v": (BLUE, "-"), "": (GREY, "-")}


def _circuit(entry: Entry) -> list[Any]:
    """Its heads and MLPs, or its edges, in the order given and whatever their positions."""
    claim = claim_of(entry)
    names = (name for name in claim.components if claim.kind_of(name) in (*_ON_GRID, "attn", "edge"))
    return list(dict.fromkeys(member.component for name in names for member in parse(name)))


def _damage(entry: Entry, kinds: Sequence[str]) -> dict[str, float]:
    claim, given = claim_of(entry), entry.details.get("damage") or {}
    return {
        name: float(value)
        for name, value in given.items()
        if value is not None and claim.kind_of(name) in kinds
    }


def _squares(centres: Iterable[tuple[float, float]], half: float, **look: Any) -> PolyCollection:
    corners = half * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    return PolyCollection([corners + centre for centre in centres], **look)


@chart("damage", "Damage by layer and head", ("damage",))
def _damage_map(axes: Axes, entry: Entry) -> None:
    """The share of the score that is lost when one component is ablated at every position. A negative value
    marks a component that works against the answer.
    """
    damage: dict[Any, float] = {parse(name)[0].component: v for name, v in _damage(entry, _ON_GRID).items()}
    circuit, shape = _circuit(entry), claim_of(entry).shape
    layers, heads = shape["layers"], shape["heads"]
    nodes, gap = (*damage, *circuit), max(0.5, heads / 16)
    # A kind with one part a layer, such as an MLP, gets a column to the right of the heads.
    whole = dict.fromkeys(node.kind for node in nodes if not KINDS[node.kind].units)
    columns = {kind: heads + gap + place for place, kind in enumerate(whole)}
    square = {node: (columns.get(node.kind, node.unit), node.layer) for node in nodes}
    # One MLP can do many times the damage of any head, and would bleach them all.
    of_heads = [abs(value) for node, value in damage.items() if node.kind not in columns]
    largest = max(map(abs, damage.values()), default=0)
    limit = max(of_heads, default=0) or largest or 1
    colours = LinearSegmentedColormap.from_list("damage", [ORANGE, "#f6f6f4", BLUE], 101)
    squares = _squares([square[n] for n in damage], 0.47, cmap=colours, norm=Normalize(-limit, limit))
    squares.set(array=list(damage.values()), linewidth=0)
    axes.add_collection(squares)
    roomy = max(layers, heads) <= MAX_NUMBERED
    outline = 1.3 if roomy else 0.7
    axes.add_collection(_squares([square[n] for n in circuit], 0.46, fc="none", ec=INK, lw=outline))
    handles: list[Any] = [Patch(fc="none", ec=INK, lw=outline, label="in the circuit")]
    marked = {node: value for node, value in damage.items() if abs(value) >= max(limit / 10, 0.005)}
    if roomy:
        for node, value in marked.items():
            text = f"{value:.2f}".replace("0.", ".") if abs(value) < 0.995 else f"{value:.1f}"
            colour = "white" if abs(value) > 0.7 * limit else INK
            size = 6.5 if heads > 8 else 8.5
            axes.text(
                *square[node], text.replace("-", "−"), ha="center", va="center", size=size, color=colour
            )
    elif negative := [square[node] for node, value in marked.items() if value < 0]:
        handles += axes.plot(*np.transpose(negative), "_", color=INK, markersize=3, mew=0.8, label="negative")
    if len(of_heads) < layers * heads:
        handles.append(Patch(fc=PALE, label="not measured"))
        axes.set_facecolor(PALE)
    ticks = list(range(0, heads, math.ceil(heads / 12)))
    axes.set_xticks([*ticks, *columns.values()], [*map(str, ticks), *(KINDS[kind].noun for kind in columns)])
    axes.set_yticks(range(0, layers, math.ceil(layers / MAX_NUMBERED)))
    right = max(columns.values()) + 0.55 if columns else heads - 0.45
    axes.set(xlim=(-0.55, right), ylim=(layers - 0.45, -0.55), xlabel="head", ylabel="layer")
    _frameless(axes)
    extend = "both" if largest > limit else "neither"
    scale = axes.figure.colorbar(squares, ax=axes, label="damage", aspect=30, pad=0.02, extend=extend)
    scale.ax.spines[:].set_visible(False)
    legend(axes, handles)


def _bars_of(kind: str) -> Chart:
    caption = f"The share of the score that is lost when one {kind} is ablated."
    name = "damage" if kind == "edge" else f"{kind}-damage"
    return Chart(
        name, f"The {kind}s with the most damage", caption, partial(_largest_damage, kind), ("damage",)
    )


def _largest_damage(kind: str, axes: Axes, entry: Entry) -> None:
    damage, circuit = _damage(entry, [kind]), set(claim_of(entry).components)
    largest = sorted(damage, key=lambda name: -abs(damage[name]))[:MAX_BARS]
    bars(axes, {name: damage[name] for name in largest}, [FILL if n in circuit else "white" for n in largest])
    axes.set_xlabel(f"damage, of {counted(len(damage), kind)} measured")
    handles = [
        Patch(fc=FILL, ec=BLUE, label="in the circuit"),
        Patch(fc="white", ec=BLUE, label="outside it"),
    ]
    legend(axes, handles)


def _rows(edges: Iterable[Edge]) -> list[list[Node]]:
    """The nodes by depth, from the embedding up. A crowded layer takes several rows."""
    ends = {node for edge in edges for node in (edge.sender, edge.receiver)}
    nodes = sorted(ends, key=lambda node: (node.depth, node.unit))
    rows = []
    for _, same_depth in groupby(nodes, lambda node: node.depth):
        layer = list(same_depth)
        count = math.ceil(len(layer) / MAX_IN_ROW)
        rows += [layer[start::count] for start in range(count)]
    return rows


def _heights(edges: Sequence[Edge]) -> np.ndarray:
    """Of each row, in inches. Rows with many edges lie further apart, so that the edges can fan out."""
    ends = Counter(node for edge in edges for node in (edge.sender, edge.receiver))
    load = np.array([sum(ends[node] for node in row) for row in _rows(edges)])
    return np.cumsum([0, *(0.22 + 0.012 * (load[1:] + load[:-1]))])


def _places(edges: Sequence[Edge]) -> dict[Node, np.ndarray]:
    """Nodes near their neighbours, then nudged off the edges that only pass them."""
    rows = _rows(edges)
    nodes = [node for row in rows for node in row]
    y = np.repeat(_heights(edges), [len(row) for row in rows])
    x = np.array([(i + 1) / (len(row) + 1) for row in rows for i in range(len(row))])
    pairs = np.array(sorted({(nodes.index(e.sender), nodes.index(e.receiver)) for e in edges}))
    slots = np.linspace(0, 1, 41)
    for moved in list(range(len(nodes))) * 5:
        trials = np.tile(x, (len(slots) + 1, 1))  # the first leaves the node where it is
        trials[1:, moved] = slots
        x = trials[np.argmin(_clutter(trials, y, pairs))]
    return {node: np.array([x[i], y[i]]) for i, node in enumerate(nodes)}


def _clutter(x: np.ndarray, y: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The cost of each layout in x [layouts, nodes]. An edge behind a node seems to end there."""
    start, end = pairs.T
    along = (y - y[start, None]) / (y[end] - y[start])[:, None]  # [pairs, nodes]
    pair, passed = np.nonzero((along > 0) & (along < 1))
    run = x[:, end] - x[:, start]
    miss = x[:, start[pair]] + run[:, pair] * along[pair, passed] - x[:, passed]
    left, right = np.nonzero(np.triu(y == y[:, None], 1))
    reach = 0.07 + 0.09 * abs(run / (y[end] - y[start]))[:, pair]  # a flat edge grazes a node from afar
    hidden = np.clip(1 - abs(miss) / reach, 0, None).sum(1)
    overlaps = (abs(x[:, left] - x[:, right]) < 0.099).sum(1)
    return 1000 * overlaps + hidden + 1.2 * (run**2).sum(1) + 0.6 * ((x - 0.5) ** 2).sum(1)


def _graph_size(entry: Entry) -> tuple[float, float]:
    return WIDTH, max(HEIGHT, 1 + _heights(_circuit(entry)[:MAX_EDGES])[-1])


@chart("graph", "The circuit", size=_graph_size)
def _graph(axes: Axes, entry: Entry) -> None:
    """Read upwards: each edge runs from a sender to a later receiver, and its line names the input that it
    feeds. Edges are taken in the circuit's order, which for a scored graph is their importance.
    """
    circuit = _circuit(entry)
    edges = circuit[:MAX_EDGES]
    places, ports = _places(edges), Counter((edge.sender, edge.receiver) for edge in edges)
    lines = []
    for edge in edges:
        start, end = places[edge.sender], places[edge.receiver]
        # Edges between the same two nodes bow apart, by this many inches.
        bow = {"q": -0.16, "k": 0.16}.get(edge.port, 0) if ports[edge.sender, edge.receiver] > 1 else 0
        across, up = (end - start) * (WIDTH, 1)
        bend = (start + end) / 2 + bow * np.array([up / WIDTH, -across]) / np.hypot(across, up)
        lines.append(Path([start, bend, end], [Path.MOVETO, Path.CURVE3, Path.CURVE3]))
    colours, dashes = zip(*(_PORTS[edge.port] for edge in edges), strict=True)
    axes.add_collection(PathCollection(lines, fc="none", ec=colours, linestyles=list(dashes), lw=1.1))
    for node, (x, y) in places.items():
        head = node.kind == "head"
        box = {"boxstyle": "round,pad=0.25" if head else "square,pad=0.25", "ec": INK, "lw": 0.7}
        box["fc"] = "white" if head else "#e3e7ec"
        axes.text(x, y, str(node), ha="center", va="center", size=8, bbox=box)
    axes.set(xlim=(-0.06, 1.06), ylim=(-0.2, _heights(edges)[-1] + 0.2))
    axes.set_axis_off()
    if len(edges) < len(circuit):
        shown = f"the first {len(edges)} of {len(circuit):,} edges"
        axes.set_title(shown, loc="right", fontsize=9, fontweight="normal")
    labels = {"q": "query", "k": "key", "v": "value", "": "to an MLP or the logits"}
    used = {edge.port for edge in edges}
    handles = [Line2D([], [], color=c, ls=ls, label=labels[p]) for p, (c, ls) in _PORTS.items() if p in used]
    legend(axes, handles, columns=4)


@chart("edges-by-layer", "Edges between layers")
def _edges_by_layer(axes: Axes, entry: Entry) -> None:
    """Every edge of the circuit, counted by the layers that it joins."""
    layers = claim_of(entry).shape["layers"]
    counts = Counter(
        (layers if edge.receiver.kind == "logits" else edge.receiver.layer, edge.sender.layer)
        for edge in _circuit(entry)
    )
    most = max(counts.values())
    colours = LinearSegmentedColormap.from_list("edges", ["#eef2f7", BLUE], 32)
    squares = _squares(counts, 0.47, cmap=colours, norm=Normalize(0, most), linewidth=0)
    squares.set_array(list(counts.values()))
    axes.add_collection(squares)
    step = math.ceil(layers / MAX_NUMBERED)
    if step == 1:
        for centre, count in counts.items():
            colour = "white" if count > 0.6 * most else INK
            axes.text(*centre, str(count), ha="center", va="center", size=7, color=colour)
    else:
        axes.figure.colorbar(squares, ax=axes, label="edges", aspect=30, ticks=MaxNLocator(integer=True))
    across, down = range(0, layers - step + 1, step), range(step - 1, layers, step)
    axes.set_xticks([*across, layers], [*map(str, across), "\nlogits"])
    axes.set_yticks([-1, *down], ["embed", *map(str, down)])
    axes.set(xlim=(-0.5, layers + 0.5), ylim=(layers - 0.5, -1.5))
    axes.set(xlabel="receiver's layer", ylabel="sender's layer")
    _frameless(axes)


def _frameless(axes: Axes) -> None:
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def of_circuit(claim: Description) -> list[Chart]:
    """The plots that need no measurement: an edge circuit's graph, and a count of what that leaves out."""
    if claim.kind != "edges" or not claim.size:
        return []
    return [_graph, _edges_by_layer] if claim.size > MAX_EDGES else [_graph]


def of_damage(entry: Entry) -> list[Chart]:
    """One plot for each kind that has an effect size. Heads and MLPs share theirs."""
    claim, charts = claim_of(entry), {}
    for place, (name, kind) in enumerate(item for item in KINDS.items() if item[1] in claim.kinds):
        if not place or f"{name}s" in entry.details:
            own = {"grid": _damage_map, "controls": direction_damage}.get(kind.chart) or _bars_of(name)
            charts[own.name] = own
    return list(charts.values())
