"""Telling the baseline's tests that this run did not select from those that no longer exist."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .naming import file_names, name_in_file
from .sources import Node

if TYPE_CHECKING:
    from .._report.baseline import Baseline

LEFT_OUT = pytest.StashKey[list[str]]()  # the baseline's keys whose tests exist but were not selected


class Selection:
    """Watches the collectors themselves, since `file::test` and --lf leave tests out without deselecting them."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._contents: dict[Path, list[Node]] = {}  # the tests and classes of each file that pytest opened
        self._opened: set[Node] = set()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        # --lf reports a file that it skips as empty
        unread = not report.result and collector.config.getoption("lf", False)
        in_file = any(isinstance(node, pytest.File) for node in collector.listchain())
        if report.passed and in_file and not unread:
            self._opened.add(collector)
            self._contents.setdefault(collector.path, []).extend(report.result)
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        from .._report.publishing import Scrubber

        files, scrubber = file_names(self._contents), Scrubber(session.config.rootpath)

        def name(node: Node) -> str:
            return scrubber.key(name_in_file(node))

        left_out = session.config.stash[LEFT_OUT] = list(self._left_out(session, files, name))
        selected = {f"{files.get(item.path, item.path.name)}::{name(item)}" for item in session.items}
        results, skipped = self._baseline.record.results, set(left_out)
        self._baseline.matcher.remaining = selected | {old.test_key for old in results if old.key in skipped}
        getattr(session.config, "workeroutput", {})["circuitlens_left_out"] = left_out

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """xdist's controller collects nothing, so it takes the list from a worker."""
        if left_out := getattr(node, "workeroutput", {}).get("circuitlens_left_out"):
            node.config.stash[LEFT_OUT] = left_out

    def _left_out(
        self, session: pytest.Session, files: dict[Path, str], name_of: Callable[[Node], str]
    ) -> Iterator[str]:
        from .._record.merging import is_under

        # Compare ids, since pytest may collect a file twice and make new nodes each time.
        reached = {node.nodeid for node in (*self._opened, *session.items)}
        idle = {
            name: [name_of(node) for node in self._contents[path] if node.nodeid not in reached]
            for path, name in files.items()
        }
        # A file that is not in the baseline may be a copy of one that is, or its new name.
        known = {entry.file for entry in self._baseline.record.results}
        elsewhere = [test for name, tests in idle.items() if name not in known for test in tests]
        folders = {session.config.rootpath, *(folder for path in self._contents for folder in path.parents)}
        names = {Path(file).name for file in known}

        def may_be_renamed(path: Path) -> bool:
            """Whether the file was in a folder that this run did not collect, and that now has a new file of the
            same type.
            """
            if path.parent in folders or not os.path.isdir(path.parent):
                return False
            patterns = session.config.getini("python_files") if path.suffix == ".py" else ["*.claim.toml"]
            return any(new.name not in names for pattern in patterns for new in path.parent.glob(pattern))

        for entry in self._baseline.record.results:
            file, _, test = entry.key.partition("::")
            # Outside a project a key has no folders, but pytest's id does.
            places = [folder / name for name in (file, entry.nodeid.partition("::")[0]) for folder in folders]
            if file in idle:
                left_out = is_under(test, idle[file])
            else:
                exists = any(path not in self._contents and os.path.isfile(path) for path in places)
                left_out = exists or is_under(test, elsewhere) or any(map(may_be_renamed, places))
            if left_out:
                yield entry.key
