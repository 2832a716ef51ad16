"""Remembering what transformers said about a model's files, so that a run from the cache need not import it.

Only single answers are kept, such as the tokens of one text. The code that asks, with all its checks, runs every time.
"""

from __future__ import annotations

import inspect
import json
import sys
from collections import UserDict
from collections.abc import Callable
from functools import cached_property, partial
from importlib.metadata import distributions
from typing import Any

import numpy as np

from .._digest import digest
from .._modules.alterations import SCALARS
from .._runs.store import Store, code_version
from .._spec.privacy import is_private
from .patches import is_as_imported, noting_imports

MOST_CHARACTERS = 4 * 10**6  # of one model's answers; the oldest go first
_LIBRARIES = ("tokenizers", "sentencepiece", "protobuf", "tiktoken", "mistral-common", "jinja2")


def has_transformers() -> bool:
    """Once it is imported the user may have changed it, so from then on no stored answer is used."""
    return "transformers" in sys.modules


class Answers:
    """One model's answers, which are one entry of the store: JSON texts, by the hash of their question."""

    def __init__(self, store: Store, model: object) -> None:
        versions = [found.version for name in _LIBRARIES for found in distributions(name=name)]
        self._store, self._key = store, digest("answers", model, code_version(), versions)
        self._new: dict[str, str] = {}
        self._room = MOST_CHARACTERS

    @cached_property
    def known(self) -> dict[str, str]:
        return self._read()

    def add(self, question: str, answer: Any) -> Any:
        """Note an answer if JSON can hold it, and return it as a later run will get it."""
        if self._room <= 0 or is_private() or not _fits_json(answer):
            return answer
        text = json.dumps(answer, default=dict, separators=(",", ":"))
        if self.known.get(question) != text:
            self._new[question] = self.known[question] = text
            self._room -= len(question) + len(text)
        return json.loads(text)

    def save(self) -> None:
        new, self._new = self._new, {}
        if not new:
            return
        kept, room = [], MOST_CHARACTERS
        for question, text in reversed((self._read() | new).items()):  # another process may have added some
            if (room := room - len(question) - len(text)) >= 0:
                kept.append((question, text))
        content = json.dumps(dict(reversed(kept))).encode()
        self._store.put(self._key, {"answers": np.frombuffer(content, np.uint8)}, durable=True)

    def _read(self) -> dict[str, str]:
        found = self._store.get(self._key, from_disk=True)
        return json.loads(found["answers"].tobytes()) if found else {}


class StandIn:
    """Has the attributes and methods of a tokenizer or a configuration, which it loads only for a new question.

    `hash_files` covers the files that `load` reads, and `loader` names the class of transformers that reads them.
    """

    def __init__(
        self, answers: Answers, loader: str, load: Callable[[], Any], hash_files: Callable[[], str]
    ) -> None:
        self._answers, self._loader, self._load, self._hash_files = answers, loader, load, hash_files
        self._files = ""
        self._loaded: list[Any] = []
        self._classes: list[Any] = []
        self._was_patched = False
        self._signatures: dict[str, inspect.Signature] = {}

    def original(self) -> Any:
        if not self._loaded:
            with noting_imports():
                found = self._load()
                loader = getattr(sys.modules["transformers"], self._loader)
            self._files = self._hash_files()  # loading may have downloaded some
            self._classes = [loader] if found is None else [loader, type(found)]
            self._loaded.append(found)
        # Undoing a patch may not undo what it did to the object.
        self._was_patched = self._was_patched or not all(map(is_as_imported, self._classes))
        return self._loaded[0]

    def recall(self, question: tuple[Any, ...], ask: Callable[[Any], Any]) -> Any:
        """What `ask` says of the original. `question` must cover all else that the answer depends on."""
        if not _fits_json(question):
            return ask(self.original())
        if not has_transformers():
            self._files = self._files or self._hash_files()
            if text := self._answers.known.get(digest(self._loader, self._files, question)):
                return json.loads(text)
        answer = ask(self.original())
        key = digest(self._loader, self._files, question)
        return answer if self._was_patched else self._answers.add(key, answer)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in self._signatures:  # the method itself is not kept, since it refers back to this object
            method = partial(self._call, name)
            vars(method)["__signature__"] = self._signatures[name]
            return method
        kind, value = self.recall(("attribute", name), partial(_attribute, name))
        if kind == "missing":
            raise AttributeError(value)
        if kind == "method":
            parameters = [inspect.Parameter(one, inspect.Parameter.KEYWORD_ONLY) for one in value]
            self._signatures[name] = inspect.Signature(parameters)
            return getattr(self, name)
        vars(self)[name] = value
        return value

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._call("__call__", *arguments, **options)

    def __len__(self) -> int:
        return self._length

    def __bool__(self) -> bool:
        return True

    @cached_property
    def _length(self) -> int:
        return self._call("__len__")

    def _call(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        return self.recall(
            ("call", name, arguments, options), lambda own: getattr(own, name)(*arguments, **options)
        )


def _attribute(name: str, original: Any) -> tuple[str, Any]:
    try:
        value = getattr(original, name)
    except AttributeError as error:
        return "missing", str(error)
    return ("method", [*inspect.signature(value).parameters]) if inspect.ismethod(value) else ("value", value)


def _fits_json(value: Any) -> bool:
    """Whether JSON keeps all of a value, and its repr tells it from any other. A tokenizer returns a UserDict."""
    if type(value) in (list, tuple):
        return all(map(_fits_json, value))
    if type(value) is dict or isinstance(value, UserDict):
        return all(type(key) is str and _fits_json(item) for key, item in value.items())
    return type(value) in SCALARS
