"""The results file, and the baseline that it becomes."""

import csv
import json
import shutil

import pytest
import torch

from pytest_circuitlens._record.record import Record, make_record
from pytest_circuitlens._record.serialising import from_json, to_json
from pytest_circuitlens._report.page import render_page
from pytest_circuitlens._report.tables import render_csv
from tests.models import planted_model, planted_tokenizer, save_planted
from tests.report.made_up import entry

CLAIMS = """
test_effect = protocol("effect_size")
test_alone = protocol("output_variants", q.faithfulness > 0.1)
test_known = protocol("knockout", q.recovery < -5, known_failures={"recovery": "asks too much"})
"""
OTHER = 'test_renamed = protocol("output_variants_kl")'
AGAINST = "--circuit-baseline=baseline.json"
pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.fixture
def baseline(project):
    project.write(CLAIMS)
    return project.make_baseline()


def test_unchanged_copy_passes_from_another_folder(project, baseline, monkeypatch):
    shutil.copytree(project.model, project.path / "elsewhere" / "copy")
    monkeypatch.chdir("elsewhere")
    flags = ["--model=copy", "--rootdir=.", "--circuit-no-cache", f"--circuit-baseline={baseline}"]
    result = project.run("../test_claim.py", *flags)
    result.assert_outcomes(passed=2, xfailed=1)
    assert result.record["baseline"] == {"new": [], "vanished": []}
    assert "Against the baseline" not in result.text


def test_weaker_model_fails_every_test_though_it_meets_the_thresholds(project, baseline, weakened_folder):
    project.run(f"--model={weakened_folder}").assert_outcomes(passed=2, xfailed=1)
    result = project.run(f"--model={weakened_folder}", AGAINST)
    result.assert_outcomes(failed=3)
    assert set(result.verdicts.values()) == {"regressed"}
    assert "The model lost the task: " in result.text
    assert "Damage fell in the circuit at 0.1 (" in result.text


def test_a_table_marks_the_quantity_that_regressed(project, baseline, weakened_folder):
    result = project.run(f"--model={weakened_folder}", AGAINST, "-k", "test_alone")
    assert result.record["results"][0]["regressed"] == ["full_score", "answer_probability"]
    rows = csv.DictReader(render_csv(from_json(json.dumps(result.record), Record)).splitlines())
    assert {row["quantity"]: row["verdict"] for row in rows} == {
        "output_variants": "met",
        "full_score": "regressed",
        "full_accuracy": "",
        "answer_probability": "regressed",
    }


def test_the_tolerance_decides_on_a_small_drop(project, baseline):
    save_planted("slightly", strength=0.93)  # about 3% of the score
    lenient = project.run("--model=slightly", AGAINST, "-k", "test_alone")
    assert (lenient.ret, "changed: test_claim.py: full_score moved" in lenient.text) == (0, True)
    strict = project.run("--model=slightly", AGAINST, "-k", "test_alone", "--circuit-tolerance=0.01")
    assert list(strict.verdicts.values()) == ["regressed"]
    assert 'The score fell on 48 of 48 prompts, most on "' in strict.text
    assert "--circuit-tolerance=0.01" in strict.record["command"]
    for bad in ("5", "-0.1", "nan"):
        assert "For 5%, write 0.05" in project.run(f"--circuit-tolerance={bad}").text


def test_model_that_lost_the_task_altogether_is_given_one_hint(project):
    project.write("""
        test_alone = protocol("output_variants")
        test_reported = protocol("knockout")
    """)
    project.run("--circuit-json=baseline.json")
    model = planted_model()
    with torch.no_grad():
        model.transformer.ln_f.weight.neg_()
    model.save_pretrained("lost")
    planted_tokenizer().save_pretrained("lost")
    result = project.run("--model=lost", AGAINST)
    assert set(result.verdicts.values()) == {"regressed"}
    assert "The model lost the task" in result.text
    assert "Undo the change or, if it is meant, make a new baseline" in result.text
    for other_cure in ("Check the answers", "swapped", "use a model", "make the baseline again"):
        assert other_cure not in result.text


def test_known_failure_that_passes_on_a_worse_model_is_not_to_be_taken_off_the_list(project, weakened_folder):
    project.write('test_it = protocol("full_score")')
    scores = [project.run(f"--model={m}").record["results"][0] for m in (project.model, weakened_folder)]
    between = sum(e["quantities"]["full_score"]["value"] for e in scores) / 2
    project.write(
        f"""
        @pytest.mark.xfail(strict=True)
        def test_it(claim):
            assert_holds(q.faithfulness > 0.1)
            assert claim.scores().mean() < {between}
        """
    )
    project.run("--circuit-json=baseline.json")
    result = project.run(f"--model={weakened_folder}", AGAINST)
    assert "The model lost the task" in result.text
    assert "off the list" not in result.text


def test_circuit_that_moved_is_traced_to_its_new_head(project, baseline):
    model = planted_model()
    attention = model.transformer.h[0].attn
    with torch.no_grad():  # heads 0.1 and 0.6 change places
        order = torch.arange(64).view(8, 8)[[0, 6, 2, 3, 4, 5, 1, 7]].flatten()
        attention.c_attn.weight.copy_(attention.c_attn.weight.view(64, 3, 64)[..., order].flatten(1))
        attention.c_proj.weight.copy_(attention.c_proj.weight[order])
    model.save_pretrained("moved")
    planted_tokenizer().save_pretrained("moved")
    result = project.run("--model=moved", AGAINST, "-k", "test_alone")
    result.assert_outcomes(failed=1, deselected=2)
    assert "The circuit moved" in result.text
    assert "Damage rose outside the circuit at 0.6 (0.00 to" in result.text


@pytest.mark.parametrize("flag", ["--circuit-dtype=float64", "--n-prompts=10", "--circuit-ablation=resample"])
def test_other_method_is_not_comparable(project, baseline, flag):
    result = project.run(AGAINST, flag)
    result.assert_outcomes(failed=3)
    assert "The baseline is not comparable" in result.text


def test_new_and_vanished_tests_are_listed_and_no_match_fails(project, baseline):
    project.write(CLAIMS.replace('test_alone = protocol("output_variants", q.faithfulness > 0.1)', OTHER))
    result = project.run(AGAINST)
    assert (result.ret, "failed" in result.parseoutcomes()) == (1, False)
    result.stdout.fnmatch_lines(
        ["  new: test_claim.py::test_renamed*", "  vanished: test_claim.py::test_alone*"]
    )
    result = project.run(AGAINST, "-k", "renamed")
    assert (result.ret, result.record["exit_status"]) == (1, 1)
    assert "The baseline matches no test" in result.text


SELECTABLE = """
test_kept = protocol("full_score")
test_other = pytest.mark.filterwarnings("default")(protocol("full_score"))
class TestMore:
    test_inside = protocol("full_score")
"""


@pytest.mark.parametrize("in_project", [True, False])
def test_only_tests_that_are_gone_have_vanished(project, in_project):
    if in_project:
        (project.path / ".git").mkdir()
    project.write(SELECTABLE + 'test_gone = protocol("full_score")', name="a/test_a.py")
    for name in ("b/test_b.py", "b/test_deleted.py"):
        project.write(SELECTABLE.replace("kept", "far"), name=name)
    project.run("--circuit-json=baseline.json")
    project.write(SELECTABLE, name="a/test_a.py")
    (project.path / "b/test_deleted.py").unlink()
    gone = project.run(AGAINST).record["baseline"]["vanished"]
    assert ["test_deleted.py" in key for key in gone] == [False, True, True, True]
    for selection in (
        ["-k", "kept"],
        ["-m", "not filterwarnings"],
        ["a"],
        ["--ignore=b"],
        ["a/test_a.py::test_kept"],
        ["a/test_a.py::TestMore::test_inside"],
        ["--deselect=b/test_b.py"],
    ):
        assert project.run(AGAINST, *selection).record["baseline"]["vanished"] == gone, selection


def test_alias_is_shown_but_changes_no_key(project, baseline, weakened_folder):
    assert json.loads(baseline.read_text())["results"][1]["thresholds"][0]["quantity"] == "output_variants"
    result = project.run(AGAINST, f"--model={weakened_folder}", "-k", "alone")
    result.stdout.fnmatch_lines(
        ["full_score, answer_probability regressed: *", "  faithfulness * > 0.1 * met"]
    )
    project.write(CLAIMS.replace("q.faithfulness", "q.output_variants"))
    result = project.run(AGAINST)
    assert (result.ret, result.record["baseline"]) == (0, {"new": [], "vanished": []})


def test_files_of_one_name_get_keys_of_their_own(project):
    for folder in "ab":
        project.write_claim_file('protocols = ["full_score"]', folder=folder)
    assert [entry["key"].partition("::")[0] for entry in project.run().record["results"]] == [
        "a/names.claim.toml",
        "b/names.claim.toml",
    ]
    (project.path / ".git").mkdir()
    assert project.run("a", "--rootdir=a").record["results"][0]["key"].startswith("a/names.claim.toml::")


@pytest.mark.parametrize(
    ("extra", "flags"),
    [
        ("def test_stop(): raise KeyboardInterrupt", []),
        ("def test_stop(): pytest.exit('enough', returncode=0)", []),
        ("def test_stop(): assert False\ndef test_never(): pass", ["-x"]),
        ("import no_such_module", ["--continue-on-collection-errors"]),
        ("", ["-k", "nothing"]),
        ("", ["--model=./missing"]),
        ("def test_fails(): assert False", [AGAINST]),
        ("", [AGAINST, "-k", "test_alone"]),
    ],
    ids=["interrupt", "exit", "-x", "collection", "empty", "no model", "failed baseline", "part of baseline"],
)
def test_earlier_results_survive(project, baseline, extra, flags):
    before = baseline.read_bytes()
    project.write(CLAIMS + extra)
    result = project.run("--circuit-json=baseline.json", *flags, no_reraise_ctrlc=True)
    assert baseline.read_bytes() == before
    assert json.loads((project.path / "baseline.json.new").read_text())["exit_status"] == result.ret
    assert "Kept the earlier baseline.json" in result.text


def test_failures_are_written_and_the_last_success_is_kept_beside_them(project, baseline):
    before = baseline.read_bytes()
    project.write(CLAIMS + "def test_fails(): assert False")
    for _ in range(2):
        project.run("--circuit-json=baseline.json")
    assert json.loads(baseline.read_text())["results"][-1]["verdict"] == "failed"
    assert (project.path / "baseline.json.previous").read_bytes() == before


def test_run_that_passes_may_renew_its_baseline(project, baseline):
    assert project.run("--circuit-json=baseline.json", AGAINST).ret == 0
    assert json.loads(baseline.read_text())["baseline"] == {"new": [], "vanished": []}


def test_empty_run_keeps_the_earlier_page(project):
    earlier = render_page(make_record([entry()])).encode()
    (page := project.path / "page.html").write_bytes(earlier)
    assert project.run("--circuit-html=page.html").ret == pytest.ExitCode.NO_TESTS_COLLECTED
    assert page.read_bytes() == earlier


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--circuit-json=test_claim.py/out.json", "--circuit-json: Cannot write"),
        ("--circuit-json test_claim.py", "the name of a claim"),
        ("--circuit-html=.", "not a regular file"),
        ("--circuit-cache=test_claim.py", "not a folder"),
        ("--circuit-html=last.json", "name one file"),
        ("--circuit-baseline=missing.json", "There is no results file"),
        ("--circuit-baseline=test_claim.py", "is not JSON"),
    ],
)
def test_bad_path_is_found_before_any_test(project, flags, message):
    project.write(CLAIMS)
    result = project.run(*flags.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.text
    assert [path.name for path in project.path.iterdir()] == ["test_claim.py"]


@pytest.mark.parametrize("flag", ["--circuit-html", "--circuit-json"])
def test_input_that_is_taken_for_the_output_is_kept(pytester, flag):
    for name, text in (("prompts.csv", "clean,answer\na,b"), ("circuit.json", '["9.9"]')):
        (pytester.path / name).write_text(text)
        result = pytester.runpytest(flag, name)
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        result.stderr.fnmatch_lines([f"*{flag}: Cannot write *{name}: it exists and does not look like a *"])
        assert (pytester.path / name).read_text() == text


def test_last_failed_leaves_tests_out_without_their_vanishing(pytester):
    pytester.makepyfile(test_a="def test_one(): pass\ndef test_two(): 1 / 0", test_b="def test_one(): pass")
    results = [entry(key=f"test_{file}.py::test_one::m") for file in "abc"]
    (pytester.path / "baseline.json").write_text(to_json(make_record(results)))
    pytester.runpytest()
    lines = pytester.runpytest("--lf", AGAINST).outlines
    assert [line for line in lines if "vanished:" in line] == ["  vanished: test_c.py::test_one::m"]
