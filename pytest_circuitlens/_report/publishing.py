"""Results get published, so their text has no path of this machine and no secret of its environment."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from .._digest import digest
from .._record.record import Entry

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|(^|_)(API_?)?KEY($|_)", re.IGNORECASE)
_SHORTEST_SECRET = 8  # a shorter value, such as TOKENIZERS_PARALLELISM's, is a setting
_PATH_START = re.compile(r"(?<![\w/\\.~])(?<!:(?=//))(?:/|[A-Za-z]:[\\/])(?=[^\s/])")
_LONGEST_PATH = 4096
_FOLDERS = re.compile(r"""[^\s'"(),;\[\]]*[\\/]""")
# This is a path even if it is none of this machine's. The command to rerun has /path/to/ as a placeholder.
_DEEP_PATH = re.compile(r"(?!/path/to/)(?:[A-Za-z]:)?(?:[\\/]+[\w.@+-]+){3}")
_PASSWORD = re.compile(r"(?<=://)[^\s/@]+(?=@)")  # in a URL, with the user's name


class Scrubber:
    """Rewrites a path relative to `root`, or from `~`. Any other keeps only its last part."""

    def __init__(self, root: Path) -> None:
        self._root, self._home = root, Path(os.path.expanduser("~"))
        values = (value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name))
        secrets = {value for value in values if len(value) >= _SHORTEST_SECRET and not os.path.exists(value)}
        self._secrets = sorted(secrets, key=len, reverse=True)

    def entry(self, entry: Entry) -> None:
        """Scrub in place all that an error message, or the user's own code, may have put a path into."""
        entry.nodeid = self.key(entry.nodeid)
        entry.reason, entry.notes = self._within(entry.reason), self._within(entry.notes)
        entry.options = self._within(entry.options)
        if claim := entry.claim:
            names = ("title", "source", "task", "model", "stated_model", "engine_note")
            entry.claim = replace(claim, **{name: self._within(getattr(claim, name)) for name in names})

    def key(self, key: str) -> str:
        """A test's name, in which two folders that are cut out must stay two."""
        return self.text(key, lambda folder: f"...{digest(folder)[:6]}/")

    def text(self, text: str, cut: Callable[[str], str] = lambda _: ".../") -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        text = _PASSWORD.sub("***", text)
        pieces, done = [], 0
        for start in (found.start() for found in _PATH_START.finditer(text)):
            if start >= done and (found := self._folder(text[start : start + _LONGEST_PATH], cut)):
                pieces += [text[done:start], found[1]]
                done = start + found[0]
        return "".join([*pieces, text[done:]])

    def _folder(self, text: str, cut: Callable[[str], str]) -> tuple[int, str] | None:
        """If the text begins with a path on this machine: how much of it to replace, and with what."""
        for folder, name in ((self._root, "."), (self._home, "~")):
            spellings = {str(folder), os.path.realpath(folder), folder.as_posix(), repr(str(folder))[1:-1]}
            for spelt in spellings if folder != folder.parent else ():
                if found := re.match(rf"{re.escape(spelt)}(?:(?P<slash>[\\/]+)|(?![\w-]|\.\w))", text):
                    return found.end(), name if not found["slash"] else "" if name == "." else "~/"
        # A folder that exists may have spaces in its name. Past it, the path ends at the first.
        end = 0
        for slash in list(re.finditer(r"[\\/]+", text))[1:]:
            if not os.path.isdir(text[: slash.end()]):
                break
            end = slash.end()
        if not end and not _DEEP_PATH.match(text):
            return None
        end = rest.end() if (rest := _FOLDERS.match(text, end)) else end
        return end, cut(text[:end])

    def _within(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            return {name: self._within(value) for name, value in data.items()}
        if isinstance(data, list):
            return [self._within(value) for value in data]
        return self.text(data) if isinstance(data, str) else data
