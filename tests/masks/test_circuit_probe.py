"""The metrics and the search, on a model in which the right answers are planted."""

import copy
import json
import random
import subprocess
import sys

import pytest
import torch

from pytest_circuitlens import (
    Claim,
    ClaimError,
    ClaimFailed,
    Inconclusive,
    Task,
    assert_computes,
    load_model,
    probing,
    q,
)
from pytest_circuitlens._masks import fitting
from pytest_circuitlens._masks.stream import Streams
from pytest_circuitlens._models.workspace import Workspace
from tests.masks.toys import labelled_rows, labelled_task, pet_task
from tests.models import ARCHITECTURES, tiny_model

QUICK = {"circuit_probe": {"epochs": 2}}


@pytest.fixture(scope="module")
def pets(planted_folder):
    return Claim(
        planted_folder, pet_task(), ["attn1"], options={"circuit_probe": {"epochs": 30, "penalty": 1e-6}}
    )


@pytest.fixture(scope="module")
def tiny():
    return Claim(load_model(tiny_model("gpt2")), labelled_task(), ["attn1"], options=QUICK)


def test_the_block_with_the_planted_head_computes_its_variable(pets):
    found = assert_computes("pet", claim=pets)
    drop, details = found["ablation_drop"], found.details
    assert found["knn_accuracy"].value == 1
    assert details["chance"] == 0.25
    assert drop.low < drop.value < drop.high
    assert drop.value == pytest.approx(details["model_accuracy"] - details["ablated_accuracy"])
    assert len(details["control_drops"]) == 5
    assert drop.control < drop.value
    assert list(details["accuracy_by_label"]) == ["cat", "dog", "fox", "hen"]
    assert found["circuit_neurons"].value == sum(details["neurons_by_matrix"].values())
    json.dumps(details, allow_nan=False)


def test_the_masks_of_two_variables_lie_in_their_own_heads(pets):
    for_pet, for_name = (probing.find_mask(pets, variable=variable) for variable in ("pet", "name"))
    assert {unit // 8 for unit in for_pet.neurons["v"]} == {5}
    assert {unit // 8 for unit in for_name.neurons["v"]} == {2}
    assert for_pet.overlap(for_name) == 0
    on_names = pets.replace(task=pet_task("name"))
    assert on_names.scores(without=for_pet).mean() == pytest.approx(on_names.scores().mean(), rel=0.05)
    assert on_names.scores(without=for_name).mean() < 0.8 * on_names.scores().mean()


@pytest.mark.parametrize("block", ["attn1", "m1"])
@pytest.mark.parametrize("metric", ["circuit_probe", "residual_probe"])
def test_a_fit_past_the_memory_budget_is_refused_before_any_work(block, metric, monkeypatch):
    monkeypatch.delattr(Streams, "into")
    with Workspace(memory=20_000, cache=None).active():
        claim = Claim(load_model(tiny_model("gpt2")), labelled_task(), [block])
    with pytest.raises(ClaimError, match=f"Probing {block} holds .* --circuit-memory=1GB"):
        claim.measure(metric)


def test_a_perfect_accuracy_has_wilsons_interval(pets):
    assert pets.measure("circuit_probe", variable="pet")["knn_accuracy"].low == pytest.approx(0.912, abs=1e-3)


@pytest.mark.parametrize("metric", ["circuit_probe", "residual_probe"])
def test_it_is_the_held_out_prompts_that_must_be_enough(tiny, metric):
    def holding_out(count):
        rows = [
            row | {"label": n % 2, "split": "test" if n < count else "train"}
            for n, row in enumerate(labelled_rows())
        ]
        return tiny.replace(task=Task(rows))

    with pytest.raises(Inconclusive, match="too few distinct prompts: 4 among the held-out"):
        holding_out(4).measure(metric)
    assert any(note.startswith("Only 6 of the held-out") for note in holding_out(6).measure(metric).notes)


def test_an_idle_block_has_no_neurons_and_the_negative_claim_passes(pets):
    idle = pets.replace(circuit=["m1"])
    found = assert_computes("pet", q.knn_accuracy < 0.3, q.circuit_neurons <= 0, claim=idle)
    assert (found["knn_accuracy"].value, found["ablation_drop"].value, found["block_drop"].value) == (
        0.25,
        0,
        0,
    )
    with pytest.raises(ClaimFailed, match="No neuron was worth the penalty"):
        assert_computes("pet", claim=idle)


def test_shuffled_labels_do_not_pass(pets):
    labels = [prompt.pet for prompt in pets.prompts]
    random.Random(0).shuffle(labels)
    rows = [{**prompt.fields, "pet": label} for prompt, label in zip(pets.prompts, labels, strict=True)]
    with pytest.raises(ClaimFailed) as failure:
        assert_computes("pet", claim=pets.replace(task=type(pets.task)(rows)))
    assert failure.value.measurement["knn_accuracy"].value < 0.4


@pytest.mark.parametrize("hidden", [0, 16])
def test_a_probe_reads_the_pet_only_once_its_head_has_written(pets, hidden):
    before, after = (
        pets.replace(circuit=[block]).measure("residual_probe", variable="pet", hidden=hidden)[
            "probe_accuracy"
        ]
        for block in ("m0", "attn1")
    )
    assert before.value < 0.5
    assert after.low < after.value == 1


def test_the_search_singles_out_the_planted_block(pets):
    search = probing.search_blocks(pets, variable="pet")
    assert list(search) == ["attn0", "m0", "attn1", "m1", "attn2", "m2"]
    assert search.strongest == "attn1"
    assert search["attn1"]["knn_accuracy"] == pets.measure("circuit_probe", variable="pet")["knn_accuracy"]
    assert repr(search).splitlines()[3].split()[:2] == ["attn1", "1.000"]
    assert [axes.get_ylabel() for axes in search.plot().axes] == [
        "knn_accuracy",
        "ablation_drop",
        "block_drop",
    ]
    assert list(probing.search_blocks(pets, blocks=["m1", "attn1"], variable="pet")) == ["attn1", "m1"]
    with pytest.raises(KeyError, match="no block 'attn9'"):
        search["attn9"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("block", ["attn1", "m1"])
def test_both_engines_find_the_same_and_the_model_is_left_alone(architecture, block):
    model = tiny_model(architecture)
    bridge = load_model(model)
    before = copy.deepcopy(model.state_dict())
    claim = Claim(bridge, labelled_task(), [block], options=QUICK)
    with torch.no_grad():  # as in many a notebook
        found = claim.measure("circuit_probe")
    by_hooks = claim.replace(engine="hooks").measure("circuit_probe")
    for name in ("knn_accuracy", "ablation_drop", "block_drop", "circuit_neurons"):
        assert found[name].value == pytest.approx(by_hooks[name].value)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_model_in_half_precision_is_fitted_in_full():
    claim = Claim(tiny_model("llama").bfloat16(), labelled_task(), ["attn1"], options=QUICK)
    full = claim.replace(model=tiny_model("llama"))
    assert probing.find_mask(claim).overlap(probing.find_mask(full)) > 0.8


def test_an_interrupted_fit_leaves_nothing_behind(tiny, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    claim, scores = tiny.replace(seed=7), tiny.scores()
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "soft_neighbour_loss", interrupt)
        with pytest.raises(KeyboardInterrupt):
            probing.find_mask(claim)
    assert (claim.scores() == scores).all()
    assert len(claim.measure("circuit_probe").details["loss_by_epoch"]) == 2


def test_changed_weights_give_a_new_mask():
    bridge = load_model(tiny_model("gpt2"))
    claim = Claim(bridge, labelled_task(), ["attn1"], options=QUICK)
    before = probing.find_mask(claim)
    with torch.no_grad():
        bridge.embed.original_component.weight.neg_()
    assert probing.find_mask(claim) != before


def test_there_are_no_controls_where_the_circuit_holds_over_half_a_matrix(tiny, monkeypatch):
    assert len(tiny.replace(controls=2).measure("circuit_probe", penalty=1.0).details["control_drops"]) == 2
    monkeypatch.setattr(
        "pytest_circuitlens._masks.fitting.soft_neighbour_loss", lambda u, _: -u.square().mean()
    )
    found = tiny.measure("circuit_probe", penalty=0, epochs=1)
    assert (found["ablation_drop"].control, found.details["control_drops"]) == (None, [])
    assert any("There are no controls" in note for note in found.notes)


def test_with_no_wrong_answer_accuracy_is_top_1(tiny):
    stock, rows = tiny_model("gpt2"), labelled_rows()
    for number, row in enumerate(rows):
        top = int(stock(torch.tensor([row["clean"]])).logits[0, -1].argmax())
        row.update(answer=(top + (number % 4 == 0)) % 48, wrong=None, split="test" if number < 12 else None)
    assert tiny.replace(task=labelled_task(rows)).measure("circuit_probe").details["model_accuracy"] == 0.75


def test_no_held_out_prompt_is_trained_on(tiny):
    rows = labelled_rows()
    third = tiny.replace(task=labelled_task(rows * 3)).measure("circuit_probe")
    assert "a seeded third (12)" in third.notes[0]
    repeated = labelled_task(rows + [row | {"split": "test"} for row in rows[:6]])
    assert "leaves out 6 prompts" in tiny.replace(task=repeated).measure("circuit_probe").notes[0]


def relabelled(label):
    return labelled_task([row | label(number) for number, row in enumerate(labelled_rows())])


REFUSALS = {
    "unknown block": ({"circuit": ["attn7"]}, {}, "there is no attn7"),
    "one head": ({"circuit": ["1.0"]}, {}, "one whole block, and the circuit is 1.0"),
    "two blocks": ({"circuit": ["attn1", "m1"]}, {}, "one whole block"),
    "a position": ({"circuit": ["m1@end"]}, {}, "with no position"),
    "no circuit": ({"circuit": []}, {}, "the circuit is empty"),
    "edges": ({"circuit": ["m0->m1"]}, {}, "one whole block"),
    "unknown field": ({}, {"variable": "lable"}, "no field 'lable'.*Did you mean 'label'"),
    "one label": ({"task": relabelled(lambda n: {"label": "x"})}, {}, "the same 'label', 'x'"),
    "rare label": ({"task": relabelled(lambda n: {"label": min(n, 1)})}, {}, "too few prompts.*'0' has 1"),
    "blank label": (
        {"task": relabelled(lambda n: {} if n else {"label": None})},
        {},
        "1 prompt with no 'label'",
    ),
    "one label held out": (
        {"task": relabelled(lambda n: {"split": "test"} if n in (0, 2) else {})},
        {},
        "do not have two values",
    ),
}
BAD_OPTIONS = [
    ("circuit_probe", "epochs", 0),
    ("circuit_probe", "epochs", 1.5),
    ("circuit_probe", "penalty", -1),
    ("circuit_probe", "penalty", float("nan")),
    ("circuit_probe", "penalty", "1e-7"),
    ("residual_probe", "hidden", -1),
]


@pytest.mark.parametrize("metric", ["circuit_probe", "residual_probe"])
@pytest.mark.parametrize(("changes", "options", "message"), REFUSALS.values(), ids=REFUSALS)
def test_bad_input_is_refused(tiny, metric, changes, options, message):
    with pytest.raises(ClaimError, match=message):
        tiny.replace(**changes).measure(metric, **options)


@pytest.mark.parametrize(("metric", "option", "value"), BAD_OPTIONS)
def test_a_bad_option_is_refused(tiny, metric, option, value):
    with pytest.raises(ClaimError, match=f"The option {option} is"):
        tiny.measure(metric, **{option: value})


@pytest.mark.parametrize("blocks", [[], ["1.0"], ["m9"], 6])
def test_the_search_refuses_what_is_no_block(tiny, blocks):
    with pytest.raises(ClaimError, match=r"no blocks|one whole block|there is no m9|is a number"):
        probing.search_blocks(tiny, blocks=blocks)


def test_find_mask_refuses_what_is_no_claim():
    with pytest.raises(ClaimError, match="find_mask takes a Claim"):
        probing.find_mask("gpt2")


def test_a_hook_that_the_fit_could_not_honour_is_refused():
    bridge = load_model(tiny_model("gpt2"))
    bridge.add_hook("blocks.0.hook_resid_post", lambda value, hook: 2 * value)
    with pytest.raises(ClaimError, match="hooks of your own"):
        Claim(bridge, labelled_task(), ["attn1"]).measure("circuit_probe")


def test_importing_probing_imports_no_torch():
    code = "import sys; from pytest_circuitlens import probing; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
