"""The blocks before a user's hook are not run again at each call, and all that the hook touched is."""

import numpy as np
import pytest
import torch

from pytest_circuitlens import Claim, Task, load_model
from pytest_circuitlens._engines.hooks.engine import HooksEngine
from pytest_circuitlens._models.workspace import Workspace
from tests.models import random_rows, tiny_model
from tests.oracle import own_scores, own_scores_without

ROWS, LAYERS = random_rows(8, lengths=(5,)), 6


@pytest.fixture(autouse=True)
def workspace():
    with Workspace(cache=None).active():
        yield


def scale_all(x):
    return 3 * x


def scale_first_prompt(x):
    """As a hook that was written for one prompt at a time."""
    return torch.cat([3 * x[:1], x[1:]])


class Hooked:
    """A model whose hook calls `change`, which can be replaced with no trace in any module."""

    def __init__(self, layer=3):
        self.model, self.change = tiny_model("llama", num_hidden_layers=LAYERS), torch.clone
        self.blocks = self.model.model.layers
        self.blocks[layer].mlp.register_forward_hook(lambda module, inputs, output: self.change(output))
        self.claim = Claim(self.model, Task(ROWS), [], ablation="resample")

    def check(self):
        np.testing.assert_allclose(self.claim.scores(), own_scores(self.model, ROWS), atol=1e-4)
        for layer in (1, 4, 5):
            expected = own_scores_without(self.model, ROWS, layer, 2)
            np.testing.assert_allclose(self.claim.scores(without=(layer, 2)), expected, atol=1e-4)


def test_a_later_call_records_no_batch_again(monkeypatch):
    hooked = Hooked()
    hooked.check()
    monkeypatch.setattr(HooksEngine, "_record", lambda *_: pytest.fail("a batch was run from block 0"))
    hooked.check()


@pytest.mark.parametrize("change", [scale_all, scale_first_prompt])
@pytest.mark.parametrize("layer", [0, 3, 5])
def test_what_the_hook_does_now_counts(change, layer):
    hooked = Hooked(layer)
    hooked.check()
    before, hooked.change = hooked.claim.scores(), change
    hooked.check()
    assert np.abs(hooked.claim.scores() - before).min() > 1e-3


def test_a_hook_that_changes_one_prompt_and_only_when_it_is_alone_is_seen():
    hooked, seen = Hooked(), []
    hooked.change = lambda x: seen.append(x[4, -1]) or x if len(x) == len(ROWS) else x
    before = hooked.claim.scores()
    hooked.change = lambda x: 3 * x if torch.allclose(x[0, -1], seen[0], atol=1e-4) else x
    hooked.check()
    assert (np.abs(hooked.claim.scores() - before) > 1e-3).sum() == 1


@pytest.mark.filterwarnings("ignore:.*group of one prompt")
@pytest.mark.parametrize("ablation", ["mean", "clean_mean"])
def test_means_after_the_hook_are_taken_again(ablation):
    hooked, fresh = Hooked(), Hooked()
    parts = ["1.0", "4.1", "m3", "m4.n7"]
    hooked.claim.replace(ablation=ablation).scores(without=parts)
    hooked.change = fresh.change = scale_all
    found, expected = (h.claim.replace(ablation=ablation).scores(without=parts) for h in (hooked, fresh))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers[1].mlp.up_proj.weight.data.mul_(2),
        lambda model: model.layers[4].mlp.up_proj.weight.data.mul_(2),
        lambda model: model.embed_tokens.weight.data[ROWS[3]["clean"][-1]].mul_(2),
        lambda model: setattr(model.layers[1].mlp.act_fn, "forward", torch.tanh),
        lambda model: model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: 2 * output),
    ],
    ids=["early weight", "late weight", "one embedding", "library function", "earlier hook"],
)
def test_another_change_beside_the_hook_is_seen(change):
    hooked = Hooked()
    hooked.check()
    before = hooked.claim.scores()
    change(hooked.model.model)
    hooked.check()
    assert np.abs(hooked.claim.scores() - before).max() > 1e-3


def test_a_hook_that_reads_a_blocks_input_gets_the_true_one():
    hooked, read = Hooked(), []
    hooked.blocks[3].register_forward_pre_hook(lambda module, inputs: read.append(inputs[0]))
    hooked.check()
    hooked.change = lambda x: x + read[-1]
    hooked.check()


def test_a_bridges_hook_that_is_swapped_for_another():
    model = tiny_model("llama", num_hidden_layers=LAYERS)
    bridge = load_model(tiny_model("llama", num_hidden_layers=LAYERS))
    claim = Claim(bridge, Task(ROWS), [], ablation="resample")
    for gain in (2, -1):
        with (
            bridge.hooks(fwd_hooks=[("blocks.3.hook_resid_pre", lambda x, hook, gain=gain: gain * x)]),
            model.model.layers[2].register_forward_hook(lambda _, __, x, gain=gain: gain * x),
        ):
            expected = own_scores_without(model, ROWS, 4, 2)
            np.testing.assert_allclose(claim.scores(without="4.2"), expected, atol=1e-4)
