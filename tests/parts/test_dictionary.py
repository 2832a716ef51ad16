import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch

from pytest_circuitlens import ClaimError
from pytest_circuitlens._parts.dictionary import Dictionary, Feature, weights_file
from pytest_circuitlens._parts.position import Position
from tests.loading.hub import Hub, serving

SAMPLES = Path(__file__).parents[1] / "samples/dictionaries"
SPARSIFY = "sparsify_topk/layers.1"


def altered(tmp_path, sample="standard", **settings):
    folder = Path(shutil.copytree(SAMPLES / sample, tmp_path / sample))
    config = folder / "cfg.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


@pytest.mark.parametrize(
    ("sample", "site", "model"),
    [
        ("standard", "resid1", "tiny"),
        ("standard_z", "z1", "tiny"),
        ("jumprelu", "mlp1", "tiny"),
        ("gated", "attn1", "tiny"),
        ("old_standard", "resid1", "tiny"),
        ("old_topk", "resid2", "tiny"),
        (SPARSIFY, "resid2", None),
        ("sparsify_groupmax/h.1.mlp", "mlp1", None),
    ],
)
def test_what_a_saved_dictionary_says_of_itself(sample, site, model):
    sae = Dictionary.load(SAMPLES / sample)
    assert (str(sae.site), sae.width, sae.size, sae.model_name, sae.centred) == (site, 32, 64, model, False)
    assert (sae.source, sae.name) == (SAMPLES / sample, Path(sample).name)


def test_sparsify_names_the_model_in_its_runs_configuration(tmp_path):
    folder = altered(tmp_path, SPARSIFY, num_latents=0, expansion_factor=2)
    (folder.parent / "config.json").write_text('{"sae": {}, "model": "gpt2"}')
    assert (Dictionary.load(folder).model_name, Dictionary.load(folder).size) == ("gpt2", 64)


def test_site_is_given_where_the_files_name_none(tmp_path):
    folder = altered(tmp_path, SPARSIFY).rename(tmp_path / "mine")
    with pytest.raises(ClaimError, match="site="):
        Dictionary.load(folder)
    assert str(Dictionary.load(folder, site="mlp0").site) == "mlp0"


@pytest.mark.parametrize("centred", [True, False])
def test_centring_is_read_from_old_and_new_configurations(centred, tmp_path):
    options = {"model_from_pretrained_kwargs": {"center_writing_weights": centred}}
    for folder in (altered(tmp_path, metadata=options), altered(tmp_path, "old_standard", **options)):
        assert Dictionary.load(folder, site="resid1").centred is centred
        assert Dictionary.load(folder, site="resid1", centred=not centred).centred is not centred


def test_a_configuration_too_old_to_state_its_centring_is_refused(tmp_path):
    config = altered(tmp_path, "old_standard") / "cfg.json"
    config.write_text(config.read_text().replace("model_from_pretrained_kwargs", "run_name"))
    with pytest.raises(ClaimError, match=r"from_pretrained.*centred=True"):
        Dictionary.load(config.parent)
    assert Dictionary.load(config.parent, centred=True).centred


@pytest.mark.parametrize("run", [{"sae": {"transcode": True}}, {"sae": {}, "transcode": True}])
def test_a_transcoder_that_only_its_runs_configuration_names_is_refused(run, tmp_path):
    (altered(tmp_path, SPARSIFY).parent / "config.json").write_text(json.dumps(run))
    with pytest.raises(ClaimError, match="transcoder"):
        Dictionary.load(tmp_path / SPARSIFY)


def test_features():
    sae = Dictionary.load(SAMPLES / "standard", name="sae")
    assert sae[21].at("word") == Feature(sae, 21, Position("word"))
    assert [str(part) for part in (sae[np.int64(21)], sae.error.at(0))] == ["sae.21", "sae.error@0"]
    assert sae[[1, 2]] == sae[1:3] == sae[torch.tensor([1, 2])] == [sae[1], sae[2]]
    assert [feature.index for feature in sae] == list(range(64))


@pytest.mark.parametrize(
    "index", [64, -1, 1.0, True, "1", None, [1, 64], slice(65), slice(-2, None), slice(2, 2)]
)
def test_feature_that_is_not_there_is_refused(index):
    with pytest.raises(ClaimError, match="standard"):
        Dictionary.load(SAMPLES / "standard")[index]


def test_identity_follows_content(tmp_path):
    sae, folder = Dictionary.load(SAMPLES / "standard"), altered(tmp_path)
    same, unread = Dictionary.load(folder), Dictionary.load(folder)
    assert (same.digest, len({same[1], sae[1]})) == (sae.digest, 1)
    others = [Dictionary.load(folder, site="resid2"), Dictionary.load(folder, centred=True)]
    digests = {other.digest for other in (sae, *others)}
    shutil.copy(SAMPLES / "old_standard/sae_weights.safetensors", folder)
    assert len(digests | {Dictionary.load(folder).digest}) == 4
    assert Dictionary.load(folder)[1] != sae[1]
    with pytest.raises(ClaimError, match="has changed"):
        weights_file(unread)


@pytest.mark.parametrize(
    ("sample", "settings", "message"),
    [
        ("standard", {"architecture": "temporal"}, "architecture is not supported .'temporal'"),
        ("standard", {"architecture": ["standard"]}, "architecture is not supported"),
        ("standard", {"architecture": "skip_transcoder"}, "it is a transcoder"),
        ("standard", {"architecture": "jumprelu"}, "'threshold' is missing"),
        ("jumprelu", {"architecture": "standard"}, "no such tensor"),
        ("standard", {"normalize_activations": "layer_norm"}, "rescales its input"),
        ("standard", {"normalize_activations": "constant_norm_rescale"}, "rescales its input"),
        ("standard", {"apply_b_dec_to_input": "false"}, "true or false"),
        ("standard", {"d_sae": 65}, r"'W_dec' is \[64, 32\]"),
        ("standard", {"d_in": None}, "d_in = None"),
        ("standard", {"metadata": {"hook_name": "blocks.1.hook_resid_mid"}}, "between attention and the MLP"),
        ("old_standard", {"activation_fn_str": "tanh-relu"}, "tanh-relu"),
        ("old_standard", {"hook_point_head_index": 0}, "single head"),
        ("old_topk", {"activation_fn_kwargs": {"k": 8, "signed": True}}, "absolute size"),
        ("old_topk", {"activation_fn_kwargs": {"k": 8, "postact_fn": "tanh"}}, "'postact_fn'.*not known"),
        ("standard", {"input_whitening": True}, "'input_whitening'.*not known"),
        ("standard", {"d_sae": 2**33}, "half of this machine's memory"),
        ("topk", {"k": 65}, "k = 65"),
        (SPARSIFY, {"transcode": True}, "transcoder"),
        (SPARSIFY, {"skip_connection": True}, "skip connection"),
        (SPARSIFY, {"activation": "groupmax", "k": 7}, "7 groups"),
    ],
)
def test_what_cannot_be_honoured_is_refused(sample, settings, message, tmp_path):
    with pytest.raises(ClaimError, match=message):
        Dictionary.load(altered(tmp_path, sample, **settings))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("cfg.json", None, "has no cfg.json.*from_pretrained"),
        ("cfg.json", b"{", "not JSON"),
        ("cfg.json", b"[]", "not a table"),
        ("sae_weights.safetensors", None, "has no sae_weights.safetensors"),
        (
            "sae_weights.safetensors",
            (SAMPLES / "standard/sae_weights.safetensors").read_bytes()[:-4],
            "whole",
        ),
    ],
    ids=range(5),
)
def test_missing_and_broken_files_are_refused(file, content, message, tmp_path):
    path = altered(tmp_path) / file
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(ClaimError, match=message):
        Dictionary.load(path.parent)


def test_wrong_folder_is_refused():
    with pytest.raises(ClaimError, match=r"Name one of its folders: layers\.1"):
        Dictionary.load(SAMPLES / "sparsify_topk")
    with pytest.raises(ClaimError, match="no such folder"):
        Dictionary.load("nowhere")


def test_hub_weights_are_fetched_late_and_from_the_same_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    with serving(Hub()) as hub:
        commit = hub.push("owner/saes", SAMPLES, "v1")
        sae = Dictionary.load(f"owner/saes/{SPARSIFY}@v1")
        assert (str(sae.site), sae.source) == ("resid2", f"owner/saes/{SPARSIFY}@v1")
        assert sae.digest
        assert not [path for path in hub.requests if "safetensors" in path]
        hub.push("owner/saes", SAMPLES / "standard", "v1")
        assert weights_file(sae).is_file()
        assert hub.requests[-1] == f"/owner/saes/resolve/{commit}/{SPARSIFY}/sae.safetensors"
        with pytest.raises(ClaimError, match="cannot be fetched from the hub"):
            Dictionary.load("owner/saes/layers.9@v1")


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.floor = torch.nn.Linear(4, 8), torch.nn.Linear(8, 4), 0.0

    def encode(self, x):
        return self.up(x).clamp(min=self.floor)

    def decode(self, features):
        return self.down(features)


def test_wrapped_object_needs_its_methods_and_a_site():
    with pytest.raises(ClaimError, match="site="):
        Dictionary(Own())
    with pytest.raises(ClaimError, match=r"Dictionary\.load"):
        Dictionary("folder", site="resid1")
    own = Own()
    own.cfg = SimpleNamespace(d_in=4, d_sae=8, metadata=SimpleNamespace(hook_name="blocks.2.hook_mlp_out"))
    sae = Dictionary(own)
    assert (str(sae.site), sae.width, sae.size, sae.source) == ("mlp2", 4, 8, None)
    assert sae[1] == Dictionary(own)[1] != Dictionary(Own(), "mlp2")[1]


def test_a_wrapped_object_keeps_no_runs_and_a_baseline_has_its_tensors():
    own = Own().bfloat16()
    sae = Dictionary(own, "resid1")
    before = sae.content_hash
    assert (sae.digest, sae.content_hash) == (None, before)
    own.up.weight.data[0, 0] += 1
    assert sae.content_hash not in (None, before)
