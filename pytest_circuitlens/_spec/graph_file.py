"""Circuit files that hold scores: the graphs of EAP-IG and MIB, and plain mappings from names to scores."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._errors import ClaimError, brief
from .._parts.names import parse

_HEAD = re.compile(r"\A\s*([0-9]+) ?[-_,] ?([0-9]+)\s*\Z")  # a head written as "5-5" or "5_5"
_ENDS = ("input", "logits")  # nodes that no run ablates


class CircuitFile(NamedTuple):
    roles: dict[str, list[Any]]  # the role "" holds a plain list
    ranked: bool = False  # whether the names are sorted by absolute score, the largest first
    shape: dict[str, Any] | None = None  # the fields of Shape
    scores: Mapping[str, float] = {}  # every signed score in the file, of parts outside the circuit too
    mlps: bool = False


def is_graph(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("edges", content.get("nodes")), dict)


def read_graph(content: dict[str, Any], path: object, top_k: int | None) -> CircuitFile:
    """Read the graph's edges. If it scores only nodes, read those, unless its marked edges give the same circuit."""
    edges, shape = content.get("edges", {}), _shape(content.get("cfg"), path)
    nodes = content["nodes"] if isinstance(content.get("nodes"), dict) else {}
    nodes = {name: node for name, node in nodes.items() if isinstance(node, dict)}
    partial = [
        n for n, node in nodes.items() if isinstance(node.get("neurons"), list) and not all(node["neurons"])
    ]
    scores = _scores(edges, "edge", path, top_k)
    by_node = not scores and any("score" in node or "neurons_scores" in node for node in nodes.values())
    if by_node and (top_k or partial or not any(entry["in_graph"] for entry in edges.values())):
        return _of_nodes(nodes, shape, path, top_k)
    names, ranked = _chosen(edges, scores, "edge", path, top_k)
    if partial:
        raise ClaimError(
            f"{path}: the node {brief(partial[0])} keeps only some of its neurons, and an edge here carries a "
            "sender's whole output. Export the graph at the level of edges."
        )
    return CircuitFile({"": names}, ranked, shape, scores)


def is_score_table(content: Any) -> bool:
    """Whether the file maps each name to a number or a list of numbers. A mapping of roles has lists of names."""
    if not isinstance(content, dict) or not any(value or value == 0 for value in content.values()):
        return False
    lists = (value if isinstance(value, list) else [value] for value in content.values())
    return all(score is None or type(score) in (int, float) for scores in lists for score in scores)


def read_score_table(content: dict[str, Any], path: object, top_k: int | None) -> CircuitFile:
    """Take the `top_k` parts by absolute score. A list of scores, such as one for each prompt, is averaged."""
    entries: dict[str, Any] = {}
    for key, given in content.items():
        try:
            name = str(parse(_HEAD.sub(r"\1.\2", key))[0]) if "->" not in key else key
        except ClaimError as error:
            raise ClaimError(f"{path} maps names to scores. {error}") from None
        if name in entries:
            raise ClaimError(f"{path} scores {name} twice, the second time as {brief(key)}. Remove one.")
        scores = [
            math.nan if score is None else score for score in (given if isinstance(given, list) else [given])
        ]
        try:
            entries[name] = {"score": statistics.fmean(scores) if scores else None}
        except (OverflowError, ValueError):
            raise ClaimError(
                f"{path}: {brief(key)} has the score {brief(given)}. Give finite numbers."
            ) from None
        if len(scores) > 1 and math.isnan(entries[name]["score"]):
            raise ClaimError(
                f"{path}: some scores of {brief(key)} are missing, so it has no mean. Remove those."
            )
    if top_k is None:
        raise ClaimError(
            f"{path} scores {len(entries):,} parts, and does not say which are in the circuit. Give top_k, the "
            "number to keep."
        )
    found = _scores(entries, "part", path, top_k)
    names, ranked = _chosen(entries, found, "part", path, top_k)
    return CircuitFile({"": names}, ranked, None, found, any(re.fullmatch("m[0-9]+", name) for name in found))


def _of_nodes(
    nodes: dict[str, Any], shape: dict[str, Any] | None, path: object, top_k: int | None
) -> CircuitFile:
    """Read a graph that scores nodes.

    What MIB calls a neuron is one coordinate of a node's output, which we cannot ablate by itself. Attribution scores
    add up, so the node gets the sum over its coordinates. A list whose length is not d_model is an MLP's real neurons.
    """
    nodes = {name: node for name, node in nodes.items() if name not in _ENDS}
    units = {name: _units(name, node, path) for name, node in nodes.items()}
    widths = {len(own) for own in units.values() if own}
    if widths and not (shape and shape["width"]):
        raise ClaimError(f"{path} scores neurons, and without d_model in its cfg they are ambiguous. Add it.")
    if shape and widths - {shape["width"]}:
        if odd := [name for name, own in units.items() if own and not name.startswith("m")]:
            raise ClaimError(
                f"{path}: the node {brief(odd[0])} scores {len(units[odd[0]]):,} neurons, and d_model is "
                f"{shape['width']:,}. Give each node a score for each coordinate of its output."
            )
        entries = {f"{name}.{number}": unit for name, own in units.items() for number, unit in enumerate(own)}
        scores = _scores(entries, "neuron", path, top_k)
        names, ranked = _chosen(entries, scores, "neuron", path, top_k)
        return CircuitFile({"": names}, ranked, shape, scores)
    for name, own in units.items():
        if not top_k and len({unit["in_graph"] for unit in own}) > 1:
            raise ClaimError(
                f"{path}: the node {brief(name)} keeps only some coordinates of its output, which cannot be ablated "
                "one by one. Give top_k to take whole nodes, by the sums of their coordinates' scores."
            )
        if own:
            total = sum(
                _scores({f"{name}.{n}": unit for n, unit in enumerate(own)}, "neuron", path, 1).values()
            )
            nodes[name] = {"score": total, "in_graph": any(unit["in_graph"] for unit in own)}
    scores = _scores(nodes, "node", path, top_k)
    names, ranked = _chosen(nodes, scores, "node", path, top_k)
    mlps = not top_k or any(name.startswith("m") for name in scores)
    if top_k:  # MIB never ablates a node that has no score
        names += [name for name in nodes if name not in scores and (mlps or not name.startswith("m"))]
    return CircuitFile(
        {"": names}, ranked, shape, scores, mlps and any(name.startswith("m") for name in nodes)
    )


def _units(name: str, node: dict[str, Any], path: object) -> list[dict[str, Any]]:
    """An entry for each of a node's neurons, if it scores any."""
    scores = node.get("neurons_scores", [])
    marks = node.get("neurons", [True] * len(scores) if isinstance(scores, list) else None)
    if not isinstance(scores, list) or not isinstance(marks, list) or len(scores) not in (0, len(marks)):
        raise ClaimError(
            f"{path}: in the node {brief(name)}, neurons and neurons_scores are not two lists of one length."
        )
    kept = node.get("in_graph", True)
    units = [{"score": s, "in_graph": bool(kept and mark)} for s, mark in zip(scores, marks, strict=False)]
    if any(score is not None and score == score for score in scores):
        return units
    if kept and any(marks) and not all(marks):
        raise ClaimError(
            f"{path}: the node {brief(name)} keeps only some of its neurons, and scores none. Export the graph "
            "at the level of nodes."
        )
    return []


def _scores(entries: dict[str, Any], noun: str, path: object, top_k: int | None) -> dict[str, float]:
    """Each entry's score. A graph that was never scored has 0 everywhere, and gives an empty mapping."""
    scores = {}
    for name, entry in entries.items():
        if not isinstance(entry, dict) or (top_k is None and entry.get("in_graph") not in (True, False)):
            raise ClaimError(
                f"{path}: the {noun} {brief(name)} has {brief(entry)}. Give each {noun} a score and an in_graph of "
                f"true or false, or choose {noun}s by their scores with top_k."
            )
        score = entry.get("score")
        if score is None or (isinstance(score, float) and math.isnan(score)):
            continue
        if type(score) not in (int, float) or abs(score) == math.inf:
            raise ClaimError(
                f"{path}: the {noun} {brief(name)} has the score {brief(score)}. Give a finite number."
            )
        scores[name] = score
    return scores if any(scores.values()) else {}


def _chosen(
    entries: dict[str, Any], scores: dict[str, float], noun: str, path: object, top_k: int | None
) -> tuple[list[str], bool]:
    """The chosen names, and whether they are sorted. Authors differ on the sign of a score, so we sort by size."""
    if top_k is None:
        names = [name for name, entry in entries.items() if entry["in_graph"]]
        if not names:
            raise ClaimError(f"{path} marks no {noun} as in_graph. Take the best-scored {noun}s with top_k.")
    elif top_k > len(scores):
        raise ClaimError(
            f"{path} has scores for {len(scores):,} {noun}s, and top_k is {top_k:,}. Ask for fewer."
        )
    else:
        names = list(scores)
    ranked = all(name in scores for name in names) and any(scores[name] for name in names)
    if ranked:
        names.sort(key=lambda name: -abs(scores[name]))
    return names[:top_k], ranked


def _shape(config: Any, path: object) -> dict[str, Any] | None:
    if config is None:
        return None
    keys = {"layers": "n_layers", "heads": "n_heads", "width": "d_model"}
    shape = {field: config.get(key) for field, key in keys.items()} if isinstance(config, dict) else {}
    sizes = [size for field, size in shape.items() if field != "width" or size is not None]
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise ClaimError(
            f"{path}: cfg is {brief(config, 100)}. Give it n_layers and n_heads as whole numbers."
        )
    return {**shape, "parallel": bool(config.get("parallel_attn_mlp"))}
