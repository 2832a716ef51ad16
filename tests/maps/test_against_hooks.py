"""Each map on small random models, against the model's own forward pass with plain hooks."""

import copy
from contextlib import suppress

import numpy as np
import pytest
import torch

from pytest_circuitlens import ClaimError, Direction, Inconclusive, load_model
from tests.claims import ENGINES, assert_close, claim_on
from tests.maps.oracles import blocked_scores, blocks, lens_scores, model_of, rows_for, scores_with
from tests.models import HEADS, LAYERS, tiny_model
from tests.oracle import output_matrix, own_logits, own_scores
from tests.tiny_families import FAMILIES, tiny_family

pytestmark = pytest.mark.filterwarnings("ignore:.*group of one prompt", "ignore:.*save_embedding_layers")
FAST = [(name, engine) for name in ("gpt2", "gpt_neox", "gemma2") for engine in ("auto", "hooks")]
MODELS = pytest.mark.parametrize(("name", "engine"), [*FAST, ("lora", "auto"), ("hooked", "auto")])
ALL_HEADS = [(layer, head) for layer in range(LAYERS) for head in range(HEADS)]


def corrupt_scores(model, rows):
    return own_scores(model, [row | {"clean": row["corrupt"]} for row in rows])


@MODELS
def test_the_streams_map(name, engine):
    rows = rows_for(model := model_of(name))
    details = claim_on(model, None, rows, engine=engine).measure("patch_map").details
    full, corrupt = own_scores(model, rows).mean(), corrupt_scores(model, rows).mean()
    restored = [
        [scores_with(model, rows, block, "input", token, run="restore").mean() for token in range(6)]
        for block in blocks(model)
    ]
    assert (details["rows"], details["columns"]) == ([0, 1, 2], ["start", "0", "1", "2", "3", "end"])
    assert_close(details["values"], (np.array(restored) - corrupt) / (full - corrupt))
    assert (np.array(details["low"]) <= details["values"]).all()
    assert (np.array(details["high"]) >= details["values"]).all()


@ENGINES
@pytest.mark.parametrize("kind", ["resid", "attn", "mlp", "heads"])
def test_maps_of_damage_at_a_span_of_prompts_of_two_lengths(kind, engine):
    rows = rows_for(model := model_of("llama"), 8, (5, 7))
    claim = claim_on(model, None, rows, engine=engine, ablation="resample")
    measured = claim.measure("patch_map", kind=kind, run="without", positions=["pair"])
    pair = slice(2, 4)
    cells = {
        "resid": lambda n: [(blocks(model)[n], "input", pair)],
        "attn": lambda n: [(output_matrix(model, n), "output", pair)],
        "mlp": lambda n: [(blocks(model)[n].mlp, "output", pair)],
        "heads": lambda n: [
            (output_matrix(model, n), "input", (pair, slice(8 * h, 8 * h + 8))) for h in range(4)
        ],
    }[kind]
    left = [
        [scores_with(model, rows, *cell, run="without").mean() for cell in cells(n)] for n in range(LAYERS)
    ]
    damage = 1 - np.array(left) / own_scores(model, rows).mean()
    assert_close(measured.details["values"], damage)
    assert measured["peak_share"].value == pytest.approx(damage.max(), abs=1e-4)


@ENGINES
@pytest.mark.parametrize("layer", range(LAYERS + 1))
def test_the_stream_is_a_part_up_to_the_last_norm(layer, engine):
    rows = rows_for(model := model_of("llama"), 8, (5, 7))
    module = [*blocks(model), model.model.norm][layer]
    claim = claim_on(model, f"resid{layer}@end", rows, engine=engine, ablation="resample")
    assert_close(
        claim.scores(restore=claim.circuit), scores_with(model, rows, module, "input", -1, run="restore")
    )
    others = scores_with(model, rows, module, "input", slice(-1), run="without")
    assert_close(claim.scores(only=claim.circuit), others)


@pytest.mark.parametrize(
    ("name", "engine"), [*FAST, ("lora", "auto"), ("hooked", "auto"), ("granite", "auto")]
)
def test_the_logit_lens(name, engine):
    rows = rows_for(model := model_of(name), 8, (5, 7))
    measured, expected = (
        claim_on(model, None, rows, engine=engine).measure("logit_lens"),
        lens_scores(model, rows),
    )
    assert_close(measured.details["scores"], expected)
    depth = min(n for n in range(LAYERS + 1) if min(expected[n:]) > expected[-1] / 2) / LAYERS
    assert measured["emergence_depth"].value == depth


@pytest.mark.parametrize(
    ("name", "engine"), [*FAST, *((name, "auto") for name in ("lora", "hooked", "llama", "opt", "bloom"))]
)
@pytest.mark.parametrize(("query", "key"), [("end", "word"), ("3", "pair")])
def test_attention_knockout(name, engine, query, key):
    rows = rows_for(model := model_of(name), 8, (5, 7))
    claim = claim_on(model, ["0.1", "0.2", "2.3"], rows, engine=engine, controls=0)
    measured = claim.measure("attention_knockout", query=query, key=key, window=2)
    at = {"end": -1, "3": 4, "word": 3, "pair": slice(2, 4)}

    def lost(heads):
        return (
            1 - blocked_scores(model, rows, heads, at[query], at[key]).mean() / own_scores(model, rows).mean()
        )

    assert measured["blocked_share"].value == pytest.approx(lost([(0, 1), (0, 2), (2, 3)]), abs=1e-4)
    by_layer = [lost([head for head in ALL_HEADS if head[0] in (n - 1, n)]) for n in range(LAYERS)]
    assert_close(measured.details["by_layer"], by_layer)
    assert np.abs(by_layer).max() > 1e-3


@pytest.mark.parametrize("form", ["sdpa", "bridge", "bfloat16"])
def test_attention_knockout_reaches_any_kernel(form):
    eager = tiny_model("llama").bfloat16().float()
    rows, model = rows_for(eager), copy.deepcopy(eager)
    model.set_attn_implementation("sdpa")
    model = {"sdpa": lambda: model, "bridge": lambda: load_model(model), "bfloat16": model.bfloat16}[form]()
    measured = claim_on(model, None, rows, engine="hooks", controls=0).measure(
        "attention_knockout", key="word"
    )
    lost = 1 - blocked_scores(eager, rows, ALL_HEADS, -1, 3).mean() / own_scores(eager, rows).mean()
    assert measured["blocked_share"].value == pytest.approx(lost, abs=2e-3 if form == "bfloat16" else 1e-4)


@pytest.mark.parametrize("family", ["gpt_oss", "granite_swa"])
def test_attention_knockout_leaves_a_sink_alone(family):
    rows = rows_for(
        model := tiny_family(family, num_hidden_layers=LAYERS, layer_types=["full_attention"] * 3)
    )
    measured = claim_on(model, None, rows, controls=0).measure("attention_knockout", key="word")
    lost = 1 - blocked_scores(model, rows, ALL_HEADS, -1, 3).mean() / own_scores(model, rows).mean()
    assert measured["blocked_share"].value == pytest.approx(lost, abs=1e-4)


def effect_by_hand(model, rows, module, kept):
    """What the kept inputs of one of a Llama's output matrices write to the logit difference."""
    seen, effects = {}, []
    with (
        module.register_forward_pre_hook(lambda _, inputs: seen.update(x=inputs[0][0, -1])),
        model.model.norm.register_forward_pre_hook(lambda _, inputs: seen.update(last=inputs[0][0, -1])),
        torch.no_grad(),
    ):
        for row in rows:
            own_logits(model, [0, *row["clean"]])
            scale = (seen["last"].square().mean() + model.config.rms_norm_eps) ** -0.5
            logits = model.lm_head(scale * model.model.norm.weight * (module.weight @ kept(seen["x"])))
            effects.append(float(logits[row["answer"]] - logits[row["wrong"]]))
    return np.mean(effects)


@ENGINES
def test_the_direct_effect_of_heads_neurons_and_directions(engine):
    rows = rows_for(model := model_of("llama"), 8, (5, 7))
    o, out, unit = output_matrix(model, 1), blocks(model)[2].mlp.down_proj, torch.ones(32) / 32**0.5
    cases = [
        ("1.2", o, lambda x: x * (torch.arange(32) // 8 == 2)),
        ("m2", out, lambda x: x),
        (["m2.5", "m2.7@word"], out, lambda x: x * (torch.arange(48) == 5)),
        (Direction(unit.numpy(), "z1"), o, lambda x: (x @ unit) * unit),
    ]
    for circuit, module, kept in cases:
        measured = claim_on(model, circuit, rows, engine=engine, controls=2).measure("direct_effect")
        expected = effect_by_hand(model, rows, module, kept)
        assert measured["direct_share"].value == pytest.approx(
            expected / own_scores(model, rows).mean(), abs=1e-4
        )
        assert measured["direct_share"].control is not None
        if isinstance(circuit, str):
            assert measured.details["by_part"][circuit] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma2", "olmo2", "granite", "cohere", "lora"])
def test_with_no_biases_the_parts_give_the_whole_logit_difference_before_any_cap(name):
    rows = rows_for(model := model_of(name))
    details = claim_on(model, None, rows).measure("direct_effect").details
    uncapped = copy.deepcopy(model)
    uncapped.config.final_logit_softcapping = None
    whole = details["embedding"] + sum(details["by_part"].values())
    assert whole == pytest.approx(own_scores(uncapped, rows).mean(), rel=1e-4)


def test_a_vector_that_a_hook_adds_counts_as_a_bias():
    rows = rows_for(model := model_of("hooked"))
    details = claim_on(model, None, rows).measure("direct_effect").details
    heads = effect_by_hand(model, rows, output_matrix(model, 1), lambda x: x)
    assert sum(details["by_part"][f"1.{head}"] for head in range(HEADS)) == pytest.approx(heads, abs=1e-4)
    assert details["logit_difference"] == pytest.approx(own_scores(model, rows).mean(), abs=1e-4)
    as_matrix = torch.linalg.solve(output_matrix(model, 1).weight, torch.linspace(0.5, 1.5, 32))
    added = effect_by_hand(model, rows, output_matrix(model, 1), lambda x: as_matrix)
    assert details["biases"] == pytest.approx(added, abs=1e-4)


def with_hook(name, hook):
    model = tiny_model("llama")
    model.get_submodule(name).register_forward_hook(lambda _, inputs, output: hook(output))
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny_model("opt", ffn_dim=48, word_embed_proj_dim=32, do_layer_norm_before=False),
        lambda: tiny_model("opt", ffn_dim=48, word_embed_proj_dim=16),
        lambda: with_hook("model.layers.1", lambda x: x * 0.9),
        lambda: with_hook("lm_head", lambda x: x + x.roll(1, -1) / 10),
    ],
    ids=["norm after each sum", "projected", "scaled stream", "changed logits"],
)
def test_direct_effects_that_do_not_add_up_are_refused(make):
    with pytest.raises(ClaimError, match=r"direct effects do not add up.*Use patch_map"):
        claim_on(model := make(), None, rows_for(model)).measure("direct_effect")


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == "gemma4_text" else pytest.mark.slow) for name in FAMILIES],
)
@pytest.mark.filterwarnings("ignore")
def test_every_family_is_measured_or_clearly_refused(family):
    try:
        rows = rows_for(model := tiny_family(family))
    except Exception as error:  # the family's own code, on a configuration that was shrunk blindly
        pytest.skip(f"no tiny model: {error}")
    full = own_scores(model, rows).mean()
    rows = [
        row | {side: [0, *row[side]] for side in ("clean", "corrupt")} for row in rows
    ]  # some have no BOS
    for metric, options in (
        ("logit_lens", {}),
        ("direct_effect", {}),
        ("attention_knockout", {"key": "word"}),
    ):
        with suppress(ClaimError, Inconclusive):
            measured = claim_on(model, None, rows, bos=False, controls=0).measure(metric, **options)
            assert measured["full_score"].value == pytest.approx(full, rel=1e-3)
            if metric == "direct_effect" and not getattr(
                model.config.get_text_config(), "final_logit_softcapping", 0
            ):
                assert measured.details["logit_difference"] == pytest.approx(full, rel=1e-3)
