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


@pytest.fixture(scope="module")
def authors_probes(site, baselines):
    return {
        name: {variable: baselines.authors_probe(site, variable, hidden=hidden) for variable in IMPLIED}
        for name, hidden in (("linear", 0), ("nonlinear", 256))
    }


def test_with_the_authors_settings_only_a_nonlinear_probe_reads_the_unused_variable(authors_probes, figures):
    figures.update(authors_probes)
    assert figures["linear"]["unused"] < 0.5 <= figures["nonlinear"]["unused"]


@pytest.mark.parametrize("probe", ["linear", "nonlinear"])
def test_the_authors_probes_read_the_variables_that_the_task_uses(authors_probes, known_failure, probe):
    if probe == "linear":
        known_failure("it reads 0.82 to 0.88, though residual_probe, which scales its inputs, reads 1.00")
    assert min(authors_probes[probe][variable] for variable in USED) >= 0.9


@pytest.mark.parametrize("variable", USED)
def test_das_finds_the_variables_that_the_task_uses(site, baselines, figures, known_failure, variable):
    known_failure(
        "DAS reaches 0.20 to 0.27, probably because the two variables lie in nearly the same subspace"
    )
    figures.update(baselines.boundless_das(site, variable, IMPLIED[variable]))
    assert figures["accuracy"] >= 0.9


def test_a_swap_that_need_not_be_orthogonal_is_nearly_perfect(site, baselines, figures):
    """Rules out that DAS misses because the variables cannot be swapped linearly."""
    figures.update({variable: baselines.oblique_swap(site, variable, IMPLIED[variable]) for variable in USED})
    figures["cosines"] = baselines.subspace_cosines(site, *USED)
    assert min(figures[variable] for variable in USED) >= 0.9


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
