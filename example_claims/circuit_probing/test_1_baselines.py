"""Experiment 1 by the paper's other methods: boundless DAS, counterfactual embeddings and transfer."""

import functools

import pytest

from .arithmetic import DIFFERENCE_OF_SQUARES as RECIPE

pytestmark = pytest.mark.slow

# The answer that each variable's causal graph implies when that variable alone takes a new value.
IMPLIED = {
    "a_squared": lambda row, value: (value + row["minus_b_squared"]) % RECIPE.modulus,
    "minus_b_squared": lambda row, value: (row["a_squared"] + value) % RECIPE.modulus,
    "a_plus_b": lambda row, value: value * row["a_minus_b"] % RECIPE.modulus,
    "a_minus_b": lambda row, value: row["a_plus_b"] * value % RECIPE.modulus,
}
SQUARES, FACTORS = ["a_squared", "minus_b_squared"], ["a_plus_b", "a_minus_b"]


@pytest.fixture(scope="module")
def network(trained):
    return trained(RECIPE).model()


@pytest.fixture(scope="module")
def sites(network, baselines):
    return {block: baselines.Site(network, block, RECIPE.rows()) for block in ("attn0", "m0")}


@pytest.fixture(scope="module")
def das(sites, baselines):
    @functools.cache
    def on(block, variable):
        return baselines.boundless_das(sites[block], variable, IMPLIED[variable])

    return on


def test_das_finds_the_squares_and_not_the_factors(das, figures):
    figures.update({variable: das("attn0", variable) for variable in IMPLIED})
    accuracy = {variable: found["accuracy"] for variable, found in figures.items()}
    assert min(accuracy[v] for v in SQUARES) >= max(accuracy[v] for v in FACTORS) + 0.3


@pytest.mark.parametrize("variable", SQUARES)
def test_das_is_nearly_perfect_on_each_square(das, known_failure, variable):
    known_failure("DAS reaches 0.94, and the paper has 0.98 and 0.99")
    assert das("attn0", variable)["accuracy"] >= 0.95


def test_das_finds_less_after_the_mlp(das, figures):
    figures.update({variable: das("m0", variable) for variable in SQUARES})
    assert all(das("m0", v)["accuracy"] < das("attn0", v)["accuracy"] for v in SQUARES)


def test_a_swap_that_need_not_be_orthogonal_is_nearly_perfect(sites, baselines, figures):
    """Rules out that DAS misses some pairs because the squares cannot be swapped linearly."""
    figures.update({v: baselines.oblique_swap(sites["attn0"], v, IMPLIED[v]) for v in IMPLIED})
    assert min(figures[v] for v in SQUARES) >= 0.9
    assert max(figures[v] for v in FACTORS) <= 0.05


@pytest.mark.parametrize("hidden", [0, 256], ids=["linear", "nonlinear"])
@pytest.mark.parametrize("variable", IMPLIED)
def test_counterfactual_embeddings_flip_the_probe_and_not_the_model(
    sites, baselines, figures, variable, hidden
):
    figures.update(
        baselines.counterfactual_embeddings(sites["attn0"], variable, IMPLIED[variable], hidden=hidden)
    )
    if hidden and variable in FACTORS:  # as in the paper, since such a probe has not learnt the variable
        assert figures["probe_flips"] <= 0.1
    else:
        assert figures["probe_flips"] >= 0.9
    assert figures["model_flips"] <= 0.1


def test_the_trained_model_learns_a_squared_sooner_than_a_fresh_one(network, toy_models, figures):
    figures["trained"] = toy_models.epochs_to_learn(network, RECIPE, "a_squared")
    figures["fresh"] = toy_models.epochs_to_learn(toy_models.fresh_model(RECIPE), RECIPE, "a_squared")
    assert figures["trained"] < figures["fresh"]


def test_the_trained_model_learns_a_plus_b_later_than_a_fresh_one(network, toy_models, figures):
    figures["trained"] = toy_models.epochs_to_learn(network, RECIPE, "a_plus_b")
    figures["fresh"] = toy_models.epochs_to_learn(toy_models.fresh_model(RECIPE), RECIPE, "a_plus_b")
    assert figures["trained"] > figures["fresh"]
