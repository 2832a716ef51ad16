"""The claim of the test that is running, for helpers and strategies that are not handed one."""

from .._errors import ClaimError, brief
from .claim import Claim
from .watching import watcher


def running_claim(claim: Claim | None = None) -> Claim:
    """`claim` if given, else the running test's."""
    if claim is not None:
        if not isinstance(claim, Claim):
            raise ClaimError(f"claim= takes a Claim(model, task, circuit), not {brief(claim)}.")
        return claim
    if (test := watcher()) is None:
        raise ClaimError(
            "There is no claim to judge. Mark the test with @pytest.mark.claim(model=..., task=..., "
            "circuit=...), let it take the `claim` fixture, or outside pytest pass claim=Claim(...)."
        )
    return test.claim()
