"""A tiny model is changed at random. Its claim then gives the model's own score, or a refusal."""

import random

import numpy as np
import pytest
import torch

from pytest_circuitlens import Claim, ClaimError, Task, load_model
from pytest_circuitlens._models.workspace import Workspace
from tests.models import random_rows, tiny_model
from tests.oracle import own_scores, with_lora

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings")
FAMILIES = ("gpt2", "gpt_neox", "llama", "qwen3", "phi3", "gemma2", "bloom")
ROWS, CASES = random_rows(4, lengths=(5,)), 56


def add_hook(model, rng):
    def bend(value):
        if isinstance(value, tuple):
            return (bend(value[0]), *value[1:]) if value else value
        return value.tanh() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    module = rng.choice([module for module in model.modules() if not hasattr(module, "get_input_embeddings")])
    if rng.random() < 0.5:
        module.register_forward_hook(lambda _, inputs, output: bend(output))
    else:
        module.register_forward_pre_hook(lambda _, inputs: bend(inputs))
    return model


def add_adapter(model, rng):
    kinds = ("Linear", "Conv1D", "Embedding")
    name = rng.choice([name for name, module in model.named_modules() if type(module).__name__ in kinds])
    adapted = with_lora(model, name, seed=rng.randrange(99))
    return rng.choice([adapted, adapted.get_base_model()])


def change_attribute(model, rng):
    settings = [(m, name) for m in model.modules() for name, value in vars(m).items() if type(value) is float]
    module, name = rng.choice([(module, name) for module, name in settings if name != "p"])
    setattr(module, name, getattr(module, name) + 0.5)
    return model


def change_weight(model, rng):
    rng.choice([*model.parameters(), *(b for b in model.buffers() if b.is_floating_point())]).data.mul_(1.5)
    return model


CHANGES = (add_hook, add_adapter, change_attribute, change_weight)


def outcome(seed):
    rng, change = random.Random(seed), CHANGES[seed % len(CHANGES)]
    model = tiny_model(FAMILIES[seed % len(FAMILIES)])
    with Workspace(cache=None).active():
        earlier = Claim(model, Task(ROWS), [])
        before = earlier.scores()  # so that a result is there to go stale
        model = change(model, rng)
        expected = own_scores(model, ROWS)
        try:
            found = Claim(load_model(model) if rng.random() < 0.5 else model, Task(ROWS), []).scores()
        except ClaimError:
            return "refused"
    if not np.allclose(found, expected, atol=1e-4):
        return "wrong"
    return "unchanged" if np.allclose(before, expected, atol=1e-4) else "right"


@pytest.mark.parametrize("cases", [CASES, pytest.param(10 * CASES, marks=pytest.mark.slow)])
def test_the_score_is_the_models_own_or_a_refusal(cases):
    outcomes = [outcome(seed) for seed in range(cases)]
    assert [seed for seed, found in enumerate(outcomes) if found == "wrong"] == []
    assert outcomes.count("right") > cases / 2  # refusing everything, or changing nothing, would prove little


def test_without_the_comparison_a_score_is_wrong(monkeypatch):
    for check in (
        "model.difference_from_stock",
        "model.incremental_mismatch",
        "model.users_code",
        "bridge.building._logit_gap",
    ):
        monkeypatch.setattr(f"pytest_circuitlens._models.{check}", lambda *_: {})
    assert any(outcome(seed) == "wrong" for seed in range(CASES))
