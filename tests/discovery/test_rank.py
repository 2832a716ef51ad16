"""Rankings against plain autograd, one prompt at a time, and against an independent implementation's values."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

from pytest_circuitlens import Claim, ClaimError, Dictionary, Task, discovery, load_model
from pytest_circuitlens._models.workspace import Workspace
from tests.models import ARCHITECTURES, HEADS, LAYERS, PLANTED, planted_task, random_rows, tiny_model
from tests.oracle import answered, output_matrix, own_logits, own_scores, with_lora

REFERENCE = Path(__file__).parents[1] / "reference"
MLP_MATRICES = ("mlp.c_proj", "mlp.dense_4h_to_h", "mlp.down_proj")


def mlp_matrix(model, layer):
    return next(
        m for name, m in model.named_modules() if f".{layer}." in name and name.endswith(MLP_MATRICES)
    )


def logit_diff(logits, row):
    return logits[0][-1, row["answer"]] - logits[0][-1, row["wrong"]]


def by_autograd(model, rows, modules, steps, score=logit_diff, endings=lambda row: [[]]):
    """For each sequence and module, its clean input, its corrupt input and the mean gradient: [tokens, width]."""

    def run(embedding):
        seen = []
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
                )
            return model(inputs_embeds=embedding.detach().requires_grad_()).logits[0], seen

    embed = model.get_input_embeddings()
    for row in rows:
        clean, corrupt = (
            [embed(torch.tensor([[0, *row[which], *ending]])) for ending in endings(row)]
            for which in ("clean", "corrupt")
        )
        gradients = []
        for share in [k / steps for k in range(steps)] if steps > 1 else [1]:
            logits, seen = zip(
                *(run(b + share * (a - b)) for a, b in zip(clean, corrupt, strict=True)), strict=True
            )
            gradients.append(
                torch.autograd.grad(
                    score(logits, row), [x for own in seen for x in own], materialize_grads=True
                )
            )
        means = iter([sum(own) / steps for own in zip(*gradients, strict=True)])
        for a, b in zip(clean, corrupt, strict=True):
            yield [
                (x[0].detach(), y[0].detach(), next(means)[0])
                for x, y in zip(run(a)[1], run(b)[1], strict=True)
            ]


def unit_scores(model, rows, matrix, steps=3, **how):
    """[layers, width]"""
    found = by_autograd(model, rows, [matrix(model, layer) for layer in range(LAYERS)], steps, **how)
    return sum(
        torch.stack([((x - y) * g).sum(0) for x, y, g in own]) for own in found
    ).detach().numpy() / len(rows)


def head_scores(model, rows, steps=3, **how):
    sums = unit_scores(model, rows, output_matrix, steps, **how).reshape(LAYERS, HEADS, -1).sum(2)
    return {f"{layer}.{head}": float(value) for (layer, head), value in np.ndenumerate(sums)}


def assert_scores(ranking, expected, tolerance=2e-4):
    assert max(map(abs, expected.values())) > 20 * tolerance
    assert {name: ranking.scores[name] for name in expected} == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_heads_mlps_and_neurons_match_autograd(architecture, steps):
    model = tiny_model(architecture)
    rows = answered(model, random_rows(6))
    heads, neurons = head_scores(model, rows, steps), unit_scores(model, rows, mlp_matrix, steps)
    expected = {
        "heads": heads,
        "nodes": heads | {f"m{layer}": float(own.sum()) for layer, own in enumerate(neurons)},
        "neurons": {f"m{layer}.{unit}": float(value) for (layer, unit), value in np.ndenumerate(neurons)},
    }
    for kind, scores in expected.items():
        ranking = discovery.rank(model, Task(rows), kind, steps=steps)
        assert set(ranking.scores) == set(scores)
        assert_scores(ranking, scores)


def adapted():
    return with_lora(tiny_model("llama"), "q_proj", "v_proj", "o_proj")


def hooked():
    model = tiny_model("gpt2")

    def steer(module, inputs, output):
        assert len(output) == 1
        return torch.cat([output[:, :-1], 2 * output[:, -1:]], 1)

    model.transformer.h[1].mlp.c_fc.register_forward_hook(steer)
    return model


MODELS = {name: lambda name=name: tiny_model(name) for name in (*ARCHITECTURES, "qwen3", "phi3")}
MODELS |= {"lora": adapted, "hooked": hooked}


@pytest.mark.parametrize("name", MODELS)
def test_the_edges_out_of_a_head_add_up_to_its_score(name):
    model = MODELS[name]()
    rows = answered(model, random_rows(4))
    edges = discovery.rank(model, Task(rows), "edges", steps=2).scores
    for head, score in head_scores(model, rows, 2).items():
        assert sum(edges[edge] for edge in edges if edge.startswith(f"{head}->")) == pytest.approx(
            score, abs=2e-4
        )


@pytest.mark.parametrize("name", ["gpt_neox", "llama", "lora"])
def test_an_edges_score_is_the_slope_of_cutting_it(name):
    model = MODELS[name]().double()
    task = Task(answered(model, random_rows(4)))
    edges, claim = (
        discovery.rank(model, task, "edges", steps=1).scores,
        Claim(model, task, [], ablation="resample"),
    )
    for edge in [
        "embed->0.1:k",
        "0.2->1.0:q",
        "0.2->1.1:k",
        "m0->2.3:v",
        "1.3->2.2:v",
        "1.1->m2",
        "m1->logits",
    ]:
        less, more = (claim.scores(without=edge, strength=strength).mean() for strength in (-0.01, 0.01))
        assert edges[edge] == pytest.approx((less - more) / 0.02, rel=0.01, abs=1e-4)


def test_edges_pass_through_a_norm_after_attention():
    model = tiny_model("gemma2").double()
    with (
        torch.no_grad()
    ):  # a head is swapped whole inside the norm, which is a slope only if it writes little
        for layer, head in ((0, 2), (1, 3), (2, 1)):
            output_matrix(model, layer).weight[:, 8 * head : 8 * head + 8] *= 0.01
    task = Task(answered(model, random_rows(4)))
    edges, claim = (
        discovery.rank(model, task, "edges", steps=1).scores,
        Claim(model, task, [], ablation="resample"),
    )
    for edge in ["0.2->1.1:k", "1.3->m1", "2.1->logits"]:
        less, more = (claim.scores(without=edge, strength=strength).mean() for strength in (-1, 1))
        assert edges[edge] == pytest.approx((less - more) / 2, rel=0.05, abs=2e-6)


class Autoencoder:
    def __init__(self):
        rng = torch.Generator().manual_seed(0)
        self.encoder, self.decoder = (
            torch.randn(32, 50, generator=rng),
            torch.randn(50, 32, generator=rng) / 50,
        )

    def encode(self, x):
        return (x @ self.encoder).relu()

    def decode(self, features):
        return features @ self.decoder


@pytest.mark.parametrize("memory", [None, 2**14])
@pytest.mark.usefixtures("any_dictionary_fits")
def test_features_and_the_error_match_autograd(memory):
    model, sae = tiny_model("gpt2"), Autoencoder()
    rows, features, whole = answered(model, random_rows(6)), 0, 0
    for ((x, y, gradient),) in by_autograd(model, rows, [model.transformer.h[1]], 3):
        features += ((sae.encode(x) - sae.encode(y)) * (gradient @ sae.decoder.T)).sum(0) / len(rows)
        whole += ((x - y) * gradient).sum() / len(rows)
    with Workspace(memory=memory).active():
        ranking = discovery.rank(model, Task(rows), Dictionary(sae, "resid1", name="sae"), steps=3)
    expected = {f"sae.{number}": float(score) for number, score in enumerate(features)}
    assert_scores(ranking, expected | {"sae.error": float(whole - features.sum())})
    assert list(ranking.top(3)) == list(ranking.scores)[:3]


@pytest.mark.parametrize(
    ("score", "has_hook"),
    [
        ("logit_diff", True),
        *((score, False) for score in ("logit_diff", "mean_logit_diff", "prob_diff", "prob")),
    ],
)
def test_answers_of_several_tokens_match_autograd(score, has_hook):
    model = hooked() if has_hook else tiny_model("llama")
    rows = answered(model, random_rows(6))
    for row in rows:
        second = int(own_logits(model, [0, *row["clean"], row["answer"]]).argmax())
        first, wrong = row["answer"] or 1, row["wrong"] or 1  # no answer may begin with the start token
        row |= {"answer": [[first, second]], "wrong": [[wrong, 3, 4], [wrong, 5]]}

    def phrases(row):
        return row["answer"] + row["wrong"]

    def own_score(logits, row):
        each = iter(logits)
        answer, *wrong = (sum(next(each)[-1].log_softmax(0)[token] for token in p) for p in phrases(row))
        wrong = torch.stack(wrong)
        return {
            "logit_diff": answer - wrong.logsumexp(0),
            "mean_logit_diff": answer - wrong.mean(),
            "prob_diff": answer.exp() - wrong.exp().sum(),
            "prob": answer.exp(),
        }[score]

    expected = head_scores(
        model, rows, score=own_score, endings=lambda row: [p[:n] for p in phrases(row) for n in range(len(p))]
    )
    assert_scores(
        discovery.rank(model, Task(rows, answer_tokens="all", score=score), steps=3), expected, 2e-5
    )


@pytest.mark.parametrize("score", ["prob", "top_prob", lambda logits, _: logits.softmax(1)[:, 7]])
def test_other_scores_match_autograd(score):
    model = tiny_model("gpt2")
    rows = answered(model, random_rows(12))

    def probability(logits, row):
        return logits[0][-1].softmax(0)[7 if callable(score) else row["answer"]]

    expected = head_scores(model, rows, score=probability)
    assert_scores(discovery.rank(model, Task(rows, score=score), steps=3), expected, 2e-6)


def test_a_bridge_and_a_small_budget_change_nothing():
    model = tiny_model("gpt2")
    task = Task(answered(model, random_rows(6)))
    expected = dict(discovery.rank(model, task, "edges").scores)
    with Workspace(memory=2**16).active():
        assert_scores(discovery.rank(model, task, "edges"), expected)
    assert_scores(discovery.rank(load_model(model), task, "edges"), expected)


@pytest.mark.parametrize("kind", ["heads", "edges"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_half_precision_and_inference_mode_change_nothing(architecture, kind):
    wide = tiny_model(architecture).bfloat16().float()
    task = Task(answered(wide, random_rows(6)))
    expected = dict(discovery.rank(wide, task, kind, steps=2).scores)
    with torch.inference_mode():
        model = tiny_model(architecture).bfloat16()
        assert_scores(discovery.rank(model, task, kind, steps=2), expected)


def test_the_model_is_left_as_it_was_and_a_ranking_is_kept(monkeypatch):
    model = tiny_model("gpt2")
    rows = answered(model, random_rows(6))
    model.transformer.h[0].requires_grad_(False)
    flags, scores = [p.requires_grad for p in model.parameters()], own_scores(model, rows)
    with Workspace().active(), torch.no_grad():
        first = discovery.rank(model.train(), Task(rows), "edges")
        monkeypatch.setattr(torch.autograd, "grad", None)
        assert discovery.rank(model, Task(rows), "edges").scores == first.scores
    assert model.training
    assert [p.requires_grad for p in model.parameters()] == flags
    assert all(p.grad is None for p in model.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert own_scores(model.eval(), rows) == pytest.approx(scores)


def test_the_planted_heads_come_first(planted_folder):
    ranking = discovery.rank(planted_folder, planted_task())
    assert ranking.top(3) == PLANTED
    assert (
        ranking.scores["a0.h1"] == ranking.scores["0.1"] > ranking.scores["1.2"] > ranking.scores["2.0"] > 0
    )
    assert "9.9" not in ranking.scores
    assert ranking.to_frame().iloc[0].tolist() == ["0.1", "head", ranking.scores["0.1"]]
    assert [bar.get_width() for bar in ranking.plot(3).axes[0].patches] == list(ranking.scores.values())[:3]
    (verdict,) = Claim(planted_folder, planted_task(), ranking.top(3)).judge("faithfulness > 0.7")
    assert "in_sample" in verdict.flags
    assert discovery.rank(planted_folder, planted_task(), "nodes").top(1).mlps
    with pytest.raises(ClaimError, match="from 1 to 24"):
        ranking.top(25)


def picked(logits, prompts):
    return logits[range(len(prompts)), [prompt.answer_ids[0] for prompt in prompts]]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda row: {"corrupt": None}, {}, "have none. Add a `corrupt`"),
        (lambda row: {"corrupt": row["clean"]}, {}, "equals its clean one"),
        (lambda row: {"answer": row["wrong"], "wrong": row["answer"]}, {}, "does not do the task"),
        (lambda row: {}, {"score": lambda *given: picked(*given).tolist()}, "no gradient"),
        (lambda row: {}, {"score": lambda *given: picked(*given).numpy()}, "no gradient"),
        (lambda row: {}, {"score": lambda *given: (picked(*given) > 0).float()}, "no gradient"),
        (lambda row: {}, {"score": lambda *given: picked(*given).round()}, "no gradient"),
    ],
)
@pytest.mark.parametrize("function", [discovery.rank, discovery.draft])
def test_what_cannot_be_ranked_is_refused(function, change, options, message):
    model = tiny_model("gpt2")
    with pytest.raises(ClaimError, match=message):
        function(model, Task([row | change(row) for row in answered(model, random_rows(12))], **options))


def test_bad_arguments_are_refused():
    model = tiny_model("olmo2")
    task = Task(answered(model, random_rows(6)))
    for kind, steps, message in [
        ("head", 5, "mean 'heads'"),
        ("heads", 0, "steps is 0"),
        ("edges", 5, "not defined"),
    ]:
        with pytest.raises(ClaimError, match=message):
            discovery.rank(model, task, kind, steps=steps)


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("kind", "steps"),
    [("heads", 1), *(pytest.param(kind, 5, marks=pytest.mark.slow) for kind in ("heads", "edges"))],
)
def test_gpt2_matches_the_reference(kind, steps):
    heads = json.loads((REFERENCE / "mechanisms.json").read_text())["ioi_attribution"]
    edges = json.loads((REFERENCE / "ioi_edge_scores.json").read_text())
    expected = edges if kind == "edges" else heads["one_step" if steps == 1 else "five_steps"]
    assert_scores(
        discovery.rank("gpt2", Task.load(REFERENCE / "ioi.jsonl"), kind, steps=steps), expected, 0.005
    )
