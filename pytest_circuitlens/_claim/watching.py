"""How a claim reports to the running test. pytest imports this in every project, so it imports nothing of ours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol


class Watcher(Protocol):
    """The running test, as claims see it. Claims, bindings and verdicts are typed Any, to avoid a circle."""

    def claim(self) -> Any:
        """The test's own claim, built on demand."""

    def stopping_as_asked(self, claim: Any) -> Any:
        """The claim, with `adaptive` set as the run's options ask."""

    def ran(self, binding: Any) -> None:
        """This claim was measured or scored."""

    def lending(self, binding: Any) -> None:
        """This claim is about to give its model to the user."""

    def record(self, claim: Any, verdicts: Sequence[Any]) -> None:
        """The claim gave these verdicts."""

    def asked(self, verdicts: Sequence[Any], answer: bool) -> None:
        """The test asked whether these verdicts are true."""

    def examined(self, verdict: Any) -> None:
        """The test read this verdict's outcome."""


# A plain list, since a thread that the test starts would not inherit a context variable.
WATCHERS: list[Watcher | None] = []
_UNWATCHED = ContextVar("unwatched", default=False)


def watcher() -> Watcher | None:
    """The running test. It is None outside pytest, and inside a metric."""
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
    """Hide the running test. A user's metric may judge the controls, and those verdicts are not the test's."""
    token = _UNWATCHED.set(True)
    try:
        yield
    finally:
        _UNWATCHED.reset(token)
