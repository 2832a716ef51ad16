"""Adapters, in memory and in folders, against the adapted model's own forward pass."""

import json
import sys

import numpy as np
import peft
import pytest
import torch
import torch.nn.utils.prune
import transformers
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module

from pytest_circuitlens import Claim, ClaimError, Task, load_model
from pytest_circuitlens._models.workspace import Workspace
from tests.claims import assert_close
from tests.loading.own_model import FUSED, ROUTES, ROWS, assert_judged_as, resampling_claim
from tests.models import tiny_model
from tests.oracle import own_logits, own_scores, own_scores_without, with_lora

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config file")


@pytest.fixture(autouse=True)
def workspace(tmp_path):
    with (own := Workspace(cache=tmp_path / "cache")).active():
        yield own


@ROUTES
@pytest.mark.parametrize("architecture", FUSED)
def test_a_lora_is_judged_and_not_its_base(architecture, route):
    model = with_lora(tiny_model(architecture), FUSED[architecture])
    assert np.abs(own_scores(model, ROWS) - own_scores(tiny_model(architecture), ROWS)).max() > 0.05
    assert_judged_as(route(model), model)
    assert_judged_as(route(model.get_base_model()), model)


@ROUTES
@pytest.mark.parametrize("architecture", FUSED)
def test_edges_of_a_lora_are_those_of_the_merged_model(architecture, route):
    output = {"gpt2": "c_proj", "gpt_neox": "dense"}.get(architecture, "o_proj")
    model, twin = (with_lora(tiny_model(architecture), FUSED[architecture], output) for _ in range(2))
    edges = ["0.1->1.2", "embed->1.3:k", "1.0->m2", "2.1->logits"]
    assert_close(
        resampling_claim(route(model)).scores(without=edges),
        resampling_claim(twin.merge_and_unload()).scores(without=edges),
    )


def test_the_model_fixture_of_a_lora_is_a_bridge_with_its_logits():
    model = with_lora(tiny_model("gpt2"), "c_attn")
    claim = resampling_claim(model, ablation="zero")
    assert isinstance(claim.model, TransformerBridge)
    assert_close(own_logits(claim.model, [1, 2, 3]), own_logits(model, [1, 2, 3]))
    claim.model.add_hook("blocks.1.attn.hook_z", lambda z, hook: z * torch.tensor([1, 0, 1, 1])[:, None])
    assert_close(claim.scores(), own_scores_without(model, ROWS, 1, 1, "zero"))


@pytest.fixture
def adapter_folder(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    with_lora(base, "c_attn").save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_folder_is_judged_by_every_route(adapter_folder, monkeypatch, dtype):
    model = with_lora(tiny_model("gpt2"), "c_attn")
    monkeypatch.chdir(adapter_folder.parent)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("the hub was asked"))
    if dtype == "bfloat16":  # where merging would round the adapter away
        with Workspace(cache=None, dtype=dtype).active():
            np.testing.assert_allclose(
                resampling_claim("adapter").scores(), own_scores(model, ROWS), atol=0.1
            )
        return
    assert resampling_claim("adapter").engine_name == "incremental"
    for given in (
        "adapter",
        load_model("adapter"),
        transformers.AutoModelForCausalLM.from_pretrained("adapter"),
    ):
        assert_judged_as(given, model)


def test_an_adapter_folder_follows_its_base(adapter_folder):
    claim = resampling_claim(adapter_folder)
    claim.scores()
    tiny_model("gpt2", seed=1).save_pretrained(adapter_folder.parent / "base")
    assert_close(claim.scores(), own_scores(with_lora(tiny_model("gpt2", seed=1), "c_attn"), ROWS))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base_model_name_or_path": None}, "does not say which model"),
        ({"target_modules": ["c_fc"]}, "does not fit"),
        ({"task_type": "SEQ_CLS"}, "made for the task SEQ_CLS"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "would run code"),
    ],
)
def test_a_bad_adapter_folder_is_refused(adapter_folder, settings, message):
    path = adapter_folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(ClaimError, match=message):
        resampling_claim(adapter_folder).scores()


def test_an_adapter_without_peft_names_the_extra(adapter_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ClaimError, match=r"needs the peft package.*\[peft\]"):
        resampling_claim(adapter_folder).scores()


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_kinds_of_adapter_are_judged(config):
    model = peft.get_peft_model(tiny_model("llama"), config).eval()
    assert_judged_as(model, model)
    if config.is_prompt_learning:
        with pytest.raises(ClaimError, match="TransformerBridge cannot reproduce"):
            load_model(model)


def test_a_bridge_that_passes_by_an_adapter_is_refused():
    model = with_lora(tiny_model("gpt2"), "c_attn").get_base_model()
    bridge = build_bridge_from_module(model, "GPT2LMHeadModel", hf_config=model.config)
    with pytest.raises(ClaimError, match=r"computes blocks\.0\.attn anew.*an adapter"):
        resampling_claim(bridge).scores()


@pytest.mark.parametrize("size", [47, 56])
def test_an_adapter_that_resized_the_embeddings_loads(adapter_folder, size):
    base = transformers.AutoModelForCausalLM.from_pretrained(adapter_folder.parent / "base")
    base.resize_token_embeddings(size, mean_resizing=False)
    model = with_lora(base, "c_attn")
    model.save_pretrained(adapter_folder, save_embedding_layers=True)
    rows = [{"clean": [1, 2, size - 1], "answer": 3, "wrong": size - 2}]
    assert_close(Claim(adapter_folder, Task(rows), []).scores(), own_scores(model, rows))


def test_attention_that_peft_trains_whole_is_ablated_in_its_active_copy():
    model = with_lora(tiny_model("llama"), "up_proj", modules_to_save=["self_attn"])
    try:
        own_scores(model, ROWS)
    except TypeError:
        pytest.skip("this version of peft cannot run such a model")
    zeroed = resampling_claim(model, ablation="zero").scores(without="1.1")
    model.get_base_model().model.layers[1].self_attn.modules_to_save["default"].o_proj.weight.data[
        :, 8:16
    ] = 0
    assert_close(zeroed, own_scores(model, ROWS))
