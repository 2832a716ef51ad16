"""Experiment 3: in a model that groks (a² + b) mod 113, the circuit for a² forms before it generalises."""

import pytest

from pytest_circuitlens import Claim, Task, assert_computes, assert_holds, load_model, q

from .arithmetic import SQUARE_PLUS as RECIPE

OPTIONS = {"circuit_probe": {"penalty": 1e-6}}
CHECKPOINTS = [500, 2000, 4000, 6000, 8000, 10_000, 12_500, 15_000, 17_500, RECIPE.epochs]

pytestmark = [pytest.mark.slow, pytest.mark.claim(circuit=["attn0"], options=OPTIONS)]


@pytest.fixture(scope="module")
def training(trained):
    return trained(RECIPE)


@pytest.fixture(scope="module")
def model(toy_model):
    return toy_model(RECIPE)


@pytest.fixture(scope="module")
def task():
    return Task(RECIPE.rows(), name=RECIPE.problem, bos=False)


@pytest.fixture(scope="module")
def curves(training, task):
    """A row for each checkpoint: the model's accuracy, and both probes' for each variable and block."""
    rows = []
    for epoch in CHECKPOINTS:
        then, row = load_model(training.model(epoch)), {"epoch": epoch}
        for block in ("attn0", "m0"):
            claim = Claim(then, task, [block], controls=0, options=OPTIONS)
            for variable in ("a_squared", "b_squared"):
                circuit = claim.measure("circuit_probe", variable=variable)
                linear = claim.measure("residual_probe", variable=variable)
                row["test_accuracy"] = circuit.details["model_accuracy"]
                row[f"circuit {variable} {block}"] = circuit["knn_accuracy"].value
                row[f"linear {variable} {block}"] = linear["probe_accuracy"].value
        rows.append(row)
    return rows


def test_the_model_groks(training, figures):
    figures.update(training.curve)
    accuracies = list(zip(figures["train_accuracy"], figures["test_accuracy"], strict=True))
    assert any(train > 0.99 and test < 0.1 for train, test in accuracies)
    assert min(accuracies[-1]) > 0.99


def test_the_circuit_for_a_squared_forms_before_the_model_generalises(curves, figures):
    figures["curves"] = curves
    assert any(at["circuit a_squared attn0"] >= 0.75 and at["test_accuracy"] < 0.35 for at in curves)


def test_the_circuit_is_nearly_complete_by_then(curves, known_failure):
    known_failure("the circuit reaches 0.83 by then, and the paper's 0.94")
    assert any(at["circuit a_squared attn0"] >= 0.9 and at["test_accuracy"] < 0.35 for at in curves)


def test_a_linear_probe_reads_a_squared_before_the_circuit_has_formed(curves):
    assert any(at["linear a_squared attn0"] >= 0.9 and at["circuit a_squared attn0"] < 0.75 for at in curves)


def test_at_the_end_attention_computes_a_squared():
    assert_computes("a_squared")


def test_the_mlp_always_scores_lower_than_attention(curves):
    assert all(at["circuit a_squared m0"] < at["circuit a_squared attn0"] for at in curves)


def test_attention_never_computes_b_squared(curves):
    # Two values of b share each square, so a circuit that only carries b scores 0.5.
    assert max(at["circuit b_squared attn0"] for at in curves) <= 0.6


@pytest.mark.claim(options={"residual_probe": {"variable": "b_squared"}})
def test_a_linear_probe_reads_b_squared_all_the_same():
    assert_holds(q.probe_accuracy >= 0.95)
