"""Sample: one set of prompts under study, with its runs and the checks on whether they can be judged."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from itertools import combinations, compress
from typing import TYPE_CHECKING, Any, NoReturn

from .._deferred import np
from .._errors import ClaimError, Inconclusive, MissingInput, first_few, suggestion
from .._parts.position import Position
from .._prompts.prompt_set import Groups, PromptSet, group_key
from .._prompts.rows import lacking
from .._prompts.task import Score
from .._prompts.tokenising import Vocabulary
from .._spec.components import Component, Member
from .._spec.results import Quantity
from .._spec.run import Run
from .bootstrap import Bootstrap, interval, quantity, ratio
from .predictions import Predictions, quoted

if TYPE_CHECKING:
    from .._runs.readouts import Readout
    from .._runs.runner import Runner
    from .._runs.store import Arrays

FEWEST_PROMPTS, TRUSTED_PROMPTS = 5, 30
ROUNDING = 1e-5  # as a share of the score: a smaller change is the arithmetic's, not the model's


def _doubt(subject: str, draws: np.ndarray) -> str | None:
    """Why a mean is not clearly above 0, or None if it is."""
    low, high = interval(draws)
    if low is not None and low > 0:
        return None
    return f"{subject}, {draws[0]:.3g} [{low:.3g}, {high:.3g}], is not clearly above 0"


class Sample:
    def __init__(
        self,
        name: str,
        prompts: PromptSet,
        score: Score,
        seed: Sequence[int],
        runner: Callable[[], Runner],
        caution: Callable[[str], None],
        vocabulary: Vocabulary,
        empty: Callable[[], Run],
        pieces: Sequence[list[int]] = (),
        is_look: bool = False,
    ) -> None:
        from .._runs.phrases import score_readouts  # imports torch

        self._score_only, self._summary = score_readouts(score, prompts)
        self.name = name  # as it reads in a sentence: "the held-out prompts of ioi"
        self.prompts = prompts.prompts
        self.bootstrap = Bootstrap(
            [prompt.clean_ids for prompt in self.prompts],
            seed,
            [group_key(prompt)[0] for prompt in self.prompts],
        )
        self.mean = self.bootstrap.mean
        self.ablated = False  # whether a run has used an ablation since this was last reset
        self._set, self._score, self._runner, self._caution = prompts, score, runner, caution
        self._vocabulary, self._empty = vocabulary, empty
        self._warned = False
        self.pieces = pieces  # rows that are run, and kept, apart, so that a later look reuses them
        self._is_look = is_look

    @property
    def digest(self) -> str:
        return self._set.digest

    @property
    def groups(self) -> Groups:
        """The prompts over which each ablation mean is taken."""
        return self._set.groups

    @property
    def clean_ablation(self) -> str:
        """The default where there are no corrupt prompts. A prompt that is alone in its group has no mean there."""
        return "overall_mean" if self._alone("clean_mean") else "clean_mean"

    @property
    def full(self) -> np.ndarray:
        """The full model's score on each prompt."""
        return self.scores([Run()])[0]

    @property
    def performance(self) -> dict[str, Quantity]:
        """How well the full model does the task. A logit difference can stay while the answer itself is lost."""
        if not self._has_score:
            return {}
        summary = self.summaries([Run()])
        score = summary["score"][0]
        found = {"full_score": self.bootstrap.finished(quantity(self.mean(score), by_prompt=score))}
        if self.has_answers:
            found["full_accuracy"] = self.bootstrap.share(summary["says_answer"][0] > 0)
            found["answer_probability"] = self.bootstrap.finished(
                quantity(self.mean(np.exp(summary["log_answer"][0])))
            )
        return found

    @property
    def has_answers(self) -> bool:
        return bool(self.prompts[0].answer_ids)

    @property
    def _has_score(self) -> bool:
        return self.has_answers or callable(self._score) or self._score == "top_prob"

    def _no_answers(self) -> MissingInput:
        cure = lacking("answer", self.prompts[0].fields)
        return MissingInput(
            f"This reads the answers of {self.name}. Of the first row, {cure} The score 'top_prob' needs none."
        )

    @property
    def noise(self) -> float:
        return ROUNDING * float(np.maximum(np.abs(self.full), np.abs(self.origin)).mean())

    @property
    def origin(self) -> np.ndarray:
        """Each prompt's score without the behaviour, from which shares of the score are measured."""
        run = self._origin_run()
        return np.zeros(len(self.prompts)) if run is None else self.scores([run])[0]

    @property
    def height(self) -> np.ndarray:
        """The draws of the full model's score above the origin. Divide by this, never by the score."""
        return self.mean(self.full - self.origin)

    def share(self, scores: np.ndarray) -> np.ndarray:
        """[..., prompts] of scores to the draws of their share of the full model's."""
        return ratio(self.mean(scores - self.origin), self.height)

    @property
    def origin_notes(self) -> list[str]:
        if self._origin_run() is None:
            return []
        return [
            f"The score function is not clearly above 0 in the full model ({self.full.mean():.3g}), so shares "
            f"of the score are measured from {self._origin_name}, {self.origin.mean():.3g}."
        ]

    @property
    def predictions(self) -> Predictions:
        summary = self.summaries([Run()])
        return Predictions(self.prompts, summary["top"][0], summary["margin"][0], self._vocabulary)

    def what_it_says(self) -> str:
        """The full model's own predictions, where it is furthest from the answer."""
        summary, predictions = self.summaries([Run()]), self.predictions
        wrong = summary["says_answer"][0] == 0
        examples = predictions.examples(summary["log_answer"][0] - 1000 * wrong)
        return f"{examples} {predictions.commonest(wrong)}" if wrong.any() else examples

    def scores(self, runs: Sequence[Run], label: str = "running") -> np.ndarray:
        """[runs, prompts]."""
        # Single knockouts are many, and no metric needs more of them than the score.
        single = np.array([run.kind == "without" and len(run.members) == 1 for run in runs], bool)
        scores = np.empty((len(runs), len(self.prompts)))
        for readout, chosen in ((self._score_only, single), (self._summary, ~single)):
            if chosen.any():
                scores[chosen] = self._measure(list(compress(runs, chosen)), readout, label)["score"]
        return scores

    def changes(self, runs: Sequence[Run], reference: np.ndarray, label: str) -> np.ndarray:
        """Each run's scores less `reference`, and exactly 0 where they differ only by rounding."""
        changes = self.scores(runs, label) - reference
        return np.where(np.abs(changes) > self.noise, changes, 0)

    def summaries(self, runs: Sequence[Run], label: str = "running") -> dict[str, np.ndarray]:
        """Each is [runs, prompts].

        They are score, log_answer, log_wrong, margin, centred, kl, top, says_answer, top_overlap and same_top.
        """
        found = self._measure(runs, self._summary, label)
        return found if self.has_answers else _WithoutAnswers(found, self._no_answers())

    def margins(self, runs: Sequence[Run], label: str) -> np.ndarray:
        """How far the answer leads the wrong one or, with none, every other token: [runs, prompts]."""
        if self._score == "logit_diff":  # which is the margin, and spares unembedding every token
            return self._measure(runs, self._score_only, label)["score"]
        return self.summaries(runs, label)["margin"]

    def token_losses(self, runs: Sequence[Run], label: str) -> np.ndarray:
        """−log P of each token after the first, and 0 past a prompt's end: [runs, prompts, positions − 1]."""
        from .._runs.readouts import TokenLosses

        return self._measure(runs, TokenLosses(max(len(p.clean_ids) for p in self.prompts)), label)["losses"]

    def outputs(self, parts: Sequence[Component | Member]) -> dict[Any, np.ndarray]:
        """What these parts hold in the full run, at a member's position or else the last token: [prompts, width]."""
        from .._runs.readouts import Outputs

        members = {part: part if isinstance(part, Member) else Member(part) for part in parts}
        ordered = tuple(sorted(set(members.values()), key=str))
        found = self.read(Outputs(ordered))
        values = {member: found[str(number)] for number, member in enumerate(ordered)}
        return {part: values[member] for part, member in members.items()}

    def read(self, readout: Readout, label: str = "reading activations") -> Arrays:
        """A readout of the full run."""
        return self._runner().measure(self._set, [Run()], readout, label)[0]

    def require_enough_prompts(self) -> None:
        if (count := self.bootstrap.distinct) < FEWEST_PROMPTS:
            errs = self.has_answers and not self.predictions.mostly_right
            mistakes = f" The model also errs. {self.predictions.advice()}" if errs else ""
            raise Inconclusive(
                f"There are too few distinct prompts: {count} among {self.name}. Give at least "
                f"{FEWEST_PROMPTS}, and better {TRUSTED_PROMPTS} or more.{mistakes}"
            )
        if count < TRUSTED_PROMPTS and not self._is_look:
            self._caution(
                f"Only {count} of {self.name} are distinct, so the intervals are too narrow. Use "
                f"{TRUSTED_PROMPTS} or more."
            )

    def require_behaviour(self, *, enough: bool = True) -> None:
        """A circuit cannot carry what the model does not do, and a ratio of two negatives must never pass."""
        if enough:
            self.require_enough_prompts()
        has_wrong = bool(self.prompts[0].wrong_ids)
        # A score function with no zero of its own cannot say whether the answers are right. The margin can.
        shifted = self._origin_run() is not None
        found = None
        if not shifted:
            found = _doubt("its mean score", self.mean(self.full))
        elif has_wrong:
            found = _doubt("the answer's mean lead over the wrong one", self.mean(self.predictions.margins))
        by_top_token = self.has_answers and not has_wrong and self._score != "top_prob"
        if not found and by_top_token and not self.predictions.mostly_right:
            right = (self.predictions.margins > 0).sum()
            found = f"the answer is its top token on only {right} of {len(self.prompts)} prompts"
        if found:
            advice = self.predictions.advice() if self.has_answers else "Check the score function."
            raise Inconclusive(f"The model does not do the task on {self.name}: {found}. {advice}")
        if shifted:
            self.denominator(
                self.height,
                f"the score function less {self._origin_name}",
                "Make the function higher for a better answer, and use corrupt prompts that remove the "
                "behaviour.",
            )

    def denominator(self, draws: np.ndarray, meaning: str, hint: str) -> np.ndarray:
        """These draws, if it is safe to divide by them."""
        low, high = interval(draws)
        if low is None or low <= self.noise:
            raise Inconclusive(
                f"On {self.name}, {meaning} is {draws[0]:.3g} [{low:.3g}, {high:.3g}], which is not clearly "
                f"above 0, so a share of it means nothing. {hint}"
            )
        return draws

    def worst(self, values: np.ndarray, count: int = 2) -> str:
        """The prompts with the lowest values."""
        return " and ".join(
            dict.fromkeys(quoted(self.prompts[row]) for row in np.argsort(values, kind="stable")[:count])
        )

    def shortfall(self, subject: str, scores: np.ndarray) -> str:
        """A sentence on the prompts where these scores are furthest under the full model's."""
        gaps = scores - self.full
        if not (short := int((gaps < -self.noise).sum())):
            return f"{subject} falls short of the full model on no prompt."
        return f"{subject} falls furthest short of the full model on {self.worst(gaps, min(short, 2))}."

    def check(self, runs: Sequence[Run]) -> None:
        """Refuse runs that these prompts cannot give. Needs no weights."""
        self.check_positions({m.position for run in runs for m in run.members if m.position}, MissingInput)
        ablations = {run.ablation for run in runs} - {None}
        self.ablated |= bool(ablations)
        for dictionaries in {run.dictionaries for run in runs}:
            for one, other in combinations(dictionaries, 2):
                if one.site == other.site:
                    raise ClaimError(
                        f"The dictionaries {one.name} and {other.name} are both at {one.site}, and each is the whole "
                        "of it, so their features overlap. Make a claim for each."
                    )
        restores = any(run.reads == "corrupt" for run in runs)
        if self.prompts[0].corrupt_ids is None and (restores or ablations & {"mean", "resample"}):
            use, hint = "Restoring", ""
            if not restores:
                use, hint = (
                    f"The ablation {min(filter(None, ablations))}",
                    f", or use ablation={self.clean_ablation!r}",
                )
            raise MissingInput(
                f"{use} needs corrupt prompts, and {self.name} have none. "
                f"Add a `corrupt` field to each row{hint}."
            )
        for ablation in sorted(ablations & {"mean", "clean_mean"}, key=str):
            self._check_groups(ablation)
        if "overall_mean" in ablations and all(len(p.clean_ids) < 2 for p in self.groups.overall.prompts):
            raise MissingInput(
                f"overall_mean averages the tokens after the first, and {self.name} have none. Give longer "
                "prompts, or use ablation='zero'."
            )
        named = {
            m.position for run in runs if run.ablation == "overall_mean" for m in run.members if m.position
        }
        for position in sorted(named):
            if first := [prompt for prompt in self.prompts if prompt._token_at(position) == 0]:
                raise MissingInput(
                    f"overall_mean leaves the first token as it is, and @{position} is that token in "
                    f"{quoted(first[0])}. Give the task bos=True, or use another ablation."
                )

    def check_positions(self, positions: set[Position], error: type[ClaimError]) -> None:
        for position in sorted(positions):
            if lacking := [prompt for prompt in self.prompts if prompt._token_at(position) is None]:
                names = [*lacking[0].named_tokens, "end"]
                known = not position.name or position.name in names
                hint = "It falls outside the prompt." if known else suggestion(position.name, names)
                raise error(
                    f"The circuit names the position @{position}, which {len(lacking)} of {self.name} lack, "
                    f"such as {quoted(lacking[0])}. {hint} Correct it, or name it in the rows' `positions`."
                )

    def _origin_run(self) -> Run | None:
        """None where 0 means no behaviour: for a built-in score, and for a function that is above it."""
        if not callable(self._score) or not _doubt("the score", self.mean(self.full)):
            return None
        return Run("restore") if self.prompts[0].corrupt_ids else self._empty()

    @property
    def _origin_name(self) -> str:
        return "the corrupt run's score" if self.prompts[0].corrupt_ids else "the empty circuit's score"

    def _check_groups(self, ablation: str | None) -> None:
        groups = self._set.groups
        if strangers := [quoted(prompt) for prompt in self.prompts if group_key(prompt) not in groups]:
            raise ClaimError(
                f"The task has no mean for {first_few(strangers, 3)}: "
                "none of its prompts has that `group` and token count. "
                "Use prompts from the task's templates, with their group, or ablation='resample' or 'overall_mean'."
            )
        if not (alone := self._alone(ablation)):
            return
        found = (
            f"Among {self.name}, no other prompt shares the `group` and token count of {first_few(alone, 3)}"
        )
        if ablation == "clean_mean":
            raise MissingInput(
                f"{found}, so clean_mean would ablate nothing there. Add prompts of that length, merge "
                "groups, add corrupt prompts, or use ablation='overall_mean'."
            )
        message = f"{found}, and in a group of one prompt, mean equals resample. Add prompts or merge groups."
        self._caution(message)
        if not self._warned:
            self._warned = True
            warnings.warn(message, stacklevel=2)

    def _alone(self, ablation: str | None) -> list[str]:
        """The prompts with which no other shares a mean."""
        keys = dict.fromkeys(map(group_key, self.prompts))
        used = [self.groups[key].prompts for key in keys if key in self.groups]
        # clean_mean averages the clean prompts, so a prompt's repeats are no company for it.
        sizes = [len(group if ablation == "mean" else {p.clean_ids for p in group}) for group in used]
        return [quoted(group[0]) for group, size in zip(used, sizes, strict=True) if size == 1]

    def _measure(self, runs: Sequence[Run], readout: Readout, label: str) -> dict[str, np.ndarray]:
        self.check(runs)
        if not self._has_score and readout in (self._summary, self._score_only):
            raise self._no_answers()
        if not self.pieces:
            return _stacked(self._runner().measure(self._set, runs, readout, label))
        sets = (PromptSet(tuple(self.prompts[row] for row in rows), self._set.groups) for rows in self.pieces)
        parts = [_stacked(self._runner().measure(prompts, runs, readout, label)) for prompts in sets]
        order = np.argsort(np.concatenate(self.pieces))
        return {name: np.concatenate([part[name] for part in parts], 1)[:, order] for name in parts[0]}


class _WithoutAnswers(dict[str, "np.ndarray"]):
    """The summaries of prompts that have no answers. Those that would read one raise `refusal`."""

    def __init__(self, found: dict[str, np.ndarray], refusal: MissingInput) -> None:
        super().__init__({name: found[name] for name in ("score", "kl", "top", "top_overlap", "same_top")})
        self._refusal = refusal

    def __missing__(self, name: str) -> NoReturn:
        raise self._refusal


def _stacked(found: list[Arrays]) -> dict[str, np.ndarray]:
    return {name: np.stack([results[name] for results in found]) for name in found[0]}
