import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier

from pytest_circuitlens._masks.fitting import _epochs, fit_mask, probe_guesses
from pytest_circuitlens._masks.neighbours import DRAWS, draw_references, neighbour_hits, soft_neighbour_loss


def loss_as_defined(vectors, labels):
    terms = []
    for i, vector in enumerate(vectors):
        others = torch.arange(len(vectors)) != i
        weights = torch.exp(torch.cosine_similarity(vector[None], vectors[others]) - 1)
        terms.append(-torch.log((weights[labels[others] == labels[i]].sum() + 1e-5) / (weights.sum() + 1e-5)))
    return torch.stack(terms).mean()


@settings(max_examples=20)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=12), st.integers(0, 99))
def test_the_loss_and_its_gradient_follow_the_definition(labels, seed):
    generator, labels = torch.Generator().manual_seed(seed), torch.tensor(labels)
    vectors = torch.randn(len(labels), 5, dtype=torch.float64, generator=generator).requires_grad_()
    found, expected = soft_neighbour_loss(vectors, labels), loss_as_defined(vectors, labels)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(3 * found, vectors), torch.autograd.grad(3 * expected, vectors)
    )


def test_hits_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels = np.arange(90) % 3
    vectors = rng.normal(size=(90, 4)) + np.eye(4)[labels]
    draws = draw_references(labels[:60], rng)
    assert draws.shape == (DRAWS, 3)
    classifiers = (
        KNeighborsClassifier(1, metric="cosine").fit(vectors[draw], labels[draw]) for draw in draws
    )
    expected = np.mean(
        [classifier.predict(vectors[60:]) == labels[60:] for classifier in classifiers], axis=0
    )
    found = neighbour_hits(*map(torch.tensor, (vectors[draws], vectors[60:], labels[60:])))
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("value", [0.0, 2.0])
def test_a_constant_output_scores_chance_even_with_lopsided_labels(value):
    hits = neighbour_hits(
        torch.full((5, 4, 3), value), torch.full((6, 3), value), torch.tensor([0] * 5 + [1])
    )
    np.testing.assert_allclose(hits, 0.25)


@pytest.mark.parametrize(
    ("prompts", "steps", "size"), [(30, 4, 30), (1000, 4, 500), (2000, 4, 500), (2600, 6, 434)]
)
def test_a_small_task_gets_as_many_steps_as_2000_prompts(prompts, steps, size):
    (batches,) = _epochs(prompts, 1, 0, torch.device("cpu"))
    assert (len(batches), max(map(len, batches))) == (steps, size)
    assert set(torch.cat(batches).tolist()) == set(range(prompts))


def test_the_mask_keeps_the_units_that_hold_the_label():
    labels = torch.arange(60) % 2
    vectors = torch.randn(60, 10, generator=torch.Generator().manual_seed(0))
    vectors[:, [2, 7]] = (2.0 * labels - 1)[:, None]
    chosen, losses = fit_mask(
        lambda gates, batch: gates["o"] * vectors[batch],
        {"o": torch.ones(10, 1)},
        labels,
        epochs=30,
        penalty=1e-4,
        seed=0,
    )
    assert np.flatnonzero(chosen["o"]).tolist() == [2, 7]
    assert losses[-1] < losses[0] / 2


def test_only_a_nonlinear_probe_reads_an_exclusive_or():
    vectors = torch.randn(300, 2, generator=torch.Generator().manual_seed(0))
    labels = (vectors.prod(1) > 0).long()
    linear, nonlinear = (
        (probe_guesses(vectors, labels[:200], hidden=hidden, seed=0) == labels.numpy())[200:].mean()
        for hidden in (0, 16)
    )
    assert linear < 0.7
    assert nonlinear > 0.9
