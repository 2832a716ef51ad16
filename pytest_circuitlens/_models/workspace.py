"""Workspace: the settings, loaded models and cached runs that claims share. It imports torch only on first use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from .._machine import MachineSettings
from .._spec.flags import Strictness

if TYPE_CHECKING:
    from .models import Models


class Workspace(MachineSettings):
    strictness = Strictness()  # which flags turn a passing verdict into a failure

    @property
    def has_models(self) -> bool:
        """Whether any claim has asked for a model. Check this first, since reading `models` imports torch."""
        return "models" in vars(self)

    @cached_property
    def models(self) -> Models:
        from .models import Models

        return Models(self)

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
    """The workspace of the running pytest session. In a script or a notebook, one is made on first use."""
    if not _ACTIVE:
        _ACTIVE.append(Workspace())
    return _ACTIVE[-1]
