"""Fixtures that import torch when a test needs it, so that collection stays quick."""

import functools
import json
from pathlib import Path

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes, so it runs only with -m slow")


def pytest_collection_modifyitems(config, items):
    """The slow tests take over an hour together, so they must be asked for, in a copy of this folder too."""
    if "slow" not in config.option.markexpr and not config.getoption("--slow", False):
        here = [item for item in items if item.path.is_relative_to(Path(__file__).parent)]
        slow = [item for item in here if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session")
def toy_models():
    from . import toy_models

    return toy_models


@pytest.fixture(scope="session")
def trained(toy_models):
    """Gives a recipe's training, which is run at most once even with the cache off."""
    return functools.cache(toy_models.trained)


@pytest.fixture(scope="session")
def toy_model(trained):
    """Gives a recipe's trained model, ready for a claim."""
    from pytest_circuitlens import load_model

    return functools.cache(lambda recipe: load_model(trained(recipe).model()))


@pytest.fixture(scope="session")
def baselines():
    from . import baselines

    return baselines


@pytest.fixture
def known_failure(request):
    """Call it with a reason, and the running test is expected to miss its threshold.

    Passing is no error: rounding differs between machines, and a long training magnifies it.
    """
    return lambda reason: request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))


@pytest.fixture
def figures(request):
    """A dict for figures that are no metric's. What a test puts in it goes into the `--junitxml` file."""
    found = {}
    yield found
    request.node.user_properties.extend((name, json.dumps(value)) for name, value in found.items())
