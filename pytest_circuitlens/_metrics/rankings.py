"""Metrics about attribution: how good a ranking is at every size, and whether it finds a better circuit."""

from __future__ import annotations

import copy
from collections.abc import Iterator

from .._deferred import np
from .._discovery.choosing import halves
from .._discovery.level import Level
from .._discovery.ranking import Ranked, checked_steps, ranked, require_corrupt
from .._errors import NotApplicable, counted, first_few
from .._parts.names import parse
from .._record.record import Entry
from .._spec.catalogue import Facts
from .._spec.plots import Curve, Numbers, Plot
from .._spec.results import Finding
from .._spec.scope import Scope
from .._study.bootstrap import quantity
from .._study.study import Study
from .declaring import built_in
from .faithfulness import faithfulness_draws

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # the circuit sizes of the MIB benchmark
MOST_NAMED = 200  # the most parts that the details list


def _plot(entry: Entry, shares: Numbers, by_magnitude: Numbers, by_signed_score: Numbers) -> Iterator[Plot]:
    yield Curve(
        shares,
        {"by magnitude": by_magnitude, "by signed score": by_signed_score},
        levels={"full model": 1},
        xscale="log_percent",
        name="ranking-curve",
        title="Faithfulness of the top of the ranking",
        caption="The best-scored parts alone, in growing shares. On the horizontal line they score as the full model "
        "does. By signed score the parts that oppose the answer come last, so that curve can rise above it.",
        xlabel="share of the parts kept",
        ylabel="faithfulness",
    )


@built_in({"cpr": Facts("high"), "cmd": Facts("low")}, plot=_plot)
def ranking_curve(study: Study) -> Finding:
    """How faithful the top of the circuit's ranking is at each size: the two areas of the MIB benchmark.

    Use it to judge a method of circuit discovery, and not one circuit. The circuit must carry scores, as one
    from `discovery.rank(...).top(n)` does. `cpr` is the area under the curve of faithfulness, and `cmd` is
    the area between the curve and 1.

    Does not show: That the claim's own circuit is faithful. The largest sizes give most of each area.
    """
    found, whole = _ranking_of(study)
    signed = sorted(found.scores, key=lambda part: -found.scores[part])
    sizes = [int(share * len(signed)) for share in SHARES]
    tops = [found.connected(order[:size]) for order in (signed, found.order) for size in sizes[:-1]]
    draws = faithfulness_draws(whole, study.sample, tops).reshape(2, len(sizes) - 1, -1)
    # The largest size needs no run: it is the full model, whose faithfulness is 1.
    by_sign, by_magnitude = np.concatenate([draws, np.ones_like(draws[:, :1])], 1)
    cpr, cmd = (quantity(np.trapezoid(curve, SHARES, axis=0)) for curve in (by_sign, abs(1 - by_magnitude)))
    curve = ", ".join(
        f"{size:,}: {value:z.2f}" for size, value in zip(sizes, by_magnitude[:, 0], strict=True)
    )
    return Finding(
        {"cpr": cpr, "cmd": cmd},
        {
            "shares": list(SHARES),
            "sizes": sizes,
            "by_signed_score": by_sign[:, 0].tolist(),
            "by_magnitude": by_magnitude[:, 0].tolist(),
        },
        [f"Faithfulness by the number of {whole.scope.name} kept, the largest scores first: {curve}."],
    )


def _ranking_of(study: Study) -> tuple[Ranked, Study]:
    """Return the scores that the circuit carries, and a copy of the study whose scope is everything that they rank."""
    given = study.circuit.provenance.scores
    scores = {
        part: score
        for name, score in given.items()
        for part in ([member.part for member in parse(name)] if isinstance(name, str) else [name])
    }
    if not scores:
        raise NotApplicable(
            "The circuit carries no scores. Take it from discovery.rank(...).top(n), or from a graph file that "
            "scores its edges, or with top_k, its nodes."
        )
    whole = copy.copy(study)
    whole.scope = Scope.of(scores, study.shape, mlps=study.circuit.mlps)
    if len(scores) != whole.scope.size or not scores.keys() >= set(study.circuit.parts):
        raise NotApplicable(
            f"The curve needs a score for each of the {whole.scope.size:,} {whole.scope.name} and for nothing "
            f"else, and the circuit carries {len(scores):,}. Rank them all on this model, and add no other part."
        )
    return Ranked(scores), whole


@built_in({"rival_advantage": Facts("low")})
def rival(study: Study, *, steps: int = 5) -> Finding:
    """How much more faithful a circuit of the same size is when attribution chooses it.

    Use it to see whether attribution patching finds a better circuit than yours. The rival is chosen on half
    of the prompts, and both are judged on the other half. Above 0, the rival is more faithful.

    Does not show: That no better circuit exists: the rival is one estimate, from half of the prompts.

    Parameters
    ----------
    steps : int, default 5
        The number of steps of integrated gradients in the ranking that chooses the rival.
    """
    circuit, scope, steps = study.circuit, study.scope, checked_steps(steps)
    if (
        "direction" in scope.kinds
        or len(scope.dictionaries) > 1
        or ("feature" in scope.kinds and scope.kinds[1:])
    ):
        raise NotApplicable(
            "A rival is ranked among heads, MLPs, neurons, edges or one dictionary's features, and this circuit "
            f"has {scope.name}."
        )
    study.require_rest()
    require_corrupt(study.sample)
    first, second = halves(study.sample.prompts, study.rng("halves"))
    choosing = study.subset(f"the first half of {study.sample.name}", first)
    judging = study.subset(f"the second half of {study.sample.name}", second)
    judging.require_enough_prompts()
    found = ranked(study, choosing, Level(scope.kinds, *scope.dictionaries), steps)
    in_scope = [part for part in found.order if scope.covers(part)]
    other = found.circuit(in_scope[: len(circuit)])
    own, theirs = faithfulness_draws(study, judging, [circuit, other])
    study.sample.ablated = True
    only_rival, only_circuit = (
        [str(part) for part in one.parts if part not in lacking]
        for one, lacking in ((other, set(circuit.parts)), (circuit, set(other.parts)))
    )
    placed = any(member.position for member in circuit.members)
    return Finding(
        {"rival_advantage": judging.bootstrap.finished(quantity(theirs - own))},
        {
            "faithfulness": float(own[0]),
            "rival_faithfulness": float(theirs[0]),
            "only_in_rival": only_rival[:MOST_NAMED],
            "only_in_circuit": only_circuit[:MOST_NAMED],
            "shared": len(circuit) - len(only_circuit),
        },
        [
            f"On {counted(len(second), 'prompt')} that the rival was not chosen on, its faithfulness is "
            f"{theirs[0]:z.2f} and the circuit's is {own[0]:z.2f}.",
            f"The rival has {first_few(only_rival, 8)} in place of {first_few(only_circuit, 8)}."
            if only_rival
            else "The two have the same parts.",
        ],
        ["The rival keeps its parts at every position, and the circuit does not, which favours the rival."]
        * placed,
    )
