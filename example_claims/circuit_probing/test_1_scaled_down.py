"""Experiment 1 in seconds, modulo 37. Start here: it trains a model and judges four claims about it.

The small model's circuits are less clean than the full one's, so a square has to reach 0.5, against a
chance of 1 in 19.
"""

import pytest

from pytest_circuitlens import Task, assert_computes, q

from .arithmetic import Recipe

RECIPE = Recipe("difference_of_squares", epochs=300, modulus=37, train_share=0.7, learning_rate=2e-3)

pytestmark = pytest.mark.claim(circuit=["attn0"], options={"circuit_probe": {"penalty": 1e-6}})


@pytest.fixture(scope="module")
def model(toy_model):
    return toy_model(RECIPE)


@pytest.fixture(scope="module")
def task():
    return Task(RECIPE.rows(), name=RECIPE.problem, bos=False)


@pytest.mark.parametrize("variable", ["a_squared", "minus_b_squared"])
def test_attention_computes_each_square(variable):
    assert_computes(variable, q.knn_accuracy > 0.5, q.ablation_drop > 0.8)


@pytest.mark.parametrize("variable", ["a_plus_b", "a_minus_b"])
def test_attention_computes_neither_factor(variable):
    assert_computes(variable, q.knn_accuracy <= 0.05)
