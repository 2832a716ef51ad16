"""Circuit files to lists of names: JSON lists and role mappings, EAP-IG and MIB graphs, and plain text."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import ClaimError, brief
from .._text import MAX_LINES, Note, check_count, check_json_size, parse_json, read_text

_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".bin", ".joblib", ".npy", ".npz")


class CircuitFile(NamedTuple):
    roles: dict[str, list[Any]]  # the role "" holds a plain list
    ranked: bool = False  # the names are in order of absolute score, most first
    shape: dict[str, Any] | None = None  # the fields of Shape


def read_circuit(path: str | os.PathLike[str], *, top_k: int | None, note: Note) -> CircuitFile:
    if not isinstance(path, str | os.PathLike):
        raise ClaimError(
            f"Circuit.load takes a file's path, not {brief(path)}. For names, use Circuit(names)."
        )
    if top_k is not None and (isinstance(top_k, bool) or not hasattr(top_k, "__index__") or top_k < 1):
        raise ClaimError(f"top_k is {brief(top_k)}. Give the number of edges to keep, from 1 up.")
    suffix = Path(path).suffix.lower()
    if suffix in _PICKLES:
        raise ClaimError(
            f"{path} is a pickle or a tensor file, and loading one can run code. Export the circuit as JSON, "
            "or as text with one name a line."
        )
    text = read_text(path, note=note)
    content: Any
    if suffix == ".json" or text.lstrip()[0] in "[{":
        check_json_size(text, path)
        content = parse_json(text, path)
    else:
        check_count(text.count("\n"), MAX_LINES, "lines", path)
        content = _lines(text)
    if isinstance(content, dict) and isinstance(content.get("edges"), dict):
        return _graph(content, path, top_k)
    if top_k is not None:
        raise ClaimError(f"{path} has no scores, so top_k has nothing to rank by. Leave top_k out.")
    if _is_described_edge_list(content):
        content = content["edges"]
    roles = content if isinstance(content, dict) else {"": content}
    for role, names in roles.items():
        if not isinstance(names, list | str):
            holder = f"the role {brief(role)}" if role else "the file"
            raise ClaimError(
                f'{path}: {holder} holds {brief(names)}. Give a list of names, like ["9.9", "m10"].'
            )
    return CircuitFile({role: [names] if isinstance(names, str) else names for role, names in roles.items()})


def _is_described_edge_list(content: Any) -> bool:
    """Whether the keys beside "edges" say how the list was made. Other lists of names would be roles."""
    if not isinstance(content, dict) or not isinstance(content.get("edges"), list):
        return False
    others = (value for key, value in content.items() if key not in ("edges", "nodes"))
    return not any(isinstance(value, list) and value and isinstance(value[0], str) for value in others)


def _lines(text: str) -> list[str]:
    names = (line.partition("#")[0].strip().rstrip(",;").strip("\"'") for line in text.split("\n"))
    return [name for name in names if name]


def _graph(content: dict[str, Any], path: object, top_k: int | None) -> CircuitFile:
    edges = content["edges"]
    for name, entry in edges.items():
        if not isinstance(entry, dict) or (top_k is None and entry.get("in_graph") not in (True, False)):
            raise ClaimError(
                f"{path}: the edge {brief(name)} has {brief(entry)}. Give each edge a score and an in_graph of "
                "true or false, or choose edges by their scores with top_k."
            )
    sizes = {
        name: size for name, entry in edges.items() if (size := _magnitude(entry, name, path)) is not None
    }
    if top_k is None:
        names = [name for name, entry in edges.items() if entry["in_graph"]]
        if not names:
            raise ClaimError(f"{path} marks no edge as in_graph. Take the best-scored edges with top_k.")
    elif top_k > len(sizes) or not any(sizes.values()):
        scored = len(sizes) if any(sizes.values()) else 0
        raise ClaimError(f"{path} has scores for {scored:,} edges, and top_k is {top_k:,}. Ask for fewer.")
    else:
        names = list(sizes)
    ranked = all(name in sizes for name in names) and any(sizes[name] for name in names)
    if ranked:
        names.sort(key=lambda name: -sizes[name])
    names = names[:top_k]
    nodes = content.get("nodes")
    for name, node in nodes.items() if isinstance(nodes, dict) else ():
        if isinstance(node, dict) and isinstance(node.get("neurons"), list) and not all(node["neurons"]):
            raise ClaimError(
                f"{path}: the node {brief(name)} keeps only some of its neurons, and an edge here carries a "
                "sender's whole output. Export the graph at the level of edges."
            )
    return CircuitFile({"": names}, ranked, _shape(content.get("cfg"), path))


def _magnitude(entry: dict[str, Any], name: str, path: object) -> float | None:
    """The sign of a helpful score depends on the author's metric, so only its size counts."""
    score = entry.get("score")
    if score is None or (isinstance(score, float) and math.isnan(score)):
        return None
    if type(score) not in (int, float) or abs(score) == math.inf:
        raise ClaimError(
            f"{path}: the edge {brief(name)} has the score {brief(score)}. Give a finite number."
        )
    return abs(score)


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
