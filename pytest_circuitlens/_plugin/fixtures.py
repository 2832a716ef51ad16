"""The fixtures `model`, `task`, `prompts`, `circuit` and `claim`. All five have function scope."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from . import sources
from .running import RunningTest, running_test

if TYPE_CHECKING:
    from .._claim.claim import Claim
    from .._prompts.task import Task
    from .._spec.circuit import Circuit
    from .._spec.prompt import Prompt


def model(request: pytest.FixtureRequest) -> Any:
    """The claim's model, as a TransformerLens `TransformerBridge` that is loaded once.

    A test may add hooks or change weights, and its own claims then run on the edited model. The next test
    gets the model as it was loaded.
    """
    return _test(request).loaded_model()


def task(request: pytest.FixtureRequest) -> Task:
    """The claim's `Task`."""
    return _test(request).part("task")


def prompts(request: pytest.FixtureRequest) -> tuple[Prompt, ...]:
    """The claim's prompts that are not held out, tokenised as its model runs them."""
    return _test(request).claim_from_parts().prompts


def circuit(request: pytest.FixtureRequest) -> Circuit:
    """The claim's `Circuit`."""
    from .._spec.circuit import Circuit

    return Circuit(_test(request).part("circuit"))


def claim(request: pytest.FixtureRequest) -> Claim:
    """The `Claim` that the `claim` marker, your own fixtures and the command-line flags describe.

    A fixture of yours named `model`, `task` or `circuit` can stand in for the marker's argument.
    """
    return _test(request).claim_from_parts()


FIXTURES: tuple[Callable[..., Any], ...] = (model, task, prompts, circuit, claim)


def stand_in(name: str) -> str:
    """The name under which we register a fixture whose own name another plugin has taken."""
    return f"_circuitlens_own_{name}"


def register(session: pytest.Session) -> None:
    """Register each fixture under its name, unless another plugin has that name.

    Shadowing that plugin's fixture would change its scope and drop its parameters in tests that have no claim.
    """
    holder, taken = ModuleType("circuitlens_fixtures"), {}
    for function in FIXTURES:
        name = function.__name__
        existing = sources.definitions(session, name)
        taken[name] = [found for found in existing if not _in_conftest(found)]
        offered = stand_in(name) if existing else name
        setattr(holder, offered, pytest.fixture(name=offered)(function))
    setattr(holder, sources.MODEL, pytest.fixture(name=sources.MODEL)(_model_parameter))
    session.config.stash[sources.TAKEN] = taken
    session.config.pluginmanager.register(holder, "circuitlens-fixtures")


def _model_parameter() -> None:
    """A fixture that exists only to be parametrised when there are several --model values."""


def _in_conftest(definition: Any) -> bool:
    return str(definition.func.__module__).rpartition(".")[2] == "conftest"


def _test(request: pytest.FixtureRequest) -> RunningTest:
    test = running_test()
    if test is None or not (test.is_claim_test or test.item.get_closest_marker("claim")):
        raise pytest.FixtureLookupError(
            request.fixturename,
            request,
            f"fixture {request.fixturename!r} not found. pytest-circuitlens gives it only to a test that has "
            "a claim: mark the test with @pytest.mark.claim(model=..., task=..., circuit=...).",
        )
    return test
