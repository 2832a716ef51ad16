"""`protocol()`: a test function with one case a threshold."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pytest

from .._errors import ClaimError, ClaimFailed
from .._report.terminal import printable
from .._spec.protocol import Check, plan
from .._spec.threshold import Threshold
from .running import running_test
from .sources import CHECK
from .uncollected import register

if TYPE_CHECKING:
    from .._claim_file.reading import Search


def protocol(
    name: str,
    *thresholds: Threshold | str,
    known_failures: Mapping[str, str] | None = None,
    skip: Mapping[str, str] | None = None,
) -> Callable[..., None]:
    """The tests of a protocol or metric. Assign them to a test's name: `test_d01 = protocol("D01")`.

    A threshold replaces the default on its quantity, or adds a test. `known_failures` and `skip` map a
    quantity to a reason. A known failure must miss its threshold: a pass, a crash or an inconclusive
    result fails it.
    """
    checks = plan([name], thresholds, known_failures=known_failures, skip=skip)
    caller, running = sys._getframe(1), running_test()
    test_name = running and running.is_claim_test and getattr(running.item, "originalname", None)
    if caller.f_code.co_name == test_name:
        raise ClaimError(
            f"protocol() makes tests, so inside one it checks nothing. Write test_it = protocol({name!r}) at the "
            f"top of the file, or here, assert claim.judge({name!r})."
        )
    cases = [pytest.param(check, id=check.name, marks=marks_of(check)) for check in checks]

    @pytest.mark.claim
    @pytest.mark.parametrize(CHECK, cases)
    def test(self: object = None, /, *, claim: Any, _circuitlens_check: Check) -> None:
        from .assertions import assert_check

        assert_check(_circuitlens_check)

    # Reports and editors then point at the user's line, not at this file.
    test.place_as = SimpleNamespace(__code__=caller.f_code.replace(co_firstlineno=caller.f_lineno))
    test.__module__ = caller.f_globals.get("__name__", __name__)  # or pytest may skip it as imported
    register(test, name, caller)
    return test


def marks_of(check: Check | Search) -> list[pytest.MarkDecorator]:
    if check.skip:
        return [pytest.mark.skip(reason=printable(check.skip))]
    if check.known_failure:
        return [pytest.mark.xfail(reason=printable(check.known_failure), raises=ClaimFailed, strict=True)]
    return []
