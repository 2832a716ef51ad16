"""Reading a circuit file into lists of names. It may be JSON, an EAP-IG or MIB graph, or plain text."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from .._errors import ClaimError, brief, plain
from .._text import MAX_LINES, check_count, check_json_size, parse_json, read_text
from .graph_file import CircuitFile, is_graph, is_score_table, read_graph, read_score_table

_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".bin", ".joblib", ".npy", ".npz")


def read_circuit(path: str | os.PathLike[str], *, top_k: int | None) -> CircuitFile:
    if not isinstance(path, str | os.PathLike):
        raise ClaimError(
            f"Circuit.load takes a file's path, not {brief(path)}. For names, use Circuit(names)."
        )
    if (top_k := plain(top_k)) is not None and (type(top_k) is not int or top_k < 1):
        raise ClaimError(f"top_k is {brief(top_k)}. Give the number of parts to keep, from 1 up.")
    suffix = Path(path).suffix.lower()
    if suffix in _PICKLES:
        raise ClaimError(
            f"{path} is a pickle or a tensor file, and loading one can run code. Export the circuit as JSON, "
            "or as text with one name a line."
        )
    text = read_text(path)
    content: Any
    if suffix == ".json" or text.lstrip()[0] in "[{":
        check_json_size(text, path)
        content = parse_json(text, path)
    else:
        check_count(text.count("\n"), MAX_LINES, "lines", path)
        content = _lines(text)
    if is_graph(content):
        return read_graph(content, path, top_k)
    if is_score_table(content):
        return read_score_table(content, path, top_k)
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
    """Whether the file is a list under "edges" with metadata beside it, and not a mapping of roles."""
    if not isinstance(content, dict) or not isinstance(content.get("edges"), list):
        return False
    others = (value for key, value in content.items() if key not in ("edges", "nodes"))
    return not any(isinstance(value, list) and value and isinstance(value[0], str) for value in others)


def _lines(text: str) -> list[str]:
    names = (line.partition("#")[0].strip().rstrip(",;").strip("\"'") for line in text.split("\n"))
    return [name for name in names if name]
