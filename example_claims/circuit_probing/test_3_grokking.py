"""Experiment 3: in a model that groks (a² + b) mod 113, the circuit for a² forms before it generalises."""

import pytest

from pytest_circuitlens import Task, assert_computes, assert_holds, load_model, q

from .arithmetic import SQUARE_PLUS as RECIPE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.claim(circuit=["attn0"], options={"circuit_probe": {"penalty": 1e-6}}),
]

CHECKPOINTS = [100, 300, 500, 600, 700, 800, 900, RECIPE.epochs]


@pytest.fixture(scope="module")
def training(trained):
    return trained(RECIPE)


@pytest.fixture(scope="module")
def model(toy_model):
    return toy_model(RECIPE)


@pytest.fixture(scope="module")
def task():
    return Task(RECIPE.rows(), name=RECIPE.problem, bos=False)


def test_the_model_groks(training, figures):
    figures.update(training.curve)
    accuracies = list(zip(figures["train_accuracy"], figures["test_accuracy"], strict=True))
    assert any(train > 0.99 and test < 0.1 for train, test in accuracies)
    assert min(accuracies[-1]) > 0.99


def test_the_circuit_for_a_squared_forms_before_the_model_generalises(claim, training, figures):
    for epoch in CHECKPOINTS:
        then = claim.replace(model=load_model(training.model(epoch)), controls=0)
        found = then.measure("circuit_probe", variable="a_squared")
        figures[str(epoch)] = {
            "test_accuracy": found.details["model_accuracy"],
            "circuit": found["knn_accuracy"].value,
            "linear": then.measure("residual_probe", variable="a_squared")["probe_accuracy"].value,
        }
    assert any(at["circuit"] >= 0.75 and at["test_accuracy"] < 0.35 for at in figures.values())


def test_at_the_end_attention_computes_a_squared():
    assert_computes("a_squared")


def test_the_mlp_scores_lower_than_attention(claim):
    in_attention = claim.measure("circuit_probe", variable="a_squared")["knn_accuracy"].value
    assert_computes("a_squared", q.knn_accuracy < in_attention, claim=claim.replace(circuit=["m0"]))


def test_attention_does_not_compute_b_squared():
    # Two values of b share each square, so a circuit that only carries b scores 0.5.
    assert_computes("b_squared", q.knn_accuracy <= 0.6)


@pytest.mark.claim(options={"residual_probe": {"variable": "b_squared"}})
def test_a_linear_probe_reads_b_squared_all_the_same():
    assert_holds(q.probe_accuracy >= 0.95)
