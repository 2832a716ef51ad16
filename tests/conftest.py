import gc
import os
from contextlib import nullcontext
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

from pytest_circuitlens._claim.watching import watched_by

# No test may read or fill the user's own cache.
os.environ["CIRCUITLENS_CACHE"] = "off"
# Workers, and the processes that their tests start, would otherwise each take every core.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def planted_folder(tmp_path_factory):
    from tests.models import save_planted

    return save_planted(tmp_path_factory.mktemp("models") / "planted")


@pytest.fixture
def planted_claim(planted_folder):
    from pytest_circuitlens import Claim
    from tests.models import PLANTED, planted_task

    return Claim(planted_folder, planted_task(), PLANTED)


@pytest.fixture(autouse=True)
def _unrecorded(request):
    """What these tests judge is no claim of the project's, so it stays out of the run's summary."""
    with nullcontext() if request.node.get_closest_marker("claim") else watched_by(None):
        yield


@pytest.fixture
def own_metrics():
    """The metrics that a test defines go when it ends."""
    from pytest_circuitlens import metrics  # noqa: F401 - declares the built-in ones
    from pytest_circuitlens._spec.catalogue import METRIC_OF, METRICS

    with patch.dict(METRICS), patch.dict(METRIC_OF):
        yield


@pytest.fixture
def any_dictionary_fits(monkeypatch):
    """For tests of arithmetic, whose dictionaries are random."""
    monkeypatch.setattr("pytest_circuitlens._metrics.dictionaries.MOST_UNEXPLAINED", float("inf"))


def pytest_collection_modifyitems(items):
    """The files on real models are the longest. They start first, so that two workers end together."""
    long = {item.path for item in items if item.get_closest_marker("real_model")}
    items.sort(key=lambda item: item.path not in long)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers have imported
