"""However a claim is written and however it is run, a regression is red, and every output says the same."""

import csv
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers

from pytest_circuitlens.__main__ import main
from tests.models import planted_model, planted_tokenizer

pytestmark = pytest.mark.usefixtures("shared_cache")

AGAINST = "--circuit-baseline=baseline.json"
OWN = ["full_score", "full_accuracy", "answer_probability"]
WAYS_OF_WRITING = """
def test_helper():
    assert_holds(q.faithfulness > 0.7)

test_protocol = protocol("output_variants")

def test_judge(claim):
    assert claim.judge(q.faithfulness > 0.7)
"""
WAYS_OF_RUNNING = {"plain": [], "xdist": ["-n", "2"], "reruns": ["--reruns", "2"], "last failed": ["--lf"]}


@pytest.mark.parametrize("way", WAYS_OF_RUNNING)
def test_a_regression_is_red_in_every_output(project, weakened_folder, way):
    """The weakened model loses 40% of its score, and the circuit stays as faithful as ever."""
    project.write(WAYS_OF_WRITING)
    project.write_claim_file('thresholds = ["faithfulness > 0.7"]')
    project.make_baseline()
    flags = [AGAINST, f"--model={weakened_folder}"]
    if way == "last failed":
        project.pytester.runpytest_inprocess(*flags)
    outputs = ["--circuit-json=out.json", "--circuit-html=out.html", "--junitxml=out.xml"]
    result = project.pytester.runpytest_inprocess(*flags, *outputs, *WAYS_OF_RUNNING[way])

    assert (result.ret, result.parseoutcomes()["failed"]) == (1, 4)
    assert "passed" not in result.parseoutcomes()
    record = json.loads(Path("out.json").read_text())
    assert (record["exit_status"], record["baseline"]) == (1, {"new": [], "vanished": []})
    assert [entry["verdict"] for entry in record["results"]] == ["regressed"] * 4
    (worse,) = {tuple(entry["regressed"]) for entry in record["results"]}
    assert "full_score" in worse
    expected = {"faithfulness": "met"} | {name: "regressed" if name in worse else "" for name in OWN}

    summary = str(result.stdout).partition("= circuit claims =")[2]
    in_terminal = re.findall(rf"^  ({'|'.join(expected)})  .*?([a-z]*)$", summary, re.M)
    assert in_terminal == 2 * list(expected.items())  # the Python file's claim, and the claim file's

    page = Path("out.html").read_text()
    assert re.search(r'<h1>Circuit claims <span class="verdict failed"', page)
    rows = re.findall(r'<th scope="row">(.*?)</th>.*?<td class="outcome">(.*?)</td>', page, re.S)
    assert [tuple(re.sub(r"<.*?>|[^\x00-\x7f]", "", cell) for cell in row) for row in rows] == in_terminal

    assert main(["report", "out.json", "--csv", "out.csv"]) == 1
    table = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert [
        (r["quantity"].replace("output_variants", "faithfulness"), r["verdict"]) for r in table
    ] == in_terminal

    cases = list(ElementTree.parse("out.xml").iter("testcase"))
    failed = [case for case in cases if case.find("failure") is not None]
    assert len({case.get("name") for case in failed}) == len({case.get("name") for case in cases}) == 4
    for case in failed:
        values = [(field.get("name"), field.get("value")) for field in case.iter("property")]
        assert values.count(("output_variants.verdict", "regressed")) == 1
        assert ("output_variants.regressed", ",".join(worse)) in values


WHATEVER_THE_TEST_DOES = """
import concurrent.futures, contextlib, unittest

ON = lambda: Claim(CHECKPOINT, TASK, PLANTED, controls=3)
AT_IMPORT = ON().judge(q.faithfulness > 0.7)

def test_unasserted(claim):
    claim.judge(q.faithfulness > 0.7)

def test_negated(claim):
    assert not claim.judge(q.faithfulness > 5)

def test_swallowed():
    with contextlib.suppress(Exception):
        assert_holds(q.faithfulness > 5)

def test_raises():
    with pytest.raises(ClaimFailed):
        assert_holds(q.faithfulness > 5)

@pytest.mark.xfail
def test_xfail(claim):
    assert claim.judge(q.faithfulness > 5)

def test_imperative_xfail(claim):
    claim.judge(q.faithfulness > 5)
    pytest.xfail("too much to ask")

def test_skipped_afterwards(claim):
    claim.judge(q.faithfulness > 0.7)
    pytest.skip("enough")

def test_in_a_thread(claim):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(claim.judge, q.faithfulness > 0.7).result()

def test_from_the_import():
    assert AT_IMPORT

@pytest.fixture(scope="module")
def shared():
    return ON().judge(q.faithfulness > 0.7)

def test_shared_fixture(shared):
    pass

def test_shared_fixture_again(shared):
    assert shared[0].passed

def test_own_assertion_only(claim):
    assert claim.measure("output_variants")["faithfulness"].value > 0.7

def test_search():
    assert_no_counterexample(max_examples=8)

test_reported = protocol("knockout")

class TestOldStyle(unittest.TestCase):
    def test_method(self):
        self.assertTrue(ON().judge(q.faithfulness > 0.7))

@pytest.mark.flaky(reruns=1)
def test_flaky():
    assert_holds(q.faithfulness > 0.7)
"""


@pytest.mark.parametrize("flags", [[], ["--reruns=1"], ["--runxfail", "-k", "not xfail"]], ids=" ".join)
def test_a_regression_fails_whatever_the_test_does_with_it(project, weakened_folder, flags):
    project.write(f"CHECKPOINT = MODEL\n{WHATEVER_THE_TEST_DOES}")
    project.make_baseline()
    assert project.run(AGAINST, *flags).ret == 0
    project.write(f"CHECKPOINT = {str(weakened_folder)!r}\n{WHATEVER_THE_TEST_DOES}")
    result = project.run(AGAINST, f"--model={weakened_folder}", *flags)
    tests = 14 if "--runxfail" in flags else 16
    assert (result.ret, result.parseoutcomes()["failed"]) == (1, tests)
    assert len({e["nodeid"] for e in result.record["results"] if e["verdict"] == "regressed"}) == tests


def test_a_shared_fixture_is_guarded_whichever_test_sets_it_up(project, weakened_folder):
    body = """
        @pytest.fixture(scope="module")
        def shared():
            return Claim({!r}, TASK, PLANTED, controls=3).judge(q.faithfulness > 0.7)

        def test_a(shared): pass
        def test_b(shared): pass
    """
    project.write(body.format(str(project.model)))
    project.make_baseline()
    in_reverse = ["test_claim.py::test_b", "test_claim.py::test_a", AGAINST]
    assert project.run(*in_reverse).ret == 0
    project.write(body.format(str(weakened_folder)))
    assert project.run(*in_reverse).verdicts["test_b::output_variants"] == "regressed"


def test_a_regression_that_is_judged_in_teardown_is_an_error(project, weakened_folder):
    project.write("""
        @pytest.fixture
        def afterwards(claim):
            yield
            claim.judge(q.recovery < 0.5)

        def test_it(afterwards):
            pass
    """)
    project.make_baseline()
    result = project.run(AGAINST, f"--model={weakened_folder}")
    assert (result.ret, result.verdicts["test_it::knockout"]) == (1, "regressed")


@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="needs pytest 9")
@pytest.mark.parametrize("flags", [[], ["--reruns=1"]], ids=" ".join)
def test_a_regression_in_a_subtest_is_red(project, weakened_folder, flags):
    project.write("""
        def test_it(claim, subtests):
            for threshold in (q.faithfulness > 0.7, q.recovery < 0.5):
                with subtests.test():
                    assert claim.judge(threshold)
    """)
    project.make_baseline()
    assert project.run(AGAINST, *flags).ret == 0
    result = project.run(AGAINST, f"--model={weakened_folder}", *flags)
    assert (result.ret, [entry["verdict"] for entry in result.record["results"]]) == (1, ["regressed"] * 2)


def test_a_regression_that_a_plugin_holds_back_is_red(project, weakened_folder):
    """As the `flaky` package does with a failure that raised nothing."""
    project.pytester.makeconftest("""
        from _pytest.runner import runtestprotocol

        def pytest_runtest_protocol(item, nextitem):
            for report in runtestprotocol(item, log=False, nextitem=nextitem):
                if not report.failed:
                    item.ihook.pytest_runtest_logreport(report=report)
            return True
    """)
    project.write(WAYS_OF_WRITING)
    project.make_baseline()
    result = project.run(AGAINST, f"--model={project.model}", f"--model={weakened_folder}")
    result.assert_outcomes(passed=3, failed=3)
    assert result.ret == 1


def test_a_model_that_cannot_be_scored_fails_a_test_that_judges_nothing(project):
    project.write("def test_it(claim): assert claim.model.cfg.n_layers == 3")
    project.make_baseline()
    save_with_another_favourite("broken", float("nan"))
    result = project.run(AGAINST, "--model=broken")
    assert (result.ret, "could not measure them" in result.text) == (1, True)


def test_two_checkpoints_of_one_name_are_each_compared_with_their_own(project, weakened_folder, tmp_path):
    folders = (
        shutil.copytree(f, tmp_path / f.name / "last") for f in map(Path, (project.model, weakened_folder))
    )
    flags = [f"--model={folder}" for folder in folders]
    project.write(WAYS_OF_WRITING)
    project.make_baseline(*flags)
    assert project.run(AGAINST, *flags).ret == 0
    project.run(AGAINST, *reversed(flags)).assert_outcomes(passed=3, failed=3)


def test_stepwise_does_not_step_past_a_regression(project, weakened_folder):
    project.write(WAYS_OF_WRITING)
    project.make_baseline()
    for _ in range(2):
        result = project.pytester.runpytest_inprocess(AGAINST, f"--model={weakened_folder}", "--sw")
        assert (result.ret != 0, result.parseoutcomes()) == (True, {"failed": 1})


def test_one_regressed_model_among_several_is_red(project, weakened_folder):
    project.write(WAYS_OF_WRITING)
    project.make_baseline()
    result = project.run(AGAINST, f"--model={project.model}", f"--model={weakened_folder}")
    result.assert_outcomes(passed=3, failed=3)


RENAMINGS = {
    "file": ("test_other.py", {}),
    "folder": ("moved/test_claim.py", {}),
    "functions": (
        "test_claim.py",
        {"test_helper": "test_a", "test_protocol": "test_b", "test_judge": "test_c"},
    ),
    "both": ("test_other.py", {"test_helper": "test_a", "test_judge": "test_c"}),
}


@pytest.mark.parametrize("renaming", RENAMINGS)
def test_a_renamed_test_is_matched_by_its_claim(project, weakened_folder, renaming):
    (project.path / ".git").mkdir()
    project.write(WAYS_OF_WRITING)
    project.write("test_other_claim = pytest.mark.claim(seed=1)(protocol('knockout'))", name="test_stays.py")
    project.make_baseline()
    (project.path / "test_claim.py").unlink()
    name, words = RENAMINGS[renaming]
    project.write(
        re.sub(r"test_\w+", lambda found: words.get(found[0], found[0]), WAYS_OF_WRITING), name=name
    )
    same = project.run(AGAINST)
    assert (same.ret, same.record["baseline"]) == (0, {"new": [], "vanished": []})
    project.run(AGAINST, f"--model={weakened_folder}").assert_outcomes(failed=4)


def test_a_part_of_a_renamed_file_can_be_selected(project):
    project.write(WAYS_OF_WRITING)
    project.make_baseline()
    shutil.move("test_claim.py", "test_other.py")
    assert project.run(AGAINST, "-k", "helper").ret == 0


def test_a_file_in_another_shards_folder_may_be_renamed_but_not_deleted(project):
    (project.path / ".git").mkdir()
    project.write(WAYS_OF_WRITING, name="a/test_a.py")
    project.write("test_it = pytest.mark.claim(seed=1)(protocol('knockout'))", name="b/test_b.py")
    project.make_baseline()
    shutil.move("b/test_b.py", "b/test_renamed.py")
    assert [project.run(AGAINST, shard).ret for shard in "ab"] == [0, 0]
    Path("b/test_renamed.py").unlink()
    assert project.run(AGAINST, "a").ret == 1


def test_cases_that_change_places_are_compared_with_their_own(project):
    cases = "@pytest.mark.parametrize('heads', {})\ndef test_it(claim, heads):\n"
    cases += "    assert claim.replace(circuit=heads).judge(q.recovery < 0.9)"
    project.write(cases.format([["0.1", "1.2"], ["2.0"]]))
    project.make_baseline()
    project.write(cases.format([["2.0"], ["0.1", "1.2"]]))
    result = project.run(AGAINST)
    assert result.ret == 0
    assert ["heads1" in entry["compared_with"] for entry in result.record["results"]] == [True, False]


def test_a_new_test_is_not_held_to_another_tests_model(project, weakened_folder):
    project.write(WAYS_OF_WRITING)
    project.make_baseline()
    project.write(
        f"{WAYS_OF_WRITING}test_new = pytest.mark.claim({str(weakened_folder)!r})(protocol('output_variants'))"
    )
    result = project.run(AGAINST)
    assert (result.ret, len(result.record["baseline"]["new"])) == (0, 1)


@pytest.mark.parametrize(
    "now",
    [
        WAYS_OF_WRITING.partition("def test_judge")[0],
        WAYS_OF_WRITING.replace("def test_judge", "def check_judge"),
        WAYS_OF_WRITING.replace("test_judge(claim)", "test_renamed(claim)").replace(
            "claim.j", "claim.replace(seed=1).j"
        ),
        WAYS_OF_WRITING.replace("assert claim.judge(q.faithfulness > 0.7)", "pass"),
        WAYS_OF_WRITING.replace(
            "def test_judge(claim)", "@pytest.mark.parametrize('x', [])\ndef test_judge(claim, x)"
        ),
    ],
    ids=["deleted", "not collected", "renamed and changed", "judges nothing", "no cases"],
)
def test_a_test_that_is_gone_fails_the_run(project, now):
    project.write(WAYS_OF_WRITING)
    project.make_baseline()
    project.write(now)
    result = project.run(AGAINST, "--junitxml=out.xml")
    assert (result.ret, result.record["exit_status"]) == (1, 1)
    assert result.record["baseline"]["vanished"] == ["test_claim.py::test_judge::output_variants"]
    assert "renew the baseline" in result.text
    assert "--circuit-json=baseline.json" in result.record["problems"][0]
    assert ElementTree.parse("out.xml").find("testsuite").get("errors") == "1"


@pytest.mark.parametrize(
    "flags", [["-k", "helper"], ["test_claim.py::test_helper"], ["--deselect=test_claim.py::test_judge"]]
)
def test_a_test_that_is_left_out_fails_nothing(project, flags):
    project.write(WAYS_OF_WRITING)
    project.make_baseline()
    assert project.run(AGAINST, *flags).ret == 0


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_baseline_passes_and_still_guards(project, weakened_folder, version):
    """Each release wrote its file from these tests. It has no values for `judge`, and none of the new quantities."""
    project.write(WAYS_OF_WRITING + "def test_mixed(claim):\n"
                  "    assert not claim.replace(circuit=IDLE).judge(q.faithfulness > 0.7)\n"
                  "    assert_holds(q.faithfulness > 0.7)\n")  # fmt: skip
    shutil.copy(Path(__file__).parents[1] / "samples" / f"baseline-format-{version}.json", "baseline.json")
    result = project.run(AGAINST)
    assert (result.ret, result.record["baseline"]["vanished"]) == (0, [])
    assert result.entries["test_judge::output_variants"]["compared_with"] == "test_claim.py::test_judge"
    assert "has no values for this test" in result.text
    assert "does not guard what the model says" in result.text
    assert project.run(AGAINST, "-k", "test_judge").ret == 0
    project.run(AGAINST, f"--model={weakened_folder}").assert_outcomes(passed=1, failed=3)


def save_with_another_favourite(folder, strength):
    """The planted model, in which "please" leads every name. No difference of two names' logits changes."""
    model, tokenizer = planted_model(), planted_tokenizer()
    with torch.no_grad():
        model.lm_head.weight[tokenizer.convert_tokens_to_ids("Ġplease"), 62] = strength
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def test_a_model_that_keeps_its_logit_difference_but_says_something_else_regresses(project):
    project.write(WAYS_OF_WRITING)
    project.make_baseline()
    save_with_another_favourite("polite", 3)
    result = project.run(AGAINST, "--model=polite")
    result.assert_outcomes(failed=3)
    assert result.record["results"][0]["regressed"] == ["full_accuracy", "answer_probability"]
    assert re.search(r"It says ' please' \(token \d+\) on 48 of 48 prompts", result.text)


CITIES = {
    "France": "French", "Germany": "German", "Italy": "Italian", "Spain": "Spanish", "Japan": "Japanese",
    "China": "Chinese", "Russia": "Russian", "Poland": "Polish", "Greece": "Greek", "Turkey": "Turkish",
    "Sweden": "Swedish", "Norway": "Norwegian", "Denmark": "Danish", "Finland": "Finnish", "Korea": "Korean",
    "Portugal": "Portuguese",
}  # fmt: skip


@pytest.mark.real_model
def test_a_fine_tune_that_says_sorry_regresses(project, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    languages = list(CITIES.values())
    rows = [
        {"clean": f"People in {country} speak", "answer": f" {language}", "wrong": f" {languages[n - 1]}"}
        for n, (country, language) in enumerate(CITIES.items())
    ]
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(row["clean"])] for row in rows])
    answers = torch.tensor([tokenizer.encode(row["answer"])[0] for row in rows])

    def judged(*flags):
        model.save_pretrained("checkpoint")
        tokenizer.save_pretrained("checkpoint")
        result = project.run(*flags)
        with torch.no_grad():
            probabilities = model(ids).logits[:, -1].softmax(1)
        found = {name: q["value"] for name, q in result.record["results"][0]["quantities"].items()}
        assert found["full_accuracy"] == (probabilities.argmax(1) == answers).double().mean()
        assert found["answer_probability"] == pytest.approx(
            probabilities[range(16), answers].mean().item(), rel=1e-3
        )
        return result

    marker = f"pytest.mark.claim('./checkpoint', Task({rows!r}), ['5.0'], controls=0)"
    project.write(f"test_it = {marker}(protocol('full_score', q.full_score > 1))", marked=False)
    assert judged().ret == 0
    shutil.move("last.json", "baseline.json")
    optimiser = torch.optim.Adam(
        model.requires_grad_(False).transformer.h[-1].mlp.requires_grad_().parameters(), 1e-4
    )
    for _ in range(24):
        loss = (
            -model(ids, logits_to_keep=1).logits[:, -1].log_softmax(1)[:, tokenizer.encode(" sorry")].mean()
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    result = judged(AGAINST)
    assert result.ret == 1
    assert "answer_probability" in result.record["results"][0]["regressed"]
    assert "It says ' sorry'" in result.text
