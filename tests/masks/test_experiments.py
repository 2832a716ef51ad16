"""The example folder: its trainer, its baselines, and experiment 1 from training to verdict."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from example_claims.circuit_probing import baselines, toy_models
from example_claims.circuit_probing.arithmetic import Recipe

FOLDER = Path(toy_models.__file__).parent
TINY = Recipe("square_plus", epochs=4, modulus=7, width=16, checkpoint_every=2)


@pytest.mark.slow
def test_experiment_1_scaled_down_from_training_to_verdict(pytester):
    """In a copy of the folder, with nothing cached."""
    shutil.copytree(FOLDER, pytester.path / "copied", ignore=shutil.ignore_patterns("__pycache__"))
    result = pytester.runpytest_subprocess("copied/test_1_scaled_down.py", "--circuit-json=results.json")
    result.assert_outcomes(passed=4)
    entries = json.loads((pytester.path / "results.json").read_text())["results"]
    knn = {entry["options"]["variable"]: entry["quantities"]["knn_accuracy"]["value"] for entry in entries}
    assert min(knn["a_squared"], knn["minus_b_squared"]) > 10 * max(knn["a_plus_b"], knn["a_minus_b"])


@pytest.mark.parametrize("problem", ["difference_of_squares", "two_tasks_permuted"])
def test_the_tabulated_step_has_the_stock_models_gradient(problem, monkeypatch):
    monkeypatch.setattr(toy_models, "CHUNK", 16)
    recipe = replace(TINY, problem=problem)
    tokens, answers = toy_models.tensors(recipe.rows())
    fast, stock = (toy_models.fresh_model(recipe).double() for _ in range(2))
    answers %= stock.config.vocab_size
    toy_models._step(fast, torch.optim.SGD(fast.parameters(), lr=0), tokens, answers)
    F.cross_entropy(stock(tokens).logits[:, -1], answers).backward()
    torch.testing.assert_close([p.grad for p in fast.parameters()], [p.grad for p in stock.parameters()])


def test_the_unused_operand_follows_the_used_one_only_in_the_permuted_data():
    def operand_pairs(kind):
        rows = Recipe(f"two_tasks_{kind}", epochs=1, modulus=11).rows()
        return {tuple(row["clean"][2:4]) for row in rows if row["task"] == 1}

    assert len(operand_pairs("permuted")) == 11
    assert len(operand_pairs("independent")) > 55


def test_a_training_is_cached_under_its_recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCUITLENS_CACHE", str(tmp_path))
    first = toy_models.trained(TINY)
    toy_models.trained(replace(TINY, seed=1))
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2
    torch.testing.assert_close(first.checkpoints, toy_models.train(TINY).checkpoints)
    monkeypatch.delattr(toy_models, "train")
    assert toy_models.trained(TINY).curve == first.curve
    assert sorted(first.checkpoints) == [2, 4]


def test_an_interrupted_save_leaves_no_file(tmp_path, monkeypatch):
    def interrupt(weights, path, metadata):
        path.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setenv("CIRCUITLENS_CACHE", str(tmp_path))
    monkeypatch.setattr(toy_models, "save_file", interrupt)
    with pytest.raises(KeyboardInterrupt):
        toy_models.trained(TINY)
    assert list((tmp_path / "toy_models").iterdir()) == []


class PlantedSite(baselines.Site):
    """Holds a and b in orthogonal subspaces, and answers with a alone."""

    def __init__(self):
        rows = Recipe("square_plus", epochs=1, modulus=8, train_share=0.7).rows()
        self.rows = [
            row | {"a": row["clean"][0], "b": row["clean"][1], "answer": row["clean"][0]} for row in rows
        ]
        self.seed = 0
        self.basis = torch.linalg.qr(torch.randn(32, 32, generator=torch.Generator().manual_seed(0))).Q

    def vectors(self, rows):
        return torch.stack([self.basis[row["a"]] + self.basis[8 + row["b"]] for row in rows])

    def logits(self, vectors):
        return 10 * vectors @ self.basis[:8].T


def test_the_baselines_find_a_planted_variable_and_not_an_idle_one():
    def implied(row, value):
        return value

    site = PlantedSite()
    das = {name: baselines.boundless_das(site, name, implied, steps=600)["accuracy"] for name in "ab"}
    assert das["a"] > 0.9
    assert das["b"] < 0.4
    assert baselines.oblique_swap(site, "a", implied) > 0.9 > 0.4 > baselines.oblique_swap(site, "b", implied)
    idle = baselines.counterfactual_embeddings(site, "b", implied, hidden=0)
    assert idle["probe_flips"] > 0.9 > 0.4 > idle["model_flips"]
