"""Experiment 2 by the paper's other methods: its own probes, boundless DAS and counterfactual embeddings."""

import pytest

from .arithmetic import TWO_TASKS as RECIPE

pytestmark = pytest.mark.slow

IMPLIED = {
    "shared": lambda row, value: value + row["free"],
    "free": lambda row, value: row["shared"] + value,
    "unused": lambda row, value: row["shared"] + value,  # if it stood in the free variable's place
}
USED = ["shared", "free"]


@pytest.fixture(scope="module", params=[1, 2], ids=["task1", "task2"])
def site(request, trained, baselines):
    rows = [row for row in RECIPE.rows() if row["task"] == request.param]
    return baselines.Site(trained(RECIPE).model(), "attn0", rows)


def test_with_the_authors_settings_only_a_nonlinear_probe_reads_the_unused_variable(site, baselines, figures):
    for name, hidden in (("linear", 0), ("nonlinear", 256)):
        figures[name] = {v: baselines.authors_probe(site, v, hidden=hidden) for v in IMPLIED}
    assert min(found[v] for found in figures.values() for v in USED) >= 0.9
    assert figures["linear"]["unused"] < 0.5 <= figures["nonlinear"]["unused"]


@pytest.mark.parametrize("variable", USED)
def test_das_finds_the_variables_that_the_task_uses(site, baselines, figures, variable):
    figures.update(baselines.boundless_das(site, variable, IMPLIED[variable]))
    assert figures["accuracy"] >= 0.9


@pytest.mark.parametrize("variable", USED)
def test_counterfactual_embeddings_flip_the_probe_and_not_the_model(site, baselines, figures, variable):
    figures.update(baselines.counterfactual_embeddings(site, variable, IMPLIED[variable], hidden=256))
    assert figures["probe_flips"] >= 0.9
    assert figures["model_flips"] <= 0.1


def test_counterfactual_embeddings_for_the_other_tasks_variable_break_this_task(site, baselines, figures):
    """An edit that changed only the other task's free variable would leave this task's answer as it was."""
    figures.update(baselines.counterfactual_embeddings(site, "unused", IMPLIED["unused"], hidden=256))
    assert figures["probe_flips"] >= 0.9
    assert figures["model_keeps"] <= 0.1
