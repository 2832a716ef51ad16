"""Reading a claim file. It may come from a stranger, so every key and type is checked."""

from __future__ import annotations

import inspect
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import circuits, tasks
from .._errors import ClaimError, brief, suggestion
from .._prompts.rows import MAX_PROMPTS
from .._prompts.task import Task
from .._spec.circuit import NO_ROLE, Circuit
from .._spec.method import Method, whole_number
from .._spec.protocol import Check, plan
from .._text import read_text
from .folder import Folder

FORMAT = 1
SUFFIX = ".claim.toml"
MAX_BYTES = 1_000_000
MAX_RELATED = 20
MAX_THRESHOLDS = 200
SEARCH = "counterexample"

_Keys = Mapping[str, type | tuple[type, ...]]
_METHOD: _Keys = {"ablation": str, "controls": int, "seed": int, "options": dict, "engine": str}
_CLAIM: _Keys = {
    "format": int,
    "title": str,
    "source": str,
    "model": str,
    **_METHOD,
    "protocols": list,
    "thresholds": list,
    "task": (dict, str),
    "circuit": (dict, list),
    "known_failures": dict,
    "skip": dict,
    SEARCH: (dict, bool),
}
_SCORING: _Keys = {"name": str, "score": str, "bos": bool, "invalid": str, "answer_tokens": str}
_INHERITED = ("score", "bos", "invalid", "answer_tokens", "add_space")
_DRAWING: _Keys = {"n": int, "held_out": int, "seed": int}
_TASKS: Mapping[str, _Keys] = {
    "prompts": {"prompts": (str, list), "columns": dict, "add_space": bool, "related": list, **_SCORING},
    "templates": {"templates": list, "words": dict, "related": list, **_DRAWING, **_SCORING},
    "builtin": {"builtin": str, "pronoun": str, **_DRAWING},
}
_CIRCUIT: _Keys = {"file": str, "top_k": int, "builtin": str, "mlps": bool, "ranked": bool}
_KINDS = {
    str: "text in quotes",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}
# tomllib's time and memory grow with the square of a dotted key's length.
_DEEP_KEY = re.compile(
    r"""^[ \t\[]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){20}""", re.M
)


@dataclass(frozen=True)
class Search:
    """A search for a counterexample, which is one more test."""

    options: Mapping[str, Any]  # keyword arguments for find_counterexample
    known_failure: str | None = None  # the reason
    skip: str | None = None  # the reason


@dataclass(frozen=True)
class ClaimFile:
    arguments: dict[str, Any]  # Claim's, but only those that the file gives; the model may be left out
    checks: list[Check]
    counterexample: Search | None = None


def read_claim_file(path: str | os.PathLike[str]) -> ClaimFile:
    path = Path(path)
    folder = Folder(path)
    if not folder.holds(path):
        raise ClaimError(f"{path} is a link that leads out of its folder. Run the file that it points to.")
    notes: list[str] = []
    text = read_text(path, limit=MAX_BYTES, note=notes.append)
    with _within(str(path)):
        content = _parsed(text)
        _check_keys(content, _CLAIM)
        for key in ("task", "circuit"):
            if key not in content:
                raise ClaimError(f'there is no [{key}]. Add one, such as builtin = "ioi" under that heading.')
        Method(**{key: content[key] for key in _METHOD if key in content})
        checks, search = planned(content)
        arguments = {key: content[key] for key in ("title", "source", *_METHOD) if key in content}
        if "model" in content:
            arguments["model"] = folder.model(content["model"])
        with _within("[task]"):
            arguments["task"] = _task(content["task"], folder)
        with _within("[circuit]"):
            arguments["circuit"] = _circuit(content["circuit"], folder)
    arguments["circuit"]._notes += tuple(notes)  # the circuit stays with the claim under every flag
    return ClaimFile(arguments, checks, search)


def planned(content: Mapping[str, Any]) -> tuple[list[Check], Search | None]:
    """The tests that the file asks for."""
    known_failures, skip = dict(content.get("known_failures", {})), dict(content.get("skip", {}))
    search = None
    if (options := content.get(SEARCH, False)) is not False:
        with _within(f"[{SEARCH}]"):
            options = {} if options is True else options
            _check_keys(options, {"max_examples": int})
            whole_number("max_examples", options.get("max_examples", 1), 1, MAX_PROMPTS)
            reasons = [table.pop(SEARCH) if SEARCH in table else None for table in (known_failures, skip)]
            given = [reason for reason in reasons if reason is not None]
            if len(given) > 1 or not all(isinstance(reason, str) and reason.strip() for reason in given):
                raise ClaimError("name it under known_failures or under skip, with a reason in quotes.")
        search = Search(options, *reasons)
    elif SEARCH in known_failures or SEARCH in skip:
        raise ClaimError(f"a reason is given for {SEARCH}, which is not tested here. Add a [{SEARCH}] table.")
    protocols, thresholds = content.get("protocols", []), content.get("thresholds", [])
    if len(protocols) + len(thresholds) > MAX_THRESHOLDS:
        raise ClaimError(f"there are over {MAX_THRESHOLDS} protocols and thresholds, the limit. List fewer.")
    checks = plan(protocols, thresholds, known_failures=known_failures, skip=skip)
    if not checks and search is None:
        raise ClaimError(
            'the claim tests nothing. Add protocols = ["D01"] or thresholds = ["faithfulness > 0.7"] '
            "above the first [table]."
        )
    return checks, search


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except ClaimError as error:
        raise ClaimError(f"{place}: {error}") from None


def _parsed(text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise ClaimError("a key has over 20 dotted parts, and no key of a claim file has. Remove it.")
    try:
        content = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ClaimError(f"this is not TOML: {str(error)[:200]}. Correct it there.") from None
    # Before the keys, which a newer format may have changed.
    version = content.get("format")
    if type(version) is int and version > FORMAT:
        raise ClaimError(
            f"the file is in format {version}, and this pytest-circuitlens reads format {FORMAT}. "
            "Upgrade pytest-circuitlens."
        )
    if type(version) is not int or version != FORMAT:
        raise ClaimError(
            f"the file does not say that it is in format {FORMAT}. Begin it with: format = {FORMAT}"
        )
    return content


def _check_keys(table: Mapping[str, Any], known: _Keys) -> None:
    for key, value in table.items():
        if key not in known:
            misplaced = key in _CLAIM and known is not _CLAIM
            hint = "Move it above the first [table]." if misplaced else suggestion(key, known)
            raise ClaimError(f"there is no key {brief(key)} here. {hint}")
        kinds = known[key]
        kinds = kinds if isinstance(kinds, tuple) else (kinds,)
        if type(value) not in kinds:
            raise ClaimError(f"{key} is {brief(value)}. Give {' or '.join(_KINDS[kind] for kind in kinds)}.")


def _task(given: Any, folder: Folder, inherited: Mapping[str, Any] | None = None) -> Task:
    """`inherited` is None for the claim's task; a related task given by a file name alone takes it."""
    if isinstance(given, str):
        given = {**(inherited or {}), "prompts": given}
    if not isinstance(given, dict):
        raise ClaimError(f"{brief(given)} is not a task. Give a file's name, or a table like [task].")
    kinds = [kind for kind in _TASKS if kind in given]
    if len(kinds) != 1:
        _check_keys(given, {key: kind for keys in _TASKS.values() for key, kind in keys.items()})
        raise ClaimError("give exactly one of prompts, templates and builtin.")
    for key in given:
        if key not in _TASKS[kinds[0]] and any(key in keys for keys in _TASKS.values()):
            raise ClaimError(
                f"{key} does not go with {kinds[0]}, which takes: {', '.join(_TASKS[kinds[0]])}."
            )
    _check_keys(given, _TASKS[kinds[0]])
    options = dict(given)
    origin = options.pop(kinds[0])
    if kinds == ["builtin"]:
        build = _built_in(tasks, origin)
        for key in options.keys() - inspect.signature(build).parameters.keys():
            raise ClaimError(f"the builtin {origin!r} takes no {key}. Leave it out.")
        return build(**options)

    related = options.pop("related", [])
    if len(related) > (MAX_RELATED if inherited is None else 0):
        raise ClaimError(f"a task may have {MAX_RELATED} related tasks, and those have none. List fewer.")
    shared = {key: options[key] for key in _INHERITED if key in options}
    with _within("related"):
        options["related"] = [_task(other, folder, shared) for other in related]
    if kinds == ["templates"]:
        return Task.from_templates(origin, options.pop("words", {}), **options)
    return Task.load(folder.file(origin), **options) if isinstance(origin, str) else Task(origin, **options)


def _circuit(given: Any, folder: Folder) -> Circuit:
    if isinstance(given, list):
        given = {NO_ROLE: given}
    # A list is always a role, so that a role may be called "mlps".
    roles = {key: value for key, value in given.items() if isinstance(value, list)}
    options = {key: value for key, value in given.items() if key not in roles}
    for key in given.keys() & {"protocols", "thresholds"}:
        raise ClaimError(f"there is no key {key!r} here. Move it above the first [table].")
    for key in options.keys() - _CIRCUIT.keys() - _CLAIM.keys():
        raise ClaimError(
            f"there is no key {brief(key)} here. {suggestion(key, _CIRCUIT)} A role takes a list."
        )
    _check_keys(options, _CIRCUIT)
    if bool(roles) + ("file" in options) + ("builtin" in options) != 1:
        raise ClaimError('give exactly one of: roles with their lists, like heads = ["9.9"]; file; builtin.')
    if "file" in options:
        found = Circuit.load(folder.file(options["file"]), top_k=options.get("top_k"))
    elif "top_k" in options:
        raise ClaimError("top_k ranks the edges of a graph file. Give file too, or leave top_k out.")
    else:
        found = Circuit(roles) if roles else _built_in(circuits, options["builtin"])()
    circuit = Circuit(found, mlps=options.get("mlps", False))
    circuit._ranked = options.get("ranked", circuit._ranked)
    return circuit


def _built_in(module: Any, name: str) -> Any:
    if name not in module.__all__:
        raise ClaimError(f"there is no builtin {brief(name)}. {suggestion(name, module.__all__)}")
    return getattr(module, name)
