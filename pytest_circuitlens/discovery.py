"""Finding a circuit: rank a model's parts by attribution patching, and draft a claim from the best of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ._claim.claim import Claim, binding_of
from ._deferred import for_tables
from ._discovery.choosing import halves, short_prefix
from ._discovery.level import Level
from ._discovery.ranking import Ranked, checked_steps, ranked, require_corrupt
from ._errors import ClaimError, Inconclusive, MissingInput, UnknownKey, brief, counted, is_number, plain
from ._metrics.dictionaries import require_reconstruction
from ._parts.dictionary import Dictionary
from ._parts.kinds import KINDS
from ._parts.names import parse
from ._prompts.mirrors import is_among
from ._prompts.task import Task, with_prompts
from ._spec.circuit import Circuit
from ._spec.method import whole_number
from ._spec.part_set import PartSet
from ._study.sample import ROUNDING

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

__all__ = ["Ranking", "draft", "rank"]


def rank(model: Any, task: Task, kind: str | Dictionary = "heads", *, steps: int = 5) -> Ranking:
    """Estimate how much each part supports the answer, from a few forward and backward passes.

    The method is attribution patching with integrated gradients (EAP-IG, Hanna et al. 2024). A part's score is its
    clean activation minus its corrupt one, times the gradient of the task's score, summed over positions.

    Parameters
    ----------
    model : str, path or model
        As for `Claim`.
    task : Task
        Every row needs a corrupt prompt. A score function of your own must have a gradient.
    kind : {"heads", "nodes", "edges", "neurons"} or Dictionary, default "heads"
        What to rank. "nodes" is heads and MLPs. A dictionary's error is ranked with its features.
    steps : int, default 5
        The gradient is averaged over this many inputs between the corrupt and the clean prompts. With 1, it is the
        gradient on the clean prompts.

    Returns
    -------
    Ranking

    Raises
    ------
    ClaimError
        If the model does not do the task.

    Examples
    --------
    >>> from pytest_circuitlens import discovery
    >>> discovery.rank(model, task, "heads").top(3)
    Circuit(['0.1', '1.2', '2.0'])
    """
    level, steps = Level.named(kind), checked_steps(steps)
    binding = binding_of(Claim(model, task, level.example(), ablation="resample"))
    require_corrupt(binding.study.sample)
    with _as_bad_input(), binding.opened() as study:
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
    """Find a circuit on one half of the prompts, and return a claim about it on the other half.

    The parts are ranked by `rank`. The circuit is a short prefix of that ranking whose faithfulness, measured with
    real ablations, reaches the target. It is not always the shortest, since faithfulness can fall as parts are added.

    Parameters
    ----------
    model : str, path or model
        As for `Claim`.
    task : Task
        It needs corrupt prompts, and at least 10 distinct prompts.
    kind : {"heads", "nodes", "edges", "neurons"} or Dictionary, default "heads"
        What the circuit is made of, as for `rank`.
    faithfulness : float, default 0.8
        The target on the first half. On the second half faithfulness is often lower.
    ablation : str, default "resample"
        The ablation of the search and of the claim. The ranking always estimates "resample".
    steps : int, default 5
        As for `rank`.
    seed : int, default 0
        The seed of the split, and of the claim.

    Returns
    -------
    Claim

    Raises
    ------
    ClaimError
        If the model does not do the task, or no prefix reaches the target.

    Examples
    --------
    >>> from pytest_circuitlens import discovery
    >>> claim = discovery.draft(model, task, faithfulness=0.9)
    >>> list(claim.circuit), len(claim.prompts)
    (['0.1', '1.2', '2.0'], 24)
    """
    level, steps = Level.named(kind), checked_steps(steps)
    if not is_number(faithfulness := plain(faithfulness)) or faithfulness <= 0:
        raise ClaimError(f"faithfulness is {brief(faithfulness)}. Give a share above 0, such as 0.8.")
    whole = Claim(model, task, level.example(), ablation=ablation or "resample", seed=seed)
    study = binding_of(whole).study
    require_corrupt(study.sample)
    first, second = halves(study.sample.prompts, study.rng("halves"))
    choosing = whole.replace(task=with_prompts(task, (prompt.fields for prompt in first)), controls=0)
    with _as_bad_input(), binding_of(whole).opened(), binding_of(choosing).opened() as half:
        require_reconstruction(study)
        study.sample.require_behaviour()
        found = ranked(half, half.sample, level, steps)
        circuit, reached = _faithful_prefix(choosing, found, faithfulness)
    held_out = [prompt for prompt in study.resolved(task).held_out if not is_among(prompt, found.chosen_on)]
    dropped = study.resolved(task).dropped
    return whole.replace(
        task=with_prompts(task, (prompt.fields for prompt in (*second, *held_out)), task.related),
        circuit=circuit,
        source=f"Drafted by attribution on {counted(len(first), 'other prompt')}, "
        f"where its faithfulness is {reached:.2f}."
        + (f" Left out as invalid: {counted(dropped, 'row')}." if dropped else ""),
    )


def _faithful_prefix(claim: Claim, found: Ranked, target: float) -> tuple[PartSet, float]:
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
    """A signed attribution score for each part, as `rank` returns it. A positive score supports the answer.

    Attributes
    ----------
    scores : mapping
        Each part's score by its name, with the largest by magnitude first. Any name that a circuit accepts for a
        part works as a key.

    Examples
    --------
    >>> from pytest_circuitlens import discovery
    >>> ranking = discovery.rank(model, task)
    >>> ranking.scores["0.1"] > ranking.scores["L2H0"] > 0
    True
    """

    def __init__(self, _found: Ranked, _level: Level) -> None:
        self._found, self._level = _found, _level
        self.scores: Mapping[str, float] = _Scores(_found, _level)

    def top(self, count: int) -> Circuit:
        """Return the circuit of the parts whose scores are largest by magnitude.

        The circuit remembers the prompts that were ranked. A pass on those gets the flag `in_sample`.

        Parameters
        ----------
        count : int
            How many parts to keep.

        Returns
        -------
        Circuit

        Examples
        --------
        >>> from pytest_circuitlens import discovery
        >>> discovery.rank(model, task).top(2)
        Circuit(['0.1', '1.2'])
        """
        count = whole_number("The number of parts to keep", count, 1, len(self.scores))
        return Circuit(self._found.top(count))

    def to_frame(self) -> DataFrame:
        """Return the scores as a pandas table. It needs the extra `[tables]`.

        Returns
        -------
        pandas.DataFrame
            A row for each part, the largest first, with its `name`, `kind` and `score`.

        Examples
        --------
        >>> from pytest_circuitlens import discovery
        >>> discovery.rank(model, task).to_frame()["name"][:3].tolist()
        ['0.1', '1.2', '2.0']
        """
        pandas = for_tables("pandas", "to_frame()")
        rows = [(str(part), part.kind, self._found.scores[part]) for part in self._found.order]
        return pandas.DataFrame(rows, columns=["name", "kind", "score"])

    def plot(self, count: int = 20) -> Figure:
        """Draw the largest scores as bars.

        Parameters
        ----------
        count : int, default 20
            How many parts to show, up to 200.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> from pytest_circuitlens import discovery
        >>> discovery.rank(model, task).plot(count=5).savefig("ranking.png")
        """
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
        self._found = found
        self._named = {level.dictionary.name: level.dictionary} if level.dictionary else {}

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
    """There is no verdict here that could be inconclusive, so that becomes an error of the input."""
    try:
        yield
    except Inconclusive as error:
        raise MissingInput(str(error)) from None
