"""The ablation overall_mean: one vector a site, over all clean prompts and all their tokens but the first."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from pytest_circuitlens import Claim, ClaimError, Dictionary, Direction, Task
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._spec.method import Method
from tests.claims import ENGINES, assert_close, claim_on
from tests.models import PLANTED, planted_task, random_rows
from tests.oracle import own_logits, own_scores
from tests.tiny_parts import Sparse, all_edges, model_of, vector

# No two have the same group and length.
ROWS = [
    {key: row[key] for key in ("clean", "answer", "wrong")}
    for length in range(2, 8)
    for row in random_rows(1, lengths=(length,), seed=length)
]
ungrouped_claim = partial(claim_on, rows=ROWS)


def expected(model, module, change, rows=ROWS, pool=ROWS, start=(0,)):
    """`change(live, tokens)` edits the module's input after the first token. `tokens` are all those of the mean."""
    seen = []
    with module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 1:].clone())):
        for row in pool:
            own_logits(model, [*start, *row["clean"]])

    def edit(_, inputs):
        x = inputs[0].clone()
        x[0, 1:] = change(x[0, 1:].clone(), torch.cat(seen))
        return (x, *inputs[1:])

    with module.register_forward_pre_hook(edit):
        return own_scores(model, rows, start)


def units(chosen):
    def change(x, tokens):
        x[:, chosen] = tokens.mean(0)[chosen]
        return x

    return change


@ENGINES
class TestAgainstPlainHooks:
    @pytest.mark.parametrize(("bos", "memory"), [(True, None), (False, None), (True, 60_000)])
    def test_a_head(self, engine, bos, memory):
        model = model_of("llama")
        found = ungrouped_claim(model, bos=bos, memory=memory, engine=engine).scores(without="1.2")
        matrix = model.model.layers[1].self_attn.o_proj
        assert_close(found, expected(model, matrix, units(slice(16, 24)), start=(0,) * bos))

    def test_an_mlp_and_its_neurons(self, engine):
        model = model_of("llama")
        claim, matrix = ungrouped_claim(model, engine=engine), model.model.layers[1].mlp.down_proj
        assert_close(claim.scores(without="m1"), expected(model, matrix, units(slice(None))))
        assert_close(claim.scores(without=["m1.3", "m1.7"]), expected(model, matrix, units([3, 7])))

    def test_the_edges_out_of_a_head(self, engine):
        model, edges = model_of("llama"), [edge for edge in all_edges("llama") if edge.startswith("1.2->")]
        found = ungrouped_claim(model, engine=engine).scores(without=edges)
        assert_close(found, expected(model, model.model.layers[1].self_attn.o_proj, units(slice(16, 24))))

    def test_no_edge_at_all(self, engine):
        model = model_of("llama")
        found = ungrouped_claim(model, ["embed->logits"], engine=engine).scores(only=[])
        assert_close(found, expected(model, model.model.norm, units(slice(None))))

    def test_a_direction_alone(self, engine):
        model, unit = model_of("gpt2"), torch.tensor(vector(0) / np.linalg.norm(vector(0)))
        part = Direction(unit, site="resid1")

        def change(x, tokens):
            return tokens.mean(0) + ((x - tokens.mean(0)) @ unit)[:, None] * unit

        found = ungrouped_claim(model, part, engine=engine).scores(only=part)
        assert_close(found, expected(model, model.transformer.h[1], change))

    @pytest.mark.usefixtures("any_dictionary_fits")
    def test_features(self, engine):
        model, sae = model_of("gpt_neox"), Sparse()

        def change(x, tokens):
            return x + (sae.encode(tokens).mean(0) - sae.encode(x))[:, [2, 5]] @ sae.w_out[[2, 5]]

        found = ungrouped_claim(model, engine=engine).scores(without=Dictionary(sae, "resid2")[2, 5])
        assert_close(found, expected(model, model.gpt_neox.layers[2], change))


def test_other_prompts_get_the_tasks_mean_and_two_tasks_share_no_run(tmp_path):
    """The two tasks have the same group for the prompt that is run, and differ only in other groups."""
    model, others = model_of("llama"), [ROWS[0], *random_rows(2, lengths=(11,))]
    others = [{key: row[key] for key in ROWS[0]} for row in others]
    with Workspace(cache=tmp_path).active():
        for pool in (ROWS[:3], ROWS, [*ROWS, others[1] | {"split": "test"}]):
            found = Claim(model, Task(pool), [], ablation="overall_mean").scores(without="m1", prompts=others)
            own = [row for row in pool if "split" not in row]
            matrix = model.model.layers[1].mlp.down_proj
            assert_close(found, expected(model, matrix, units(slice(None)), others, own))


def test_it_is_the_default_only_where_a_prompt_is_alone():
    model, twins = model_of("llama"), [row | {"clean": [*row["clean"][:-1], 40]} for row in ROWS]
    assert ungrouped_claim(model, rows=[*ROWS, *twins]).ablation == "clean_mean"
    assert ungrouped_claim(model, rows=[*ROWS, *twins[1:]]).ablation == "overall_mean"
    with pytest.raises(ClaimError, match="ablation='overall_mean'"):
        ungrouped_claim(model, ablation="clean_mean").scores(without="1.1")


def test_prompts_of_one_token_are_refused():
    with pytest.raises(ClaimError, match="tokens after the first"):
        ungrouped_claim(model_of("llama"), rows=[{"clean": [3], "answer": 1, "wrong": 2}], bos=False).scores(
            without="m0"
        )


def test_robustness_keeps_its_four(planted_folder):
    claim = Claim(planted_folder, planted_task(), PLANTED, ablation="overall_mean", controls=0)
    assert [*claim.measure("robustness").details["faithfulness"]] == [
        "mean",
        "resample",
        "clean_mean",
        "zero",
    ]


@pytest.mark.real_model
def test_facts_of_different_lengths_on_gpt2():
    from transformers import AutoModelForCausalLM

    claim = Claim("gpt2", Task.load(Path(__file__).parents[1] / "faults" / "known_facts.jsonl"), ["m0"])
    assert claim.ablation == "overall_mean"
    model, seen = AutoModelForCausalLM.from_pretrained("gpt2").eval(), []
    mlp = model.transformer.h[0].mlp
    with mlp.register_forward_hook(lambda _, __, y: seen.append(y[0, 1:])):
        for prompt in claim.prompts:
            own_logits(model, prompt.clean_ids)
    mean = torch.cat(seen).mean(0)
    with mlp.register_forward_hook(lambda _, __, y: torch.cat([y[:, :1], mean.expand_as(y[:, 1:])], 1)):
        own = [own_logits(model, p.clean_ids).softmax(0)[p.answer_ids[0]] for p in claim.prompts]
    np.testing.assert_allclose(claim.scores(without="m0"), own, rtol=5e-3)


@pytest.mark.parametrize("number", [np.int64, np.array, torch.tensor])
def test_a_method_takes_numpys_and_torchs_numbers(number):
    method = Method(controls=number(3), seed=number(7), adaptive=np.True_)
    assert repr(method) == repr(Method(controls=3, seed=7, adaptive=True))
    with pytest.raises(ClaimError, match="whole number"):
        Method(controls=torch.tensor(True))


def test_a_part_at_the_first_token_is_refused_since_that_is_left_as_it_is():
    claim = ungrouped_claim(model_of("gpt2"), bos=False)
    with pytest.raises(ClaimError, match=r"leaves the first token.*bos=True"):
        claim.scores(without="m0@0")
    assert not np.allclose(claim.scores(without="m0@1"), claim.scores())
