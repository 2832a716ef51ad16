"""Published dictionaries, as small files in their layouts on a mock hub. SAELens's own object is the oracle."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

from pytest_circuitlens import Circuit, Claim, ClaimError, Dictionary, Task
from pytest_circuitlens._claim_file import read_claim_file
from pytest_circuitlens._engines.coder import Coder
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._spec.circuit import part_set
from tests.loading.hub import Hub, serving
from tests.models import random_rows, tiny_model
from tests.oracle import own_scores

sae_lens = pytest.importorskip("sae_lens")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

SAMPLES = Path(__file__).parents[1] / "samples/dictionaries"
X = safetensors.torch.load_file(SAMPLES / "expected.safetensors")["x"]
JUMP = safetensors.torch.load_file(SAMPLES / "jumprelu/sae_weights.safetensors")
GEMMA_SCOPE = "gemma-scope-2b-pt-res-canonical", "layer_1/width_16k/canonical"
RES_JB = "gpt2-small-res-jb", "blocks.1.hook_resid_pre"
SCALED = "gpt2-small-mlp-tm", "blocks.1.hook_mlp_out"
BENCH = "sae_bench_gemma-2-2b_topk_width-2pow12_date-1109", "blocks.12.hook_resid_post__trainer_0_step_0"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts files where SAELens's list says that a release has them."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))

    def publish(name, write, **overrides):
        listed = sae_lens.loading.pretrained_saes_directory.get_pretrained_saes_directory()[name[0]]
        monkeypatch.setattr(listed, "config_overrides", (listed.config_overrides or {}) | overrides)
        (folder := tmp_path / name[0] / listed.saes_map[name[1]]).mkdir(parents=True, exist_ok=True)
        write(folder)
        hub.push(listed.repo_id, tmp_path / name[0])
        return name

    with serving(hub := Hub()), Workspace(cache=tmp_path / "runs").active():
        yield publish


def gemma_scope(publish, weights=JUMP):
    """Its loader takes the sizes from the name, so the list is told of ours."""
    arrays = {name: tensor.numpy() for name, tensor in weights.items()}
    return publish(GEMMA_SCOPE, lambda folder: np.savez(folder / "params.npz", **arrays), d_in=32, d_sae=64)


def early_sae_lens(publish, name=RES_JB, **settings):
    def write(folder):
        shutil.copytree(SAMPLES / "old_standard", folder, dirs_exist_ok=True)
        config = json.loads((folder / "cfg.json").read_text()) | {"hook_point": name[1]} | settings
        (folder / "cfg.json").write_text(json.dumps(config))

    return publish(name, write)


def dictionary_learning(publish, content=None):
    def write(folder):
        trainer = {"layer": 1, "dict_class": "AutoEncoderTopK", "k": 8, "lm_name": "tiny"}
        config = {"trainer": trainer | {"activation_dim": 32, "dict_size": 64}, "buffer": {"ctx_len": 8}}
        (folder / "config.json").write_text(json.dumps(config))
        torch.save(content or {name: JUMP[name] for name in JUMP.keys() - {"threshold"}}, folder / "ae.pt")

    return publish(BENCH, write)


@pytest.mark.parametrize(
    ("layout", "site", "centred"),
    [
        (gemma_scope, "resid2", False),
        (early_sae_lens, "resid1", True),
        (lambda p: early_sae_lens(p, SCALED, normalize_activations="expected_average_only_in"), "mlp1", True),
        (dictionary_learning, "resid2", False),
    ],
    ids=["Gemma Scope", "centred", "scaled", "dictionary_learning"],
)
def test_a_release_has_sae_lens_own_features(publish, layout, site, centred):
    name = layout(publish)
    sae, own = Dictionary.from_pretrained(*name), sae_lens.SAE.from_pretrained(*name).requires_grad_(False)
    assert (str(sae.site), sae.centred, sae.release, sae.size) == (site, centred, name, 64)
    mean = X.mean(1, keepdim=True) * centred
    torch.testing.assert_close(Coder(sae).features(X, range(64)), own.encode(X - mean), atol=2e-5, rtol=1e-5)
    torch.testing.assert_close(Coder(sae).reconstruct(X), own(X - mean) + mean, atol=2e-5, rtol=1e-5)


@pytest.mark.usefixtures("any_dictionary_fits")
def test_its_features_are_ablated_as_by_a_plain_hook_and_kept_by_its_numbers(publish):
    model, rows, hashes = tiny_model("llama"), random_rows(4), set()
    for weights in (JUMP, JUMP | {"W_dec": -JUMP["W_dec"]}):
        name = gemma_scope(publish, weights)
        sae, own = Dictionary.from_pretrained(*name), sae_lens.SAE.from_pretrained(*name)
        found = Claim(model, Task(rows), sae[:20], ablation="zero").scores(without=sae[:20])

        def ablate(_, inputs, own=own):
            return (inputs[0] - own.encode(inputs[0])[..., :20] @ own.W_dec[:20], *inputs[1:])

        with model.model.layers[2].register_forward_pre_hook(ablate):
            np.testing.assert_allclose(found, own_scores(model, rows), atol=3e-4)
        hashes.add(sae.digest)
    assert len(hashes - {None}) == 2


def test_a_claim_file_names_a_release_and_a_row(publish, tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "model")
    sae = Dictionary.from_pretrained(*early_sae_lens(publish), site="resid2", centred=False, name="sae")
    Claim(tmp_path / "model", Task(random_rows(8)), [sae[3]]).save(path := tmp_path / "a.claim.toml")
    assert f'release = "{RES_JB[0]}"' in path.read_text()
    assert read_claim_file(path).arguments["circuit"] == Circuit([sae[3]])

    np.save(tmp_path / "layers.npy", X.reshape(3, 4, 32))
    row = '[directions.v]\nfile = "layers.npy"\nsite = "resid1"\nrow = [2, 1]'
    path.write_text(f'format = 3\nprotocols = ["D01"]\ncircuit = ["v"]\ntask.builtin = "ioi"\n{row}')
    np.testing.assert_array_equal(
        part_set(read_claim_file(path).arguments["circuit"]).holders["v"].vector, X[9]
    )


def test_a_pickle_in_a_release_runs_no_code(publish, tmp_path, monkeypatch):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(ClaimError, match="never opened"):
        Dictionary.from_pretrained(*dictionary_learning(publish, {"W_enc": Code()}))
    name = publish(GEMMA_SCOPE, lambda folder: np.savez(folder / "params.npz", W_enc=np.array([Code()])))
    with pytest.raises(ClaimError, match="never opened"):
        Dictionary.from_pretrained(*name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [(("gemma-scope", "layer_1"), "Check the release and the id"), ((RES_JB[0], 1), "are text")],
)
def test_a_release_that_is_not_listed_is_refused(publish, name, message):
    with pytest.raises(ClaimError, match=message):
        Dictionary.from_pretrained(*name)


def test_one_too_large_is_refused_before_its_weights_are_fetched(publish):
    with pytest.raises(ClaimError, match="half of this machine's memory"):
        Dictionary.from_pretrained(*publish(GEMMA_SCOPE, lambda _: None, d_sae=2**30))


@pytest.mark.parametrize(
    "sample", ["standard", "standard_no_shift", "jumprelu", "gated", "topk", "topk_rescaled"]
)
def test_a_checkpoints_scale_is_folded_in(sample, tmp_path):
    own = sae_lens.SAE.load_from_disk(SAMPLES / sample).requires_grad_(False)
    folder = shutil.copytree(SAMPLES / sample, tmp_path / sample)
    config = json.loads((folder / "cfg.json").read_text()) | {
        "normalize_activations": "expected_average_only_in"
    }
    (folder / "cfg.json").write_text(json.dumps(config))
    with pytest.raises(ClaimError, match=r"activation_scaler\.json.*from_pretrained"):
        Dictionary.load(folder)
    scaler = sae_lens.training.activation_scaler.ActivationScaler(2.5)
    scaler.save(str(folder / "activation_scaler.json"))
    coder = Coder(Dictionary.load(folder))
    torch.testing.assert_close(
        coder.reconstruct(X), scaler.unscale(own(scaler.scale(X))), atol=5e-5, rtol=1e-5
    )
    own.fold_activation_norm_scaling_factor(2.5)
    torch.testing.assert_close(coder.features(X, range(64)), own.encode(X), atol=5e-5, rtol=1e-5)
