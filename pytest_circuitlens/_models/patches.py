"""Telling whether a class of transformers is still as it was when we imported it.

No cache key describes a patch, and nothing marks a patched value. So a class that others imported
counts as patched.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_SET_BY_PYTHON = ("__slotnames__", "__annotations__")
_AS_IMPORTED: dict[Any, dict[str, Any]] = {}  # the members of each module and class


@contextmanager
def noting_imports() -> Iterator[None]:
    """For a block that may import parts of transformers, and runs none of the user's code."""
    before = set(sys.modules)
    try:
        yield
    finally:
        note(sys.modules.keys() - before)


def note(modules: Iterable[str]) -> None:
    for name in modules:
        if name.startswith("transformers.") and (module := sys.modules[name]):
            classes = [v for v in vars(module).values() if isinstance(v, type) and v.__module__ == name]
            for owner in (module, *classes):
                _AS_IMPORTED.setdefault(owner, _members(owner))


def is_as_imported(kind: Any) -> bool:
    """Whether this class, its bases in transformers and their modules have the members that were noted."""
    if kind not in _AS_IMPORTED:
        return False
    bases = [base for base in kind.__mro__ if base.__module__.startswith("transformers.")]
    return all(map(_is_unchanged, {*bases, *(sys.modules[base.__module__] for base in bases)}))


def _is_unchanged(owner: Any) -> bool:
    then, now = _AS_IMPORTED.get(owner), _members(owner)
    return then is not None and then.keys() == now.keys() and all(now[name] is then[name] for name in now)


def _members(owner: Any) -> dict[str, Any]:
    """Of a module only the code counts, since transformers itself sets its variables."""
    if isinstance(owner, type):
        return {name: member for name, member in vars(owner).items() if name not in _SET_BY_PYTHON}
    return {name: member for name, member in vars(owner).items() if callable(member)}
