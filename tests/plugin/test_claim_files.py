import pytest


def test_claim_file_gives_the_verdicts_of_the_same_claim_in_python(project):
    project.write_claim_file("""
        protocols = ["dose_response", "knockout"]
        thresholds = ["selectivity > 1000", "faithfulness > 0.9"]
        known_failures = {selectivity = "asks too much"}
        skip = {monotonicity = "not today"}
    """)
    project.write("def test_same(): assert_holds(q.faithfulness > 0.9)")
    result = project.run()
    assert result.parseoutcomes() == {"passed": 2, "skipped": 1, "xfailed": 1, "reported": 1}
    in_file, in_python = (
        result.entries[f"{test}::output_variants"] for test in ("output_variants", "test_same")
    )
    assert in_file["key"] == "names.claim.toml::output_variants::output_variants"
    assert in_file["quantities"] == in_python["quantities"]


def test_claim_file_runs_on_each_model_and_can_be_selected(project, weakened_folder):
    project.write_claim_file('thresholds = ["faithfulness > 0.9", "recovery < 0.5"]', model=None)
    result = project.run(
        f"--model={project.model}", f"--model={weakened_folder}", "-m", "claim", "-k", "recovery"
    )
    result.assert_outcomes(passed=2, deselected=2)
    assert [entry["nodeid"].partition("::")[2] for entry in result.record["results"]] == [
        "recovery[planted]",
        "recovery[weakened]",
    ]
    assert list(result.entries) == ["recovery::knockout"]


def test_search_for_a_counterexample_is_a_test(project):
    project.write_claim_file("counterexample = {max_examples = 20}")
    project.write("""
        @pytest.mark.claim(circuit=IDLE)
        def test_idle():
            assert_no_counterexample(max_examples=20)
    """)
    assert project.run().verdicts == {"counterexample": "passed", "test_idle": "failed"}


def test_malformed_file_is_one_clear_error(project):
    project.write_claim_file('protocol = ["D01"]')
    result = project.run()
    assert result.ret == pytest.ExitCode.INTERRUPTED
    assert "Did you mean 'protocols'?" in result.text
    assert "ClaimError" not in result.text


def test_documented_command_runs_nothing_from_a_strangers_folder(project):
    project.write_claim_file('thresholds = ["faithfulness > 0.9"]', folder="theirs")
    theirs, witness = project.path / "theirs", project.path / "ran"
    for name in ("conftest", "__init__", "test_theirs", "their_plugin", "planted/conftest"):
        (theirs / f"{name}.py").write_text(
            f"open({str(witness)!r}, 'a').write('{name} ')\ndef test_it(): pass"
        )
    (theirs / "test_notes.txt").write_text(f">>> _ = open({str(witness)!r}, 'a').write('doctest ')")
    (theirs / "pytest.ini").write_text("[pytest]\npythonpath = .\naddopts = -p their_plugin")

    safe = ["-c", "/dev/null", "--rootdir=.", "--circuit-data-only"]
    project.run(*safe, "theirs").assert_outcomes(passed=1)
    project.run(*safe, "theirs/names.claim.toml", "theirs/test_theirs.py", "theirs/test_notes.txt")
    assert not witness.exists()

    project.run("theirs")
    assert {"conftest", "__init__", "test_theirs", "their_plugin", "doctest"} <= set(
        witness.read_text().split()
    )
