"""The claim of the test that is running, for helpers and strategies that are not handed one."""

from collections.abc import Callable
from contextvars import ContextVar

from .._errors import ClaimError, brief
from .claim import Claim

# A function, so that a claim is built only for a test that asks for it.
RUNNING_CLAIM: ContextVar[Callable[[], Claim] | None] = ContextVar("running_claim", default=None)


def running_claim(claim: Claim | None = None) -> Claim:
    """`claim` if given, else the running test's."""
    if claim is not None:
        if not isinstance(claim, Claim):
            raise ClaimError(f"claim= takes a Claim(model, task, circuit), not {brief(claim)}.")
        return claim
    if (build := RUNNING_CLAIM.get()) is None:
        raise ClaimError(
            "There is no claim to judge. Mark the test with @pytest.mark.claim(model=..., task=..., "
            "circuit=...), let it take the `claim` fixture, or outside pytest pass claim=Claim(...)."
        )
    return build()
