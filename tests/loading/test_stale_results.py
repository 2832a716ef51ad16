"""No kept result outlives what it was computed from."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from pytest_circuitlens import Claim, ClaimError, Task, load_model, metrics
from pytest_circuitlens._claim.measurement import measured_of
from pytest_circuitlens._models.sources import ModelSource
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._runs.store import code_version
from tests.models import planted_model, planted_tokenizer, random_rows, tiny_model
from tests.oracle import own_scores, own_scores_without, with_lora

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
    copy, load = shutil.copytree(first, tmp_path / "copy"), ModelSource.load

    def save_first(*arguments, **keywords):
        shutil.copy(second / "model.safetensors", first)
        return load(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(ModelSource, "load", save_first)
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
    assert measured_of(measured).claim.dtype == "float64"


@pytest.mark.usefixtures("own_metrics")
@pytest.mark.parametrize("change", ["adapter", "hook"])
def test_a_metric_that_changes_the_model_for_a_while_gets_that_models_scores(workspace, change):
    model = with_lora(tiny_model("llama"), "v_proj")

    def changed():
        mlp = model.get_base_model().model.layers[1].mlp
        return (
            model.disable_adapter() if change == "adapter" else mlp.register_forward_hook(lambda *a: 0 * a[2])
        )

    @metrics.metric(needs_behaviour=False)
    def shift(claim):
        before = claim.scores()
        with changed():
            during = claim.scores()
            claim.scores(without="2.1")
        return before - during + claim.scores() - before

    with changed():
        during = own_scores(model, ROWS)
    measured = Claim(model, Task(ROWS), ["0.0"], controls=1, ablation="zero").measure("shift")
    assert measured["shift"].value == pytest.approx((own_scores(model, ROWS) - during).mean(), abs=1e-4)
    assert abs(measured["shift"].value) > 0.01
    with Workspace(cache=workspace.cache).active():
        later = Claim(model, Task(ROWS), ["0.0"], ablation="zero").scores(without="2.1")
    np.testing.assert_allclose(later, own_scores_without(model, ROWS, 2, 1, "zero"), atol=1e-4)


@pytest.mark.usefixtures("own_metrics")
def test_a_metric_that_leaves_the_model_changed_is_refused():
    model = tiny_model("gpt2")

    @metrics.metric(needs_behaviour=False)
    def careless(claim):
        model.transformer.ln_f.weight.data *= 2
        return claim.scores()

    with pytest.raises(ClaimError, match="careless left the model changed"):
        Claim(model, Task(ROWS), ["0.0"]).measure("careless")


def matrix(model, part):
    return next(p for name, p in model.named_parameters() if part in name and p.dim() == 2)


def swap(one, other):
    one.data, other.data = other.data, one.data


CHANGES = {
    "hook": lambda model: model.get_input_embeddings().register_forward_hook(lambda *given: 2 * given[2]),
    "assigned": lambda model: model.load_state_dict(
        tiny_model(model.config.model_type, 1).state_dict(), assign=True
    ),
    "copied": lambda model: model.load_state_dict(tiny_model(model.config.model_type, 1).state_dict()),
    "data": lambda model: setattr(matrix(model, "mlp"), "data", matrix(model, "mlp").data * 3),
    "swapped": lambda model: swap(
        *[
            p
            for name, p in model.named_parameters()
            if "mlp" in name and p.shape == matrix(model, "mlp").shape
        ][:2]
    ),
    "attention, in place": lambda model: matrix(model, "att").data.mul_(3),
    "MLP, in place": lambda model: matrix(model, "mlp").data.mul_(3),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama", "phi3"])
def test_a_change_to_the_model_after_load_model_is_followed_or_refused(architecture, change):
    claim = Claim(load_model(model := tiny_model(architecture)), Task(ROWS), [])
    before = claim.scores()
    CHANGES[change](model)
    assert np.abs(own_scores(model, ROWS) - before).max() > 0.01
    try:
        assert_scores(claim, model)
    except ClaimError as error:
        assert "Call load_model on it again" in str(error)  # noqa: PT017
        assert_scores(load_model(model), model)


def test_bookkeeping_after_load_model_is_no_change(tmp_path):
    model, tokenizer = planted_model(), planted_tokenizer()
    claim = Claim(load_model(model, tokenizer=tokenizer), Task(ROWS[:1]), [])
    before = claim.scores()
    tokenizer.pad_token, model.config.pad_token_id, model.config.use_cache = tokenizer.eos_token, 0, False
    model.save_pretrained(tmp_path)
    assert claim.scores() == before


def test_a_changed_chat_template_gives_new_tokens():
    tokenizer = planted_tokenizer()
    tokenizer.chat_template = "ask {{ messages[0].content }} thank"
    bridge = load_model(planted_model(), tokenizer=tokenizer)
    task = Task([{"clean": "Ann", "answer": " Ann"}], chat=True, bos=False)
    for word in ("ask", "tell"):
        bridge.tokenizer.chat_template = tokenizer.chat_template.replace("ask", word)
        assert list(Claim(bridge, task, []).prompts[0].clean_ids) == tokenizer.encode(f"{word} Ann thank")
    gc.collect()  # the model itself may be gone
    tokenizer.chat_template = "{{ messages[0].content }}"
    with pytest.raises(ClaimError, match="model or tokenizer that this bridge was made from"):
        Claim(bridge, task, []).scores()


def test_claims_in_several_threads_take_turns():
    adapted = with_lora(tiny_model("llama"), "v_proj")
    models = [adapted, adapted.get_base_model(), tiny_model("gpt2")] * 6
    expected = [own_scores_without(model, ROWS, n % 3, n % 4, "zero") for n, model in enumerate(models)]

    def scores(n):
        return Claim(models[n], Task(ROWS), [], ablation="zero").scores(without=(n % 3, n % 4))

    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_allclose(list(pool.map(scores, range(len(models)))), expected, atol=1e-4)
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert graphs
