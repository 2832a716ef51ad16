"""A flag that takes the evidence away fails the test, and `judge`, the summary and the tables agree on it."""

import csv
from pathlib import Path

import pytest

from pytest_circuitlens.__main__ import main

pytestmark = pytest.mark.usefixtures("shared_cache")

CIRCUITS = """
ALL = [f"attn{layer}" for layer in range(3)]
PADDED = [*PLANTED, "0.3", "1.6", "2.4", "2.5"]
TOP = discovery.rank(MODEL, TASK).top(3)
"""
FLAGGED = {
    "uninformative": ("ALL", "q.faithfulness > 0.7", "enough", "all of it passes by definition"),
    "padded": ("PADDED", "d > 0.8", "stands out", "a part of the circuit carries its effect size"),
    "in_sample": ("TOP", "q.faithfulness > 0.7", "enough", "the prompts are those that chose the circuit"),
}


def write(project, flag, arguments=""):
    circuit, threshold, *_ = FLAGGED[flag]
    project.write(f"""{CIRCUITS}
pytestmark = pytest.mark.claim(MODEL, TASK, {circuit}, controls=3, {arguments})

def test_helper():
    assert_holds({threshold})

def test_judge(claim):
    assert claim.judge({threshold})
""")


@pytest.mark.parametrize("flag", FLAGGED)
def test_a_flagged_pass_fails_and_says_why(project, flag):
    *_, aspect, why = FLAGGED[flag]
    write(project, flag)
    result = project.run("--circuit-html=page.html")
    result.assert_outcomes(failed=2)
    failures = result.text.partition("= circuit claims =")[0]
    for words in ("The value meets the threshold", why, f"allow=['{flag}']"):
        assert failures.count(words) >= 2
    result.stdout.fnmatch_lines([f"  {aspect} * not shown *", f"* failed (*{flag}*)"])
    for entry in result.record["results"]:
        (threshold,) = entry["thresholds"]
        assert (entry["verdict"], threshold["met"]) == ("failed", True)
        assert [why in doubt["reason"] for doubt in threshold["doubts"] if doubt["effect"] == "default"] == [
            True
        ]
    main(["report", "last.json", "--csv=out.csv"])
    row = next(row for row in csv.DictReader(Path("out.csv").read_text().splitlines()) if row["threshold"])
    assert (row["verdict"], flag in row["flags"]) == ("failed", True)
    assert why in Path("page.html").read_text()


@pytest.mark.parametrize("flag", FLAGGED)
def test_a_claim_can_allow_a_flag_unless_the_run_names_it(project, flag):
    write(project, flag, f"allow=[{flag!r}]")
    result = project.run("--circuit-strict")
    result.assert_outcomes(passed=2)
    assert f"{flag}, which the claim allows" in result.text
    assert result.record["results"][0]["claim"]["allow"] == [flag]
    project.run(f"--circuit-fail-on={flag}").assert_outcomes(failed=2)


@pytest.mark.parametrize(
    ("circuit", "threshold"), [("PADDED", "q.hedges_g > 0.8"), ("ALL", "q.worst_faithfulness > 0.7")]
)
def test_the_same_finding_under_another_name_fails_too(project, circuit, threshold):
    project.write(
        f"{CIRCUITS}\ndef test_it(claim): assert claim.replace(circuit={circuit}).judge({threshold})"
    )
    result = project.run()
    assert (result.ret, "The value meets the threshold" in result.text) == (1, True)


def test_it_can_be_a_known_failure(project):
    project.write(
        f"{CIRCUITS}test_it = pytest.mark.claim(circuit=PADDED)(protocol('effect_size', known_failures={{'d': 'why'}}))"
    )
    result = project.run()
    assert (result.ret, list(result.verdicts.values())) == (0, ["known_failure"])


def test_a_claim_file_allows_a_flag(project):
    project.write_claim_file('protocols = ["effect_size"]')
    path = Path("names.claim.toml")
    path.write_text(path.read_text().replace('"2.0"', '"2.0", "0.3", "1.6", "2.4", "2.5"'))
    assert project.run().ret == 1
    path.write_text(path.read_text() + '\nallow = ["padded"]')
    assert project.run().ret == 0
    path.write_text(path.read_text().replace("padded", "paded"))
    assert "Did you mean 'padded'" in project.run().text


def test_saving_does_not_wash_out_in_sample(project):
    project.write(f"""{CIRCUITS}
import shutil

def test_save():
    shutil.copytree(MODEL, "saved/model")
    Claim("./saved/model", TASK, TOP, controls=1).save("saved/top.claim.toml", protocols=["output_variants"])
""")
    assert project.run().ret == 0
    result = project.run("saved")
    assert (result.ret, result.record["results"][0]["flags"]) == (1, ["in_sample"])


def test_a_search_on_the_prompts_that_chose_the_circuit_fails_too(project):
    project.write(f"""{CIRCUITS}
@pytest.mark.parametrize("allow", [[], ["in_sample"]])
def test_it(claim, allow):
    assert_no_counterexample(claim=claim.replace(circuit=TOP, allow=allow), max_examples=8)
""")
    assert list(project.run().verdicts.values()) == ["failed", "passed"]


@pytest.mark.parametrize(
    ("metric", "task"),
    [
        ("generalization_gap", "Task(ROWS + [row | {'split': 'test'} for row in ROWS])"),
        ("generalization_gap", "Task([row | {'group': group} for group in 'ab' for row in ROWS[::2]])"),
        ("cross_task_generalization", "Task(ROWS, related=[Task(ROWS[::-1], name='other')])"),
        ("cross_task_generalization", "Task(ROWS, related=[Task(ROWS, name='other', bos=False)])"),
    ],
    ids=["held out", "halves", "related", "related with no start token"],
)
def test_rows_that_repeat_the_judged_ones_show_nothing_general(project, metric, task):
    project.write(f"""
        import json
        ROWS = [json.loads(line) for line in open({str(project.prompts)!r})]
        test_it = pytest.mark.claim(task={task})(protocol({metric!r}))
    """)
    result = project.run()
    assert (result.ret, list(result.verdicts.values())) == (1, ["inconclusive"])
    assert "too few to show that the circuit generalises" in result.text
    result.stdout.fnmatch_lines([f"  untested  *general; {metric} could not tell*"])
