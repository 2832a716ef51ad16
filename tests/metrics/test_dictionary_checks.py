"""A dictionary or a direction gives the right number, or is refused."""

from functools import partial, partialmethod
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers

from pytest_circuitlens import Claim, ClaimError, Dictionary, Direction, Task, discovery, q
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._engines.coder import Coder
from pytest_circuitlens._metrics import dictionaries
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._runs.readouts import Outputs
from tests.metrics.planted_parts import SIGNS, TASK, Signs, model, two_name_claim
from tests.models import random_rows, tiny_model

REFERENCE = Path(__file__).parents[1] / "reference"


def largest(x, k):
    features = Signs().encode(x)
    return features * (features >= features.topk(k).values[..., -1:])


@pytest.mark.usefixtures("any_dictionary_fits")
def test_two_wrapped_objects_with_other_code_share_no_runs(tmp_path):
    def score(k):
        own = SimpleNamespace(encode=partial(largest, k=k), decode=Signs().decode)
        sae = Dictionary(own, "resid3", name="sae")
        return two_name_claim(sae[24:26], ablation="zero").scores(without=sae[24:26]).mean()

    alone = score(1)
    with Workspace(cache=tmp_path).active():
        assert abs(score(64) - alone) > 0.1
        assert score(1) == alone


def test_a_wrapped_transcoder_is_refused_everywhere():
    transcoder = SimpleNamespace(encode=Signs().encode, decode=lambda f: Signs().decode(f).roll(1, -1))
    sae = Dictionary(transcoder, "resid3")
    for call in (
        lambda: two_name_claim([sae[24]]).scores(without=[sae[24]]),
        lambda: two_name_claim(["0.1"]).scores(without=[sae[24]]),
        lambda: discovery.rank(model(), TASK, sae),
    ):
        with pytest.raises(ClaimError, match=r"unexplained.*not a transcoder"):
            call()
    assert [verdict.outcome for verdict in two_name_claim([sae[24]]).judge(q.recovery < 0.5)] == [
        "inconclusive"
    ]


def test_two_dictionaries_at_one_site_are_refused():
    other = Dictionary(Signs(), "resid3", name="other")
    for circuit, run in (([SIGNS[24], other[25]], "only"), (["0.1"], "without")):
        with pytest.raises(ClaimError, match="both at resid3"):
            two_name_claim(circuit).scores(**{run: [SIGNS[24], other[25]]})


@pytest.mark.parametrize("rows", [3, 4])
def test_a_vector_for_each_layer_is_no_subspace_at_every_layer(rows):
    vectors = np.eye(64)[:rows]
    with pytest.raises(ClaimError, match="load_layers"):
        two_name_claim(["0.1"]).scores(add=Direction(vectors, "all"))
    each = [Direction(vectors, f"resid{layer}", name=f"at{layer}") for layer in range(4)]
    assert two_name_claim(["0.1"]).scores(without=each).shape == (48,)


def test_features_are_exact_under_another_default_dtype():
    sae = Dictionary.load(Path(__file__).parents[1] / "samples/dictionaries/jumprelu")
    network, task = tiny_model("gpt2"), Task(random_rows(8))

    def scores():
        with Workspace().active(), patch.object(dictionaries, "MOST_UNEXPLAINED", np.inf):
            claim = Claim(network, task, [*sae[:30], sae.error], ablation="resample")
            others = ["1.1", "m0.3", "attn2"], Direction(np.arange(32.0), "resid2"), ["0.1->m1"]
            return [
                claim.scores(only=sae[:30]),
                *(claim.scores(without=part) for part in (sae[:30], *others)),
            ]

    expected = scores()
    try:
        torch.set_default_dtype(torch.bfloat16)
        np.testing.assert_allclose(scores(), expected, atol=1e-6)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("parts", [[f"m2.{n}" for n in range(5)], SIGNS[:20]], ids=["neurons", "features"])
def test_a_unit_that_is_read_holds_no_copy_of_its_whole_site(parts):
    with binding_of(two_name_claim(parts)).opened() as study:
        members = tuple(study.circuit.members)
        batch_outputs = []
        with patch.object(Outputs, "of", partialmethod(_noting, Outputs.of, batch_outputs)):
            study.sample.read(Outputs(members))
    assert batch_outputs
    assert {value.untyped_storage().nbytes() // value.nbytes for value in batch_outputs} == {1}


def _noting(readout, original, seen, *arguments):
    for outputs in original(readout, *arguments):
        seen += outputs.values()
        yield outputs


def test_labels_that_are_words_need_positive():
    fit = partial(Direction.from_means, model(), TASK, "resid3", "end")
    for positive in (None, "Cy"):
        with pytest.raises(ClaimError, match="positive='Ann' or positive='Bob'"):
            fit(positive=positive)
    ann = fit(positive="Ann").vector
    assert ann[24] > 0 > ann[25]  # the axes from which the logits read Ann and Bob
    np.testing.assert_array_equal(fit(positive="Bob").vector, -ann)


def test_every_name_of_the_bridge_for_a_site_is_that_site():
    """Each hook point that is accepted as a name must carry the values that our own name for it does."""
    bridge = model()
    _, cache = bridge.run_with_cache(torch.tensor([[0, 3, 4, 5]]))
    ours = {f"resid{n}": f"blocks.{n}.hook_resid_pre" for n in range(3)} | {
        "resid3": "blocks.2.hook_resid_post"
    }
    for kind, hook in {"attn": "hook_attn_out", "mlp": "hook_mlp_out", "z": "attn.hook_z"}.items():
        ours |= {f"{kind}{n}": f"blocks.{n}.{hook}" for n in range(3)}
    ours |= {f"neurons{n}": f"blocks.{n}.mlp.hook_post" for n in range(3)}
    accepted = {}
    for name in cache:
        try:
            (accepted[name],) = Direction([1.0], name).site_names
        except ClaimError:
            continue
        torch.testing.assert_close(cache[name].flatten(2), cache[ours[accepted[name]]].flatten(2), msg=name)
    assert (accepted["blocks.1.hook_out"], accepted["blocks.1.hook_in"]) == ("resid2", "resid1")
    assert {"blocks.1.attn.hook_out", "blocks.1.mlp.hook_out", "blocks.1.attn.o.hook_in"} <= accepted.keys()


@pytest.mark.parametrize("name", ["blocks.1.mlp.hook_out", "blocks.1.attn.hook_out", "layers.1.mlp"])
@pytest.mark.parametrize(
    ("family", "settings", "between"),
    [("gemma2", {}, "a norm"), ("granite", {"residual_multiplier": 0.25}, "a factor"), ("granite", {}, None)],
)
@pytest.mark.usefixtures("any_dictionary_fits")
def test_a_modules_own_output_is_a_site_only_if_it_reaches_the_stream_as_it_is(
    name, family, settings, between
):
    claim = Claim(tiny_model(family, **settings), Task(random_rows(4)), ["0.0"], ablation="resample")
    sae = Dictionary.load(Path(__file__).parents[1] / "samples/dictionaries/standard", site=name)
    full = claim.scores(without=[f"{'attn' if 'attn' in name else 'm'}1"])
    for run in (
        {"add": Direction(np.ones(32), name)},
        {"without": Direction(np.eye(32), name)},
        {"without": sae[:9]},
    ):
        if between:
            with pytest.raises(ClaimError, match=f"{between} stands between"):
                claim.scores(**run)
        else:
            assert claim.scores(**run).shape == full.shape


@pytest.mark.real_model
def test_no_few_tokens_decide_the_unexplained_variance():
    """With no start token, GPT-2's first word has a norm some thirty times the others'."""
    gpt2 = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    task = Task.load(REFERENCE / "sentiment.jsonl", bos=False)
    good = Dictionary.load(REFERENCE / "sentiment_sae")
    claim = Claim("gpt2", task, [good[0]], controls=0)
    with torch.no_grad():
        passes = (
            gpt2(**tokenizer(row["clean"], return_tensors="pt"), output_hidden_states=True)
            for row in claim.prompts
        )
        streams = [done.hidden_states[good.site.layer][0] for done in passes]
    x, axis = torch.cat([stream[1:] for stream in streams]), streams[0][0] / streams[0][0].norm()
    expected = (x - Coder(good).reconstruct(x)).square().sum() / (x - x.mean(0)).square().sum()
    only_the_outlier = SimpleNamespace(encode=lambda x: (x @ axis)[..., None], decode=lambda f: f * axis)
    assert claim.measure("knockout")["unexplained_variance"].value == pytest.approx(expected.item(), abs=1e-4)
    with pytest.raises(ClaimError, match="unexplained"):
        claim.scores(without=[Dictionary(only_the_outlier, good.site)[0]])
