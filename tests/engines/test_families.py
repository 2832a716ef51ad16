"""Each family's fast path, half precision and the skipping of blocks, against the model's own forward pass."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_circuitlens import load_model
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._engines.batch import split
from pytest_circuitlens._modules.precision import halves
from pytest_circuitlens._spec.circuit import part_set
from pytest_circuitlens._spec.method import ABLATIONS
from tests.claims import assert_close, claim_on
from tests.models import random_rows, tiny_model
from tests.oracle import own_scores, own_scores_without, with_lora
from tests.tiny_parts import all_edges, mixed_circuits

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*group of one prompt", "ignore:fan_in_fan_out"),
    pytest.mark.usefixtures("any_dictionary_fits"),
]
ROWS = random_rows(6, lengths=(4, 9))
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
CAPS = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 4}
FAMILIES = {
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {"sliding_window": 3, **CAPS}),
    "gemma3": ("gemma3_text", {"sliding_window": 3, "layer_types": MIXED}),
    "phi3": ("phi3", {"sliding_window": 4}),
    "olmo2": ("olmo2", {}),
    "mistral": ("mistral", {"sliding_window": 3}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "layer_types": MIXED}),
}
MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
OTHERS = {"opt": {"ffn_dim": 48, "word_embed_proj_dim": 32}, "mixtral": MOE, "bloom": {}, "falcon": {}}


@cache
def model_of(family):
    architecture, changes = FAMILIES.get(family, (family, OTHERS.get(family, {})))
    return tiny_model(architecture, **changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fast_engine_gives_the_models_own_scores(family):
    model = model_of(family)
    for given_model in (model, load_model(model)):
        claim = claim_on(given_model, rows=ROWS, ablation="resample")
        assert claim.engine_name == "incremental"
        with binding_of(claim).opened() as study:
            found = study.sample.scores([study.without(part_set((1, head))) for head in range(4)])
        assert_close(claim.scores(), own_scores(model, ROWS))
        assert_close(found[2], own_scores_without(model, ROWS, 1, 2))


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "phi3", "olmo2"])
@settings(max_examples=6)
@given(circuit=mixed_circuits(), ablation=st.sampled_from(ABLATIONS[:3]))
def test_the_engines_agree_on_every_kind_of_part(family, circuit, ablation):
    fast, oracle = (
        claim_on(model_of(family), circuit, ROWS, workspace="shared", ablation=ablation, engine=e)
        for e in ("auto", "hooks")
    )
    for kind in ("only", "without", "restore"):
        assert_close(fast.scores(**{kind: circuit}), oracle.scores(**{kind: circuit}))


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "phi3", "mistral"])
def test_edges_follow(family):
    model, edges = model_of(family), all_edges("llama")
    claim = claim_on(model, edges, ROWS, ablation="resample")
    assert_close(
        claim.scores(without=[e for e in edges if e.startswith("1.1->")]),
        own_scores_without(model, ROWS, 1, 1),
    )
    assert_close(
        claim.scores(without=[e for e in edges if "->1.1:" in e]), own_scores_without(model, ROWS, 1, 1)
    )
    assert_close(claim.scores(only=[]), own_scores(model, [row | {"clean": row["corrupt"]} for row in ROWS]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma2", "olmo2", "opt", "bloom", "lora"])
def test_half_precision_gives_float32_arithmetic_on_the_same_weights(family, dtype):
    model = copy.deepcopy(model_of(family.replace("lora", "gpt2"))).to(dtype)
    model = with_lora(model, "c_attn") if family == "lora" else model
    wide = copy.deepcopy(model).float()
    expected = own_scores_without(wide, ROWS, 1, 1)
    assert np.abs(own_scores_without(model, ROWS, 1, 1) - expected).max() > 5e-4
    for engine in ("auto", "hooks"):
        assert_close(
            claim_on(model, rows=ROWS, ablation="resample", engine=engine).scores(without="1.1"), expected
        )
    assert claim_on(model).engine_name == claim_on(wide).engine_name
    assert {parameter.dtype for name, parameter in model.named_parameters() if "lora" not in name} == {dtype}


def test_edges_in_half_precision():
    model, edges = tiny_model("llama").bfloat16(), all_edges("llama")[::2]
    for engine in ("auto", "hooks"):
        half, wide = (claim_on(m, edges, engine=engine) for m in (model, copy.deepcopy(model).float()))
        assert_close(half.scores(only=edges), wide.scores(only=edges))


def test_two_halves_hold_a_float32_to_16_bits():
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    assert ((halves(x).float().sum(0) - x).abs() <= x.abs() * 2**-16).all()


@pytest.mark.parametrize("family", [*OTHERS, "lora"])
def test_any_model_starts_at_the_first_block_that_changes(family, monkeypatch):
    model = with_lora(tiny_model("llama"), "v_proj") if family == "lora" else model_of(family)
    expected, structure = (
        own_scores_without(model, ROWS, 2, 1),
        [set(vars(module)) for module in model.modules()],
    )
    with binding_of(claim_on(model, rows=ROWS, ablation="resample")).opened() as study:
        study.sample.scores([study.without(part_set("2.0"))])
        first = study.runner.default.load().anatomy.layers[0].attention
        with first.register_forward_hook(lambda *_: pytest.fail("block 0 ran")):
            assert_close(study.sample.scores([study.without(part_set("2.1"))])[0], expected)
    assert [set(vars(module)) for module in model.modules()] == structure


@pytest.mark.parametrize("family", [*OTHERS, "gemma2"])
def test_the_last_mlp_reads_the_last_token_alone(family):
    model, tokens = model_of(family), []
    with binding_of(claim_on(model, rows=ROWS, ablation="resample", engine="hooks")).opened() as study:
        study.sample.scores([study.without(part_set("2.0"))])
        last = study.runner.default.load().anatomy.layers[-1].points["mlp_in"].module
        with last.register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].shape[:-1].numel())):
            found = study.sample.scores([study.without(part_set("1.1"))])[0]
    assert sum(tokens) == len(ROWS)
    assert_close(found, own_scores_without(model, ROWS, 1, 1))


@pytest.mark.parametrize("family", [*OTHERS, "gemma2"])
def test_a_logit_difference_needs_only_the_answers_logits(family):
    model, computed = model_of(family), []
    with binding_of(claim_on(model, rows=ROWS, ablation="resample", engine="hooks")).opened() as study:
        study.sample.scores([study.without(part_set("2.0"))])
        with model.lm_head.register_forward_hook(lambda _, __, logits: computed.append(logits)):
            found = study.sample.scores([study.without(part_set("1.1"))])[0]
    answers = {row[side] for row in ROWS for side in ("answer", "wrong")}
    assert all(logits.is_contiguous() and logits.shape[1] == 1 for logits in computed)
    assert {token for logits in computed for token in logits.nonzero()[:, 2].tolist()} == answers
    assert_close(found, own_scores_without(model, ROWS, 1, 1))


def test_a_hook_that_uses_the_unembedding_as_a_lens_gets_every_token_and_logit():
    model = tiny_model("llama")

    def steer(module, inputs, output):
        return output * (1 + 3 * model.lm_head(output).std(-1, keepdim=True))

    model.model.layers[1].mlp.register_forward_hook(steer)
    claim = claim_on(model, rows=ROWS, ablation="resample")
    assert_close(claim.scores(), own_scores(model, ROWS))
    assert_close(claim.scores(without="0.1"), own_scores_without(model, ROWS, 0, 1))


def test_a_last_mlp_that_an_earlier_layer_shares_reads_every_token():
    model = tiny_model("llama")
    model.model.layers[0].mlp = model.model.layers[2].mlp
    claim = claim_on(model, rows=ROWS, ablation="zero")
    assert_close(claim.scores(without="0.1"), own_scores_without(model, ROWS, 0, 1, "zero"))


def test_a_block_whose_hook_hands_state_to_a_later_one_is_not_skipped():
    model, kept = tiny_model("llama"), []
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: kept.append(output))
    model.model.layers[2].mlp.register_forward_hook(lambda module, inputs, output: output + kept.pop())
    with binding_of(claim_on(model, rows=ROWS, ablation="resample")).opened() as study:
        found = study.sample.scores([study.without(part_set((2, head))) for head in range(4)])
    assert_close(found[1], own_scores_without(model, ROWS, 2, 1))


def test_a_few_long_prompts_are_not_padded_into_the_short_ones_batch():
    rows = [{"clean": [1] * length, "answer": 2} for length in [3] * 40 + [30] * 2]
    batches = split(
        claim_on(model_of("llama"), rows=rows).prompts, max_tokens=10**6, max_prompts=99, pad=True
    )
    assert list(map(len, batches)) == [40, 2]


def test_clean_runs_stay_when_only_the_corrupt_ones_would_not_fit(monkeypatch):
    rows = random_rows(20, lengths=(4,)) + random_rows(4, lengths=(24,))
    claim = claim_on(model_of("llama"), rows=rows, memory=850_000, ablation="mean")  # room for three runs
    roomy = claim_on(model_of("llama"), rows=rows, ablation="mean").scores(without="1.1")
    claim.scores(without="0.0")
    with binding_of(claim).opened() as study:
        engine = study.runner.default.load()
        assert len(engine.split(claim.prompts)) == 2
    monkeypatch.setattr(engine, "_record", lambda *_: pytest.fail("a plain run was repeated"))
    assert_close(claim.scores(without="1.1"), roomy)
