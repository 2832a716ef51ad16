"""No kept result outlives what it was computed from."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pytest_circuitlens import Claim, ClaimError, Task, load_model
from pytest_circuitlens._models.sources import Source
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._runs.store import code_version
from tests.models import random_rows, tiny_model
from tests.oracle import own_scores, with_lora

ROWS = random_rows(6)


@pytest.fixture(autouse=True)
def workspace(tmp_path):
    with (own := Workspace(cache=tmp_path / "cache")).active():
        yield own


@pytest.fixture
def checkpoints(tmp_path):
    for seed in range(2):
        tiny_model("gpt2", seed).save_pretrained(tmp_path / str(seed))
    return tmp_path / "0", tmp_path / "1"


def assert_scores(given, model):
    claim = given if isinstance(given, Claim) else Claim(given, Task(ROWS), [])
    np.testing.assert_allclose(claim.scores(), own_scores(model, ROWS), atol=1e-4)


@pytest.mark.parametrize("lent", [False, True])
def test_switching_an_adapter_or_a_setting_is_seen_in_memory_and_on_disk(workspace, lent):
    model = with_lora(tiny_model("llama"), "v_proj")
    claim = Claim(model, Task(ROWS), [])
    assert not lent or claim.model

    def check():
        assert_scores(claim, model)
        with Workspace(cache=workspace.cache).active():
            assert_scores(model, model)

    check()
    with model.disable_adapter():
        check()
    model.get_base_model().model.layers[0].self_attn.v_proj.set_scale("default", 3)
    check()
    model.get_base_model().model.norm.variance_epsilon = 1.0
    check()


def test_a_change_to_a_token_that_no_probe_holds_is_seen():
    model = with_lora(tiny_model("llama"), "v_proj", trainable_token_indices=[ROWS[0]["clean"][-1]])
    tokens = model.get_base_model().model.embed_tokens
    tokens.token_adapter.trainable_tokens_delta["default"].data += 1
    assert_scores(model, model)
    tokens.enable_adapters(False)
    assert_scores(model, model)


def test_a_link_that_is_pointed_elsewhere_is_followed(checkpoints, tmp_path):
    link = tmp_path / "latest"
    claim = Claim(str(link), Task(ROWS), [])
    for seed, folder in enumerate(checkpoints):
        link.unlink(missing_ok=True)
        link.symlink_to(folder)
        assert_scores(claim, tiny_model("gpt2", seed))


def test_a_checkpoint_saved_between_hashing_and_loading_is_not_stored(
    checkpoints, workspace, monkeypatch, tmp_path
):
    first, second = checkpoints
    copy, load = shutil.copytree(first, tmp_path / "copy"), Source.load

    def save_first(*arguments, **keywords):
        shutil.copy(second / "model.safetensors", first)
        return load(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Source, "load", save_first)
        with pytest.raises(ClaimError, match="changed while they were being read"):
            assert_scores(first, tiny_model("gpt2", 0))
    assert_scores(first, tiny_model("gpt2", 1))
    with Workspace(cache=workspace.cache).active():
        assert_scores(copy, tiny_model("gpt2", 0))


def test_writing_over_the_file_leaves_a_loaded_model_alone(checkpoints):
    first, second = checkpoints
    bridge = load_model(first)
    with (first / "model.safetensors").open("r+b") as file:
        file.write((second / "model.safetensors").read_bytes())
    assert_scores(bridge, tiny_model("gpt2", 0))


def test_a_score_function_is_asked_again_at_each_call():
    model, gain = tiny_model("gpt2"), [1.0]
    claim = Claim(model, Task(ROWS, score=lambda logits, prompts: gain[0] * logits[:, 1].exp()), [])
    scores, mean = claim.scores(), claim.measure("full_score")["full_score"].value
    gain[0] = 2.0
    np.testing.assert_allclose(claim.scores(), 2 * scores)
    assert claim.measure("full_score")["full_score"].value == pytest.approx(2 * mean)


def test_the_code_version_follows_every_file_wherever_it_lies(tmp_path):
    file, version = tmp_path / "a" / "b" / "pass.py", code_version.__wrapped__
    file.parent.mkdir(parents=True)
    file.write_text("one")
    before = version(tmp_path)
    file.write_text("two")
    edited = version(tmp_path)
    file.rename(tmp_path / "pass.py")
    assert len({before, edited, version(tmp_path)}) == 3


def test_a_claim_built_in_a_thread_has_the_flags_of_the_run(checkpoints):
    with Workspace(cache=None, dtype="float64").active(), ThreadPoolExecutor(1) as pool:
        measured = pool.submit(lambda: Claim(checkpoints[0], Task(ROWS), []).measure("full_score")).result()
    assert measured._claim.dtype == "float64"
