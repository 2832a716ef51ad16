"""Giving each test the model as it was loaded, whatever an earlier test did to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from .._models.workspace import current_workspace

if TYPE_CHECKING:
    from .._claim.binding import Binding
    from .._models.named_model import NamedModel

LOANS = pytest.StashKey["Loans"]()


class Loans:
    """Tracks the models that were handed to user code. One that a test edited is dropped, and the next claim
    reloads it.

    A claim whose model was taken at import time, or in a fixture of wider scope, keeps that model with its
    edits.
    """

    def __init__(self) -> None:
        self._lasting: Counter[NamedModel] = Counter()  # for each model, its holders that outlive a test
        self._wide_fixtures = 0  # how many fixtures of wider scope are being set up
        self._at_end = ExitStack()
        self._snapshots: set[int] = set()

    @property
    def in_wide_fixture(self) -> bool:
        return self._wide_fixtures > 0

    def lending(self, binding: Binding | None, in_memory: Any = None) -> None:
        """Arrange to undo, when the test ends, whatever it does to the model that it is about to get.

        `in_memory` is a model object from the marker. It has no files to be reloaded from, so it is restored
        from a snapshot.
        """
        if self.in_wide_fixture:
            return
        if binding is not None and binding.lent is None:
            self._at_end.callback(setattr, binding, "lent", None)
        if in_memory is not None and id(in_memory) not in self._snapshots:
            self._snapshots.add(id(in_memory))
            self._at_end.callback(current_workspace().models.get(in_memory).undoing_edits())

    def pytest_collection_finish(self) -> None:
        self._keep(_on_loan())

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, object, object]:
        if request.scope == "function":
            return (yield)
        with_the_test = _on_loan()
        self._wide_fixtures += 1
        try:
            return (yield)
        finally:
            self._wide_fixtures -= 1
            taken = _on_loan() - with_the_test
            self._keep(taken)
            _retire_edited(self._lasting.keys() - taken - with_the_test)
            request.addfinalizer(partial(self._given_back, taken))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        try:
            return (yield)
        finally:
            self._snapshots.clear()
            self._at_end.close()
            _retire_edited(_on_loan() | self._lasting.keys())

    def _keep(self, models: set[NamedModel]) -> None:
        self._lasting.update(models)
        _retire_edited(models)

    def _given_back(self, models: set[NamedModel]) -> None:
        self._lasting -= Counter(models)
        for model in models:
            model.on_loan = True  # so that the next teardown checks it for edits


def _on_loan() -> set[NamedModel]:
    workspace = current_workspace()
    return workspace.models.on_loan() if workspace.has_models else set()


def _retire_edited(models: set[NamedModel]) -> None:
    for model in models:
        model.take_back()
