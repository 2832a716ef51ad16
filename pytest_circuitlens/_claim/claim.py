"""Claim: binds a model, a task, a circuit and a method, and measures them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from msgspec import UNSET

from .._deferred import np
from .._errors import ClaimError, Inconclusive, NotApplicable, brief, counted, is_number, plain
from .._machine import TURNS
from .._metrics import measure
from .._metrics.dictionaries import require_reconstruction
from .._models.workspace import current_workspace
from .._parts.direction import Direction
from .._prompts.task import Task
from .._record.record import Description, MethodUsed, Source
from .._spec.catalogue import metric_named
from .._spec.circuit import Circuit
from .._spec.components import sites_of
from .._spec.method import Method
from .._spec.prompt import Prompt
from .._spec.protocol import Check, plan
from .._spec.run import Run
from .._spec.threshold import Threshold
from .._study.damage import missing_heads
from .._study.sample import Sample
from .._study.study import Study
from .early import settled_early
from .measurement import Measurement
from .verdicts import Outcome, Verdict, Verdicts, verdict_on
from .watching import unwatched, watcher

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

    from .._models.model import Model
    from .._parts.dictionary import Dictionary

# While a metric runs, the identities of the prompts that chose its claim's circuit.
_MEASURING: ContextVar[frozenset[str] | None] = ContextVar("measuring", default=None)


class Claim:
    """In this model, this circuit carries this task, as judged by this method.

    `model` is a hub name (`name@revision` too), a folder, a Hugging Face model or a TransformerBridge.
    Building a claim loads nothing. `ablation` and `controls` have their defaults when None.
    With `adaptive`, a threshold is judged on as few of the prompts as settle it.
    `allow` lists flags, such as "padded", that the claim accepts: they are reported, and fail nothing.
    """

    def __init__(
        self,
        model: Any,
        task: Task,
        circuit: Any,
        *,
        ablation: str | None = None,
        controls: int | None = None,
        seed: int = 0,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        engine: str = "auto",
        title: str | None = None,
        source: str | None = None,
        adaptive: bool = False,
        allow: Sequence[str] = (),
    ) -> None:
        if not isinstance(model, str | os.PathLike) and not hasattr(model, "named_parameters"):
            raise ClaimError(
                f"A claim's model is a hub name, a folder or a loaded model, not {brief(model)}. "
                "Name one in the claim, or run pytest with --model."
            )
        if not isinstance(task, Task):
            raise ClaimError(
                f"A claim's task is a Task, not {brief(task)}. "
                "Use Task(rows), Task.load(path) or a built-in one such as tasks.ioi()."
            )
        if not isinstance(title, str | None) or not isinstance(source, str | None):
            raise ClaimError("A claim's title and source are text.")
        self._given_model = model
        self._task = task
        self._circuit = Circuit(circuit)
        self._method = Method(
            ablation, controls, seed, {} if options is None else options, engine, adaptive, allow
        )
        self._title, self._source = title, source
        self._workspace = current_workspace()
        # What pytest's flags changed; replace() carries these along.
        self._stated_model: str | None = None
        self._overrides: tuple[str, ...] = ()
        self._prompt_count: int | None = None
        self._seen = self._circuit._fitted_on
        self._is_new = True  # so it asks the hub anew, whatever an earlier claim was told
        self._bound: Study | None = None
        self._lent: TransformerBridge | None = None
        self._measured: dict[tuple[Any, ...], Measurement] = {}

    @property
    def model(self) -> TransformerBridge:
        """The model itself. Later runs honour the hooks that you add to it and the weights that you change."""
        with TURNS:
            if test := watcher():
                test.lending(self)
            self._lent = self._model.lend()
        return self._lent

    @property
    def task(self) -> Task:
        return self._task

    @property
    def circuit(self) -> Circuit:
        return self._circuit

    @property
    def prompts(self) -> tuple[Prompt, ...]:
        """The prompts that are not held out, as this model runs them."""
        return self._sample.prompts

    @property
    def ablation(self) -> str:
        """The ablation in use, which by default depends on whether the task has corrupt prompts."""
        return self._study.ablation

    @property
    def seed(self) -> int:
        return self._method.seed

    @property
    def engine_name(self) -> str:
        """Which engine runs this claim: "incremental" or "hooks"."""
        with self._opened() as study:
            return study.runner.engine_name

    def scores(
        self,
        *,
        only: Any = None,
        without: Any = None,
        restore: Any = None,
        add: Any = None,
        strength: float = 1.0,
        prompts: Iterable[Any] | None = None,
    ) -> np.ndarray:
        """Each prompt's score in one run; with no argument, in the full model.

        `only`, `without` or `restore` takes a Circuit, a name or a list of names, and `without` also a
        NeuronMask. `add` steers with directions or features. `strength` scales the change: 0 makes none.
        `prompts` are other prompts from the task's templates, run with the task's own means.
        """
        return self._per_prompt(
            "score", {"only": only, "without": without, "restore": restore, "add": add}, prompts, strength
        )

    def measure(self, metric: str, **options: Any) -> Measurement:
        """Measure a metric by name, or raise Inconclusive. Keywords override the claim's `options`."""
        entry, chosen = metric_named(metric), self._method.options_of(metric, options)
        with self._measuring() as study:
            # The user's functions may read any state, or be redefined, so what they gave serves one call.
            given = [
                one
                for value in chosen.values()
                for one in (value if isinstance(value, list | tuple) else [value])
            ]
            others = tuple(
                value for value in given if isinstance(value, Task)
            )  # their text does not tell them apart
            tasks = (self._task, *self._task.related, *others)
            is_users = not entry.built_in or any(callable(task.score) for task in tasks)
            key = (metric, repr(chosen), others, study.runner.call if is_users else study.state)
            if key not in self._measured:
                description = self._description(study)
                try:
                    finding = measure(study, entry, chosen, self._standing_in)
                except Inconclusive as error:
                    error.measurement = Measurement(metric, error.measurement, chosen, description)
                    raise
                self._measured[key] = Measurement(metric, finding, chosen, description)
            return self._measured[key]

    def judge(self, *tests: str | Threshold) -> Verdicts:
        """The verdicts of protocols, metrics and thresholds. A missed threshold raises nothing.

        In a test they are recorded, and compared with the baseline if there is one.
        """
        if not tests:
            raise ClaimError("Say what to judge, as in claim.judge('D01') or claim.judge(d > 0.8).")
        names = [test for test in tests if isinstance(test, str) and not {"<", ">"} & set(test)]
        checks = plan(names, [test for test in tests if test not in names])
        claim = test.stopping_as_asked(self) if (test := watcher()) else self
        with claim._opened():
            verdicts = Verdicts(claim._judged(check) for check in checks)
        if test:
            test.record(claim, verdicts)
        return verdicts

    def replace(self, **changes: Any) -> Claim:
        """A copy with some of Claim's arguments changed."""
        arguments = self._arguments()
        if unknown := [name for name in changes if name not in arguments]:
            raise ClaimError(f"A claim has no {unknown[0]!r} to replace. It has: {', '.join(arguments)}.")
        with self._workspace.active():
            changed = Claim(**(arguments | changes))
        changed._prompt_count = self._prompt_count
        changed._seen |= _MEASURING.get() or frozenset()  # a control is judged on its circuit's prompts
        changed._overrides = tuple(name for name in self._overrides if name not in changes)
        if "model" not in changes:
            changed._stated_model, changed._lent, changed._is_new = (
                self._stated_model,
                self._lent,
                self._is_new,
            )
        return changed

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        protocols: Iterable[str] = ("D01",),
        thresholds: Iterable[str | Threshold] = (),
        known_failures: Mapping[str, str] | None = None,
        skip: Mapping[str, str] | None = None,
        keep: Iterable[str] | None = None,
    ) -> None:
        """Write a `*.claim.toml` file at `path` that pins the model's revision, with the prompts beside it.

        It tests the `protocols` and `thresholds`. `known_failures` and `skip` map a quantity to a reason. Of the
        rows, only the fields that the claim reads are written, and those named in `keep`. Unless `keep` is given,
        a warning names the others. A file that is replaced is kept as `.previous` if it has edits of yours.
        """
        from .._claim_file import write_claim_file

        study = self._study
        tasks = (
            self._task,
            *self._task.related,
            *(t for t in self._method.off_target if isinstance(t, Task)),
        )
        write_claim_file(
            path,
            arguments=self._arguments() | {"model": self._model.address(), "ablation": study.ablation},
            protocols=[protocols] if isinstance(protocols, str) else list(protocols),
            thresholds=[thresholds] if isinstance(thresholds, str | Threshold) else list(thresholds),
            known_failures=known_failures or {},
            skip=skip or {},
            prompts={task: study.resolved(task) for task in tasks},
            keep=keep if keep is None else [keep] if isinstance(keep, str) else list(keep),
        )

    def __repr__(self) -> str:
        given = self._given_model
        model = os.fspath(given) if isinstance(given, str | os.PathLike) else type(given).__name__
        size = len(self._circuit)
        verb = "carries" if size == 1 else "carry"
        return f"<Claim: {counted(size, 'component')} of {model!r} {verb} {self._task.name!r}>"

    def _verdict(self, check: Check, **options: Any) -> Verdict:
        """A test's verdict, which when faithfulness is too low also looks for the heads that are missing."""
        verdict, threshold = self._judged(check, **options), check.threshold
        # A negative claim fails because the circuit does too much, so nothing is missing from it.
        is_missed = verdict._outcome == "failed" and not verdict._doubts
        too_low = is_missed and threshold is not None and threshold.comparison[0] == ">"
        if not too_low or verdict.quantity != "output_variants" or verdict.measurement is None:
            return verdict
        with self._opened() as study:
            return verdict_on(verdict.measurement._explained_by(missing_heads(study)), threshold)

    def _judged(self, check: Check, **options: Any) -> Verdict:
        """Judge one threshold, or with none report the metric."""
        metric, threshold = check.metric, check.threshold
        try:
            if self._method.adaptive and threshold is not None:
                chosen = self._method.options_of(metric, options)
                with self._measuring() as study:
                    described = self._description(study)
                    early = settled_early(study, metric, chosen, threshold, self._standing_in, described)
                if early is not None:
                    return early
            return verdict_on(self.measure(metric, **options), threshold)
        except NotApplicable as error:
            if check.required:
                raise NotApplicable(
                    f"The threshold {threshold} does not apply to this claim. {error}", error.measurement
                ) from None
            return Verdict(metric, threshold, "skipped", reason=str(error), measurement=error.measurement)
        except Inconclusive as error:
            outcome: Outcome = "reported" if threshold is None else "inconclusive"
            return Verdict(metric, threshold, outcome, reason=str(error), measurement=error.measurement)

    def _on(self, model: str) -> Claim:
        """This claim, run on another checkpoint of its network."""
        if model == self._given_model:
            return self
        moved = self.replace(model=model)
        moved._is_new = self._is_new = False
        moved._stated_model = None if moved._model is self._model else self._model.name
        return moved

    def _standing_in(self, circuit: Circuit) -> Claim:
        """This claim with a control in its circuit's place. The scope stays."""
        if circuit is self._study.circuit:
            return self
        other = self.replace(circuit=circuit)
        other._study.scope = self._study.scope
        return other

    def _margins(self, *, only: Any = None, prompts: Iterable[Any] | None = None) -> np.ndarray:
        """Above 0 where a prompt is answered right: the answer beats the wrong one, or with none, every token."""
        return self._per_prompt("margin", {"only": only}, prompts)

    def _accepts(self, row: Any) -> Prompt | None:
        """The row as a prompt, if this model can run it with the task's own means and the circuit's positions."""
        study = self._study
        try:
            sample = study.sample_of([row])
            sample.check([study.without(study.circuit), *study.floor_runs])
        except ClaimError:
            return None
        return sample.prompts[0]

    def _per_prompt(
        self, name: str, interventions: dict[str, Any], rows: Iterable[Any] | None, strength: float = 1.0
    ) -> np.ndarray:
        given = {kind: target for kind, target in interventions.items() if target is not None}
        if len(given) > 1:
            raise ClaimError(
                f"A run takes one of only=, without=, restore= and add=, not {' and '.join(given)} together."
            )
        study, run = self._study, Run()
        for kind, target in given.items():
            if not hasattr(target, "_neurons"):
                run = getattr(study, kind)(study.fitted(self._circuit._read(target)))
            elif kind == "without":
                from .._metrics.block_fitting import run_without

                run = run_without(study, target)
            else:
                raise ClaimError(f"A neuron mask can only be ablated. Give it as without=, not as {kind}=.")
        if not is_number(strength := plain(strength)):
            raise ClaimError(
                f"strength is {brief(strength)}. Give a number, such as 0.5 for half of the change."
            )
        if strength != 1 and (run.silenced or not given):
            raise ClaimError(
                "strength scales only=, without=, restore= or add= on a circuit. Give one of those."
            )
        run = replace(run, strength=float(strength)) if run != Run() else run
        sample = self._sample if rows is None else study.sample_of(rows)
        sample.check([run])
        if test := watcher():
            test.ran(self)
        with TURNS, study.opened(sample.prompts, on_edges=run.on_edges):
            if run.dictionaries:
                require_reconstruction(study, run.dictionaries)
            return (sample.scores([run]) if name == "score" else sample.summaries([run])[name])[0]

    def _arguments(self) -> dict[str, Any]:
        parts = {"model": self._given_model, "task": self._task, "circuit": self._circuit}
        return parts | vars(self._method) | {"title": self._title, "source": self._source}

    @property
    def _model(self) -> Model:
        with TURNS:
            if self._is_new:
                self._workspace.models.look_again(self._given_model)
                self._is_new = False
            # Held, since the workspace forgets a loaded model, and the bridge made for it, when no claim has it.
            self._held = self._workspace.models.get(self._given_model, self._lent)
            return self._held

    @property
    def _study(self) -> Study:
        """The parts checked against each other, which needs the tokenizer and configuration but no weights."""
        with TURNS:
            model, study = self._model, self._bound
            if (
                study is None
                or (study.model, study.shape) != (model, model.shape)
                or study.vocabulary is not model.vocabulary()
            ):
                study = Study(model, self._task, self._circuit, self._method, self._prompt_count, self._seen)
                self._bound, self._measured = study, {}
            return study

    @property
    def _sample(self) -> Sample:
        """The user gets a score for each of the task's rows, and a metric for each that is judged."""
        return self._study.listed if _MEASURING.get() is None else self._study.sample

    @contextmanager
    def _measuring(self) -> Iterator[Study]:
        if test := watcher():
            test.ran(self)
        token = _MEASURING.set(self._seen)
        try:
            with unwatched(), self._opened() as study:
                yield study
        finally:
            _MEASURING.reset(token)

    @contextmanager
    def _opened(self) -> Iterator[Study]:
        with TURNS, (study := self._study).opened():
            yield study

    def _description(self, study: Study) -> Description:
        """What is needed to repeat a measurement."""
        model, score, reason = study.model, self._task.score, study.runner.engine_note
        return Description(
            title=str(self._title) if self._title else None,
            source=str(self._source) if self._source else None,
            model=model.name,
            stated_model=self._stated_model,
            revision=model.revision,
            edited=model.edited or UNSET,
            dtype=model.dtype,
            device=model.device,
            engine=study.runner.engine_name,
            engine_note=reason and f"The slower hooks engine ran, because {reason}.",
            shape={"layers": study.shape.layers, "heads": study.shape.heads},
            task=self._task.name,
            score=score if isinstance(score, str) else getattr(score, "__name__", "callable"),
            prompts=len(study.sample.prompts),
            held_out=study.held_out_count,
            dropped=study.resolved(self._task).dropped,
            prompts_hash=study.prompts_hash,
            circuit=study.circuit._listing(),
            size=len(study.circuit),
            kind=study.scope.name,
            scope_share=study.share_of_scope(study.circuit),
            method=MethodUsed(study.ablation, self._method.controls, self.seed),
            stated_controls=self._method.controls,  # a measurement puts the number that ran in `method`
            overrides=list(self._overrides),
            allow=list(self._method.allow) or UNSET,
            parts={name: _source(part) for name, part in study.circuit._named.items()} or UNSET,
        )


def _source(part: Direction | Dictionary) -> Source:
    if isinstance(part, Direction):
        return Source("direction", [str(site) for site in sites_of(part)], part.digest)
    return Source("dictionary", [str(part.site)], part.content_hash)
