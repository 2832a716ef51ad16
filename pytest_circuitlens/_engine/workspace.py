"""Workspace: the machine's settings, and the models and runs that claims share."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TextIO

import platformdirs

from .._spec.method import parse_size

if TYPE_CHECKING:
    from .models import Models
    from .store import Store


def default_cache() -> Path | None:
    """The folder that CIRCUITLENS_CACHE names, None if it says "off", else the user's cache folder."""
    chosen = os.environ.get("CIRCUITLENS_CACHE")
    if chosen == "off":
        return None
    return (
        Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("pytest-circuitlens")
    )


def _default_memory() -> int | None:
    chosen = os.environ.get("CIRCUITLENS_MEMORY")
    return parse_size(chosen) if chosen else None


@dataclass(eq=False)
class Workspace:
    """Cheap to build: it imports torch only when a claim asks it for a model."""

    device: str | None = None  # None: CUDA if present
    dtype: str | None = None  # None: float32
    memory: int | None = field(default_factory=_default_memory)  # bytes for activations; None: by device
    cache: Path | None = field(default_factory=default_cache)
    progress_file: TextIO | Literal["auto"] | None = "auto"  # auto: a terminal or a notebook, if there is one
    threads: int | None = None  # None leaves torch's setting alone
    worker: int = 0  # picks the GPU when there are several

    @cached_property
    def models(self) -> Models:
        from .models import Models

        return Models(self)

    @cached_property
    def store(self) -> Store:
        from .store import Store

        return Store(self.cache)

    def progress(self, label: str, total: float) -> Any:
        """A tqdm bar that appears once the work has taken two seconds."""
        from tqdm import auto, std

        layout = "{desc}: {percentage:3.0f}%|{bar:20}| {remaining} left"
        options = {"desc": label, "total": total, "delay": 2, "leave": False, "bar_format": layout}
        if self.progress_file == "auto":
            return auto.tqdm(disable=None, **options)  # type: ignore[call-overload]
        return std.tqdm(file=self.progress_file, disable=self.progress_file is None, **options)  # type: ignore[call-overload]

    def announce(self, line: str) -> None:
        """Say what long work is about to cost, where the progress bar is shown."""
        stream = self.progress_file
        if stream == "auto":
            stream = sys.stderr if sys.stderr.isatty() or "ipykernel" in sys.modules else None
        if stream is not None:
            print(line, file=stream, flush=True)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Claims that are built during this block, in any thread, use this workspace."""
        _ACTIVE.append(self)
        try:
            yield
        finally:
            _ACTIVE.remove(self)


_ACTIVE: list[Workspace] = []  # not a context variable, which a user's new thread would not inherit


def current_workspace() -> Workspace:
    """pytest's while it runs; in a script or a notebook, one that is made on first use."""
    if not _ACTIVE:
        _ACTIVE.append(Workspace())
    return _ACTIVE[-1]
