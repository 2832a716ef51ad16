"""Makes claims on the small models, and compares their scores."""

from contextlib import nullcontext

import numpy as np
import pytest

from pytest_circuitlens import Claim, Task
from pytest_circuitlens._claim.measurement import measured_of
from pytest_circuitlens._models.workspace import Workspace
from tests.models import random_rows

ENGINES = pytest.mark.parametrize("engine", ["auto", "hooks"])
ROWS = random_rows(8)
_SHARED = {}


def claim_on(model, circuit=(), rows=ROWS, *, bos=True, memory=None, workspace="new", **method):
    """A claim on `rows`, which may also be a whole Task.

    A "new" workspace remembers no earlier run, and the "active" one is the test's own. The examples of a
    Hypothesis test use a "shared" one, so that the engine is checked against the model only once.
    """
    if workspace == "active":
        context = nullcontext()
    else:
        new = Workspace(memory=memory, cache=None)
        shared = workspace == "shared"
        context = (_SHARED.setdefault((memory, method.get("engine")), new) if shared else new).active()
    with context:
        return Claim(model, rows if isinstance(rows, Task) else Task(rows, bos=bos), circuit, **method)


def assert_close(found, expected, atol=1e-4):
    np.testing.assert_allclose(found, expected, atol=atol)


def said(result):
    """What a measurement or a verdict prints, and the explanation that a failing test adds, on one line."""
    explanation = measured_of(getattr(result, "measurement", result)).finding.explanation
    return " ".join([*str(result).split(), *explanation])
