"""Catching a `protocol()` that is not assigned to a test's name.

It would judge nothing, so it is a collection error.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, FunctionType

import pytest

_ORIGIN = "_circuitlens_origin"
_MADE: ContextVar[list[Origin] | None] = ContextVar("protocols_made", default=None)


@dataclass(frozen=True, eq=False)
class Origin:
    """Where protocol() was called. It is stored on the test function, and functools.wraps copies it to a wrapper."""

    protocol: str
    path: Path
    line: int


def register(test: Callable[..., None], protocol: str, caller: FrameType) -> None:
    origin = vars(test)[_ORIGIN] = Origin(protocol, Path(caller.f_code.co_filename), caller.f_lineno)
    if (made := _MADE.get()) is not None:
        made.append(origin)


class Uncollected:
    def __init__(self) -> None:
        self._named: set[Origin] = set()  # the protocols that are assigned to a test's name, in any file
        self._others: dict[Origin, tuple[pytest.Collector, str | None]] = {}
        self._classes: set[int] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Record the protocols that a file makes while it is imported, since afterwards no name may refer to them."""
        made: list[Origin] = []
        token = _MADE.set(made)
        try:
            report = yield
        finally:
            _MADE.reset(token)
        for origin in made:
            own = report.passed and isinstance(collector, pytest.Module) and origin.path == collector.path
            if own and getattr(collector.obj, "__test__", True):  # type: ignore[attr-defined]
                self._others.setdefault(origin, (collector, None))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str, obj: object) -> None:
        if isinstance(collector, pytest.Module) and f"{__package__}.protocols" in sys.modules:
            self._look(collector, name, obj)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self) -> None:
        faults: dict[pytest.Collector, list[str]] = {}
        for origin, (module, name) in self._others.items():
            if origin not in self._named:
                faults.setdefault(module, []).append(_fault(origin, module, name))
        for module, texts in faults.items():
            report = pytest.CollectReport(module.nodeid, "failed", "\n".join(texts), [])
            module.ihook.pytest_collectreport(report=report)

    def _look(self, module: pytest.Module, name: str, value: object) -> None:
        """Look for protocols in a module's attribute.

        It searches classes itself, since pytest opens only the selected ones. It uses `type`, because
        `isinstance` would make a lazy object load.
        """
        if type(value) in (staticmethod, classmethod):
            value = value.__func__  # type: ignore[attr-defined]
        if type(value) is FunctionType and (origin := vars(value).get(_ORIGIN)):
            if module.istestfunction(value, name):
                self._named.add(origin)
            else:
                self._others.setdefault(origin, (module, name))
        elif issubclass(type(value), type) and id(value) not in self._classes:
            self._classes.add(id(value))
            for base in value.__mro__:  # type: ignore[attr-defined]
                for inner, member in list(vars(base).items()):
                    self._look(module, inner, member)


def _fault(origin: Origin, module: pytest.Collector, name: str | None) -> str:
    cause = (
        f"is named `{name}`, which pytest does not collect"
        if name
        else "is not assigned to a name, or the name was reused"
    )
    hint = (
        f"Assign it to a test's name of its own, such as test_{(name or origin.protocol).lower().lstrip('_')}"
    )
    if (patterns := module.config.getini("python_functions")) != ["test"]:
        hint = f"Assign it to a name of its own that matches python_functions ({' '.join(patterns)})"
    return f"{origin.path.name}:{origin.line}: protocol({origin.protocol!r}) {cause}, so it judges nothing. {hint}."
