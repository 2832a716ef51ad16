"""Metrics about mechanisms: interchange interventions, attention patterns and steering."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import compress
from typing import Any, cast

from .._deferred import np
from .._errors import ClaimError, Inconclusive, NotApplicable, brief, counted, is_number
from .._parts.node import Node
from .._parts.position import as_position
from .._record.record import Entry
from .._spec.catalogue import Bar, Facts
from .._spec.part_set import PartSet
from .._spec.plots import Bars, Numbers, Plot, Scatter, lowest_bars
from .._spec.prompt import token_index
from .._spec.results import MOST_LISTED, Finding, Quantity
from .._spec.run import Run
from .._study.bootstrap import quantity
from .._study.sample import FEWEST_PROMPTS, TRUSTED_PROMPTS
from .._study.study import Study
from .declaring import built_in


def _share_among(study: Study, eligible: np.ndarray, hits: np.ndarray, which: str) -> Quantity | None:
    """Return the share of the eligible prompts that are hits, or None if too few are eligible.

    `hits` is [circuits, prompts], with the claim's circuit first and then its controls.
    """
    prompts = list(compress(study.sample.prompts, eligible))
    if (count := len({prompt.clean_ids for prompt in prompts})) < FEWEST_PROMPTS:
        return None
    if count < min(TRUSTED_PROMPTS, study.sample.bootstrap.distinct):
        study.caution(f"The share is of only {count} distinct prompts, those {which}.")
    return study.sample.bootstrap.share(hits[0], hits[1:, eligible].mean(1), among=eligible)


@built_in(
    {"interchange_accuracy": Facts("high", "unbiased", Bar(">", 0.7, "enough", "interchange accuracy"))},
    default="> 0.7",
)
def interchange(study: Study) -> Finding:
    """Given the circuit's clean values, the model gives the clean answer on the corrupt prompts.

    This is interchange intervention accuracy. It takes the prompts that the model gets right and whose
    corrupt version it does not, and counts those on which patching in the circuit's clean activations brings
    the answer back.

    Does not show: That the model uses these parts when it is left alone: a patch can wake a dormant path.
    """
    sample = study.sample
    full, corrupt = sample.margins([Run(), Run("restore")], "running")
    eligible = (full > 0) & (corrupt <= 0)
    restored = sample.margins([study.restore(circuit) for circuit in study.circuits], "restoring")
    which = "where the full model prefers the answer and the corrupt run does not"
    if (accuracy := _share_among(study, eligible, restored > 0, which)) is None:
        raise Inconclusive(
            f"There are fewer than {FEWEST_PROMPTS} distinct prompts {which}. Write corrupt prompts that lead "
            "the model to the wrong answer."
        )
    explanation = [
        f"Restoring the circuit brings the answer back on {accuracy.value:.0%} of the "
        f"{counted(eligible.sum(), 'prompt')} {which}.",
        f"It does worst on {sample.worst(np.where(eligible, restored[0], np.inf))}.",
    ]
    return Finding({"interchange_accuracy": accuracy}, {"eligible": int(eligible.sum())}, explanation)


def _attention_plot(entry: Entry, by_head: dict[str, float | None]) -> Iterator[Plot]:
    (shown, which), measured = lowest_bars(by_head, "heads"), entry.estimate("attention")
    yield Bars(
        shown,
        levels={"mean": measured.value, "random heads": measured.control},
        xrange=(0, 1),
        name="attention",
        title="Attention by head",
        caption="Each head's mean weight from the query's position to the key's.",
        xlabel=f"attention from {entry.options.get('query')} to {entry.options.get('key')}{which}",
    )


@built_in(Facts("high", "unbiased"), needs_behaviour=False, plot=_attention_plot)
def attention(study: Study, *, query: Any = "end", key: Any = None) -> Finding:
    """The circuit's heads attend from one position to another.

    Use it to test a claim such as "the name movers attend to the indirect object". The value is the attention
    weight, averaged over the heads and the prompts.

    Does not show: That what they read there matters to the answer.

    Parameters
    ----------
    query : str or int, default "end"
        The position that attends: a name from the task, "end", or a token's index.
    key : str or int
        The position that is attended to. It must be given.
    """
    from .._runs.readouts import Attention

    sample, source, target = study.sample, as_position(query), as_position(key)
    if not _heads(study.circuit):
        raise NotApplicable("Only heads attend, and the circuit has none. For edges, use circuit.nodes().")
    if source is None or target is None:
        raise ClaimError("The metric attention needs the options query and key, as in query='end', key='IO'.")
    sample.checks.require_positions({source, target}, ClaimError)
    if all(
        (token_index(prompt, target) or 0) > (token_index(prompt, source) or 0) for prompt in sample.prompts
    ):
        raise ClaimError(
            f"The key @{target} comes after the query @{source} in every prompt, and a head cannot look ahead. "
            "Swap them."
        )
    groups = list(filter(None, map(_heads, study.circuits)))
    heads = tuple(sorted({head for group in groups for head in group}))
    weights = dict(zip(heads, sample.read(Attention(heads, source, target))["attention"].T, strict=True))
    means = np.array([np.mean([weights[head] for head in group], 0) for group in groups])
    measured = quantity(sample.mean(means))
    by_head = {str(head): float(weights[head].mean()) for head in groups[0]}
    least = min(by_head, key=by_head.__getitem__)
    return Finding(
        {"attention": measured},
        {"by_head": by_head},
        [
            f"From @{source}, the circuit's heads put {measured.value:.0%} of their attention on @{target}. "
            f"{least} puts least there, {by_head[least]:.0%}.",
            f"They attend to it least on {sample.worst(means[0])}.",
        ],
    )


def _heads(circuit: PartSet) -> list[Node]:
    return cast(list[Node], circuit.of_kind("head"))


def steering_runs(study: Study) -> list[Run]:
    """Return the runs that add the circuit's directions and features, and then those of each control."""

    def vectors(circuit: PartSet) -> PartSet:
        return circuit.subset(part for part in circuit.parts if part.has_vector)

    if not len(vectors(study.circuit)):
        raise NotApplicable("Only a direction or a feature has a vector to add, and the circuit has neither.")
    return [study.add(own) for own in map(vectors, study.circuits) if len(own)]


def _steering_plot(entry: Entry, full_scores: Numbers, steered_scores: Numbers) -> Iterator[Plot]:
    yield Scatter(
        full_scores,
        steered_scores,
        name="steering",
        title="Steering",
        caption="One point a prompt. On the dashed line steering changes nothing, and above it the score rises.",
        xlabel="score unsteered",
        ylabel=f"score steered at strength {entry.options.get('strength', 1)}",
    )


@built_in(
    {
        "steering_effect": Facts("high", "unbiased"),
        "flip_rate": Facts("high", "unbiased", Bar(">", 0.5, won_by_size=False)),
    },
    default="flip_rate > 0.5",
    needs_behaviour=False,
    plot=_steering_plot,
)
def steering(study: Study, *, strength: float = 1.0) -> Finding:
    """Adding the circuit's directions turns the model towards the task's answers.

    Use it to test a steering vector or a feature. Give the task the answers that you want to steer towards.
    `steering_effect` is the mean change of the score, and `flip_rate` is the share of wrong answers that turn
    right.

    Does not show: That the model uses them unsteered, or that it is otherwise unharmed.

    Parameters
    ----------
    strength : float, default 1.0
        The multiple of the vectors to add. A negative one steers the other way.
    """
    if not is_number(strength):
        raise ClaimError(f"The option strength is {brief(strength)}. Give a number, such as 1 or -2.")
    sample, runs = study.sample, [run.at(strength) for run in steering_runs(study)]
    scores, margins = sample.scores(runs, "steering"), sample.margins([Run(), *runs], "steering")
    effect, wrong = quantity(sample.mean(scores - sample.full)), margins[0] < 0
    flips = _share_among(study, wrong, margins[1:] > 0, "that preferred a wrong answer")
    spoilt = int(((margins[0] > 0) & (margins[1] <= 0)).sum())
    too_few = (
        f"Under {FEWEST_PROMPTS} distinct prompts prefer a wrong answer unsteered, so there is little to flip. "
        "Make the task's answers the behaviour to steer towards, on prompts that do not show it yet."
    )
    listed = slice(None, None, len(wrong) // MOST_LISTED + 1)
    return Finding(
        {"steering_effect": effect, "flip_rate": Quantity(math.nan) if flips is None else flips},
        {
            "eligible": int(wrong.sum()),
            "spoilt": spoilt,
            "full_scores": sample.full[listed].tolist(),
            "steered_scores": scores[0, listed].tolist(),
        },
        [
            f"At strength {float(strength):g}, steering changes the score by {effect.value:+.2f}. It turns "
            f"{(wrong & (margins[1] > 0)).sum()} of {counted(wrong.sum(), 'wrong answer')} right, and {spoilt} "
            "of the right ones wrong."
        ],
        unjudged={"flip_rate": too_few} if flips is None else {},
    )
