"""Hypothesis strategies that draw from the running test's claim, or from `claim=` outside pytest."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from hypothesis import HealthCheck, reject, settings
from hypothesis import strategies as st

from ._claim.claim import Claim
from ._claim.counterexample import searchable_templates
from ._claim.running import running_claim
from ._errors import ClaimError, counted
from ._spec.circuit import MAX_MEMBERS, Circuit
from ._spec.method import whole_number
from ._spec.prompt import Prompt
from ._spec.scope import Scope
from ._study.controls import random_circuit
from ._study.statistics import ActivationStatistics

__all__ = ["claim_settings", "prompts", "random_circuits", "subsets"]

# A model run is slow, a claim is not changed by a test, and a verdict should be the same on every run.
claim_settings = settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

_COIN_FLIPS = 500  # one for each of more components would overrun Hypothesis's buffer


def prompts(*, claim: Claim | None = None) -> st.SearchStrategy[Prompt]:
    """Prompts from the task's templates and words, or with no templates its own; none is held out.

    They shrink towards the first template and the first words. Run them with `claim.scores(prompts=[...])`.
    """
    templates_for = lru_cache(maxsize=1)(searchable_templates)

    @st.composite
    def prompt(draw: st.DrawFn) -> Prompt:
        bound = running_claim(claim)
        if not (templates := templates_for(bound)):
            return bound.prompts[draw(_index(len(bound.prompts)))]
        row = templates[draw(_index(len(templates)))].draw(lambda count: draw(_index(count)))
        accepted = bound._accepts(row)
        return reject() if accepted is None else accepted

    return prompt()


def subsets(
    circuit: Any = None, *, min_size: int = 0, max_size: int | None = None, claim: Claim | None = None
) -> st.SearchStrategy[Circuit]:
    """Parts of `circuit`, by default the claim's. Components keep their positions; parts shrink to fewer."""
    whole_number("min_size", min_size, 0, MAX_MEMBERS)
    if max_size is not None:
        whole_number("max_size", max_size, min_size, MAX_MEMBERS)
    given = None if circuit is None else Circuit(circuit)

    @st.composite
    def subset(draw: st.DrawFn) -> Circuit:
        whole = running_claim(claim)._study.circuit if given is None else given
        components = whole._components
        if min_size > len(components):
            raise ClaimError(
                f"min_size is {min_size}, and the circuit has {counted(len(components), 'component')}. Lower it."
            )
        if len(components) > _COIN_FLIPS or (max_size is not None and max_size < len(components)):
            indices = draw(st.sets(_index(len(components)), min_size=min_size, max_size=max_size))
        else:
            # Hypothesis's own sets are mostly small, and the large subsets matter as much.
            indices = {index for index in range(len(components)) if draw(st.booleans())}
            spare = [index for index in range(len(components)) if index not in indices]
            indices.update(spare[: max(0, min_size - len(indices))])
        return whole._subset(components[index] for index in indices)

    return subset()


def random_circuits(circuit: Any = None, *, claim: Claim | None = None) -> st.SearchStrategy[Circuit]:
    """Circuits outside `circuit`, by default the claim's, with its size, kinds, layers and positions."""
    given = None if circuit is None else Circuit(circuit)

    @st.composite
    def control(draw: st.DrawFn) -> Circuit:
        study = running_claim(claim)._study
        like = study.circuit if given is None else study.fitted(given)
        scope = Scope.of(like._components, study.shape)
        rng = study.rng("strategies", draw(_index(2**32)))
        if not like._named:
            return random_circuit(like, scope, rng)
        with study.opened():  # features and directions are drawn from the model's activations
            statistics = study.statistics if given is None else ActivationStatistics(like, study.sample.read)
            return random_circuit(like, scope, rng, statistics=statistics)

    return control()


def _index(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)
