"""Comparing results with an earlier run's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from .._errors import ClaimError
from .._spec.catalogue import HIGH, LOW
from .._spec.circuit import Circuit
from .._spec.threshold import is_p_value, meets_recorded
from .record import (
    Entry,
    Record,
    controls_run,
    controls_stated,
    file_of,
    key_in_file,
    not_run,
    same_claim,
    was_judged,
)
from .terminal import as_typed, estimate, number

# Batching, threads and devices move a figure by about this much, absolutely and in proportion.
NOISE = 1e-3
NOTABLE_DAMAGE = 0.01  # a smaller change in a component's damage is not worth naming

_CURE = "Undo the change or, if it is meant, make a new baseline with --circuit-json."

Damage = Mapping[str, float]


class Baseline:
    def __init__(self, record: Record) -> None:
        self._entries = [entry for entry in record["results"] if was_judged(entry)]
        self._by_test = defaultdict(list)
        for entry in self._entries:
            self._by_test[key_in_file(entry)].append(entry)

    def compare(self, entry: Entry, measure_damage: Callable[[], Damage] = dict) -> Entry:
        """What to change in `entry`: nothing if the baseline lacks it, and its verdict if it got worse.

        `measure_damage` gives each component's damage now. It is called only to explain a regression.
        """
        candidates = self._candidates(entry) if was_judged(entry) else []
        if not candidates:
            return {}
        old, matched = candidates[0], {"compared_with": candidates[0]["key"]}
        if not entry["metric"] or not entry["claim"] or not old["claim"]:
            return matched
        if differences := list(_differences(candidates, entry)):
            reason = (
                f"The baseline is not comparable: {'; '.join(differences)}. "
                "Run as the baseline was run, or make a new one with --circuit-json."
            )
            return matched | {"verdict": "failed", "reason": reason, "comparable": False}

        worse, changed = {}, []
        typed = {threshold["quantity"]: as_typed(threshold) for threshold in entry["thresholds"]}
        for name, now in entry["quantities"].items():
            before, shown = old["quantities"].get(name), typed.get(name, name)
            if before is None or before["value"] == now["value"]:
                continue
            if before["value"] is None or now["value"] is None:
                changed.append(f"{shown} went from {estimate(before)} to {estimate(now)}")
                continue
            if is_p_value(name) and _crossed(name, before["value"], entry):
                worse[name] = (
                    f"{shown} crossed its threshold, from {estimate(before)} to {number(now['value'])}"
                )
            elif side := _side_left(before, now["value"]):
                verb = "rose" if side == HIGH else "fell"
                move = f"{shown} {verb} from {estimate(before)} to {number(now['value'])}"
                if side in _bad_sides(name, entry) and not is_p_value(name):
                    worse[name] = move
                else:
                    changed.append(move)
            elif abs(now["value"] - before["value"]) > _noise(before["value"]):
                changed.append(f"{shown} moved from {estimate(before)} to {number(now['value'])}")
        if not worse:
            return matched | {"changed": changed}
        # The entry's own reason goes. Its hint, such as to check the answers, doubts what the baseline proved.
        reason = " ".join([_cause(worse, old, entry), *self._where(old, entry, measure_damage), _CURE])
        return matched | {"verdict": "regressed", "reason": reason, "changed": changed}

    def overview(self, entries: Sequence[Entry], left_out: Collection[str] = ()) -> dict[str, list[str]]:
        """The keys that are new, and the baseline's that are gone. Those `left_out` were only not selected."""
        new = (entry["key"] for entry in entries if was_judged(entry) and not entry.get("compared_with"))
        return {
            "new": list(dict.fromkeys(new)),
            "vanished": not_run({old["key"] for old in self._entries}.difference(left_out), entries),
        }

    def unmatched(self, entries: Sequence[Entry]) -> list[str]:
        """The baseline's keys that nothing was compared with."""
        return sorted({old["key"] for old in self._entries} - {e.get("compared_with") for e in entries})

    def _candidates(self, entry: Entry) -> list[Entry]:
        """The same test's entries. There are several only if none of their models is the obvious one."""
        same_test = self._by_test.get(key_in_file(entry), [])
        # A claim file's name has more or fewer folders once it is copied out of its project.
        found = [old for old in same_test if old["key"] == entry["key"]] or [
            old for old in same_test if _same_file(old, entry) and _same_claim(old, entry)
        ]
        on_this_model = [old for old in found if _field(old, "model") == _field(entry, "model")]
        as_stated = [old for old in found if not _field(old, "stated_model")]
        return on_this_model or (as_stated if len(as_stated) == 1 else found)

    def _where(self, old: Entry, entry: Entry, measure_damage: Callable[[], Damage]) -> Iterator[str]:
        """Which components matter more than they did, and which less."""
        of_claim = (e for e in self._entries if e["metric"] == "effect_size" and same_claim(e, old))
        before = next(map(damage_in, of_claim), {})
        if not before:
            yield "The baseline has no effect_size, so it cannot show which heads changed."
            return
        now = damage_in(entry) if entry["metric"] == "effect_size" else measure_damage()
        growth = {name: abs(now[name]) - abs(before[name]) for name in before if name in now}
        inside = _components(entry["claim"]["circuit"])
        for words, sign, within in (
            ("Damage fell in the circuit at", -1, True),
            ("Damage rose outside the circuit at", 1, False),
            ("Damage rose in the circuit at", 1, True),
        ):
            names = [n for n in growth if (n in inside) == within and sign * growth[n] > NOTABLE_DAMAGE]
            names.sort(key=lambda name: -abs(growth[name]))
            if listed := ", ".join(f"{n} ({before[n]:z.2f} to {now[n]:z.2f})" for n in names[:4]):
                yield f"{words} {listed}."


def damage_in(entry: Entry) -> Damage:
    damage = entry["details"].get("damage")
    pairs = damage.items() if isinstance(damage, dict) else ()
    return {name: value for name, value in pairs if isinstance(value, int | float)}


def _field(entry: Entry, name: str) -> Any:
    return (entry["claim"] or {}).get(name)


def _same_file(one: Entry, other: Entry) -> bool:
    short, long = sorted((file_of(one), file_of(other)), key=len)
    return long.endswith(f"/{short}")


def _same_claim(one: Entry, other: Entry) -> bool:
    return all(_field(one, name) == _field(other, name) for name in ("prompts_hash", "circuit"))


def _differences(candidates: Sequence[Entry], entry: Entry) -> Iterator[str]:
    """Why the baseline's figures do not measure the same thing."""
    if any(old["quantities"] != candidates[0]["quantities"] for old in candidates):
        models = ", ".join(str(_field(old, "model")) for old in candidates)
        yield f"it holds several results for this test ({models}), and none is clearly this one's"
    then, now = candidates[0]["claim"], entry["claim"]
    if then["prompts_hash"] != now["prompts_hash"]:
        yield f"it was made with other prompts ({then['prompts']} then, {now['prompts']} now)"
    before, after = (
        {"dtype": claim["dtype"], "score": claim["score"], **claim["method"], **options}
        for claim, options in ((then, candidates[0]["options"]), (now, entry["options"]))
    )
    before["controls"], after["controls"] = _controls(candidates[0], entry)
    for name in after:
        if name in before and before[name] != after[name]:
            yield f"its {name} was {before[name]}, and this run's is {after[name]}"


def _controls(old: Entry, new: Entry) -> tuple[Any, Any]:
    """Equal if the setting or the number that ran is the same: a model can change how many can be drawn."""
    then, now = (controls_stated(entry["claim"]) for entry in (old, new))
    unset_then = "stated_controls" not in old["claim"] and then == 10
    if then == now or (unset_then and now is None) or controls_run(old) == controls_run(new):
        return None, None
    return controls_run(old), controls_run(new) if now is None else now


def _noise(value: float) -> float:
    return NOISE * (1 + abs(value))


def _side_left(before: Mapping[str, Any], value: float) -> int:
    """HIGH or LOW if `value` is beyond the interval, else 0."""
    # With no interval, and where a bootstrap's misses its own estimate, the estimate is an end.
    ends = [before[name] for name in ("value", "low", "high") if before[name] is not None]
    low, high = min(ends), max(ends)
    return LOW if value < low - _noise(low) else HIGH if value > high + _noise(high) else 0


def _crossed(name: str, before: float, entry: Entry) -> bool:
    """A p-value is no effect size, and wanders far on either side of its threshold with nothing changed."""
    now = entry["quantities"][name]["value"]
    own = (threshold for threshold in entry["thresholds"] if threshold["quantity"] == name)
    return any(meets_recorded(before, threshold) and not meets_recorded(now, threshold) for threshold in own)


def _bad_sides(name: str, entry: Entry) -> set[int]:
    """The sides on which a threshold bounds the quantity, so that a negative claim is guarded too."""
    sides = {LOW if t["comparison"][0] == ">" else HIGH for t in entry["thresholds"] if t["quantity"] == name}
    return sides or ({LOW} if name == "full_score" else set())


def _cause(worse: Mapping[str, str], old: Entry, entry: Entry) -> str:
    moves = "; ".join(worse.values())
    if "full_score" in worse:
        lost = _side_left(old["quantities"]["full_score"], entry["quantities"]["full_score"]["value"]) == LOW
        return f"The model {'lost' if lost else 'got better at'} the task: {moves}."
    if old["claim"]["circuit"] != entry["claim"]["circuit"]:
        return f"The claim names another circuit than in the baseline: {moves}."
    return f"The circuit moved, and the model does the task as well as before: {moves}."


def _components(roles: Mapping[str, Sequence[str]]) -> set[str]:
    """The names that damage is listed by: no positions, and heads one by one."""
    try:
        return {str(component) for component in Circuit(roles)._components}
    except ClaimError:
        return set()
