"""Experiment 2: a model with two tasks has one circuit for their shared variable, and one for each free one."""

import pytest

from pytest_circuitlens import Task, assert_computes, assert_holds, probing, q

from .arithmetic import TWO_TASKS as RECIPE

pytestmark = pytest.mark.claim(circuit=["attn0"], options={"circuit_probe": {"penalty": 1e-6}})


@pytest.fixture(scope="module")
def model(toy_model):
    return toy_model(RECIPE)


@pytest.fixture(scope="module")
def rows():
    """Each task's rows, by its number."""
    both = RECIPE.rows()
    return {number: [row for row in both if row["task"] == number] for number in (1, 2)}


@pytest.fixture(scope="module")
def tasks(rows):
    return {number: Task(rows[number], name=f"task{number}", bos=False) for number in rows}


@pytest.fixture(scope="module", params=[1, 2], ids=["task1", "task2"])
def own(request):
    return request.param


@pytest.fixture(scope="module")
def task(tasks, own):
    return tasks[own]


def probing_for(claim, variable, hidden):
    return claim.replace(options={"residual_probe": {"variable": variable, "hidden": hidden}})


def answers_right(logits, prompts):
    return [guess == prompt.answer for guess, prompt in zip(logits.argmax(-1).tolist(), prompts, strict=True)]


@pytest.fixture
def accuracy_without(claim, rows, own):
    """Held-out accuracy on both tasks, without the queries, keys and values of a variable's circuit."""

    def measure(variable):
        mask = probing.find_mask(claim, variable=variable).only("qkv")
        accuracy = {}
        for name, number in (("own", own), ("other", 3 - own)):
            held_out = [row | {"split": None} for row in rows[number] if row["split"] == "test"]
            task = Task(held_out, score=answers_right, bos=False)
            accuracy[name] = float(claim.replace(task=task).scores(without=mask).mean())
        return accuracy

    return measure


@pytest.mark.parametrize("variable", ["shared", "free"])
def test_attention_computes_the_variables_that_the_task_uses(claim, variable):
    assert_computes(variable, q.knn_accuracy >= 0.9, q.ablation_drop > 0.03)


def test_attention_does_not_compute_the_unused_variable(claim):
    assert_computes("unused", q.knn_accuracy < 0.5)


def test_ablating_the_shared_circuit_breaks_both_tasks(accuracy_without, figures):
    figures.update(accuracy_without("shared"))
    assert max(figures["own"], figures["other"]) <= 0.1


def test_ablating_a_free_circuit_breaks_its_own_task(accuracy_without, figures):
    figures.update(accuracy_without("free"))
    assert figures["own"] <= 0.1


def test_ablating_a_free_circuit_leaves_part_of_the_other_task(accuracy_without, known_failure, own):
    if own == 1:
        known_failure("task 2 keeps an accuracy of 0.10, and in the paper 0.28")
    assert accuracy_without("free")["other"] >= 0.25


def test_the_free_circuits_differ_more_in_qkv_than_in_outputs(claim, tasks, own, figures):
    first, second = (probing.find_mask(c, "free") for c in (claim, claim.replace(task=tasks[3 - own])))
    for matrix in ("q", "k", "v", "qkv", "o"):
        masks = first.only(matrix), second.only(matrix)
        figures[matrix] = {"overlap": masks[0].overlap(masks[1]), "neurons": list(map(len, masks))}
    assert figures["qkv"]["overlap"] < figures["o"]["overlap"]


@pytest.mark.slow
def test_the_mlp_scores_lower_than_attention(claim):
    in_attention = claim.measure("circuit_probe", variable="free")["knn_accuracy"].value
    assert_computes("free", q.knn_accuracy < in_attention, claim=claim.replace(circuit=["m0"]))


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [0, 256], ids=["linear", "nonlinear"])
@pytest.mark.parametrize("variable", ["shared", "free"])
def test_probes_read_the_variables_that_the_task_uses(claim, variable, hidden):
    assert_holds(q.probe_accuracy >= 0.9, claim=probing_for(claim, variable, hidden))


@pytest.mark.slow
def test_a_linear_probe_does_not_read_the_unused_variable(claim, known_failure):
    known_failure(
        "residual_probe scales its inputs, and reads 0.6, where the authors' probe reads 0.2 to 0.3"
    )
    assert_holds(q.probe_accuracy < 0.5, claim=probing_for(claim, "unused", hidden=0))


@pytest.mark.slow
def test_a_nonlinear_probe_reads_even_the_unused_variable(claim):
    assert_holds(q.probe_accuracy >= 0.5, claim=probing_for(claim, "unused", hidden=256))
