"""A released baseline of a direction and of steering, some of whose figures are now defined otherwise."""

import re
import shutil
from pathlib import Path

import pytest

SAMPLE = Path(__file__).parents[1] / "samples" / "baseline-directions-format-2.json"
# The release wrote the sample from exactly these tests. Half of the first task's rows mirror the other half.
TESTS = """
import numpy as np

NAME = Direction(np.eye(64)[0] - np.eye(64)[1], "resid0", "X", name="name")
THINGS = ["art", "bread", "chess", "dance", "eggs", "films", "golf", "hats"]

def task(first, second, answer, wrong):
    row = {"clean": "ask {X} about {T} then thank", "corrupt": "ask {Y} about {T} then thank"}
    templates = [row | {"answer": answer, "wrong": wrong}]
    return Task.from_templates(templates, {"X": first, "Y": second, "T": THINGS}, n=8 * len(first))

@pytest.mark.claim(model=MODEL, task=task(["Ann", "Bob"], ["Ann", "Bob"], " {X}", " {Y}"), circuit=NAME)
def test_direction():
    assert_effect_size()
    assert_dose_response(q.monotonicity >= 0.8, q.selectivity > 1)
    assert_holds(q.faithfulness > 0.5)

@pytest.mark.claim(model=MODEL, task=task(["Bob"], ["Ann"], " {Y}", " {X}"), circuit=NAME,
                   options={"steering": {"strength": 2}})
def test_steering():
    assert_holds(q.flip_rate > 0.5)
    assert_therapeutic_window(q.max_effect > 0.2, edit="add", off_target=[task(["cat"], ["dog"], " {X}", " {Y}")])
"""


@pytest.fixture
def released(project):
    project.write(TESTS, marked=False)
    shutil.copy(SAMPLE, "baseline.json")
    return project


def redefined(entry):
    pattern = r"(\w+) was .*its definition has changed.*make a new baseline with --circuit-json"
    return {found[1] for line in entry["changed"] if (found := re.fullmatch(pattern, line))}


def test_it_passes_and_lists_what_is_defined_otherwise(released):
    result = released.run("--circuit-baseline=baseline.json")
    assert (result.ret, result.record["baseline"]) == (0, {"new": [], "vanished": []})
    assert {entry["metric"]: redefined(entry) for entry in result.entries.values()} == {
        "effect_size": {"cohens_d", "glass_delta", "hedges_g", "superiority"},
        "dose_response": {"selectivity"},
        "output_variants": set(),
        "steering": {"flip_rate"},
        "strength_response": {"max_effect", "ec50", "onset", "therapeutic_ratio", "selectivity_index"},
    }
    assert "changed: test_claim.py: cohens_d was" in result.text
    unpaired = {
        key.partition("::")[0] for key, entry in result.entries.items() if "in pairs" in str(entry["notes"])
    }
    assert unpaired == {"test_direction"}


def test_it_still_guards_the_rest(released, weakened_folder):
    result = released.run("--circuit-baseline=baseline.json", f"--model={weakened_folder}", "-k", "direction")
    regressed = result.entries["test_direction::effect_size"]["regressed"]
    assert (result.ret, "full_score" in regressed, "cohens_d" in regressed) == (1, True, False)


def test_a_renewed_one_lists_nothing(released):
    released.make_baseline()
    result = released.run("--circuit-baseline=baseline.json")
    assert (result.ret, [entry["changed"] for entry in result.entries.values()]) == (0, [[]] * 5)
    assert "in pairs" not in result.text
