"""From a model and a task to a circuit: rank the model's parts, and draft a claim from the best."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ._claim.claim import Claim
from ._deferred import for_tables
from ._discovery.choosing import halves, short_prefix
from ._discovery.ranking import Level, Ranked, checked_steps, ranked, require_corrupt
from ._errors import ClaimError, Inconclusive, MissingInput, UnknownKey, brief, counted, is_number, plain
from ._metrics.dictionaries import require_reconstruction
from ._parts.dictionary import Dictionary
from ._parts.kinds import KINDS
from ._prompts.task import Task
from ._spec.circuit import Circuit
from ._spec.components import parse
from ._spec.method import whole_number
from ._study.sample import ROUNDING

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

__all__ = ["Ranking", "draft", "rank"]


def rank(model: Any, task: Task, kind: str | Dictionary = "heads", *, steps: int = 5) -> Ranking:
    """Estimate how much each part supports the answer, by attribution with integrated gradients.

    `kind` is "heads", "nodes" (heads and MLPs), "edges", "neurons" or a Dictionary. The gradient is averaged
    over `steps` inputs between the corrupt and the clean prompts; with 1 it is that of the clean prompts.
    """
    level, steps = Level.named(kind), checked_steps(steps)
    claim = Claim(model, task, level.example(), ablation="resample")
    require_corrupt(claim._study.sample)
    with _as_bad_input(), claim._opened() as study:
        require_reconstruction(study)
        study.sample.require_behaviour(enough=False)
        return Ranking(ranked(study, study.sample, level, steps), level)


def draft(
    model: Any,
    task: Task,
    kind: str | Dictionary = "heads",
    *,
    faithfulness: float = 0.8,
    ablation: str | None = "resample",
    steps: int = 5,
    seed: int = 0,
) -> Claim:
    """A claim whose circuit is a short prefix of the ranking that reaches `faithfulness` in real runs.

    The circuit is chosen on one half of the prompts, and the claim holds the other half.
    """
    level, steps = Level.named(kind), checked_steps(steps)
    if not is_number(faithfulness := plain(faithfulness)) or faithfulness <= 0:
        raise ClaimError(f"faithfulness is {brief(faithfulness)}. Give a share above 0, such as 0.8.")
    whole = Claim(model, task, level.example(), ablation=ablation or "resample", seed=seed)
    study = whole._study
    require_corrupt(study.sample)
    first, second = halves(study.sample.prompts, study.rng("halves"))
    choosing = whole.replace(task=task._with_rows(prompt.fields for prompt in first), controls=0)
    with _as_bad_input(), whole._opened(), choosing._opened() as half:
        require_reconstruction(study)
        study.sample.require_behaviour()
        found = ranked(half, half.sample, level, steps)
        circuit, reached = _faithful_prefix(choosing, found, faithfulness)
    held_out = [prompt for prompt in study.resolved(task).held_out if not prompt.identities & found.chosen_on]
    dropped = study.resolved(task).dropped
    return whole.replace(
        task=task._with_rows((prompt.fields for prompt in (*second, *held_out)), task.related),
        circuit=circuit,
        source=f"Drafted by attribution on {counted(len(first), 'other prompt')}, "
        f"where its faithfulness is {reached:.2f}."
        + (f" Left out as invalid: {counted(dropped, 'row')}." if dropped else ""),
    )


def _faithful_prefix(claim: Claim, found: Ranked, target: float) -> tuple[Circuit, float]:
    measured: dict[int, float] = {}
    length = len(found.order)

    def reaches(count: int) -> bool:
        if not len(circuit := found.connected(found.order[:count])):
            return False
        try:
            measured[count] = (
                claim.replace(circuit=circuit).measure("output_variants")["output_variants"].value
            )
        except Inconclusive:
            if count == length:
                raise
            return False  # the scope of neurons grows with the prefix, so a longer one may be measurable
        return measured[count] >= target - ROUNDING

    if (count := short_prefix(length, reaches)) is None:
        best = max(measured, key=measured.__getitem__)
        raise ClaimError(
            f"No prefix of the ranking that was tried reaches faithfulness {target:g}. The best, with "
            f"{counted(best, 'part')}, has {measured[best]:.2f}. Ask for less."
        )
    return found.connected(found.order[:count]), measured[count]


class Ranking:
    """A signed score for each part. A positive one supports the answer."""

    def __init__(self, found: Ranked, level: Level) -> None:
        self._found, self._level = found, level
        self.scores: Mapping[str, float] = _Scores(found, level)

    def top(self, count: int) -> Circuit:
        """The parts whose scores are largest by magnitude."""
        return self._found.top(whole_number("The number of parts to keep", count, 1, len(self.scores)))

    def to_frame(self) -> DataFrame:
        """A row for each part, the largest first, with its `name`, `kind` and `score`."""
        pandas = for_tables("pandas", "to_frame()")
        rows = [(str(part), part.kind, self._found.scores[part]) for part in self._found.order]
        return pandas.DataFrame(rows, columns=["name", "kind", "score"])

    def plot(self, count: int = 20) -> Figure:
        """The largest scores, as bars."""
        from ._report.charts.rankings import largest_scores

        shown = self._found.order[: whole_number("The number of bars", count, 1, 200)]
        return largest_scores({str(part): self._found.scores[part] for part in shown}, self._counted)

    def __repr__(self) -> str:
        first = [f"{part} {self._found.scores[part]:+.3g}" for part in self._found.order[:5]]
        return f"<Ranking of {self._counted}: {', '.join(first)}>"

    @property
    def _counted(self) -> str:
        return f"{len(self.scores):,} {' and '.join(f'{KINDS[kind].noun}s' for kind in self._level.kinds)}"


class _Scores(Mapping[str, float]):
    """By name, the largest first. A part may be looked up by any name that a circuit takes for it."""

    def __init__(self, found: Ranked, level: Level) -> None:
        self._found, self._named = (
            found,
            {level.dictionary.name: level.dictionary} if level.dictionary else {},
        )

    def __getitem__(self, name: Any) -> float:
        try:
            ((part, position),) = parse(name, self._named)
            if position is None:
                return self._found.scores[part]
        except (KeyError, ValueError):
            pass
        raise UnknownKey(
            f"The ranking has no part {brief(name)}. Its parts have names like {next(iter(self))!r}."
        )

    def __iter__(self) -> Iterator[str]:
        return map(str, self._found.order)

    def __len__(self) -> int:
        return len(self._found.scores)

    def __repr__(self) -> str:
        return repr({str(part): self._found.scores[part] for part in self._found.order})


@contextmanager
def _as_bad_input() -> Iterator[None]:
    """What would leave a test inconclusive leaves nothing to return here."""
    try:
        yield
    except Inconclusive as error:
        raise MissingInput(str(error)) from None
