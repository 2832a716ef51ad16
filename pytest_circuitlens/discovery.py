"""From a model and a task to a circuit: rank the model's parts, and draft a claim from the best."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ._claim.claim import Claim
from ._discovery.ranking import Level, Ranked, checked_steps, ranked, require_corrupt
from ._errors import Inconclusive, MissingInput, UnknownKey, brief
from ._parts.dictionary import Dictionary
from ._parts.kinds import KINDS
from ._prompts.task import Task
from ._spec.circuit import Circuit
from ._spec.components import parse
from ._spec.method import whole_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

__all__ = ["Ranking", "rank"]


def rank(model: Any, task: Task, kind: str | Dictionary = "heads", *, steps: int = 5) -> Ranking:
    """Estimate how much each part supports the answer, by attribution with integrated gradients.

    `kind` is "heads", "nodes" (heads and MLPs), "edges", "neurons" or a Dictionary. The gradient is averaged
    over `steps` inputs between the corrupt and the clean prompts; with 1 it is that of the clean prompts.
    """
    level, steps = Level.named(kind), checked_steps(steps)
    claim = Claim(model, task, level.example(), ablation="resample")
    require_corrupt(claim._study.sample)
    with _as_bad_input(), claim._opened() as study:
        study.sample.require_behaviour(enough=False)
        return Ranking(ranked(study, study.sample, level, steps), level)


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
        import pandas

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
