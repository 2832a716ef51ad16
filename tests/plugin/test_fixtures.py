"""The marker and the fixtures."""

import pytest


def test_fixtures_come_from_the_nearest_marker(project):
    project.write("""
        def test_parts(model, task, prompts, circuit, claim):
            assert type(model).__name__ == "TransformerBridge" and model is claim.model
            assert task is TASK and circuit == PLANTED and prompts == claim.prompts

        @pytest.mark.claim(circuit=["0.3"], seed=4)
        class TestNearer:
            @pytest.mark.claim(seed=5)
            def test_nearest(self, claim, circuit):
                assert (circuit, claim.seed, claim.task) == (Circuit(["0.3"]), 5, TASK)

            test_inside_a_class = protocol("knockout")

        @pytest.mark.claim(MODEL, TASK, IDLE)
        def test_by_position(circuit):
            assert circuit == IDLE
    """)
    assert project.run().parseoutcomes() == {"passed": 3, "reported": 1}


def test_users_fixtures_can_give_the_parts_and_build_on_ours(project):
    project.write(
        """
        @pytest.fixture
        def task():
            return TASK

        @pytest.fixture
        def circuit(model, task):
            return ["0.1", "1.2", f"{model.cfg.n_layers - 1}.0"]

        @pytest.mark.claim
        def test_bare_marker():
            assert_holds(q.faithfulness > 0.9)

        @pytest.mark.claim
        class TestInClass:
            @pytest.mark.parametrize("task", [TASK])
            def test_parameter(self, task, prompts):
                assert len(prompts) == 48

        def test_takes_claim(claim, model):
            assert claim.circuit == PLANTED and claim.model is model
        """,
        marked=False,
    )
    project.run(f"--model={project.model}", "-m", "claim").assert_outcomes(passed=3)


def test_parametrised_parts_need_the_test_to_take_claim(project):
    project.write(
        """
        pytestmark = pytest.mark.claim(model=MODEL, task=TASK, controls=2)

        @pytest.fixture(params=["planted", "idle"])
        def heads(request):
            return {"planted": PLANTED, "idle": IDLE}[request.param]

        @pytest.fixture
        def circuit(heads):
            return heads

        test_alone = protocol("output_variants")

        @pytest.mark.parametrize("circuit", [["0.1"], ["0.3"]], ids=["copier", "idle"])
        def test_direct(claim):
            assert_holds(q.recovery < 0.9)

        def test_forgot():
            assert_holds(q.recovery < 0.9)
        """,
        marked=False,
    )
    result = project.run()
    assert result.verdicts == {
        "test_alone[planted-output_variants]::output_variants": "passed",
        "test_alone[idle-output_variants]::output_variants": "failed",
        "test_direct[copier]::knockout": "passed",
        "test_direct[idle]::knockout": "failed",
        "test_forgot": "error",
    }
    assert "the test must take `claim`" in result.text


def test_flags_reach_a_claim_fixture_of_the_users_own(project):
    project.write(
        """
        @pytest.fixture
        def claim():
            return Claim(MODEL, TASK, PLANTED, controls=2)

        def test_seed(claim):
            assert claim.seed == 7

        test_alone = protocol("output_variants")
        """,
        marked=False,
    )
    result = project.run("--circuit-seed=7")
    result.assert_outcomes(passed=2)
    assert {entry["claim"]["method"]["seed"] for entry in result.entries.values()} == {7}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "@pytest.fixture\ndef task(): return TASK\n"
            "@pytest.mark.claim(MODEL, TASK, IDLE)\ndef test_it(): pass",
            "The task is given twice",
        ),
        ("@pytest.mark.claim(MODEL, TASK, IDLE, sead=1)\ndef test_it(): pass", "Did you mean 'seed'?"),
        ("@pytest.mark.claim(task=TASK, circuit=IDLE)\ndef test_it(): pass", "The claim has no model"),
        ("test_it = protocol('output_variants')", "The claim has no task"),
        ("def test_it(): assert_effect_size()", "There is no claim to judge. Mark the test"),
        ("@pytest.mark.claim(MODEL, TASK, ['9.9'])\ndef test_it(model): pass", "9.9"),
    ],
    ids=["twice", "typo", "no model", "no task", "no claim", "no such head"],
)
def test_mistake_is_explained(project, body, message):
    project.write(body, marked=False)
    result = project.run()
    assert result.ret == 1
    assert message in result.text


def test_model_fixture_needs_no_task_or_circuit(project):
    project.write(
        "@pytest.mark.claim(MODEL)\ndef test_it(model): assert model.cfg.n_layers == 3", marked=False
    )
    project.run().assert_outcomes(passed=1)


def test_test_that_cannot_be_repeated_refuses_several_models(project, weakened_folder):
    project.write("""
        import unittest

        class TestOldStyle(unittest.TestCase):
            def test_it(self):
                assert_holds(q.faithfulness > 0.5)
    """)
    project.run().assert_outcomes(passed=1)
    result = project.run(f"--model={project.model}", f"--model={weakened_folder}")
    assert result.ret == 1
    assert "cannot be repeated for several --model values" in result.text


def test_claim_is_shared_by_neighbours_and_dropped_with_its_file(project):
    project.write("""
        import weakref
        seen = []

        @pytest.mark.parametrize("turn", [0, 1])
        def test_shared(claim, turn):
            seen.append(weakref.ref(claim))
            assert seen[0]() is claim
    """)
    project.pytester.makepyfile(
        test_later="import gc, test_claim\ndef test_gone(): gc.collect(); assert not test_claim.seen[0]()"
    )
    project.run().assert_outcomes(passed=3)


def test_hypothesis_sees_the_running_claim(project):
    project.write("""
        from hypothesis import given, settings, strategies as st
        from pytest_circuitlens._claim.running import running_claim

        @settings(strategies.claim_settings, max_examples=3)
        @given(st.data())
        def test_draws(data):
            assert running_claim().circuit == PLANTED
            assert_holds(q.faithfulness > 0.9)
    """)
    result = project.run()
    result.assert_outcomes(passed=1)
    assert result.verdicts == {"test_draws::output_variants": "passed"}


def test_claim_keeps_our_fixtures_beside_a_plugin_that_has_their_names(project):
    project.pytester.makepyfile(
        other_plugin="""
        import pytest
        model = pytest.fixture(name="model")(lambda: "theirs")
        prompts = pytest.fixture(name="prompts")(lambda: "theirs")
        """,
        test_theirs="def test_theirs(model, prompts): assert model == prompts == 'theirs'",
    )
    project.pytester.syspathinsert()
    project.write(
        "def test_ours(model, prompts, claim): assert model is claim.model and prompts == claim.prompts"
    )
    project.run("-p", "other_plugin").assert_outcomes(passed=2)
