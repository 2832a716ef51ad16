"""A claim's verdict as CI sees it: the exit status of a pytest run of its own."""

import contextlib
import io
import tempfile
from functools import cache
from pathlib import Path

import pytest

TEST = """
import pytest
from pytest_circuitlens import protocol

@pytest.fixture
def claim(given_claim):
    return given_claim

test_it = protocol({!r})
"""
FOLDER = tempfile.TemporaryDirectory()
FLAGS = [
    "-c",
    "/dev/null",
    "-p",
    "no:cacheprovider",
    "-p",
    "no:unraisableexception",  # it collects garbage for longer than a small claim runs
    "--disable-plugin-autoload",
    "-p",
    "circuitlens",
    "--tb=no",
]


class Run:
    """`green` is for the whole protocol, and `tests` has the outcome of each threshold's test."""

    def __init__(self, claim, protocol):
        self._claim, self.tests = claim, {}
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = pytest.main([str(_file(protocol)), f"--rootdir={FOLDER.name}", *FLAGS], plugins=[self])
        assert status in (0, 1) and "(error)" not in output.getvalue(), output.getvalue()  # noqa: PT018
        self.green = status == 0

    @pytest.fixture
    def given_claim(self):
        return self._claim

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and not report.circuitlens["reported"]:
            self.tests[report.nodeid.partition("[")[2].removesuffix("]")] = report.passed


@cache
def _file(protocol):
    (path := Path(FOLDER.name, f"test_{protocol}.py")).write_text(TEST.format(protocol))
    return path
