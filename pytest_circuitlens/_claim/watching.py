"""What a claim tells the test that is running. pytest imports this in every project, so it imports nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol


class Watcher(Protocol):
    """The running test, as claims see it. Its arguments are Claims and Verdicts, which import this module."""

    def claim(self) -> Any:
        """The test's own claim, built on demand."""

    def stopping_as_asked(self, claim: Any) -> Any:
        """The claim, stopping early or not as the run's options say."""

    def ran(self, claim: Any) -> None:
        """The claim was measured or scored."""

    def lending(self, claim: Any) -> None:
        """The claim is about to hand out its model."""

    def record(self, claim: Any, verdicts: Sequence[Any]) -> None:
        """The claim gave these verdicts."""

    def asked(self, verdicts: Sequence[Any], answer: bool) -> None:
        """The test asked whether these verdicts are true."""

    def examined(self, verdict: Any) -> None:
        """The test read this verdict's outcome."""


WATCHERS: list[
    Watcher | None
] = []  # not a context variable, which a thread that the test starts would not inherit
_UNWATCHED = ContextVar("unwatched", default=False)


def watcher() -> Watcher | None:
    """The running test, unless the caller is not that test's own code."""
    return WATCHERS[-1] if WATCHERS and not _UNWATCHED.get() else None


@contextmanager
def watched_by(test: Watcher | None) -> Iterator[None]:
    WATCHERS.append(test)
    try:
        yield
    finally:
        WATCHERS.pop()


@contextmanager
def unwatched() -> Iterator[None]:
    """A user's metric may judge the claim's controls, and those are no verdicts of the test."""
    token = _UNWATCHED.set(True)
    try:
        yield
    finally:
        _UNWATCHED.reset(token)
