"""Experiment 2: a model with two tasks has one circuit for their shared variable, and one for each free one.

Each test runs on both kinds of data in `arithmetic.TWO_TASKS`.
"""

import pytest

from pytest_circuitlens import Task, assert_computes, assert_holds, probing, q

from .arithmetic import TWO_TASKS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.claim(circuit=["attn0"], options={"circuit_probe": {"penalty": 1e-6}}),
]


@pytest.fixture(scope="module", params=TWO_TASKS)
def recipe(request):
    return TWO_TASKS[request.param]


@pytest.fixture(scope="module", params=[1, 2], ids=["task1", "task2"])
def own(request):
    return request.param


@pytest.fixture(scope="module")
def model(toy_model, recipe):
    return toy_model(recipe)


@pytest.fixture(scope="module")
def task(recipe, own):
    return Task([row for row in recipe.rows() if row["task"] == own], name=f"task{own}", bos=False)


@pytest.fixture
def fails_on(recipe, known_failure):
    """Marks the running test as a known failure on one kind of data."""
    return lambda kind, reason: recipe == TWO_TASKS[kind] and known_failure(reason)


def probing_for(claim, variable, hidden):
    return claim.replace(options={"residual_probe": {"variable": variable, "hidden": hidden}})


def answers_right(logits, prompts):
    return [guess == prompt.answer for guess, prompt in zip(logits.argmax(-1).tolist(), prompts, strict=True)]


@pytest.fixture
def accuracy_without(claim, recipe, own):
    """Held-out accuracy on both tasks, without the queries, keys and values of a variable's circuit."""

    def measure(variable):
        mask = probing.find_mask(claim, variable=variable).only("qkv")
        accuracy = {}
        for name, number in (("own", own), ("other", 3 - own)):
            held_out = [row for row in recipe.rows() if (row["task"], row["split"]) == (number, "test")]
            task = Task([row | {"split": None} for row in held_out], score=answers_right, bos=False)
            accuracy[name] = float(claim.replace(task=task).scores(without=mask).mean())
        return accuracy

    return measure


@pytest.mark.parametrize("variable", ["shared", "free"])
def test_attention_computes_the_variables_that_the_task_uses(claim, fails_on, variable):
    fails_on("permuted", "no subset of the neurons separates the variables: accuracy is 0.2 to 0.4")
    assert_computes(variable, q.knn_accuracy >= 0.9, q.ablation_drop > 0.03)


def test_attention_does_not_compute_the_unused_variable(claim):
    assert_computes("unused", q.knn_accuracy < 0.5)


def test_the_mlp_scores_lower_than_attention(claim, fails_on, own):
    if own == 2:
        fails_on("permuted", "both blocks score low, and attention the lower")
    in_attention = claim.measure("circuit_probe", variable="free")["knn_accuracy"].value
    assert_computes("free", q.knn_accuracy < in_attention, claim=claim.replace(circuit=["m0"]))


def test_ablating_the_shared_circuit_breaks_both_tasks(accuracy_without, figures):
    figures.update(accuracy_without("shared"))
    assert max(figures["own"], figures["other"]) <= 0.1


def test_ablating_a_free_circuit_breaks_its_own_task_alone(accuracy_without, fails_on, figures):
    fails_on("permuted", "the ablation breaks the other task too")
    figures.update(accuracy_without("free"))
    assert figures["own"] <= 0.1
    assert figures["other"] >= 0.25


@pytest.mark.parametrize("hidden", [0, 256], ids=["linear", "nonlinear"])
@pytest.mark.parametrize("variable", ["shared", "free"])
def test_probes_read_the_variables_that_the_task_uses(claim, variable, hidden):
    assert_holds(q.probe_accuracy >= 0.9, claim=probing_for(claim, variable, hidden))


def test_a_linear_probe_does_not_read_the_unused_variable(claim, fails_on):
    fails_on("permuted", "the unused operand is a function of the used one, so even a linear probe reads it")
    assert_holds(q.probe_accuracy < 0.5, claim=probing_for(claim, "unused", hidden=0))


def test_a_nonlinear_probe_reads_even_the_unused_variable(claim, fails_on):
    fails_on("independent", "the paper's false positive needs an unused operand that follows the used one")
    assert_holds(q.probe_accuracy >= 0.5, claim=probing_for(claim, "unused", hidden=256))
