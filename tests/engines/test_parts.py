"""Neurons, directions, features, strength and steering: against plain PyTorch hooks, laws, and the other engine."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_circuitlens import Circuit, ClaimError, Dictionary, Direction, Task, load_model
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._spec.circuit import part_set
from pytest_circuitlens._spec.method import ABLATIONS
from tests.claims import ENGINES, ROWS, assert_close, claim_on
from tests.engines.plain_hooks import hooked_scores
from tests.models import ARCHITECTURES, random_rows, tiny_model
from tests.oracle import own_scores
from tests.tiny_parts import (
    MEMORY,
    NODE_NAMES,
    POSITIONS,
    SITES,
    WIDTH,
    Smooth,
    Sparse,
    all_edges,
    dictionary_at,
    mixed_circuits,
    model_of,
    vector,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*group of one prompt"),
    pytest.mark.usefixtures("any_dictionary_fits"),
]
STRENGTHS = st.sampled_from([1, 1, 0.4, 1.5])


@ENGINES
@pytest.mark.parametrize("ablation", ["mean", "resample"])
class TestAgainstPlainHooks:
    def test_neurons(self, engine, ablation):
        def change(x, sources):
            x[-1, [3, 7]] += 0.5 * (sources.mean(0) - x)[-1, [3, 7]]
            return x

        model = model_of("llama")
        found = claim_on(model, engine=engine, ablation=ablation).scores(
            without=["m1.3@end", "m1.7@end"], strength=0.5
        )
        assert_close(found, hooked_scores(model, model.model.layers[1].mlp.down_proj, change, ablation))

    def test_a_subspace_alone(self, engine, ablation):
        def change(x, sources):
            kept = sources.mean(0).clone()
            kept[2] += (x - kept)[2] @ torch.linalg.pinv(plane) @ plane
            return kept

        model, plane = model_of("gpt2"), torch.tensor(vector(0, 2))
        part = Direction(plane, site="resid1", position=1)
        found = claim_on(model, part, engine=engine, ablation=ablation).scores(only=part)
        assert_close(found, hooked_scores(model, model.transformer.h[1], change, ablation))

    def test_features_take_the_mean_of_the_feature_and_leave_the_error(self, engine, ablation):
        def change(x, sources):
            features = sae.encode(x)
            error = x - sae.decode(features)
            features[:, [2, 5]] = sae.encode(sources).mean(0)[:, [2, 5]]
            return sae.decode(features) + error

        model, sae = model_of("gpt_neox"), Sparse()
        found = claim_on(model, engine=engine, ablation=ablation).scores(
            without=Dictionary(sae, "resid2")[2, 5]
        )
        assert_close(found, hooked_scores(model, model.gpt_neox.layers[2], change, ablation))

    def test_steering(self, engine, ablation):
        def change(x, sources):
            x[-1] += 2 * torch.tensor(vector(1))
            return x

        model, part = model_of("gpt2"), Direction(vector(1), site="resid3", position="end")
        found = claim_on(model, engine=engine, ablation=ablation).scores(add=part, strength=2)
        assert_close(found, hooked_scores(model, model.transformer.ln_f, change, ablation))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@settings(max_examples=8)
@given(circuit=mixed_circuits(), ablation=st.sampled_from(ABLATIONS), memory=MEMORY, strength=STRENGTHS)
def test_the_engines_agree_on_any_mix(architecture, circuit, ablation, memory, strength):
    fast = claim_on(model_of(architecture), circuit, memory=memory, workspace="shared", ablation=ablation)
    oracle = claim_on(model_of(architecture), circuit, workspace="shared", ablation=ablation, engine="hooks")
    assert fast.engine_name == "incremental"
    runs = [{kind: circuit} for kind in ("only", "without", "restore")]
    runs.append({"add": [part for part in part_set(circuit).members if part.part.kind == "direction"]})
    for run in runs:
        assert_close(fast.scores(**run, strength=strength), oracle.scores(**run, strength=strength))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kind", ["only", "without", "restore"])
def test_the_engines_agree_on_edges_at_part_strength(architecture, kind):
    edges = all_edges(architecture)[::3]
    fast, oracle = (claim_on(model_of(architecture), edges, engine=engine) for engine in ("auto", "hooks"))
    assert_close(fast.scores(**{kind: edges}, strength=0.3), oracle.scores(**{kind: edges}, strength=0.3))
    assert_close(
        fast.scores(without=[e for e in all_edges(architecture) if e.startswith("1.1->")], strength=0.3),
        fast.scores(without="1.1", strength=0.3),
    )


def test_a_bridge_has_the_same_sites_as_its_model():
    parts = [Direction(vector(seed), site) for seed, site in enumerate(SITES)] + [
        "m1.3",
        dictionary_at("mlp1")[2],
    ]
    for architecture in (*ARCHITECTURES, "gemma2"):
        own, bridged = (
            claim_on(route(model_of(architecture)), engine="hooks") for route in (lambda m: m, load_model)
        )
        assert_close(bridged.scores(without=parts), own.scores(without=parts))


def test_runs_of_several_kinds_that_share_a_pass_give_what_they_give_alone():
    sae = dictionary_at("resid1")
    parts = [
        sae[0],
        sae[3].at("end"),
        sae.error,
        Direction(vector(0), "resid1"),
        "m1.3",
        "m1.4@1",
        "1.1",
        "m1",
    ]
    with binding_of(claim_on(model_of("gpt2"))).opened() as study:
        study.runner.default.load().pass_rows = float("inf")
        together = study.sample.scores([study.without(part_set(part)) for part in parts])
    assert_close(
        together, [claim_on(model_of("gpt2"), engine="hooks").scores(without=part) for part in parts]
    )


@ENGINES
class TestLaws:
    LAW = settings(max_examples=6)
    ANY = {"architecture": st.sampled_from(ARCHITECTURES), "ablation": st.sampled_from(ABLATIONS)}  # noqa: RUF012

    @LAW
    @given(circuit=mixed_circuits(), **ANY)
    def test_strength_0_is_the_full_run_and_1_the_default(self, engine, architecture, ablation, circuit):
        claim = claim_on(
            model_of(architecture), circuit, workspace="shared", ablation=ablation, engine=engine
        )
        for kind in ("only", "without"):
            assert_close(
                claim.scores(**{kind: circuit}, strength=0), own_scores(model_of(architecture), ROWS)
            )
            assert_close(claim.scores(**{kind: circuit}, strength=1 - 1e-7), claim.scores(**{kind: circuit}))

    @LAW
    @given(position=POSITIONS, **ANY)
    def test_all_of_a_layers_neurons_are_its_mlp(self, engine, architecture, ablation, position):
        model = model_of(architecture)
        claim = claim_on(model, ablation=ablation, engine=engine)
        neurons = [str(node) + position for node in binding_of(claim).study.shape.nodes("neuron", [1])]
        found = claim.scores(without=neurons)
        if ablation == "zero" and architecture != "llama":  # they leave the bias
            assert np.abs(found - claim.scores(without=f"m1{position}")).max() > 1e-3
            model = tiny_model(architecture)
            next(p for name, p in reversed(list(model.named_parameters())) if ".1.mlp." in name).data.zero_()
            claim = claim_on(model, ablation=ablation, engine=engine)
        assert_close(claim.scores(without=neurons), claim.scores(without=f"m1{position}"))

    @LAW
    @given(site=st.sampled_from(SITES), **ANY)
    def test_a_full_rank_subspace_is_the_whole_stream(self, engine, architecture, ablation, site):
        whole = Direction(vector(0, WIDTH), site)
        claim = claim_on(model_of(architecture), whole, workspace="shared", ablation=ablation, engine=engine)
        assert_close(claim.scores(without=whole), claim.scores(only=[]))
        assert_close(claim.scores(only=whole), claim.scores())
        if site.startswith("resid") and ablation == "resample":
            assert_close(claim.scores(without=whole), claim.scores(restore=[]))

    @LAW
    @given(site=st.sampled_from(SITES), **ANY)
    def test_all_features_with_the_error_are_the_whole_stream(self, engine, architecture, ablation, site):
        sae, whole = dictionary_at(site), Direction(np.eye(WIDTH), site)
        everything = [*sae[:24], sae.error]
        claim = claim_on(
            model_of(architecture), everything, workspace="shared", ablation=ablation, engine=engine
        )
        assert_close(claim.scores(only=everything), claim.scores())
        assert_close(claim.scores(without=everything), claim.scores(only=[]))
        if ablation != "zero":
            assert_close(claim.scores(without=everything), claim.scores(without=whole))


@ENGINES
def test_zeroed_features_leave_the_bias(engine):
    model, sae = model_of("gpt2"), dictionary_at("resid1")
    claim = claim_on(model, sae[0], ablation="zero", engine=engine)
    expected = hooked_scores(
        model, model.transformer.h[1], lambda x, _: sae.wrapped.bias.expand_as(x), "mean"
    )
    assert_close(claim.scores(only=[]), expected)


def test_scopes_add_up_and_heads_are_in_one_only_with_a_head_or_an_mlp():
    model, mood = model_of("llama"), Direction(vector(0), "resid2")
    others = [f"m1.{n}" for n in range(1, 48)]
    assert_close(claim_on(model, "m1.0").scores(only="m1.0"), claim_on(model).scores(without=others))
    heads = [name for name in NODE_NAMES if name[0] != "m" and name != "0.0"]
    assert_close(
        claim_on(model, ["m1.0", "0.0"]).scores(only=["m1.0", "0.0"]),
        claim_on(model).scores(without=others + heads),
    )
    assert_close(
        claim_on(model, ["m1.0", "m0"]).scores(only=["m1.0", "m0"]),
        claim_on(model).scores(without=[*others, *heads, "0.0", "m2"]),
    )
    assert binding_of(claim_on(model, [mood, "0.0"])).study.scope.name == "heads and directions"


def test_a_direction_at_every_layer_is_gone_from_the_last_stream_and_has_no_run_alone():
    model, part = model_of("llama"), Direction(vector(0), "all")
    claim, listed = claim_on(model, part, ablation="zero"), Direction(part, [f"resid{n}" for n in range(4)])
    assert_close(claim.scores(without=part), claim.scores(without=listed))
    with pytest.raises(ClaimError, match="several sites"):
        claim.scores(only=part)


def test_parts_are_found_by_their_names_and_namesakes_are_told_apart():
    sae = Dictionary(Smooth(), "resid1", name="sae")
    first, second = (Direction(vector(seed), "resid1", "end") for seed in range(2))
    claim = claim_on(model_of("gpt2"), [first, second, sae[3], sae.error.at(1)])
    assert list(claim.circuit) == ["direction@end", "direction_2@end", "sae.3", "sae.error@1"]
    assert Circuit(list(claim.circuit)) == claim.circuit
    assert list(claim.circuit - "direction" - "sae.3") == ["direction_2@end", "sae.error@1"]
    assert_close(claim.scores(without="direction_2@end"), claim.scores(without=second))


def test_a_dictionary_that_changes_meets_no_old_result():
    sae, model = Smooth(), model_of("gpt2")
    claim = claim_on(model, feature := Dictionary(sae, "resid1")[1])
    before = claim.scores(without=feature)
    sae.w_out.data *= 3
    assert np.abs(claim.scores(without=feature) - before).max() > 1e-2
    assert_close(claim.scores(without=feature), claim_on(model).scores(without=Dictionary(sae, "resid1")[1]))


@ENGINES
def test_a_direction_from_means_is_the_difference_of_the_models_own_activations(engine):
    model, rows = model_of("gpt2"), [row | {"label": str(9 + number % 2)} for number, row in enumerate(ROWS)]
    streams = [
        model(torch.tensor([[0, *row["clean"]]]), output_hidden_states=True).hidden_states[2][0]
        for row in rows
    ]
    for position, read in (("end-1", lambda x: x[-2]), (None, lambda x: x[1:].mean(0))):
        values = torch.stack([read(x) for x in streams]).detach()
        fitted = Direction.from_means(model, Task(rows), site="resid2", position=position)
        assert_close(fitted.vector, values[1::2].mean(0) - values[::2].mean(0))
    measured = claim_on(model, fitted, rows[:3] + random_rows(seed=1)).measure("full_score")
    assert "fitted or chosen on 3 of the prompts" in str(measured)


def test_controls_are_like_their_parts():
    model, sae = model_of("gpt2"), Dictionary(Sparse(), "resid1")
    sae.wrapped.w_in.data[:, 12:] = 0  # dead features
    plane = Direction(vector(0, 2), "resid2", "end")
    with binding_of(claim_on(model, [plane, sae[0], "m1.3@1"], controls=300)).opened() as study:
        controls = [part_set(control).members for control in study.circuits[1:]]
    neurons, features, planes = zip(*controls, strict=True)
    assert {(part.layer, str(position)) for part, position in neurons} == {(1, "1")}
    assert {part.index for part, _ in features} <= set(range(1, 12))
    assert_close(np.linalg.norm(planes[0][0].holder.vector, axis=1), np.linalg.norm(plane.vector, axis=1))
    assert {str(position) for _, position in planes} == {"end"}


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (Direction(np.ones(16), "resid1"), "width 16, and resid1 has width 32"),
        (Direction(vector(0), "resid4"), "no such site, since the last is resid3"),
        (Direction(vector(0), "mlp3"), "the last is mlp2"),
        ("m1.128", "an MLP has 128 neurons"),
        (Direction(vector(0), "resid1", "word"), "position @word"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_before_weights_load(part, message, tmp_path, monkeypatch):
    model_of("gpt2").save_pretrained(tmp_path)
    monkeypatch.setattr(
        "pytest_circuitlens._models.sources.ModelSource.load", lambda *_: pytest.fail("it was loaded")
    )
    with pytest.raises(ClaimError, match=message):
        claim_on(tmp_path, part).scores()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({"add": "0.1"}, "Only a direction or a feature"),
        ({"without": "0.1", "strength": float("nan")}, "strength is nan"),
        ({"strength": 0.5}, "Give one of those"),
        ({"without": Dictionary(Smooth(), "resid1")[24]}, "no feature 24"),
    ],
)
def test_a_run_that_makes_no_sense_is_refused(run, message):
    with pytest.raises(ClaimError, match=message):
        claim_on(model_of("gpt2")).scores(**run)
