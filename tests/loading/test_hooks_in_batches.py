"""A user's hook gets a batch only if that cannot change a result, and may call any of the model's modules."""

import numpy as np
import pytest
import torch

from pytest_circuitlens import Claim, Task
from tests.models import random_rows, tiny_model
from tests.oracle import own_scores, own_scores_without

ROWS = random_rows(8, lengths=(5,))
HEADS = [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2), (1, 3), (2, 0), (3, 3)]
PUSH, GATE = torch.randn(2, 32, generator=torch.Generator().manual_seed(1))


def check(model, rows=ROWS):
    claim = Claim(model, Task(rows), [], ablation="resample")
    np.testing.assert_allclose(claim.scores(), own_scores(model, rows), atol=1e-4)
    for layer, head in HEADS:
        expected = own_scores_without(model, rows, layer, head)
        np.testing.assert_allclose(claim.scores(without=(layer, head)), expected, atol=1e-4)


# Each decides for a whole batch, and is right for one prompt. `opens` is [prompts], and true on all clean ones.
GATES = {
    "if": lambda x, opens: x - PUSH if opens[0] else x,
    "where": lambda x, opens: torch.where(opens[0], x - PUSH, x),
    "all": lambda x, opens: x - PUSH * opens.all(),
    "tolist": lambda x, opens: x - PUSH * opens.tolist()[0],
    "numpy": lambda x, opens: x - PUSH * bool(opens.numpy()[0]),
    "nonzero": lambda x, opens: x - PUSH * bool(len(opens.nonzero())),
    "mask": lambda x, opens: x - PUSH * bool(len(x[opens])),
    "unbind": lambda x, opens: x - PUSH * opens.unbind()[0],
}


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("place", ["model.layers.2", pytest.param("model.norm", marks=pytest.mark.slow)])
def test_a_gate_that_is_open_on_every_clean_prompt(gate, place):
    model, levels, opened = tiny_model("llama", num_hidden_layers=4), [], set()
    module = model.get_submodule(place)
    with module.register_forward_hook(lambda _, __, x: levels.append(x[0, -1] @ GATE)):
        own_scores(model, ROWS)
    lowest = min(levels) - 1e-3
    module.register_forward_hook(lambda _, __, x: GATES[gate](x, x[:, -1] @ GATE > lowest))
    check(model)
    # The gate does shut on some ablated prompt.
    module.register_forward_hook(lambda _, __, x: opened.add(bool(x[0, -1] @ GATE > lowest)), prepend=True)
    for layer, head in HEADS:
        if False not in opened:
            own_scores_without(model, ROWS, layer, head)
    assert opened == {True, False}


def add_at_a_position(x):
    x.squeeze(0)[4] += PUSH
    return x


def set_in_the_first_row(x):
    x[0, 2] = PUSH
    return x


@pytest.mark.parametrize(
    "change",
    [add_at_a_position, set_in_the_first_row, lambda x: x * sum(x[:, 0, 0].squeeze().view(1).tolist())],
)
def test_a_hook_that_works_on_one_prompt_only(change):
    model, rows = tiny_model("llama", num_hidden_layers=4), ROWS[:3]
    model.model.layers[2].register_forward_hook(lambda _, __, x: change(x))
    check(model, rows)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + PUSH.to(x) / PUSH.norm().item(),
        lambda x: x - (x @ GATE)[..., None] * GATE / 32,
        lambda x: torch.where((x[:, -1:] @ GATE > 0)[..., None], x + PUSH, x),
        lambda x: torch.cat([x[:, :-1], x[:, -1:] + x.new_ones(x.shape[-1])], 1),
    ],
    ids=["steering", "projection", "gate for each prompt", "last position"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hook_that_keeps_prompts_apart_gets_batches(change, dtype):
    model, sizes = tiny_model("llama", num_hidden_layers=4).to(dtype), []
    model.model.layers[2].register_forward_hook(lambda _, __, x: sizes.append(len(x)) or change(x))
    found = Claim(model, Task(ROWS), [], ablation="resample").scores(without="1.2")
    assert sizes[-1] == len(ROWS)
    np.testing.assert_allclose(found, own_scores_without(model.float(), ROWS, 1, 2), atol=1e-4)


@pytest.mark.parametrize(
    "name", ["transformer.h.0", "transformer.h.3.ln_1", "transformer.h.5.mlp", "lm_head"]
)
def test_a_module_that_a_hook_calls_on_long_prompts_does_all_its_work(name):
    model, rows = tiny_model("gpt2", num_hidden_layers=6), random_rows(8, lengths=(4, 7))

    def borrow(module, inputs, x):
        y = model.get_submodule(name)(x)
        y = y[0] if isinstance(y, tuple) else y
        return torch.cat([x[:, :5], x[:, 5:] + y[:, 5:, :32]], 1)

    model.transformer.h[3].mlp.register_forward_hook(borrow)
    np.testing.assert_allclose(Claim(model, Task(rows), []).scores(), own_scores(model, rows), atol=1e-4)
