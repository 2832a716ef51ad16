"""Study: a claim's parts checked against each other. It is all that a metric sees."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .._deferred import np
from .._digest import digest
from .._errors import ClaimError, Inconclusive, NotApplicable, counted
from .._parts.dictionary import Feature
from .._parts.direction import Direction
from .._parts.kinds import KINDS
from .._parts.site import ModuleOutput, Site
from .._prompts.prompt_set import Groups, PromptSet, grouped
from .._prompts.task import Task
from .._prompts.tokenising import resolve_rows
from .._spec.circuit import Circuit
from .._spec.components import Component, Member, Node, sites_of
from .._spec.method import Method
from .._spec.prompt import Prompt, TaskPrompts
from .._spec.run import Run
from .._spec.scope import Scope
from .controls import DEFAULT_CONTROLS, random_circuit
from .looks import looks_of
from .overlap import mostly_new, repeats_removed, without_repeats
from .sample import Sample
from .statistics import ActivationStatistics

if TYPE_CHECKING:  # these import torch, and the metrics import this module while tests are collected
    from .._models.model import Model
    from .._runs.runner import Runner
    from .._runs.store import Arrays


class Study:
    runner: Runner  # inside `opened`

    def __init__(
        self,
        model: Model,
        task: Task,
        circuit: Circuit,
        method: Method,
        prompt_count: int | None,
        seen: frozenset[str] = frozenset(),
    ) -> None:
        """`seen` has the identities of the prompts that the circuit was fitted or chosen on."""
        self.seen = seen
        self.model, self.task, self.method, self.shape = model, task, method, model.shape
        self.vocabulary = model.vocabulary()
        self.circuit = self.fitted(circuit)
        self.scope = Scope.of(self.circuit._components, self.shape, mlps=circuit.mlps)
        self.control_count = DEFAULT_CONTROLS if method.controls is None else method.controls
        self.controls_run = 0  # by the metric that is being measured
        self._prompt_count = prompt_count
        self._resolved: dict[Task, TaskPrompts] = {}
        self._cautions: list[str] = []
        self._statistics: tuple[str, ActivationStatistics] | None = None
        self._drawn: tuple[str, list[Circuit]] = "", []
        self.field_warnings: list[str] = []  # they hold for every metric
        self._warn(circuit._notes)
        name, prompts = f"the prompts of {task._called}", self.resolved(task).prompts
        new, notes = mostly_new(prompts, seen, name)
        self.field_warnings += notes
        pieces = looks_of(new, self.rng("looks")) if method.adaptive else []
        self.sample = self._whole = self._sample(name, task, new, grouped(prompts), pieces)
        self.listed = (
            self._sample(name, task, prompts) if notes else self.sample
        )  # all of the task's own rows
        self.listed.check_positions(
            {member.position for member in circuit._members if member.position}, ClaimError
        )
        self.ablation = method.ablation or ("mean" if prompts[0].corrupt_ids else self.sample.clean_ablation)

    # Prompts

    def resolved(self, task: Task) -> TaskPrompts:
        if task not in self._resolved:
            found = self._resolved[task] = self.model.resolve(task, n=self._prompt_count)
            self._warn(found.notes)
        return self._resolved[task]

    def _warn(self, messages: Iterable[str]) -> None:
        for message in messages:
            self.field_warnings.append(message)
            warnings.warn(message, stacklevel=3)

    @cached_property
    def held_out(self) -> Sample | None:
        """The task's held-out prompts as it gives them. To judge on them, pass them through `apart`."""
        prompts = self.resolved(self.task).held_out
        return (
            self._sample(f"the held-out prompts of {self.task._called}", self.task, prompts)
            if prompts
            else None
        )

    @cached_property
    def related(self) -> list[tuple[Task, Sample]]:
        return [
            (
                task,
                self._sample(
                    f"the prompts of the related task {task.name!r}", task, self.resolved(task).prompts
                ),
            )
            for task in self.task.related
        ]

    def apart(self, sample: Sample, judged: Sample | None = None, task: Task | None = None) -> Sample:
        """The rows of `sample` that test generalisation: no repeats of `judged`, and none that chose the circuit."""
        judged = judged or self.listed
        kept, repeats = without_repeats(sample.prompts, judged.prompts, sample.name, judged.name)
        new, notes = mostly_new(kept, self.seen, sample.name)
        for text in (*repeats, *notes):
            self.caution(text)
        return (
            self._sample(sample.name, task or self.task, new, sample.groups) if repeats or notes else sample
        )

    @cached_property
    def held_out_count(self) -> int:
        return len(repeats_removed(self.resolved(self.task).held_out, self.listed.prompts))

    @cached_property
    def prompts_hash(self) -> str:
        samples = filter(None, [self._whole, self.held_out, *(sample for _, sample in self.related)])
        return digest(
            [(sample.digest, [str(prompt.label) for prompt in sample.prompts]) for sample in samples]
        )

    def sample_of(self, rows: Iterable[Any]) -> Sample:
        """Other prompts, ablated with the means of the task's own."""
        prompts = resolve_rows(rows, self.task, self.vocabulary)
        return self._sample("the given prompts", self.task, prompts, self._own_groups)

    def subset(self, name: str, prompts: Iterable[Prompt]) -> Sample:
        """Some of the task's prompts, with the task's means."""
        return self._sample(name, self.task, tuple(prompts), self._own_groups)

    def elsewhere(self, task: Task) -> Study:
        """The circuit without its positions, on another task with that task's own means and no controls."""
        everywhere = Circuit([Member(part) for part in self.circuit._components], mlps=self.circuit.mlps)
        other = Study(self.model, task, everywhere, replace(self.method, controls=0), self._prompt_count)
        possible = other.sample.prompts[0].corrupt_ids or self.ablation in ("zero", "overall_mean")
        chosen = self.method.ablation == "clean_mean"
        other.ablation = self.ablation if possible or chosen else other.sample.clean_ablation
        return other

    @contextmanager
    def looking(self, look: int) -> Iterator[None]:
        """Inside this block the sample is that of the first so many looks. Ablation means still come from all."""
        rows = sorted(row for piece in self._whole.pieces[:look] for row in piece)
        prompts = tuple(self._whole.prompts[row] for row in rows)
        pieces = [np.searchsorted(rows, piece).tolist() for piece in self._whole.pieces[:look]]
        self.sample = self._sample(
            self._whole.name, self.task, prompts, self._own_groups, pieces, is_look=True
        )
        try:
            yield
        finally:
            self.sample = self._whole

    # Runs

    def only(self, circuit: Circuit, ablation: str | None = None) -> Run:
        """The scope is the claim's. Across the two kinds of circuit, it is that of the run's kind."""
        scope = self.scope
        if len(circuit) and circuit._has_edges != scope.on_edges:
            scope = Scope.of(circuit._components, self.shape, mlps=True)
        if scope.obstacle:
            raise NotApplicable(f"The circuit cannot be run alone, because {scope.obstacle}. Use one site.")
        members = frozenset(member for own in circuit._members for member in _in_scope(own, scope))
        return Run("only", members, self._usable(ablation or self.ablation), scope)

    def without(self, circuit: Circuit) -> Run:
        return (
            Run("without", frozenset(circuit._members), self._usable(self.ablation))
            if len(circuit)
            else Run()
        )

    def restore(self, circuit: Circuit) -> Run:
        return Run("restore", frozenset(circuit._members))

    def add(self, circuit: Circuit) -> Run:
        for part in circuit._components:
            if not isinstance(part, Direction | Feature) or getattr(part, "index", 0) is None:
                raise NotApplicable(
                    f"Only a direction or a feature has a vector to add, and {part} is neither."
                )
            # A subspace of a few rows is as likely in a very small model.
            if (
                isinstance(part, Direction)
                and self.shape.layers > 5
                and part._has_a_row_a_layer(self.shape.layers)
            ):
                raise ClaimError(
                    f"The direction {part.name} seems to have a row for each layer, and their sum would be added. Take "
                    "one with Direction.load(..., row=), or sum them yourself."
                )
        return Run("add", frozenset(circuit._members))

    @property
    def empty(self) -> Run:
        return self.only(Circuit())

    @property
    def floor_runs(self) -> list[Run]:
        """The empty circuit's run, or none where nothing can be run alone."""
        return [] if self.scope.obstacle else [self.empty]

    @contextmanager
    def opened(self, others: Iterable[Prompt] = (), *, on_edges: bool = False) -> Iterator[None]:
        """Runs are possible inside this block, on the model as it is when it begins. `others` will be run too."""
        resolved = map(self.resolved, (self.task, *self.task.related))
        prompts = [*others, *(prompt for part in resolved for prompt in (*part.prompts, *part.held_out))]
        longest = max(prompt.longest for prompt in prompts)
        with self.model.opened(
            self.method.engine, longest, on_edges=on_edges or self.scope.on_edges
        ) as self.runner:
            yield

    def remember(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """Keep what was fitted to this model's activations. `key` must cover all else that it depends on."""
        store = self.runner.store
        durable = self.runner.durable and self.runner.call not in map(
            self.runner.stamp, self.scope.dictionaries
        )
        full_key = digest(self.state, key)
        return store.remember(full_key, compute, durable=durable)

    # Circuits

    def fitted(self, circuit: Circuit) -> Circuit:
        fitted = circuit._fitted(self.shape, self.model.name)
        for part in fitted._components:
            if isinstance(part, Feature):
                if part.dictionary.size is None:  # an object that does not state it is tried
                    from .._engines.coder import Coder

                    Coder(part.dictionary, width=self.shape.width_of(part.dictionary.site))
                part.dictionary.checked(part.index or 0)
        for named in fitted._named.values():
            for site in sites_of(named if isinstance(named, Direction) else named.error):
                if isinstance(site, ModuleOutput) and self.model.outline.layers[site.layer].norms_after:
                    raise site.refusal("a norm")
        return fitted

    def in_sample(self, *samples: Sample) -> bool:
        """Whether the circuit, or a direction in it, was fitted or chosen on some of these. If so, with a caution."""
        prompts = [prompt for sample in samples for prompt in sample.prompts]
        if count := sum(bool(prompt.identities & self.seen) for prompt in prompts) if self.seen else 0:
            self.caution(
                f"in_sample: the circuit was fitted or chosen on {count} of these {len(prompts)} prompts, "
                "which flatters it. Judge it on others."
            )
        return bool(count)

    def share_of_scope(self, circuit: Circuit) -> float:
        """Features that never fire on the task do not count, or all the rest would look like a few."""
        dead = sum((d.size or 0) - len(self.statistics.active(d)) for d in self.scope.dictionaries)
        return min(1.0, circuit._weight / max(1, self.scope.size - dead))

    @property
    def statistics(self) -> ActivationStatistics:
        if self._statistics is None or self._statistics[0] != self.state:
            self._statistics = self.state, ActivationStatistics(self.circuit, self._whole.read)
        return self._statistics[1]

    @property
    def state(self) -> str:
        """Names all that the claim's runs depend on and that can change: the model, and the dictionaries."""
        return digest(
            self.runner.key, [self.runner.stamp(dictionary) for dictionary in self.scope.dictionaries]
        )

    def population(self, kind: str) -> list[Component]:
        """The parts of this kind that the circuit's are compared with. Edges and directions are too many to list."""
        if kind == "feature":
            return [Feature(d, int(n)) for d in self.scope.dictionaries for n in self.statistics.active(d)]
        return [*self.scope.nodes(kind)] if KINDS[kind].site else []

    def control(self, purpose: str, number: int, *, overlap: bool = False) -> Circuit:
        """A seeded random circuit like the claim's."""
        rng = self.rng(purpose, number)
        return random_circuit(self.circuit, self.scope, rng, overlap=overlap, statistics=self.statistics)

    @property
    def circuits(self) -> list[Circuit]:
        """The claim's circuit, and then its controls."""
        if short := [len(control) for control in self._controls if len(control) < len(self.circuit)]:
            self.caution(
                f"Too little is left outside the circuit, so its controls have "
                f"{counted(min(short), 'component')}, not {len(self.circuit)}."
            )
        if self.control_count and len(self.circuit) and not self._controls:
            self.caution(
                "Nothing is left outside the circuit to draw a random one from, so there is no control."
            )
        self.controls_run = len(self._controls)
        return [self.circuit, *self._controls]

    def require_rest(self) -> None:
        if not len(self.circuit):
            raise Inconclusive(
                "The circuit is empty, so it cannot be compared with the rest. Name its components."
            )
        if self.circuit._weight >= self.scope.size:
            raise Inconclusive(
                f"The circuit holds every {self.scope.unit}, so nothing is left to compare it with. Claim less."
            )

    def rng(self, purpose: str, number: int = 0) -> np.random.Generator:
        """Each purpose has a stream of its own, so that one metric's draws never shift another's."""
        return np.random.default_rng([*self._seed(purpose), number])

    # Cautions

    def caution(self, message: str) -> None:
        if message not in self._cautions:
            self._cautions.append(message)

    @contextmanager
    def collecting_cautions(self) -> Iterator[list[str]]:
        outer = self._cautions  # a user's metric may measure another
        self._cautions, self.sample.ablated, self.controls_run = [], False, 0
        try:
            yield self._cautions
        finally:
            self._cautions = outer

    def review_ablation(self) -> None:
        """After a metric that ablated: an ablation that does little lets any circuit look faithful, or idle."""
        sample = self.sample
        if not sample.ablated:
            return
        if self.ablation == "resample" and all(
            prompt.corrupt_ids == prompt.clean_ids for prompt in sample.prompts
        ):
            raise Inconclusive(
                "Each corrupt prompt equals its clean one, so resample ablates nothing. Write corrupt "
                "prompts that differ."
            )
        if self.floor_runs and (left := sample.share(sample.scores([self.empty])[0])[0]) > 0.5:
            self.caution(
                f"With every {self.scope.unit} ablated, {left:.0%} of the score is left: "
                f"the ablation {self.ablation} leaves most of the behaviour in place. "
                "Try corrupt prompts that remove it, or put the MLPs in scope."
            )

    @property
    def _controls(self) -> list[Circuit]:
        if self._drawn[0] != self.state:
            drawn = (self.control("controls", number) for number in range(self.control_count))
            self._drawn = self.state, [control for control in drawn if len(control)]
        return self._drawn[1]

    @cached_property
    def _own_groups(self) -> Groups:
        own = grouped(self.resolved(self.task).prompts)
        return Groups(grouped(self.resolved(self.task).held_out) | own, own.overall)

    def _sample(
        self,
        name: str,
        task: Task,
        prompts: tuple[Prompt, ...],
        groups: Groups | None = None,
        pieces: Sequence[list[int]] = (),
        is_look: bool = False,
    ) -> Sample:
        prompt_set = PromptSet(prompts, grouped(prompts) if groups is None else groups)
        # Seeded by the prompts, not by their file's name: renaming changes nothing, and two samples are independent.
        return Sample(
            name,
            prompt_set,
            task.score,
            self._seed(str([p.clean_ids for p in prompts[:8]])),
            lambda: self.runner,
            self.caution,
            self.vocabulary,
            lambda: self.empty,
            pieces,
            is_look,
        )

    def _seed(self, purpose: str) -> list[int]:
        return [self.method.seed, zlib.crc32(purpose.encode())]

    def _usable(self, ablation: str) -> str:
        if ablation == "zero" and self.model.processed:
            raise ClaimError(
                "Zero ablation is defined on unprocessed weights, and this bridge is in compatibility "
                "mode. Load the model with load_model."
            )
        return ablation


def _in_scope(member: Member, scope: Scope) -> list[Member]:
    """What `only` keeps for a member: nothing outside the scope, and for an MLP that is split, all its neurons."""
    part, position = member
    if isinstance(part, Node) and part.kind == "mlp" and Site("neurons", part.layer) in scope.sites:
        return [Member(neuron, position) for neuron in scope.shape.nodes("neuron", [part.layer])]
    return [member] if scope.on_edges or set(sites_of(part)) & set(scope.sites) else []
