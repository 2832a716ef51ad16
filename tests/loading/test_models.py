"""Loading models, and leaving the user's as it was while noticing every change that the user makes."""

import functools
import gc
import json
import shutil
import weakref

import numpy as np
import psutil
import pytest
import torch
from transformer_lens.model_bridge.sources import build_bridge_from_module

from pytest_circuitlens import Claim, ClaimError, Task, load_model
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._claim.measurement import measured_of
from pytest_circuitlens._claim.verdicts import ruling_of
from pytest_circuitlens._engines.incremental.engine import IncrementalEngine
from pytest_circuitlens._models.sources import ModelSource
from pytest_circuitlens._models.workspace import Workspace
from tests.claims import ENGINES, claim_on
from tests.models import (
    ARCHITECTURES,
    PLANTED,
    planted_model,
    planted_task,
    random_rows,
    save_planted,
    tiny_model,
)
from tests.oracle import own_scores

cached_claim = functools.partial(claim_on, rows=random_rows(), workspace="active")


@pytest.fixture(autouse=True)
def workspace(tmp_path):
    with (own := Workspace(cache=tmp_path / "cache")).active():
        yield own


def assert_differ(first, second):
    assert np.abs(first - second).max() > 1e-2


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_hugging_face_model_is_left_as_it_was(architecture):
    model, tokens = tiny_model(architecture), torch.tensor([[1, 2, 3]])
    before, structure, random_state = model(tokens).logits, repr(model), torch.get_rng_state()
    first, second = load_model(model), load_model(model, dtype="bfloat16")
    scores = cached_claim(first, engine="hooks").scores(without="0.0")
    assert (repr(model), model.dtype) == (structure, torch.float32)
    assert torch.equal(model(tokens).logits, before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert next(second.parameters()).dtype == torch.bfloat16
    np.testing.assert_allclose(cached_claim(model).scores(without="0.0"), scores, atol=1e-4)


@ENGINES
def test_a_model_in_training_mode_runs_without_dropout_and_stays_in_it(engine):
    expected, model = (
        cached_claim(tiny_model("gpt2"), engine="hooks").scores(without="1.1"),
        load_model(tiny_model("gpt2")).train(),
    )
    with Workspace(cache=None).active():
        claim = cached_claim(model, engine=engine)
    np.testing.assert_allclose(claim.scores(without="1.1"), expected, atol=1e-4)
    assert claim.engine_name == ("hooks" if engine == "hooks" else "incremental")
    assert all(module.training for module in model.modules())


def test_the_users_hook_is_honoured_and_stays():
    model, gain = load_model(tiny_model("gpt2")), [0.0]
    claim = cached_claim(model, ablation="zero")
    plain, zeroed = claim.scores(), claim.scores(without="m1")
    model.add_hook("blocks.1.hook_mlp_out", lambda output, hook: output * gain[0])
    assert claim.engine_name == "hooks"
    claim.scores(without="0.0")
    np.testing.assert_allclose(claim.scores(), zeroed, atol=1e-4)
    gain[0] = 1.0
    np.testing.assert_allclose(claim.scores(), plain, atol=1e-4)
    model.reset_hooks()
    assert claim.engine_name == "incremental"


def test_a_torch_hook_on_a_hugging_face_model_is_honoured():
    model = tiny_model("llama")
    claim = cached_claim(model, ablation="zero")
    zeroed = claim.scores(without="m1")
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output * 0)
    np.testing.assert_allclose(claim.scores(), zeroed, atol=1e-4)


@pytest.mark.parametrize("circuit", ["0.1", "0.1->2.2"])
def test_an_error_in_mid_ablation_leaves_no_hook_behind(circuit):
    model = load_model(tiny_model("gpt2"))
    expected, broken = cached_claim(model).scores(), True

    def fail_while_broken(stream, hook):
        if broken:
            raise KeyError("in mid-ablation")

    model.add_hook("blocks.2.hook_resid_pre", fail_while_broken)
    with pytest.raises(KeyError, match="mid-ablation"):
        cached_claim(model, ablation="zero").scores(without=circuit)
    broken = False
    np.testing.assert_allclose(cached_claim(model).scores(), expected, atol=1e-4)
    model.reset_hooks()
    assert cached_claim(model).engine_name == "incremental"


def test_a_bridge_whose_hooks_are_dead_is_refused():
    model = tiny_model("gpt2")
    first = build_bridge_from_module(model, "GPT2LMHeadModel", hf_config=model.config)
    with pytest.raises(ClaimError, match="already inside a TransformerBridge"):
        load_model(model)
    build_bridge_from_module(model, "GPT2LMHeadModel", hf_config=model.config)
    with pytest.raises(ClaimError, match="wrapped a second time"):
        cached_claim(first, engine="hooks").scores(without="0.0")


@ENGINES
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_weights_changed_in_memory_meet_no_stale_result(architecture, engine):
    model = tiny_model(architecture)
    bridge = load_model(tiny_model(architecture, seed=1))
    first_matrix = next(p for name, p in model.named_parameters() if "att" in name and p.dim() == 2)
    for given, weight in ((model, first_matrix), (bridge, bridge.blocks[1].attn.v.original_component.weight)):
        claim = cached_claim(given, engine=engine)
        before = claim.scores(without="0.0")
        weight.data.mul_(2)
        assert_differ(claim.scores(without="0.0"), before)
        weight.data.div_(2)
        np.testing.assert_array_equal(claim.scores(without="0.0"), before)


def test_one_changed_row_of_a_large_matrix_meets_no_stale_result():
    model, rows = tiny_model("gpt2", vocab_size=20_000), [{"clean": [3, 19_999], "answer": 1, "wrong": 2}]
    model.lm_head.weight = torch.nn.Parameter(
        model.lm_head.weight.clone()
    )  # so only this token reads the row
    claim = Claim(model, Task(rows), [])
    before = claim.scores()
    model.transformer.wte.weight.data[19_999].neg_()
    assert_differ(claim.scores(), before)
    np.testing.assert_allclose(claim.scores(), own_scores(model, rows), atol=1e-4)


def test_a_module_that_holds_two_models_is_refused():
    with pytest.raises(ClaimError, match="holds two models"):
        cached_claim(torch.nn.Sequential(tiny_model("gpt2"), tiny_model("gpt2"))).scores()


def test_weights_changed_through_the_claims_model_are_seen(planted_folder, tmp_path):
    claim = Claim(planted_folder, planted_task(), PLANTED)
    before = claim.measure("full_score")["full_score"].value
    claim.model.blocks[0].attn.o.original_component.weight.data.zero_()
    cached_claim(tiny_model("gpt2")).scores()  # another model comes in between
    assert claim.measure("full_score")["full_score"].value == pytest.approx(0.6 * before, rel=0.05)
    with pytest.raises(ClaimError, match="only in memory"):
        claim.save(tmp_path / "changed.claim.toml")


def test_weights_changed_in_the_folder_meet_no_stale_result(tmp_path):
    claim = Claim(save_planted(tmp_path / "model"), planted_task(), PLANTED)
    before = claim.scores()
    planted_model(strength=0).save_pretrained(tmp_path / "model")
    assert claim.scores().mean() == pytest.approx(0.6 * before.mean(), rel=0.05)


def test_finished_runs_need_no_model(planted_folder, workspace, monkeypatch):
    first = Claim(planted_folder, planted_task(), PLANTED).judge("D01", "D03")
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("the model was loaded"))
    with Workspace(cache=workspace.cache).active():
        again = Claim(planted_folder, planted_task(), PLANTED).judge("D01", "D03")
    assert [ruling_of(verdict).entry() for verdict in again] == [
        ruling_of(verdict).entry() for verdict in first
    ]


def test_a_model_that_is_no_longer_needed_is_released(planted_folder, tmp_path):
    claim = Claim(planted_folder, planted_task(), PLANTED)
    claim.scores()
    bridge = weakref.ref(binding_of(claim).model.subject())
    Claim(save_planted(tmp_path / "other", strength=2), planted_task(), PLANTED).scores()
    assert bridge() is None
    assert claim.scores(without=PLANTED).mean() < 1


@ENGINES
def test_half_precision_gives_float64_figures_and_is_on_record(planted_folder, engine):
    exact = Claim(planted_folder, planted_task(), PLANTED).scores()
    with Workspace(cache=None, dtype="bfloat16").active():
        claim = Claim(planted_folder, planted_task(), PLANTED, engine=engine)
    assert claim.scores().dtype == np.float64
    assert 0 < np.abs(claim.scores() - exact).max() < 0.3
    assert measured_of(claim.measure("output_variants")).claim.dtype == "bfloat16"


@ENGINES
def test_nan_in_the_logits_is_an_error(engine):
    model = tiny_model("llama")
    model.lm_head.weight.data[0, 0] = float("nan")  # a token that is no prompt's answer
    with pytest.raises(ClaimError, match="NaN"):
        cached_claim(model, engine=engine).measure("knockout")


def test_running_out_of_memory_halves_the_batch(monkeypatch):
    model, real, sizes = load_model(tiny_model("gpt2")), IncrementalEngine._record, []
    expected = cached_claim(model, engine="hooks").scores(without="0.1")

    def record_few(self, batch, *rest):
        sizes.append(len(batch))
        if len(batch) > 4:
            raise torch.OutOfMemoryError
        return real(self, batch, *rest)

    monkeypatch.setattr(IncrementalEngine, "_record", record_few)
    monkeypatch.setattr("pytest_circuitlens._runs.runner.SMALLEST_MEMORY", 1000)
    np.testing.assert_allclose(cached_claim(model).scores(without="0.1"), expected, atol=1e-4)
    assert max(sizes) == 12
    monkeypatch.setattr(IncrementalEngine, "_record", lambda *_: (_ for _ in ()).throw(MemoryError()))
    with pytest.raises(ClaimError, match="too little memory"):
        cached_claim(model).scores(without="0.2", prompts=random_rows()[:1])


def test_a_model_too_large_for_memory_is_refused_before_it_loads(planted_folder, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: type("Memory", (), {"available": 1000}))
    with pytest.raises(ClaimError, match=r"needs .* GB of memory"):
        Claim(planted_folder, planted_task(), PLANTED).scores()


def test_no_network_gives_one_message(monkeypatch):
    calls = []

    def unreachable(*arguments, **_):
        calls.append(arguments)
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    claim = cached_claim("some/model@v2")
    for _ in range(2):
        with pytest.raises(ClaimError, match=r"Cannot load the model 'some/model@v2'.*network"):
            claim.scores()
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "Cannot load the model"),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
            "no plain safetensors",
        ),
        (
            lambda folder: (folder / "model.safetensors.index.json").write_text(
                '{"weight_map": {"a": "../b.safetensors"}}'
            ),
            "no plain safetensors",
        ),
        (
            lambda folder: (folder / "config.json").write_text(
                json.dumps(json.loads((folder / "config.json").read_text()) | {"n_layer": 4})
            ),
            "lacks weights",
        ),
    ],
)
def test_a_broken_folder_is_refused(planted_folder, tmp_path, damage, message):
    damage(folder := shutil.copytree(planted_folder, tmp_path / "broken"))
    with pytest.raises(ClaimError, match=message):
        Claim(folder, planted_task(), PLANTED).scores()


def test_a_folders_own_code_is_never_run(planted_folder, tmp_path):
    folder = shutil.copytree(planted_folder, tmp_path / "custom")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ClaimError, match="Cannot load the model"):
        Claim(folder, planted_task(), PLANTED).scores()
    assert not (tmp_path / "ran").exists()


def test_loading_prints_nothing(planted_folder, capfd):
    capfd.readouterr()
    Claim(planted_folder, planted_task(), PLANTED).scores()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("option", "message"), [({"device": "abacus"}, "device 'abacus'"), ({"dtype": "float8"}, "no dtype")]
)
def test_a_bad_device_or_dtype_is_named(planted_folder, option, message):
    with pytest.raises(ClaimError, match=message):
        load_model(planted_folder, **option)


def test_an_engine_never_reads_weights_that_were_swapped_out():
    model = load_model(tiny_model("gpt2"))
    claim, weight = cached_claim(model), model.blocks[1].mlp.out.original_component.weight
    claim.scores()
    kept = weight.data.clone()
    weight.data.zero_()
    weight.data = kept
    expected = claim.replace(engine="hooks").scores(without="0.0")
    np.testing.assert_allclose(claim.scores(without="0.0"), expected, atol=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_bridge_of_a_hugging_face_model_keeps_what_the_user_does_to_it(architecture):
    model = tiny_model(architecture)
    claim, zeroed = (
        cached_claim(model),
        cached_claim(tiny_model(architecture), ablation="zero").scores(without="m1"),
    )
    claim.model.add_hook("blocks.1.hook_mlp_out", lambda output, hook: output * 0)
    gc.collect()
    claim.model.blocks[0].attn.o.original_component.weight.data.add_(1e-7)
    np.testing.assert_allclose(claim.scores(), zeroed, atol=1e-3)
    model.register_forward_hook(lambda *_: None)
    with pytest.raises(ClaimError, match="no longer agree"):
        claim.scores()


def test_a_replaced_forward_counts_as_a_hook():
    model = load_model(tiny_model("llama"))
    claim, mlp = cached_claim(model), model.blocks[1].mlp.original_component
    before, forward = claim.scores(), mlp.forward
    mlp.forward = functools.wraps(forward)(lambda x: 2 * forward(x))
    assert_differ(claim.scores(), before)


def test_the_precision_settings_of_the_process_do_not_reach_a_run():
    expected = cached_claim(tiny_model("gpt2"), engine="hooks").scores()
    torch.set_float32_matmul_precision("medium")
    try:
        with (
            torch.autocast("cpu", torch.bfloat16),
            binding_of(cached_claim(tiny_model("gpt2"))).opened() as study,
        ):
            assert torch.get_float32_matmul_precision() == "highest"
            np.testing.assert_allclose(study.sample.full, expected, atol=1e-4)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
