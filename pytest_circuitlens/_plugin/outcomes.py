"""The hooks around each test, in the process that runs it."""

from __future__ import annotations

from collections.abc import Generator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from .._errors import ModelUnavailable
from . import sources
from .naming import file_names, name_in_file
from .running import RUNNING_TEST, RunningTest, is_claim

if TYPE_CHECKING:
    from .._report.baseline import Baseline


class Outcomes:
    """Adds `circuitlens` to the reports of claim tests: their entries, in a form that xdist can send."""

    def __init__(self, baseline: Baseline | None) -> None:
        self._baseline = baseline
        self._paths: set[Path] = set()
        self._session: pytest.Session | None = None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._paths.add(item.path)
        self._session = item.session

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with RunningTest(item).active():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        yield
        if (test := RUNNING_TEST.get()) is None or item.config.getoption("setuponly", False):
            return
        given = getattr(item, "funcargs", {})
        if is_claim(given.get("claim")):
            given["claim"] = test.claim()  # the flags apply to a claim from the user's own fixture too
        elif test.is_claim_test and sources.has_circuit(item):
            test.claim()  # a test on another task or network is skipped before it starts

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        test = RUNNING_TEST.get()
        if test is None or not (test.claim_in_use or test.is_claim_test):
            return report
        if report.passed and call.when != "call" and not (test.judged and call.when == "teardown"):
            return report
        from .._report.record import to_json
        from .entries import Ending, properties

        error = call.excinfo.value if call.excinfo else None
        key = f"{self._file_names.get(item.path, item.path.name)}::{name_in_file(item)}"
        entries = Ending(test, report, error).settle(key, self._baseline)
        test.judged.clear()
        for pair in properties(entries):
            item.user_properties.append(pair)
            report.user_properties.append(pair)
        unavailable = str(error) if isinstance(error, ModelUnavailable) and report.failed else None
        report.circuitlens = {  # type: ignore[attr-defined]
            "entries": to_json(entries, indent=None),
            "place": self._places.get(item, 0),
            "unavailable": unavailable,
            "reported": bool(entries) and all(entry.verdict == "reported" for entry in entries),
            "flags": sorted({flag for entry in entries for flag in entry.flags}),
        }
        return report

    @cached_property
    def _file_names(self) -> dict[Path, str]:
        return file_names(self._paths)

    @cached_property
    def _places(self) -> dict[pytest.Item, int]:
        return {item: place for place, item in enumerate(self._session.items if self._session else ())}
