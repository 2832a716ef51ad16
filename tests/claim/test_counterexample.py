import itertools

import pytest
from hypothesis import find, given, settings

from pytest_circuitlens import Circuit, Claim, ClaimError, Inconclusive, Task, circuits, strategies, tasks
from pytest_circuitlens._claim.counterexample import find_counterexample
from tests.models import NAMES, PETS, PLANTED, THINGS

LONG = {"clean": "please ask {X} about {T} then thank", "corrupt": "please ask {Y} about {T} then thank"}
SHORT = {"clean": "ask {X} about {T} then thank", "corrupt": "ask {Y} about {T} then thank"}
ANSWERS = {"answer": " {X}", "wrong": " {Y}"}
few = settings(strategies.claim_settings, max_examples=10)


def task(words, things=THINGS, answers=ANSWERS):
    templates = [LONG | answers, SHORT | answers]
    return Task.from_templates(templates, {"X": words, "Y": words, "T": things}, n=16)


@pytest.fixture
def with_pets(planted_claim):
    """The planted heads copy names only. Resampled, the pet head outside them votes for the wrong pet."""
    pairs = [{"own": a, "other": b} for words in (NAMES, PETS) for a, b in itertools.pairwise(words)]
    templates = [
        {field: text.replace("{X", "{X.own").replace("{Y", "{X.other") for field, text in template.items()}
        for template in (LONG | ANSWERS, SHORT | ANSWERS)
    ]
    mixed = Task.from_templates(templates, {"X": pairs, "T": THINGS}, n=28)
    return planted_claim.replace(task=mixed, ablation="resample")


def test_the_planted_circuit_has_no_counterexample(planted_claim):
    assert find_counterexample(planted_claim, max_examples=64) is None


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_counterexample_is_shrunk_to_the_simplest(with_pets, seed):
    claim = with_pets.replace(seed=seed)
    found = find_counterexample(claim)
    assert found.prompt.clean == "ask cat about art then thank"
    assert found.full_score > 0 >= found.circuit_score
    assert claim.scores(only=claim.circuit, prompts=[found.prompt])[0] == pytest.approx(found.circuit_score)
    assert "'ask cat about art then thank'" in str(found)
    assert find_counterexample(claim) == found


def test_a_task_without_templates_has_its_own_rows_searched(with_pets):
    claim = with_pets.replace(task=Task([prompt.fields for prompt in with_pets.prompts]))
    found = find_counterexample(claim)
    assert found.prompt in claim.prompts
    assert (found.prompt.clean.split()[0], found.prompt.answer.strip() in PETS) == ("ask", True)


@pytest.mark.parametrize(
    ("untestable", "message"),
    [
        (task(NAMES, answers={"answer": " {Y}", "wrong": " {X}"}), "only 0 of 40 prompts right"),
        (task(NAMES[:2], THINGS[:1]), "only 4 distinct prompts"),
    ],
)
def test_a_search_that_tested_nothing_is_inconclusive(planted_claim, untestable, message):
    with pytest.raises(Inconclusive, match=message):
        find_counterexample(planted_claim.replace(task=untestable), max_examples=40)


def test_max_examples_is_a_count(planted_claim):
    with pytest.raises(ClaimError, match="max_examples is 0"):
        find_counterexample(planted_claim, max_examples=0)


@pytest.mark.slow
@pytest.mark.real_model
def test_the_name_movers_alone_have_a_counterexample_on_gpt2():
    found = find_counterexample(Claim("gpt2", tasks.ioi(n=32), circuits.ioi()["name movers"]), max_examples=8)
    assert found.full_score > 0 > found.circuit_score
    assert found.prompt.clean.startswith("When Anna and ")


def test_strategies_draw_prompts_parts_and_controls_that_the_claim_can_run(planted_claim):
    claim, seen = planted_claim, set()

    @few
    @given(
        strategies.prompts(claim=claim),
        strategies.subsets(claim=claim),
        strategies.random_circuits(claim=claim),
    )
    def law(prompt, part, control):
        seen.add(prompt.clean)
        assert prompt.split is None
        assert set(part) <= set(PLANTED)
        assert sorted(name[0] for name in set(control) - set(PLANTED)) == ["0", "1", "2"]
        assert claim.scores(only=PLANTED, prompts=[prompt])[0] > 0

    law()
    assert seen - {prompt.clean for prompt in claim.prompts}


def test_strategies_shrink_to_the_first_words_and_the_fewest_components(planted_claim):
    prompts = strategies.prompts(claim=planted_claim)
    assert find(prompts, lambda p: "golf" in p.clean, settings=settings(few, max_examples=200)).clean == (
        "ask Ann about golf then thank"
    )
    parts = strategies.subsets(["0.1@end", "0.1@X", "1.2", "2.0"])
    assert find(parts, lambda part: "0.1" in part, settings=few) == Circuit(["0.1@end", "0.1@X"])


def test_prompts_of_a_task_without_templates_are_its_own(planted_claim):
    claim = planted_claim.replace(task=Task([prompt.fields for prompt in planted_claim.prompts]))
    assert find(strategies.prompts(claim=claim), lambda _: True, settings=few) == claim.prompts[0]


@few
@given(strategies.subsets(PLANTED, min_size=2), strategies.subsets(PLANTED, min_size=1, max_size=2))
def test_subsets_keep_to_their_sizes(large, small):
    assert 1 <= len(small) <= 2 <= len(large)


def test_with_no_claim_in_sight_a_strategy_says_how_to_give_one():
    with pytest.raises(ClaimError, match="There is no claim"):
        find(strategies.prompts(), lambda _: True, settings=few)


def test_strategies_draw_from_the_running_test(pytester, planted_folder):
    pytester.makepyfile(f"""
        import pytest
        from hypothesis import given
        from pytest_circuitlens import strategies
        from tests.models import PLANTED, planted_task

        @pytest.mark.claim(model={str(planted_folder)!r}, task=planted_task(), circuit=PLANTED)
        @strategies.claim_settings
        @given(prompt=strategies.prompts(), part=strategies.subsets(min_size=1))
        def test_it(claim, prompt, part):
            assert claim.scores(only=part, prompts=[prompt])[0] > claim.scores(only=[], prompts=[prompt])[0]
    """)
    pytester.runpytest().assert_outcomes(passed=1)
