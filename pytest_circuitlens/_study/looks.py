"""Stopping early: a threshold is judged on 16, 32, 64, ... of the prompts, until the answer is clear."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from .._deferred import np, scipy
from .._spec.prompt import Prompt
from .._spec.results import OF_THE_MODEL, Quantity, Traced

FIRST_LOOK, ALPHA, ROUNDING = 16, 0.05, 1e-5
# Fewer prompts estimate the same thing for these. A probe, a maximum or a binned error drifts with their number.
STEADY = {
    "corrupt_restore_behavioral", "output_variants", "output_variants_kl", "output_variants_topk",
    "mean_centered_logit", "ce_delta", "per_token_nll", "mdl_compression", "normative_account", "recovery",
    "interchange_accuracy", "attention", "steering_effect", "flip_rate", *OF_THE_MODEL,
}  # fmt: skip
# Noise adds to the size of other parts' damage, so these are too low on few prompts and only settle a bound below them.
RISING = {"cohens_d", "glass_delta", "hedges_g", "selectivity"}


def looks_of(prompts: Sequence[Prompt], rng: np.random.Generator) -> list[list[int]]:
    """The rows that each look adds, with each group in its share of the whole. Repeats of a prompt stay together."""
    rows, groups = defaultdict(list), defaultdict(list)
    for row, prompt in enumerate(prompts):
        rows[prompt.clean_ids].append(row)
    distinct = list(rows.values())
    for index in rng.permutation(len(distinct)):
        groups[str(prompts[distinct[index][0]].group)].append(distinct[index])
    places = [
        ((n + rng.random()) / len(group), own) for group in groups.values() for n, own in enumerate(group)
    ]
    dealt = [own for _, own in sorted(places)]
    ends = [size for power in range(32) if (size := FIRST_LOOK << power) < len(dealt)]
    return [
        sorted(chain(*dealt[start:end])) for start, end in zip([0, *ends], [*ends, len(dealt)], strict=True)
    ]


def is_clear(measured: Quantity, bound: float, looks: int, *, rising: bool = False) -> bool:
    """Whether the interval at ALPHA / looks, and the ordinary one, both lie to one side of the bound."""
    if not isinstance(measured, Traced) or measured.low is None or measured.high is None:
        return False
    if measured.trials:
        hits = scipy.stats.binomtest(round(measured.value * measured.trials), measured.trials)
        low, high = hits.proportion_ci(1 - ALPHA / looks, "exact")
    else:
        blocks = len(measured.jackknife)
        error = float(np.sqrt((blocks - 1) * np.var(measured.jackknife))) if blocks > 1 else 0
        if not error > ROUNDING * (1 + abs(measured.value)):  # the prompts so far may just happen to agree
            return False
        reach = scipy.stats.t.ppf(1 - ALPHA / looks / 2, blocks - 1) * error
        low, high = measured.value - reach, measured.value + reach
        if rising:  # The circuit's own damage may be the noise. Of a bias in 1/√n, the jackknife sees half.
            low -= max(0, 2 * (blocks - 1) * float(np.mean(measured.jackknife)))
    return bool(bound < min(low, measured.low) or (not rising and bound > max(high, measured.high)))
