"""Directions, neurons, features and strength on GPT-2, against an independent implementation's values."""

import json
from pathlib import Path

import numpy as np
import pytest

from pytest_circuitlens import (
    Claim,
    Dictionary,
    Direction,
    Task,
    assert_attends,
    assert_therapeutic_window,
    circuits,
    q,
)
from pytest_circuitlens._claim.claim import binding_of

REFERENCE = Path(__file__).parent / "reference"
EXPECTED = json.loads((REFERENCE / "mechanisms.json").read_text())
SENTIMENT = EXPECTED["sentiment"]
pytestmark = [
    pytest.mark.real_model,
    pytest.mark.parametrize("engine", ["auto", pytest.param("hooks", marks=pytest.mark.slow)]),
]


def sentiment(circuit, engine, ablation="mean"):
    return Claim("gpt2", Task.load(REFERENCE / "sentiment.jsonl"), circuit, ablation=ablation, engine=engine)


def assert_matches(scores, expected):
    assert scores.mean() == pytest.approx(expected, abs=0.005)


def assert_runs_match(circuit, expected, engine):
    assert_matches(sentiment(circuit, engine).scores(restore=circuit), expected["restore"])
    runs = {"without": {"without": circuit}, "only": {"only": circuit}, "empty": {"only": []}}
    for ablation in expected.keys() & {"mean", "resample", "zero"}:
        for name, value in expected[ablation].items():
            assert_matches(sentiment(circuit, engine, ablation).scores(**runs[name]), value)


def test_the_sentiment_direction(engine):
    mood = Direction.load(REFERENCE / "sentiment_direction.json", site="resid6", position="word")
    claim, expected = sentiment(mood, engine), SENTIMENT["direction"]
    assert_matches(claim.scores(), SENTIMENT["full"])
    assert_matches(claim.scores(restore=[]), SENTIMENT["corrupt"])
    assert_runs_match(mood, expected, engine)
    assert_matches(claim.scores(without=mood.at(None)), expected["without_everywhere"])
    assert_matches(claim.scores(without=mood, strength=0.5), expected["half_strength"])
    np.testing.assert_allclose(claim.scores(add=mood), expected["add_one"], atol=0.005)
    fitted = Direction.from_means("gpt2", claim.task, site="resid6", position="word", by="label")
    np.testing.assert_allclose(fitted.vector, mood.vector, atol=0.005)


@pytest.mark.slow
def test_the_sentiment_neurons(engine):
    assert_runs_match(SENTIMENT["neurons"]["circuit"], SENTIMENT["neurons"], engine)


def test_the_sentiment_features(engine):
    sae, expected = Dictionary.load(REFERENCE / "sentiment_sae"), SENTIMENT["features"]
    claim = sentiment(features := sae[expected["features"]], engine)
    assert_runs_match(features, expected, engine)
    assert_matches(claim.scores(without=sae.error), expected["without_error"])
    with binding_of(claim).opened() as study:
        assert study.statistics.unexplained_variance(sae) == pytest.approx(
            expected["unexplained_variance"], abs=1e-3
        )


@pytest.mark.slow
def test_ioi_by_strength(engine):
    expected, heads = EXPECTED["ioi_by_strength"], [name.partition("@")[0] for name in circuits.ioi()]
    tasks = {
        "on_target": (Task.load(REFERENCE / "ioi.jsonl"), circuits.ioi()),
        "greater_than": (Task.load(REFERENCE / "greater_than.jsonl", score="prob_diff"), heads),
    }
    for name, (task, circuit) in tasks.items():
        claim = Claim("gpt2", task, circuit, engine=engine)
        for strength, value in zip(expected["strengths"], expected[name], strict=True):
            assert_matches(claim.scores(without=circuit, strength=strength), value)


def test_ioi_attention(engine):
    rows = [json.loads(line) for line in (REFERENCE / "ioi.jsonl").read_text().splitlines()]
    for row in rows:
        row["positions"]["IO"] = row["clean"].index(row["answer"]) + 1
    claim = Claim("gpt2", Task(rows), [], engine=engine)
    for route, expected in EXPECTED["ioi_attention"].items():
        query, _, key = route.split()
        measured = assert_attends(list(expected), q.attention > 0.3, query=query, key=key, claim=claim)
        assert measured.details["by_head"] == pytest.approx(expected, abs=0.005)


@pytest.mark.slow
def test_the_therapeutic_window_of_ioi(engine):
    claim = Claim("gpt2", Task.load(REFERENCE / "ioi.jsonl"), circuits.ioi(), engine=engine, controls=0)
    other = Task.load(REFERENCE / "greater_than.jsonl", score="prob_diff")
    measured = assert_therapeutic_window(off_target=[other], claim=claim)
    expected = {"max_effect": 1.428, "ec50": 0.505, "onset": 0.087, "off_target_onset": 0.70}
    expected |= {"therapeutic_ratio": 8.0, "selectivity_index": 15.3}
    assert {name: measured[name].value for name in expected} == pytest.approx(expected, rel=0.02)
