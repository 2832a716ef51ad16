"""Collection: which claim tests there are, on which models they run, and in what order."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from .._errors import suggestion
from . import fixtures, sources
from .naming import model_ids
from .options import SETTINGS, Settings

SUFFIX = ".claim.toml"


class Collection:
    def __init__(self, config: pytest.Config) -> None:
        self._settings: Settings = config.stash[SETTINGS]

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        fixtures.register(session)

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
        if not file_path.name.endswith(SUFFIX):
            return None
        from .claim_files import ClaimFileCollector

        return ClaimFileCollector.from_parent(parent, path=file_path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        test = metafunc.definition
        if not sources.is_claim_test(test):
            return
        for name in metafunc.config.stash[sources.TAKEN]:
            if sources.gives_way(test, name):
                sources.substitute(metafunc, name, fixtures.stand_in(name))
        if sources.takes(test, "claim"):
            sources.plan_fixtures(metafunc, (name for name in sources.PARTS if sources.is_users(test, name)))
        if len(models := self._settings.models) > 1:
            sources.plan_fixtures(metafunc, [sources.MODEL])
            metafunc.parametrize(sources.MODEL, models, ids=list(model_ids(models).values()))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if not item.get_closest_marker("claim") and sources.is_claim_test(item):
            item.add_marker("claim")  # so that `-m claim` selects it

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None]:
        if self._settings.tasks:
            self._select_tasks(config, items)
        yield
        if len(models := self._settings.models) > 1:
            # Run all of one model's tests before the next model's, so that each is loaded once.
            items.sort(key=lambda item: models.index(sources.parameters(item).get(sources.MODEL, models[0])))

    def _select_tasks(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        """Apply --circuit-tasks.

        A task from a fixture is not known yet, so its tests are skipped later, at set-up.
        """
        wanted = self._settings.tasks
        tasks = {
            item: getattr(sources.marker_arguments(item).get("task"), "name", None)
            for item in items
            if sources.is_claim_test(item)
        }
        known = sorted({name for name in tasks.values() if name})
        for name in wanted:
            if known and name not in known and None not in tasks.values():
                raise pytest.UsageError(
                    f"--circuit-tasks: no claim has the task {name!r}. {suggestion(name, known)}"
                )
        others = [item for item, name in tasks.items() if name and name not in wanted]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if tasks.get(item) in (None, *wanted)]


class DataOnly:
    """The plugin for --circuit-data-only. It keeps pytest from importing or running anything in the folder."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path: Path, parent: pytest.Collector) -> pytest.Collector:
        return pytest.Dir.from_parent(parent, path=path)  # a Package would import its __init__.py

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return collection_path.is_symlink() or None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collect_file(self) -> Generator[None, Sequence[pytest.Collector], Sequence[pytest.Collector]]:
        from .claim_files import ClaimFileCollector

        return [collector for collector in (yield) if isinstance(collector, ClaimFileCollector)]
