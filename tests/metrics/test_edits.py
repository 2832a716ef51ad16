"""Interchange, attention, steering and the strength curve."""

import numpy as np
import pytest
import torch

from pytest_circuitlens import (
    Claim,
    ClaimError,
    ClaimFailed,
    Direction,
    Task,
    assert_attends,
    assert_therapeutic_window,
    q,
    tasks,
)
from pytest_circuitlens._metrics.strength import _first_reaching
from tests.metrics.planted_parts import AXES, NAME, PET_TASK, RANDOM, WHO, network, task, two_name_claim
from tests.models import ARCHITECTURES, PET_HEAD, PLANTED, random_rows, tiny_model
from tests.oracle import own_logits

TO_ANN = task(["Bob"], ["Ann"], answer="Y")  # the model says Bob


def hooked(prompts, change=lambda stream, prompt: stream, run="clean_ids"):
    """Each prompt's logit difference, with the stream before the last norm changed by a plain hook."""
    model, scores = network(), []
    for prompt in prompts:
        with model.transformer.ln_f.register_forward_pre_hook(lambda _, x, p=prompt: (change(x[0], p),)):
            logits = own_logits(model, getattr(prompt, run))
        scores.append(float(logits[prompt.answer_ids[0]] - logits[prompt.wrong_ids[0]]))
    return np.array(scores)


def test_interchange():
    assert two_name_claim(NAME).judge("interchange")
    assert two_name_claim(RANDOM).judge("interchange")[0].outcome == "failed"
    claim = two_name_claim(["0.1", "0.3"])
    eligible = (claim.scores() > 0) & (claim.scores(restore=[]) <= 0)
    expected = (claim.scores(restore=claim.circuit)[eligible] > 0).mean()
    assert claim.measure("interchange")["interchange_accuracy"].value == pytest.approx(expected)


def test_interchange_needs_corrupt_prompts_that_change_the_answer():
    rows = [dict(prompt.fields) | {"corrupt": prompt.clean} for prompt in two_name_claim(WHO).prompts]
    assert two_name_claim(WHO, Task(rows)).judge("interchange")[0].outcome == "inconclusive"


@pytest.mark.parametrize("engine", ["auto", "hooks"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_attention_is_the_models_own(architecture, engine):
    model, rows = tiny_model(architecture), random_rows()
    with torch.no_grad():
        patterns = [
            model(torch.tensor([[0, *row["clean"]]]), output_attentions=True).attentions for row in rows
        ]
    expected = {f"{n}.{h}": np.mean([own[n][0, h, -2, 2] for own in patterns]) for n, h in ((0, 1), (2, 3))}
    claim = Claim(model, Task(rows), list(expected), engine=engine)
    measured = claim.measure("attention", query="end-1", key=1)
    assert measured.details["by_head"] == pytest.approx(expected, abs=1e-5)
    assert measured["attention"].value == pytest.approx(np.mean(list(expected.values())), abs=1e-5)


def test_assert_attends():
    claim = two_name_claim(WHO)
    assert_attends(PLANTED, q.attention > 0.7, key="X", claim=claim)
    with pytest.raises(ClaimFailed, match="puts least there"):
        assert_attends(PET_HEAD, q.attention > 0.4, key="X", claim=claim)
    with pytest.raises(ClaimError, match="cannot look ahead"):
        assert_attends(PLANTED, q.attention < 0.1, query="X", key="end", claim=claim)
    with pytest.raises(ClaimError, match="@IO"):
        assert_attends(PLANTED, q.attention > 0.7, key="IO", claim=claim)
    assert claim.judge("attention")[0].outcome == "skipped"


@pytest.mark.parametrize(("strength", "outcome"), [(1.5, "passed"), (0.1, "failed"), (-1, "failed")])
def test_steering_against_a_plain_hook(strength, outcome):
    claim = two_name_claim(WHO, TO_ANN, options={"steering": {"strength": strength}}, allow=["readout"])
    before = hooked(claim.prompts)
    after = hooked(claim.prompts, lambda stream, _: stream + strength * torch.tensor(WHO.vector).float())
    (verdict,) = claim.judge("steering")
    assert verdict.outcome == outcome
    assert verdict.measurement["steering_effect"].value == pytest.approx((after - before).mean(), abs=1e-3)
    assert verdict.measurement["flip_rate"].value == (after[before < 0] > 0).mean()


def test_steering_needs_wrong_answers_and_a_vector():
    assert [verdict.outcome for verdict in two_name_claim(WHO).judge("steering", q.steering_effect > -9)] == [
        "passed", "inconclusive",
    ]  # fmt: skip
    assert two_name_claim(PLANTED).judge("steering")[0].outcome == "skipped"


def test_the_strength_curve_against_a_plain_hook():
    both = Direction([AXES[24] - AXES[25], AXES[32] - AXES[33]], "resid3", "end")
    claim, strengths = two_name_claim(both, ablation="zero"), [0, 0.1, 0.2, 0.35, 0.5, 0.75, 1]
    projection = torch.tensor(both.vector.T @ both.vector / 2).float()

    def curve(prompts):
        means = np.array(
            [hooked(prompts, lambda x, _, a=a: x - a * x @ projection).mean() for a in strengths]
        )
        return 1 - means / means[0]

    on, off = curve(claim.prompts), abs(curve(two_name_claim([], PET_TASK).prompts))
    measured = claim.measure("strength_response", off_target=[PET_TASK])
    assert measured.details["effect"] == pytest.approx(on, abs=1e-4)
    assert measured.details["off_target_effect"] == pytest.approx(off, abs=1e-4)
    onset, off_onset = np.interp(0.1, on, strengths), np.interp(0.1, off, strengths)
    expected = {"max_effect": on.max(), "ec50": np.interp(on.max() / 2, on, strengths), "onset": onset}
    expected |= {"off_target_onset": off_onset, "therapeutic_ratio": off_onset / onset}
    expected["selectivity_index"] = 0.1 / np.interp(onset, strengths, off)
    assert {name: measured[name].value for name in expected} == pytest.approx(expected, rel=1e-2)


def test_the_first_crossing_counts():
    curve = np.array([[0, 0.2, 0.05, 0.5], [0, 0.01, 0.02, 0.03]]).T
    np.testing.assert_allclose(_first_reaching(curve, 0.1, np.array([0, 1, 2, 3])), [0.5, np.nan])


def test_a_window_passes_and_none_fails():
    measured = assert_therapeutic_window(claim=two_name_claim(PLANTED), off_target=[PET_TASK])
    assert measured["off_target_onset"].value == 1
    assert "lower bounds" in repr(measured)
    with pytest.raises(ClaimFailed, match="therapeutic_ratio = "):
        assert_therapeutic_window(claim=two_name_claim(PLANTED | [PET_HEAD]), off_target=[PET_TASK])


def test_the_worst_off_target_task_counts_although_they_share_a_name():
    claim, twin = two_name_claim(PLANTED), task(name="pets")
    assert claim.measure("strength_response", off_target=[PET_TASK])["therapeutic_ratio"].value > 2
    for others in ([twin], [PET_TASK, twin]):
        ratio = claim.measure("strength_response", off_target=others)["therapeutic_ratio"]
        assert ratio.value == pytest.approx(1, abs=0.05)


def test_ratios_that_are_not_known_are_inconclusive():
    options = {"strength_response": {"off_target": [PET_TASK]}}
    idle = two_name_claim("0.3", options=options).judge("strength_response")
    assert [verdict.outcome for verdict in idle] == ["failed", "inconclusive", "inconclusive"]
    bounded = two_name_claim(PLANTED, options=options).judge(
        *(f"therapeutic_ratio {t}" for t in (">2", ">99", "<99", "<2"))
    )
    assert [verdict.outcome for verdict in bounded] == ["passed", "inconclusive", "inconclusive", "failed"]


def test_the_curve_of_steering_needs_no_behaviour():
    claim = two_name_claim(WHO, TO_ANN)
    details = claim.measure("strength_response", edit="add", off_target=PET_TASK).details
    assert details["strengths"] == [0, 0.25, 0.5, 1, 2, 4, 8]
    full, pushed = claim.scores().mean(), claim.scores(add=WHO, strength=2).mean()
    assert details["effect"][4] == pytest.approx(abs(pushed - full) / abs(full))


@pytest.mark.parametrize(
    "options",
    [{"strengths": [1, 0.5]}, {"strengths": [0]}, {"strengths": 1}, {"off_target": []}, {"edit": "only"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ClaimError, match=next(iter(options))):
        two_name_claim(WHO).measure("strength_response", **{"off_target": PET_TASK} | options)


@pytest.mark.real_model
def test_plain_text_is_scored_by_the_models_own_top_token():
    from transformers import AutoModelForCausalLM

    name = "EleutherAI/pythia-70m"
    claim, model = (
        Claim(name, tasks.plain_text(), "3.1", controls=0),
        AutoModelForCausalLM.from_pretrained(name).float(),
    )
    assert len(claim.prompts) >= 40
    assert all(len(p.clean_ids) == len(p.corrupt_ids) and p.clean != p.corrupt for p in claim.prompts)
    expected = [float(own_logits(model, prompt.clean_ids).softmax(0).max()) for prompt in claim.prompts[:6]]
    assert claim.scores()[:6] == pytest.approx(expected, abs=2e-3)
    # The same task is the default off target, so there the two curves are one.
    details = claim.measure("strength_response", strengths=[1]).details
    assert details["off_target_effect"] == pytest.approx(np.abs(details["effect"]))
