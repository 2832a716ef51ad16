"""Experiment 2 by the paper's other methods: boundless DAS and counterfactual embeddings."""

import pytest

from .arithmetic import TWO_TASKS

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("task_number", [1, 2], ids=["task1", "task2"])]

IMPLIED = {
    "shared": lambda row, value: value + row["free"],
    "free": lambda row, value: row["shared"] + value,
    "unused": lambda row, value: row["shared"] + value,  # if it stood in the free variable's place
}


@pytest.fixture(params=TWO_TASKS)
def site(request, trained, baselines, task_number):
    recipe = TWO_TASKS[request.param]
    rows = [row for row in recipe.rows() if row["task"] == task_number]
    return baselines.Site(trained(recipe).model(), "attn0", rows)


def test_das_finds_the_two_variables_that_the_task_uses(site, baselines, figures):
    figures.update({v: baselines.boundless_das(site, v, implied) for v, implied in IMPLIED.items()})
    accuracy = {variable: found["accuracy"] for variable, found in figures.items()}
    assert min(accuracy["shared"], accuracy["free"]) >= accuracy["unused"] + 0.3


@pytest.mark.parametrize("variable", ["shared", "free"])
def test_counterfactual_embeddings_flip_the_probe_and_not_the_model(site, baselines, figures, variable):
    figures.update(baselines.counterfactual_embeddings(site, variable, IMPLIED[variable], hidden=256))
    assert figures["probe_flips"] >= 0.9
    assert figures["model_flips"] <= 0.1
