"""The plots of an edge circuit: its graph, and for a large one the number of edges between each pair of layers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from ..._parts.edge import Edge
from ..._parts.names import parse
from ..._parts.node import Node
from ..._record.record import Description
from .chart import (
    BLUE,
    GREEN,
    GREY,
    HEIGHT,
    INK,
    MAX_NUMBERED,
    ORANGE,
    WIDTH,
    Chart,
    frameless,
    legend,
    squares,
)

MAX_EDGES = 60  # in the graph; more cannot be followed by eye
MAX_IN_ROW = 9
_PORTS = {"q": (ORANGE, (0, (4, 1.5))), "k": (GREEN, (0, (1, 1.3))), "v": (BLUE, "-"), "": (GREY, "-")}


def of_circuit(claim: Description) -> list[Chart]:
    """Return the charts of an edge circuit, which need no measurement. Any other circuit has none."""
    if claim.kinds != ["edge"] or not claim.size:
        return []
    graph = Chart(
        "graph",
        "The circuit",
        "Read upwards: each edge runs from a sender to a later receiver, and its line names the input that it "
        "feeds. Edges are taken in the circuit's order, which for a scored graph is their importance.",
        partial(_graph, claim),
        partial(_graph_size, claim),
    )
    by_layer = Chart(
        "edges-by-layer",
        "Edges between layers",
        "Every edge of the circuit, counted by the layers that it joins.",
        partial(_edges_by_layer, claim),
    )
    return [graph, by_layer] if claim.size > MAX_EDGES else [graph]


def _edges(claim: Description) -> list[Any]:
    """The circuit's edges, in the order given and without their positions."""
    return list(dict.fromkeys(member.part for name in claim.components for member in parse(name)))


def _rows(edges: Iterable[Edge]) -> list[list[Node]]:
    """Sort the nodes into rows by depth, from the embedding up. A crowded layer takes several rows."""
    ends = {node for edge in edges for node in (edge.sender, edge.receiver)}
    nodes = sorted(ends, key=lambda node: (node.depth, node.unit))
    rows = []
    for _, same_depth in groupby(nodes, lambda node: node.depth):
        layer = list(same_depth)
        count = math.ceil(len(layer) / MAX_IN_ROW)
        rows += [layer[start::count] for start in range(count)]
    return rows


def _heights(edges: Sequence[Edge]) -> np.ndarray:
    """The height of each row, in inches. Rows with many edges lie further apart, so that the edges can fan out."""
    ends = Counter(node for edge in edges for node in (edge.sender, edge.receiver))
    load = np.array([sum(ends[node] for node in row) for row in _rows(edges)])
    return np.cumsum([0, *(0.22 + 0.012 * (load[1:] + load[:-1]))])


def _places(edges: Sequence[Edge]) -> dict[Node, np.ndarray]:
    """Lay out the nodes. Each in turn moves to the place in its row that makes the graph least cluttered."""
    rows = _rows(edges)
    nodes = [node for row in rows for node in row]
    y = np.repeat(_heights(edges), [len(row) for row in rows])
    x = np.array([(i + 1) / (len(row) + 1) for row in rows for i in range(len(row))])
    pairs = np.array(sorted({(nodes.index(e.sender), nodes.index(e.receiver)) for e in edges}))
    slots = np.linspace(0, 1, 41)
    for moved in list(range(len(nodes))) * 5:
        trials = np.tile(x, (len(slots) + 1, 1))  # the first trial leaves the node where it is
        trials[1:, moved] = slots
        x = trials[np.argmin(_clutter(trials, y, pairs))]
    return {node: np.array([x[i], y[i]]) for i, node in enumerate(nodes)}


def _clutter(x: np.ndarray, y: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Score each layout in x, which is [layouts, nodes]. Lower is better.

    Overlapping nodes cost most. Next is an edge that passes behind a node, because it seems to end there.
    """
    start, end = pairs.T
    along = (y - y[start, None]) / (y[end] - y[start])[:, None]  # [pairs, nodes]
    pair, passed = np.nonzero((along > 0) & (along < 1))
    run = x[:, end] - x[:, start]
    miss = x[:, start[pair]] + run[:, pair] * along[pair, passed] - x[:, passed]
    left, right = np.nonzero(np.triu(y == y[:, None], 1))
    reach = 0.07 + 0.09 * abs(run / (y[end] - y[start]))[:, pair]  # a nearly level edge needs more clearance
    hidden = np.clip(1 - abs(miss) / reach, 0, None).sum(1)
    overlaps = (abs(x[:, left] - x[:, right]) < 0.099).sum(1)
    return 1000 * overlaps + hidden + 1.2 * (run**2).sum(1) + 0.6 * ((x - 0.5) ** 2).sum(1)


def _graph_size(claim: Description) -> tuple[float, float]:
    return WIDTH, max(HEIGHT, 1 + _heights(_edges(claim)[:MAX_EDGES])[-1])


def _graph(claim: Description, axes: Axes) -> None:
    circuit = _edges(claim)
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


def _edges_by_layer(claim: Description, axes: Axes) -> None:
    layers = claim.shape["layers"]
    counts = Counter(
        (layers if edge.receiver.kind == "logits" else edge.receiver.layer, edge.sender.layer)
        for edge in _edges(claim)
    )
    most = max(counts.values())
    colours = LinearSegmentedColormap.from_list("edges", ["#eef2f7", BLUE], 32)
    grid = squares(counts, 0.47, cmap=colours, norm=Normalize(0, most), linewidth=0)
    grid.set_array(list(counts.values()))
    axes.add_collection(grid)
    step = math.ceil(layers / MAX_NUMBERED)
    if step == 1:
        for centre, count in counts.items():
            colour = "white" if count > 0.6 * most else INK
            axes.text(*centre, str(count), ha="center", va="center", size=7, color=colour)
    else:
        axes.figure.colorbar(grid, ax=axes, label="edges", aspect=30, ticks=MaxNLocator(integer=True))
    across, down = range(0, layers - step + 1, step), range(step - 1, layers, step)
    axes.set_xticks([*across, layers], [*map(str, across), "\nlogits"])
    axes.set_yticks([-1, *down], ["embed", *map(str, down)])
    axes.set(xlim=(-0.5, layers + 0.5), ylim=(layers - 0.5, -1.5))
    axes.set(xlabel="receiver's layer", ylabel="sender's layer")
    frameless(axes)
