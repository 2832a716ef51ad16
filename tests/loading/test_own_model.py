"""The model that is judged is the user's: every score here is set against the model's own forward pass."""

import copy
import shutil

import accelerate
import numpy as np
import pytest
import torch
import torch.nn.utils.prune
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformer_lens.model_bridge import TransformerBridge

from pytest_circuitlens import Claim, ClaimError, Task, load_model
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._parts.edge import Edge
from pytest_circuitlens._parts.shape import Shape
from pytest_circuitlens._spec.circuit import part_set
from tests.claims import assert_close
from tests.loading.own_model import ROUTES, ROWS, assert_judged_as, resampling_claim
from tests.models import PLANTED, planted_model, planted_task, planted_tokenizer, tiny_model
from tests.oracle import own_scores, own_scores_without, with_lora

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config file")
DEEPSEEK = {
    "num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4,
    "v_head_dim": 6, "head_dim": 4, "first_k_dense_replace": 3,
}  # fmt: skip


@pytest.fixture(autouse=True)
def workspace(tmp_path):
    with (own := Workspace(cache=tmp_path / "cache")).active():
        yield own


@ROUTES
@pytest.mark.parametrize("name", ["h.0.attn", "h.0.attn.c_attn", "ln_f", "h.1.ln_1", "wte", "h.1"])
def test_a_hook_on_any_module_is_honoured(name, route):
    def halve(module, inputs, output):
        return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2

    model = tiny_model("gpt2")
    model.transformer.get_submodule(name).register_forward_hook(halve)
    assert np.abs(own_scores(model, ROWS) - own_scores(tiny_model("gpt2"), ROWS)).max() > 0.05
    assert_judged_as(route(model), model)


def test_a_model_whose_hook_takes_its_score_to_zero_passes_nothing():
    model = planted_model()
    model.transformer.ln_f.register_forward_hook(lambda module, inputs, output: output * 0)
    claim = Claim(load_model(model, tokenizer=planted_tokenizer()), planted_task(), PLANTED)
    assert not claim.scores().any()
    assert "passed" not in {verdict.outcome for verdict in claim.judge("D01")}


@ROUTES
def test_a_hook_for_one_prompt_at_a_time_is_given_that(route):
    def steer(module, inputs, output):
        output[0, 4] += 3 * torch.arange(32.0).sin()

    model = tiny_model("gpt2")
    model.transformer.h[0].mlp.register_forward_hook(steer)
    assert_judged_as(route(model), model)


@ROUTES
def test_a_setting_that_the_bridge_ignores_is_honoured(route):
    model = tiny_model("gpt2", scale_attn_weights=False)
    assert_judged_as(route(model), model)
    assert resampling_claim(route(model)).engine_name == "incremental"


def other_model(kind):
    small = {"vocab_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 8}
    if kind == "T5ForConditionalGeneration":
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**small, d_kv=4, d_ff=8))
    if kind.startswith("Bert"):
        return getattr(transformers, kind)(
            transformers.BertConfig(**small, intermediate_size=8, initializer_range=1.0)
        )
    return getattr(transformers, kind)(tiny_model("gpt2").config)


@pytest.mark.parametrize(
    "kind",
    ["GPT2ForSequenceClassification", "BertForMaskedLM", "BertLMHeadModel", "T5ForConditionalGeneration"],
)
def test_a_model_that_predicts_no_next_token_is_named(kind, tmp_path):
    model = other_model(kind)
    model.save_pretrained(tmp_path / "saved")
    for given in (model, tmp_path / "saved"):
        with pytest.raises(ClaimError, match=rf"{kind}.*causal language model"):
            resampling_claim(given).scores()


def test_a_tokenizer_with_no_start_token_gives_the_same_tokens_by_every_route(tmp_path):
    core = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2, "[UNK]": 3}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]")
    model = tiny_model("gpt2", bos_token_id=None, eos_token_id=None)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "saved")
    task = Task([{"clean": "a b c", "answer": 1}])
    for given in (tmp_path / "saved", load_model(tmp_path / "saved"), load_model(model, tokenizer=tokenizer)):
        assert Claim(given, task, []).prompts[0].clean_ids == tuple(tokenizer("a b c").input_ids)


def test_added_tokens_are_kept_and_noticed(planted_folder):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(planted_folder), tiny_model("gpt2")
    tokenizer.add_tokens(["Zorblat"])
    claim = Claim(
        load_model(model, tokenizer=tokenizer), Task([{"clean": "ask Zorblat Quux", "answer": 2}]), []
    )
    assert claim.prompts[0].clean_ids == (
        0,
        *tokenizer("ask Zorblat Quux", add_special_tokens=False).input_ids,
    )
    claim.model.tokenizer.add_tokens(["Quux"])
    assert claim.prompts[0].clean_ids[-1] == len(tokenizer)


def test_a_dtype_casts_as_loading_from_a_folder_does(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path / "saved")
    own = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", dtype=torch.float16)
    bridge = load_model(model, dtype="float16")
    assert torch.equal(bridge.original_model.model.rotary_emb.inv_freq, own.model.rotary_emb.inv_freq)
    assert model.dtype == torch.float32


class Tempered(transformers.GPT2LMHeadModel):
    def forward(self, *arguments, **keywords):
        output = super().forward(*arguments, **keywords)
        output.logits = output.logits * 2
        return output


class Renamed(transformers.GPT2LMHeadModel):
    pass


def as_class(kind):
    model = tiny_model("gpt2")
    model.__class__ = kind
    return model


def compiled_in_place():
    model = tiny_model("gpt2")
    model.compile(backend="eager")
    return model


def with_compiled_forward():
    model = tiny_model("gpt2")
    model.forward = torch.compile(model.forward, backend="eager")
    return model


KINDS = {
    "subclass": lambda: as_class(Tempered),
    "empty subclass": lambda: as_class(Renamed),
    "compiled": lambda: torch.compile(tiny_model("gpt2")),
    "compiled in place": compiled_in_place,
    "compiled forward": with_compiled_forward,
    "inference mode": torch.inference_mode()(lambda: tiny_model("gpt2")),
    "dispatched": lambda: accelerate.dispatch_model(tiny_model("gpt2"), {"": "cpu"}, force_hooks=True),
    "offloaded": lambda: accelerate.cpu_offload(tiny_model("gpt2"), execution_device="cpu"),
}


@ROUTES
@pytest.mark.parametrize("kind", KINDS)
def test_these_models_work_and_are_left_as_they_were(kind, route):
    model = KINDS[kind]()
    structure = repr(model)
    assert_judged_as(route(model), as_class(Tempered) if kind == "subclass" else tiny_model("gpt2"))
    assert repr(model) == structure
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_native_bridge_works():
    sizes = {"n_layers": 2, "n_heads": 4, "d_model": 32, "d_head": 8, "d_vocab": 48, "n_ctx": 16, "d_mlp": 32}
    bridge = TransformerBridge.boot_native(sizes | {"act_fn": "gelu", "seed": 0})
    claim = resampling_claim(bridge, ablation="zero")
    assert_close(claim.scores(), own_scores(bridge, ROWS, start=()))
    with bridge.hooks([("blocks.1.attn.hook_z", lambda z, hook: z * torch.tensor([1, 0, 1, 1])[:, None])]):
        expected = own_scores(bridge, ROWS, start=())
    assert_close(claim.scores(without="1.1"), expected)


@pytest.mark.parametrize("saved", [False, True])
def test_a_hybrid_has_heads_only_in_its_attention_layers(saved, tmp_path):
    model = given = tiny_model("lfm2", layer_types=["conv", "full_attention", "conv"])
    if saved:
        model.save_pretrained(given := tmp_path / "saved")
    assert_judged_as(given, model)
    assert_close(resampling_claim(given).scores(only=["attn1"]), own_scores(model, ROWS))
    with pytest.raises(ClaimError, match="layer 0 has no attention"):
        resampling_claim(given).scores(without="0.1")
    with binding_of(resampling_claim(given, ["1.1"])).opened() as study:
        controls = study.circuits[1:]
    assert {head.layer for control in controls for head in control.parts} == {1}


@pytest.mark.parametrize(
    ("architecture", "settings", "parallel"),
    [
        ("falcon", {}, True),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, True),
        ("falcon", {"multi_query": False, "parallel_attn": False}, False),
        ("cohere2", {}, True),
        ("bloom", {}, False),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}, False),
    ],
)
def test_edges_work_in_these_families(architecture, settings, parallel):
    model, shape = tiny_model(architecture, **settings), Shape(3, 4, parallel=parallel)
    edges = [str(Edge(s, *key)) for key in shape.inputs() for s in shape.senders()[: shape.fan_in(key[0])]]
    from_head = [edge for edge in edges if edge.startswith("1.1->")]
    assert_close(resampling_claim(model).scores(without=from_head), own_scores_without(model, ROWS, 1, 1))
    into_head = [edge for edge in edges if "->1.1:" in edge]
    assert_close(resampling_claim(model).scores(without=into_head), own_scores_without(model, ROWS, 1, 1))


def test_deepseeks_narrow_heads_are_zeroed_and_its_edges_refused():
    model = tiny_model("deepseek_v3", **DEEPSEEK)
    assert_close(
        resampling_claim(model, ablation="zero").scores(without="1.1"),
        own_scores_without(model, ROWS, 1, 1, "zero"),
    )
    with pytest.raises(ClaimError, match="a matrix for each of q, k and v"):
        resampling_claim(model).scores(without="0.1->logits")


def test_only_a_fault_of_the_network_advises_checking_it(planted_folder, tmp_path):
    folder = shutil.copytree(planted_folder, tmp_path / "broken")
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ClaimError, match="files are whole") as raised:
        Claim(folder, planted_task(), PLANTED).scores()
    assert "network" not in str(raised.value)


def test_a_folder_of_checkpoints_is_not_looked_for_on_the_hub(planted_folder, tmp_path, monkeypatch):
    shutil.copytree(planted_folder, tmp_path / "run" / "checkpoint-1")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ClaimError, match="no model in 'run'"):
        resampling_claim("run").scores()


def test_mps_is_refused_for_its_real_reason(planted_folder):
    with pytest.raises(ClaimError, match="no float64"):
        load_model(planted_folder, device="mps")


def test_a_bridge_never_stands_in_for_what_a_wrapper_does(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = with_lora(base, "v_proj", task_type="CAUSAL_LM", alora_invocation_tokens=ROWS[0]["clean"][:2])
    model.save_pretrained(tmp_path / "adapter")
    for given in (model, tmp_path / "adapter"):
        with pytest.raises(ClaimError, match="leave out what the PeftModel"):
            _ = resampling_claim(given).model
        assert_close(resampling_claim(given).scores(), own_scores(model, ROWS))


def test_a_patched_class_reaches_a_named_model_and_not_its_kept_runs(tmp_path, monkeypatch):
    model, mlp = tiny_model("gpt2"), transformers.models.gpt2.modeling_gpt2.GPT2MLP
    model.save_pretrained(tmp_path / "saved")
    forward = mlp.forward
    for _ in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(mlp, "forward", lambda self, x: forward(self, x) / 2)
            assert_judged_as(tmp_path / "saved", model)
        assert_judged_as(tmp_path / "saved", model)


@ROUTES
def test_code_that_is_idle_when_the_model_is_taken_in_is_honoured_later(route):
    gain = [1.0]

    def attend(*arguments, **keywords):
        output, weights = transformers.AttentionInterface()["sdpa"](*arguments, **keywords)
        return output * gain[0], weights

    transformers.AttentionInterface.register("scaled", attend)
    hooked, custom = tiny_model("gpt2"), tiny_model("llama")
    hooked.transformer.h[0].attn.resid_dropout.register_forward_hook(
        lambda _, inputs, output: output * gain[0]
    )
    custom.set_attn_implementation("scaled")
    for model in (hooked, custom):
        gain[0] = 1.0
        given = route(model)
        assert_judged_as(given, model)
        gain[0] = 0.3
        assert_judged_as(given, model)


def test_a_hook_for_one_prompt_is_found_out_in_a_sweep_too():
    def flip(module, inputs, output):
        output[0, inputs[0][0] == ROWS[1]["clean"][-1]] *= -3

    model = tiny_model("gpt2")
    model.transformer.wte.register_forward_hook(flip)
    with binding_of(resampling_claim(model)).opened() as study:
        found = study.sample.scores([study.without(part_set((1, head))) for head in range(4)])
    assert_close(found[1], own_scores_without(model, ROWS, 1, 1))


def test_a_module_that_two_layers_share_is_not_ablated():
    model = tiny_model("gpt2")
    model.transformer.h[2].mlp = model.transformer.h[1].mlp
    assert_close(resampling_claim(model).scores(), own_scores(model, ROWS))
    with pytest.raises(ClaimError, match="Layers 1 and 2 share a module"):
        resampling_claim(model, ablation="zero").scores(without="m1")


def test_half_precision_hides_no_setting_from_a_bridge():
    model = tiny_model("gpt2").bfloat16()
    model.transformer.h[2].attn.scaling *= 2
    expected = own_scores(copy.deepcopy(model).float(), ROWS)
    np.testing.assert_allclose(resampling_claim(load_model(model)).scores(), expected, atol=1e-3)


@ROUTES
def test_a_pruned_model_is_judged(route):
    model = tiny_model("gpt2")
    torch.nn.utils.prune.l1_unstructured(model.transformer.h[0].attn.c_attn, "weight", 0.5)
    assert_judged_as(route(model), model)


def test_a_fused_matrix_may_change_after_the_bridge_was_lent():
    model = tiny_model("gpt_neox")
    claim = resampling_claim(model)
    assert claim.model
    model.gpt_neox.layers[0].attention.query_key_value.weight.data.mul_(2)
    assert_close(claim.scores(), own_scores(model, ROWS))
