"""Runs that have no baseline, and must still not exit 0."""

import json
from pathlib import Path

import pytest

from tests.models import tiny_model

pytestmark = pytest.mark.usefixtures("shared_cache")

SWAPPED = 'Task.load({!r}, columns={{"answer": "wrong", "wrong": "answer"}})'
HANDED = "def test_it(): assert_holds(q.faithfulness > 0.7, claim=Claim({}, TASK, PLANTED, controls=1))"


class TestJudge:
    def test_it_is_recorded_and_a_miss_that_the_test_accepts_is_a_known_failure(self, project):
        project.write("""
            def test_holds(claim):
                assert claim.judge(q.faithfulness > 0.7)

            def test_negated(claim):
                assert not claim.judge(q.faithfulness > 5)

            def test_missed(claim):
                assert claim.judge(
                    q.faithfulness > 5
                ), "my own words"

            def test_another_assertion(claim):
                assert not claim.judge(q.faithfulness > 5)
                assert False
        """)
        result = project.run()
        result.assert_outcomes(passed=2, failed=2)
        assert result.verdicts == {
            "test_holds::output_variants": "passed",
            "test_negated::output_variants": "known_failure",
            "test_missed::output_variants": "failed",
            "test_another_assertion::output_variants": "failed",
            "test_another_assertion": "failed",
        }
        result.stdout.fnmatch_lines(["*my own words*", "faithfulness = 1.000 *, needs > 5*"])

    @pytest.mark.parametrize("flag", ["--circuit-strict", "--circuit-fail-on=borderline"])
    def test_its_truth_follows_the_flags(self, project, flag):
        project.write("def test_it(claim): assert claim.judge(q.full_score > claim.scores().mean() - 1e-4)")
        assert project.run().ret == 0
        result = project.run(flag)
        assert (result.ret, result.verdicts) == (1, {"test_it::full_score": "failed"})

    def test_an_inconclusive_verdict_is_no_miss(self, project):
        project.write(f"""
            SWAPPED = pytest.mark.claim(task={SWAPPED.format(str(project.prompts))})

            @SWAPPED
            def test_negated(claim):
                assert not claim.judge(q.faithfulness > 0.7)

            @SWAPPED
            @pytest.mark.xfail
            def test_xfail(claim):
                assert claim.judge(q.faithfulness > 0.7)

            @SWAPPED
            def test_asks_for_it(claim):
                assert claim.judge(q.faithfulness > 0.7)[0].outcome == "inconclusive"
        """)
        result = project.run()
        result.assert_outcomes(failed=2, passed=1)
        assert [entry.get("expected") for entry in result.entries.values()] == [None, None, True]

    @pytest.mark.usefixtures("own_metrics")
    def test_what_a_metric_judges_for_itself_is_not_the_tests(self, project):
        project.write("""
            @metrics.metric(default="> 0.5")
            def is_faithful(claim):
                return float(bool(claim.replace(controls=0).judge(q.faithfulness > 0.7)))

            test_it = protocol("is_faithful")
        """)
        assert project.run().verdicts == {"test_it[is_faithful]::is_faithful": "passed"}


class TestModelFlag:
    def test_a_model_on_which_no_claim_ran_fails_the_run(self, project, weakened_folder):
        for marked in (False, True):
            project.write(
                HANDED.format("MODEL").replace("()", "(model)" if marked else "()", 1), marked=marked
            )
            result = project.run(f"--model={weakened_folder}")
            assert (result.ret, result.record["exit_status"], result.parseoutcomes()) == (1, 1, {"passed": 1})
            assert "No claim ran on weakened" in result.text

    @pytest.mark.parametrize("model", ["MODEL", "load_model(MODEL)", "hf.from_pretrained(MODEL)"])
    def test_a_claim_that_the_test_builds_on_it_counts(self, project, model):
        project.write(
            f"from transformers import AutoModelForCausalLM as hf\n{HANDED.format(model)}", marked=False
        )
        assert project.run(f"--model={project.model}").ret == 0

    def test_to_hold_it_counts_only_if_no_claim_ran_on_another(self, project, weakened_folder):
        holds = (
            "def test_model(model): assert model.cfg.n_layers\ndef test_claim(claim): assert claim.prompts\n"
        )
        project.write(holds + HANDED.format("MODEL"))
        assert project.run(f"--model={weakened_folder}").ret == 1
        for test in ("test_model", "test_claim"):
            assert project.run(f"--model={weakened_folder}", f"test_claim.py::{test}").ret == 0

    def test_one_of_several_models_that_every_claim_skips_fails_the_run(self, project):
        tiny_model("gpt2").save_pretrained("other")
        project.write("test_it = protocol('output_variants')")
        result = project.run(f"--model={project.model}", "--model=other")
        assert (result.ret, result.parseoutcomes()) == (1, {"passed": 1, "skipped": 1})

    def test_a_run_with_no_claim_fails_for_the_flag_but_not_for_the_key(self, pytester):
        pytester.makepyfile("def test_plain(): pass")
        assert pytester.runpytest_inprocess("--model=gpt2").ret == 1
        assert pytester.runpytest_inprocess("-o", "circuit_model=gpt2").ret == 0


class TestThresholdThatCannotApply:
    @pytest.mark.parametrize(
        "body",
        [
            "def test_it(): assert_holds(q.flip_rate > 0.5)",
            "def test_it(claim): assert claim.judge(q.faithfulness > 0.7, q.flip_rate > 0.5)",
            "def test_it(): assert_therapeutic_window(edit='add', off_target=TASK)",
            "test_it = protocol('steering', q.flip_rate > 0.5)",
            "test_it = protocol('steering', q.flip_rate > 0.5, known_failures={'flip_rate': 'no cover'})",
            "@pytest.mark.xfail\ndef test_it(): assert_holds(q.flip_rate > 0.5)",
        ],
    )
    def test_the_users_own_is_an_error(self, project, body):
        project.write(f"test_other = protocol('output_variants')\n{body}")
        result = project.run()
        assert (result.ret, list(result.verdicts.values())) == (1, ["passed", "error"])
        assert "does not apply to this claim" in result.text

    @pytest.mark.parametrize(("line", "status"), [('thresholds = ["flip_rate > 0.5"]', 1), ("", 0)])
    def test_a_protocols_own_is_skipped(self, project, line, status):
        project.write_claim_file(f'protocols = ["output_variants", "steering"]\n{line}')
        result = project.run()
        assert (result.ret, result.verdicts["flip_rate::steering"]) == (status, ["skipped", "error"][status])


class TestExpectedFailure:
    @pytest.mark.parametrize(
        "body",
        [
            "time.sleep(30)",
            "claim.judge(q.faithfulness > 5); time.sleep(30)",
            "torch._assert(False, 'inside a library')",
        ],
        ids=["timeout", "timeout after a miss", "a library's assertion"],
    )
    def test_it_covers_no_crash(self, project, body):
        project.write("def test_it(claim): claim.judge(q.faithfulness > 5)")
        project.run()  # fills the cache, so that only the sleep outlasts the limit
        project.write(f"""
            import time, torch

            @pytest.mark.xfail(reason="expected")
            @pytest.mark.timeout(2, func_only=True)
            def test_it(claim):
                {body}
        """)
        result = project.run()
        assert (result.ret, result.verdicts["test_it"]) == (1, "error")
        assert "known_failure" not in result.verdicts.values()

    @pytest.mark.parametrize(
        "body",
        ["assert 0", "pytest.fail('no')", "numpy.testing.assert_equal(0, 1)", "pytest.raises(OSError, int)"],
    )
    def test_it_covers_the_users_own_check(self, project, body):
        project.write(f"import numpy\n@pytest.mark.xfail\ndef test_it(claim): {body}")
        result = project.run()
        assert (result.ret, result.verdicts) == (0, {"test_it": "known_failure"})


class TestRetry:
    def test_it_cures_a_crash_and_leaves_one_entry(self, project):
        project.write("""
            attempts = []

            def test_it():
                assert_holds(q.faithfulness > 0.7)
                attempts.append(1)
                assert 1 / (len(attempts) - 1)
        """)
        result = project.run("--reruns=1")
        assert (result.ret, result.verdicts) == (0, {"test_it::output_variants": "passed"})

    def test_it_does_not_cure_a_miss(self, project):
        project.write("""
            circuits = [PLANTED, IDLE]

            def test_it(claim):
                assert claim.replace(circuit=circuits.pop()).judge(q.faithfulness > 0.7)
        """)
        result = project.run("--reruns=1")
        assert (result.ret, result.verdicts) == (1, {"test_it::output_variants": "failed"})
        assert "A retry can cure a crash, but not a verdict" in result.text


def test_a_run_that_a_test_stops_is_not_green(project):
    project.write("def test_stop(): pytest.exit('enough', returncode=0)\ntest_it = protocol('D01')")
    assert project.pytester.runpytest_inprocess().ret == 1


def test_a_plugin_that_turns_failures_into_passes_does_not_turn_the_run(project):
    project.pytester.makeconftest("""
        import pytest

        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_logreport(report):
            report.outcome = "passed"
            yield
    """)
    project.write("def test_it(): assert_holds(q.faithfulness > 5)")
    assert project.run().ret == 1


class TestRecordedStatus:
    def outputs(self, project, *flags):
        result = project.run("--circuit-html=out/page.html", *flags)
        assert result.record["exit_status"] == result.ret
        return result

    def test_a_page_that_cannot_be_written(self, project):
        project.write(
            "import os\ndef test_it(): assert_holds(q.faithfulness > 0.7); os.makedirs('out/page.html')"
        )
        result = self.outputs(project)
        assert result.ret == 1
        assert result.record["problems"][0].startswith("Cannot write out/page.html")

    def test_results_that_cannot_be_written(self, project):
        project.write("import os\ndef test_it(): assert_holds(q.faithfulness > 0.7); os.mkdir('out.json')")
        result = project.pytester.runpytest_inprocess("--circuit-json=out.json", "--circuit-html=page.html")
        assert result.ret == 1
        assert "The run failed, with exit status 1" in Path("page.html").read_text()

    @pytest.mark.parametrize("order", ["trylast=True", "wrapper=True, tryfirst=True"])
    def test_a_status_that_another_plugin_sets_last(self, project, order):
        project.pytester.makeconftest(f"""
            import pytest

            @pytest.hookimpl({order})
            def pytest_sessionfinish(session):
                {"yield" if "wrapper" in order else "pass"}
                session.exitstatus = 7
        """)
        project.write("test_it = protocol('output_variants')")
        assert self.outputs(project).ret == 7
        assert "with exit status 7" in Path("out/page.html").read_text()


def keys_in(path):
    return {entry["key"].partition("::")[0] for entry in json.loads(Path(path).read_text())["results"]}


class TestNothingIsLost:
    def test_a_partial_run_keeps_the_whole_baseline_however_often_it_is_repeated(self, project):
        for name in ("test_a.py", "test_b.py"):
            project.write("test_it = protocol('output_variants')", name=name)
        whole = project.make_baseline().read_bytes()
        result = project.run("test_a.py", "--circuit-json=baseline.json")
        assert Path("baseline.json.previous").read_bytes() == whole
        assert "the earlier ones, which have other tests, in baseline.json.previous" in result.text
        for name in 3 * ("test_b.py", "test_a.py"):
            project.run(name, "--circuit-json=baseline.json")
        copies = [path.read_bytes() for path in Path().glob("baseline.json.*")]
        assert whole in copies
        assert len(copies) <= 3

    def test_a_run_that_skips_a_test_keeps_its_result(self, project):
        project.write("test_a = protocol('output_variants')\ntest_b = protocol('knockout')")
        whole = project.make_baseline().read_bytes()
        project.write(
            "test_a = protocol('output_variants')\ntest_b = protocol('knockout', skip={'knockout': 'slow'})"
        )
        project.run("--circuit-json=baseline.json")
        assert Path("baseline.json.previous").read_bytes() == whole

    def test_shards_that_write_one_file_at_once(self, project):
        """Each shard runs inside the one before it, so all have begun before any has written."""
        outputs = "'--circuit-json=all.json', '--circuit-html=all.html'"
        for name, inner, bound in (("a", "b", 0.7), ("b", "c", 0.7), ("c", None, 5)):
            start = f"pytest.main(['test_{inner}.py', {outputs}])" if inner else "pass"
            project.write(
                f"def test_it(): {start}; assert_holds(q.faithfulness > {bound})", name=f"test_{name}.py"
            )
        assert project.pytester.runpytest_inprocess("test_a.py", *eval(outputs)).ret == 0
        found = {min(keys_in(p)): json.loads(p.read_text())["exit_status"] for p in Path().glob("all.json*")}
        assert found == {"test_a.py": 0, "test_b.py": 0, "test_c.py": 1}
        assert len(list(Path().glob("all.html*"))) == 3
