"""The example folder: its trainer, its baselines, and experiment 1 on the full-size model."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from example_claims.circuit_probing import baselines, make_weights, sentences, toy_models
from example_claims.circuit_probing.arithmetic import DIFFERENCE_OF_SQUARES, TWO_TASKS, Recipe

FOLDER = Path(toy_models.__file__).parent
TINY = Recipe("square_plus", epochs=4, modulus=7, width=16, checkpoint_every=2)


def test_experiment_1_on_the_kept_weights(pytester):
    """In a copy of the folder, with nothing cached."""
    shutil.copytree(FOLDER, pytester.path / "copied", ignore=shutil.ignore_patterns("__pycache__"))
    test = "copied/test_1_algorithm.py::test_attention_computes_each_square[a_squared]"
    pytester.runpytest_subprocess(test, "--circuit-json=results.json").assert_outcomes(passed=1)
    (entry,) = json.loads((pytester.path / "results.json").read_text())["results"]
    assert entry["quantities"]["knn_accuracy"]["value"] == pytest.approx(0.99, abs=0.02)  # the paper's
    assert entry["details"]["model_accuracy"] > 0.99


def test_a_copy_of_the_folder_runs_the_slow_tests_only_when_asked(pytester):
    shutil.copytree(FOLDER, pytester.path / "copied", ignore=shutil.ignore_patterns("__pycache__"))

    def files(*options):
        listed = pytester.runpytest_inprocess("copied", "--collect-only", "-q", "--strict-markers", *options)
        return {Path(line.partition("::")[0]).stem for line in listed.outlines if "::" in line}

    assert files() == {"test_1_algorithm", "test_2_modularity"}
    assert files("-m", "slow") == {path.stem for path in FOLDER.glob("test_*.py")}


def test_every_kept_file_is_small_and_is_what_a_recipe_loads():
    paths = list(toy_models.KEPT.glob("*.safetensors"))
    assert {path.name for path in paths} == set(map(toy_models.file_name, make_weights.RECIPES.values()))
    assert max(path.stat().st_size for path in paths) < 1e6


@pytest.mark.parametrize("problem", make_weights.RECIPES)
def test_a_kept_model_solves_its_problem_by_the_stock_forward_pass(problem):
    recipe = make_weights.RECIPES[problem]
    tokens, answers = (part[:500] for part in toy_models.tensors(recipe.rows(), split="test"))
    logits = toy_models.trained(recipe).model()(tokens).logits[:, -1]
    assert (logits.argmax(-1) == answers).float().mean() > 0.99


@pytest.mark.parametrize("problem", ["difference_of_squares", "two_tasks"])
def test_the_tabulated_step_has_the_stock_models_gradient(problem, monkeypatch):
    monkeypatch.setattr(toy_models, "CHUNK", 16)
    recipe = replace(TINY, problem=problem)
    tokens, answers = toy_models.tensors(recipe.rows())
    fast, stock = (toy_models.fresh_model(recipe).double() for _ in range(2))
    answers %= stock.config.vocab_size
    toy_models._step(fast, torch.optim.SGD(fast.parameters(), lr=0), tokens, answers)
    F.cross_entropy(stock(tokens).logits[:, -1], answers).backward()
    torch.testing.assert_close([p.grad for p in fast.parameters()], [p.grad for p in stock.parameters()])


@pytest.mark.parametrize("task", [1, 2])
def test_the_unused_operand_is_a_permutation_of_the_used_one(task):
    rows = Recipe("two_tasks", epochs=1, modulus=11).rows()
    pairs = {tuple(row["clean"][2:4]) for row in rows if row["task"] == task}
    assert [sorted(operand) for operand in zip(*pairs, strict=True)] == [list(range(11))] * 2


def test_experiment_2_has_the_prompts_and_answers_of_the_authors_files():
    """The hash is of their train.csv and test.csv for each task in turn, at commit d0286e2."""
    lines = "".join(f"{' '.join(map(str, row['clean']))},{row['answer']}\n" for row in TWO_TASKS.rows())
    assert hashlib.sha256(lines.encode()).hexdigest().startswith("70c78b511ebcbb9f")


def test_the_sentences_are_as_many_as_the_authors_and_agree_with_their_subject():
    """The counts are those of the authors' two data files, which have a row for each pronoun."""
    for rows, count in ((sentences.agreement(), 6160), (sentences.reflexives("herself"), 25_760 // 2)):
        assert len({row["clean"] for row in rows}) == len(rows) == count
        for row in rows:
            words = row["clean"].split()
            subject = words[4] if words[2] in sentences.REPORTS else words[1]
            assert subject.endswith("s") == (row["answer"] in (" are", " themselves"))
            assert subject.endswith("s") == (row["label"] == "plural")


def test_a_training_is_cached_under_its_recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCUITLENS_CACHE", str(tmp_path))
    first = toy_models.trained(TINY)
    toy_models.trained(replace(TINY, seed=1))
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2
    torch.testing.assert_close(first.checkpoints, toy_models.train(TINY).checkpoints)
    monkeypatch.delattr(toy_models, "train")
    assert toy_models.trained(TINY).curve == first.curve
    assert sorted(first.checkpoints) == [2, 4]


def test_an_interrupted_training_goes_on_to_the_same_weights(tmp_path, monkeypatch):
    expected, step, steps = toy_models.train(TINY), toy_models._step, []

    def fail_once(*arguments):
        steps.append(1)
        if len(steps) == 4:
            raise KeyboardInterrupt
        step(*arguments)

    monkeypatch.setenv("CIRCUITLENS_CACHE", str(tmp_path))
    monkeypatch.setattr(toy_models, "SAVE_EVERY", 2)
    monkeypatch.setattr(toy_models, "_step", fail_once)
    with pytest.raises(KeyboardInterrupt):
        toy_models.trained(TINY)
    torch.testing.assert_close(toy_models.trained(TINY).checkpoints, expected.checkpoints, rtol=0, atol=0)
    assert len(steps) == 6  # epochs 3 and 4 again, and not 1 and 2
    assert not list(tmp_path.rglob("*.state"))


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
    assert baselines.oblique_swap(site, "a", implied) > 0.9 > 0.4 > baselines.oblique_swap(site, "b", implied)
    idle = baselines.counterfactual_embeddings(site, "b", implied, hidden=0)
    assert idle["probe_flips"] > 0.9 > 0.4 > idle["model_flips"]
    assert baselines.authors_probe(site, "b", hidden=0) > 0.9
    assert (
        min(baselines.subspace_cosines(site, "a", "a"))
        > 0.99
        > 0.5
        > max(baselines.subspace_cosines(site, "a", "b"))
    )


@pytest.mark.parametrize("block", ["attn0", "m0"])
def test_das_scores_its_subspace_as_a_swap_in_the_stream_does(block, monkeypatch):
    subspaces, train = [], baselines.Direction.from_interchange

    def implied(row, value):
        return (value + row["minus_b_squared"]) % DIFFERENCE_OF_SQUARES.modulus

    def recorded(*arguments, **options):
        subspaces.append(train(*arguments, **options))
        return subspaces[0]

    monkeypatch.setattr(baselines, "PAIRS", {"train": 500, "test": 200})
    monkeypatch.setattr(baselines.Direction, "from_interchange", recorded)
    model = toy_models.trained(DIFFERENCE_OF_SQUARES).model()
    site = baselines.Site(model, block, DIFFERENCE_OF_SQUARES.rows())
    found = baselines.boundless_das(site, "a_squared", implied, steps=100)
    pairs, axes = site.held_out_pairs("a_squared", implied), torch.tensor(subspaces[0].vector).float()
    answers = site.logits(pairs.own + (pairs.partner - pairs.own) @ axes.T @ axes).argmax(-1)
    assert found["accuracy"] == pytest.approx(
        float((answers == pairs.implied_answer).float().mean()), abs=0.006
    )
