"""The results record, from which every report is drawn. Its fields, in order, are those of the results file.

To add to the file, add a field with a default, which older files then get. An UNSET field is not written.
"""

from __future__ import annotations

import json
import math
import numbers
import platform
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any, Final, Literal, TypeVar, get_args

from msgspec import UNSET, Struct, UnsetType, convert
from msgspec.structs import asdict, replace

from .._parts.kinds import KINDS, Kind
from .._spec.catalogue import shown_name
from .._spec.components import parse
from .._spec.flags import Effect
from .._spec.results import Quantity, Traced
from .._spec.threshold import COMPARISONS, Threshold

FORMAT: Final = 3
Outcome = Literal[
    "passed", "failed", "inconclusive", "reported", "known_failure", "regressed", "skipped", "error"
]
VERDICTS = get_args(Outcome)
NOT_JUDGED: Any = ""  # the verdict of a bare measurement, which no file holds
NUMBERS = ("value", "low", "high", "control", "group_low", "group_high")
_LIBRARIES = ("pytest-circuitlens", "pytest", "torch", "transformer-lens", "transformers", "numpy", "scipy")

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Doubt(Struct, frozen=True):
    """Why a pass deserves less trust. One with no flag only qualifies the summary."""

    flag: str | None
    brief: str  # follows the figure in the summary
    reason: str  # why the pass is less evidence, and what to do
    effect: Effect = "noted"

    @property
    def fails(self) -> bool:
        return self.effect not in ("noted", "allowed")


class Estimate(Struct):
    """A quantity. What could not be computed is None, and a count stays an int."""

    value: int | float | None
    low: int | float | None = None
    high: int | float | None = None
    control: int | float | None = None
    group_low: int | float | UnsetType | None = UNSET
    group_high: int | float | UnsetType | None = UNSET
    jackknife: list[float] | UnsetType = UNSET
    by_prompt: list[float] | UnsetType = UNSET
    doubts: list[Doubt] | UnsetType = UNSET  # at the summary's bar

    @classmethod
    def of(cls, quantity: Quantity) -> Estimate:
        numbers = json_safe({name: getattr(quantity, name) for name in NUMBERS})
        if isinstance(quantity, Traced):
            for name, digits in (("jackknife", 4), ("by_prompt", 6)):
                if (values := getattr(quantity, name)) and all(map(math.isfinite, values)):
                    numbers[name] = [float(f"{value:.{digits}g}") for value in values]
        return cls(**numbers)

    @property
    def numbers(self) -> dict[str, float]:
        """The value, and those of the intervals' ends and the control that it has."""
        return {name: found for name in NUMBERS if (found := getattr(self, name)) not in (None, UNSET)}

    @property
    def over_groups(self) -> Estimate:
        """With the interval over groups in the place of the one over prompts."""
        return Estimate(self.value, self.numbers.get("group_low"), self.numbers.get("group_high"))


class JudgedThreshold(Struct, kw_only=True):
    quantity: str
    comparison: Literal[">", ">=", "<", "<="]
    bound: int | float
    alias: str | UnsetType = UNSET
    met: bool | None
    flags: list[str]
    doubts: list[Doubt] = []

    @classmethod
    def of(cls, threshold: Threshold, met: bool | None = None, flags: Sequence[str] = ()) -> JudgedThreshold:
        alias = UNSET if threshold._typed == threshold.quantity else threshold._typed
        return replace(convert(vars(threshold) | {"met": met, "flags": flags}, cls), alias=alias)

    @property
    def name(self) -> str:
        """The quantity, by the name that the user gave it or else by the one that people read."""
        return self.alias or shown_name(self.quantity)

    @property
    def holds(self) -> bool:
        """Whether it is met, and no flag takes the evidence away."""
        return bool(self.met) and not any(doubt.fails for doubt in self.doubts)

    def accepts(self, value: float | None) -> bool:
        return value is not None and COMPARISONS[self.comparison](value, self.bound)


class MethodUsed(Struct):
    ablation: str
    controls: int | None  # how many ran
    seed: int


class Source(Struct):
    """A direction or a dictionary. Its name says neither where it is nor which numbers it holds."""

    kind: Literal["direction", "dictionary"]
    sites: list[str]
    digest: str | None


class Description(Struct, kw_only=True):
    """A claim: what is needed to repeat a measurement."""

    title: str | None = None
    source: str | None = None
    model: str
    stated_model: str | None = None
    revision: str | None = None
    edited: bool | UnsetType = UNSET  # the model was changed after it was handed out
    dtype: str
    device: str
    engine: str
    engine_note: str | None = None
    shape: dict[str, int] = {}
    task: str
    score: str
    prompts: int
    held_out: int = 0
    dropped: int = 0
    prompts_hash: str
    circuit: dict[str, list[str]]
    size: int
    kind: str  # as in "heads and MLPs"
    scope_share: float | UnsetType = UNSET  # of all that is in scope, how much the circuit holds
    method: MethodUsed
    stated_controls: int | UnsetType | None = UNSET
    overrides: list[str] = []
    allow: list[str] | UnsetType = UNSET  # the flags that the claim accepts
    parts: dict[str, Source] | UnsetType = UNSET  # by name; only for a circuit that has some

    @property
    def kinds(self) -> list[Kind]:
        return [kind for kind in KINDS.values() if f"{kind.noun}s" in self.kind.split(" and ")]

    @property
    def controls_setting(self) -> int | None:
        """A record without `stated_controls` has the claim's own setting in `method`, with 10 for None."""
        return self.method.controls if self.stated_controls is UNSET else self.stated_controls

    def same_circuit(self, other: Description) -> bool:
        return (self.circuit, self.parts) == (other.circuit, other.parts)

    def kind_of(self, component: str) -> str:
        """Of a name with no position. The user chose those of directions and dictionaries, so they come first."""
        if component in (self.parts or ()):
            return "direction"
        if component.rpartition(".")[0] in (self.parts or ()):
            return "feature"
        return parse(component)[0].component.kind

    @property
    def components(self) -> list[str]:
        """The circuit's names in the order given, without their positions."""
        names = (name for names in self.circuit.values() for name in names)
        return list(dict.fromkeys(n if n in (self.parts or ()) else n.rpartition("@")[0] or n for n in names))

    def with_controls(self, count: int | None) -> Description:
        return replace(self, method=replace(self.method, controls=count))

    def same_claim(self, other: Description) -> bool:
        """One claim's metrics may run different numbers of controls."""
        return self.with_controls(self.controls_setting) == other.with_controls(other.controls_setting)


class Entry(Struct, kw_only=True):
    """The result of one metric in one test."""

    key: str
    nodeid: str
    metric: str | None
    verdict: Outcome
    reason: str | None = None
    claim: Description | None = None
    flags: list[str] = []
    thresholds: list[JudgedThreshold] = []
    explanation: list[str] = []
    notes: list[str] = []
    quantities: dict[str, Estimate]
    details: dict[str, Any] = {}
    options: dict[str, Any] = {}
    expected: bool | UnsetType = UNSET  # the test asked for this outcome and got it
    shared: bool | UnsetType = UNSET  # a fixture judged it, and so it goes with the first test to use that
    compared_with: str | UnsetType = UNSET
    changed: list[str] | UnsetType = UNSET
    regressed: list[str] | UnsetType = UNSET  # the quantities that got worse
    comparable: bool | UnsetType = UNSET

    @classmethod
    def blank(cls, metric: str | None, verdict: Outcome = NOT_JUDGED, reason: str | None = None) -> Entry:
        return cls(key="", nodeid="", metric=metric, verdict=verdict, reason=reason, quantities={})

    @property
    def file(self) -> str:
        return self.key.partition("::")[0]

    @property
    def test(self) -> str:
        """The key less its file: the test, and then the metric if there is one."""
        return self.key.partition("::")[2]

    @property
    def test_key(self) -> str:
        """The key less its metric, which all of one test's entries share."""
        key = re.sub(r"#[0-9]+\Z", "", self.key)
        return key.removesuffix(f"::{self.metric}") if self.metric else key

    @property
    def name(self) -> str:
        """The quantities that regressed, else the one that the entry tests, else its metric, else its test."""
        if self.regressed:
            typed = {threshold.quantity: threshold.name for threshold in self.thresholds}
            return ", ".join(typed.get(name, shown_name(name)) for name in self.regressed)
        return self.thresholds[0].name if len(self.thresholds) == 1 else shown_name(self.metric or self.test)

    @property
    def shown_verdict(self) -> str:
        """A test that passed with nothing judged, as its reason says, must not read as a claim that passed."""
        return "ran" if self.verdict == "passed" and self.reason and not self.thresholds else self.verdict

    @property
    def prompts_used(self) -> int | None:
        """If it stopped early."""
        used = self.details.get("prompts_used")
        return used if isinstance(used, int) else None

    @property
    def was_judged(self) -> bool:
        return self.verdict not in ("skipped", "error")

    @property
    def is_failure(self) -> bool:
        if self.verdict in ("inconclusive", "error"):
            return not self.expected
        return self.verdict in ("failed", "regressed")

    @property
    def failed_baseline(self) -> bool:
        return self.verdict == "regressed" or self.comparable is False

    @property
    def controls_run(self) -> Any:
        """In a record without `stated_controls`, only the details have the number, where it was not 10."""
        if isinstance(drops := self.details.get("control_drops"), list):
            return len(drops)
        return self.details.get("controls", self.claim and self.claim.method.controls)

    def estimate(self, quantity: str) -> Estimate:
        return self.quantities.get(quantity, Estimate(None))


class Overview(Struct):
    """The keys that a baseline lacks, and those that only it has."""

    new: list[str]
    vanished: list[str]


class Record(Struct, kw_only=True):
    format: Literal[1, 2, 3]
    command: str = ""
    finished: bool = True
    exit_status: int = 0
    versions: dict[str, str] = {}
    problems: list[str] = []
    results: list[Entry]
    baseline: Overview | UnsetType = UNSET

    @property
    def succeeded(self) -> bool:
        return self.finished and self.exit_status == 0 and not any(e.is_failure for e in self.results)

    @property
    def is_whole(self) -> bool:
        """Whether the run reached its end and judged something, so that it may replace earlier results."""
        return self.finished and any(entry.was_judged for entry in self.results)


def make_record(entries: Iterable[Entry], **run: Any) -> Record:
    """A record of this process's run. `run` has the record's other fields."""
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return replace(Record(format=FORMAT, results=list(entries), versions=versions), **run)


def json_safe(data: Any) -> Any:
    """`data` as strict JSON holds it: NumPy's types become Python's, and NaN and infinity become None."""
    if data is None or isinstance(data, bool):
        return data
    if hasattr(data, "tolist"):
        return json_safe(data.tolist())
    if isinstance(data, numbers.Integral):
        return int(data)
    if isinstance(data, numbers.Real):
        return float(data) if math.isfinite(data) else None
    if isinstance(data, Struct):
        return {name: json_safe(value) for name, value in asdict(data).items() if value is not UNSET}
    if isinstance(data, Mapping):
        return {str(name): json_safe(value) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [json_safe(value) for value in data]
    return str(data)


def to_json(data: Record | list[Entry], indent: int | None = 1) -> str:
    # msgspec's own JSON refuses the lone surrogates that a prompt or a path may hold.
    text = json.dumps(json_safe(data), indent=indent, allow_nan=False)
    # A list of numbers takes one line. No string holds a bare newline, so none is touched.
    return re.sub(r"\[\n[-+.,e0-9\s]++\]", lambda found: "".join(found[0].split()), text) + "\n"


def from_json(text: str, shape: type[V]) -> V:
    return convert(json.loads(text), shape)


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    """Each key's distinct values, in the order in which they first appear."""
    groups: dict[K, list[V]] = {}
    for key, value in dict.fromkeys(pairs):
        groups.setdefault(key, []).append(value)
    return groups


def is_under(key: str, tests: Iterable[str]) -> bool:
    """Whether the key belongs to one of these tests or classes."""
    return any(key == test or key.startswith((f"{test}::", f"{test}#")) for test in tests)


def not_run(keys: set[str], entries: Sequence[Entry]) -> list[str]:
    """Those of a baseline's keys that no entry accounts for, not even as skipped."""
    idle = [entry.key for entry in entries if not entry.was_judged]
    return sorted(key for key in keys - {e.compared_with for e in entries} if not is_under(key, idle))


def by_claim(entries: Iterable[Entry]) -> list[tuple[Description, list[Entry]]]:
    """Each claim with its entries in one file, in the order in which they first appear."""
    groups: dict[str, tuple[Description, list[Entry]]] = {}
    for entry in entries:
        if claim := entry.claim:
            name = repr((entry.file, claim.with_controls(claim.controls_setting)))
            groups.setdefault(name, (claim, []))[1].append(entry)
    return list(groups.values())


def merge(records: Sequence[Record]) -> Record:
    """The shards of a run as one record. It succeeded only if every shard did."""
    entries = {json.dumps(json_safe(e), sort_keys=True): e for record in records for e in record.results}
    versions = grouped(pair for record in records for pair in record.versions.items())
    merged = Record(
        format=FORMAT,
        command="\n".join(dict.fromkeys(record.command for record in records if record.command)),
        finished=all(record.finished for record in records),
        exit_status=next((record.exit_status for record in records if record.exit_status), 0),
        versions={library: ", ".join(found) for library, found in versions.items()},
        problems=list(dict.fromkeys(text for record in records for text in record.problems)),
        results=list(entries.values()),
    )
    if compared := [record.baseline for record in records if record.baseline]:
        new = list(dict.fromkeys(key for shard in compared for key in shard.new))
        missed = {key for shard in compared for key in shard.vanished}
        merged.baseline = Overview(new, not_run(missed, merged.results))  # another shard may have the test
    return merged
