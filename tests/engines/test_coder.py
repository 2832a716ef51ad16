"""The expected values come from SAELens and sparsify themselves: see samples/dictionaries/make.py."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pytest_circuitlens import ClaimError
from pytest_circuitlens._engines.coder import Coder
from pytest_circuitlens._parts.dictionary import Dictionary

TESTS = Path(__file__).parents[1]
SAMPLES, REFERENCE = TESTS / "samples/dictionaries", TESTS / "reference"
EXPECTED = load_file(SAMPLES / "expected.safetensors")
X, NAMES = (
    EXPECTED["x"],
    sorted(key.removesuffix(":features") for key in EXPECTED if key.endswith(":features")),
)
WEIGHTS = load_file(SAMPLES / "standard/sae_weights.safetensors")


def assert_matches(coder, name):
    features, reconstruction = EXPECTED[f"{name}:features"], EXPECTED[f"{name}:reconstruction"]
    close = {"atol": 2e-5, "rtol": 1e-5}
    assert 0.05 < (features > 0).float().mean() < 0.7
    assert_close(coder.features(X, range(64)), features, **close)
    assert_close(coder.features(X.double(), [63, 2, 2]), features[:, [63, 2, 2]], **close)
    assert_close(coder.reconstruct(X), reconstruction, **close)
    assert_close(coder.bias + features @ coder.directions(range(64)), reconstruction, **close)
    assert_close(coder.activity(X), (features > 0).sum(0))
    assert (coder.features(X, []).shape, coder.reconstruct(X[:0]).shape) == ((12, 0), (0, 32))


@pytest.mark.parametrize("memory", [1, 12_000, 2**28])
@pytest.mark.parametrize("name", NAMES)
def test_libraries_own_features(name, memory):
    assert_matches(Coder(Dictionary.load(SAMPLES / name), "cpu", memory), name)


def with_weights(tmp_path, **weights):
    shutil.copy(SAMPLES / "standard/cfg.json", tmp_path)
    save_file(WEIGHTS | weights, tmp_path / "sae_weights.safetensors")
    return Dictionary.load(tmp_path)


def test_half_precision_and_early_scaling_factors(tmp_path):
    decoder, scale = WEIGHTS["W_dec"].bfloat16(), torch.arange(64.0)
    coder = Coder(with_weights(tmp_path, W_dec=decoder, scaling_factor=scale))
    assert_close(coder.directions([3]), decoder[3:4].float() * 3)


def test_centred_dictionary_ignores_and_keeps_the_mean_over_the_width():
    plain, centred = (Coder(Dictionary.load(SAMPLES / "standard", centred=c)) for c in (False, True))
    mean = X.mean(1, keepdim=True)
    assert_close(centred.features(X + 3, range(64)), plain.features(X - mean, range(64)))
    assert_close(centred.reconstruct(X), plain.reconstruct(X - mean) + mean)


def test_bad_input_is_refused(tmp_path):
    sae = Dictionary.load(SAMPLES / "standard")
    for call in (lambda: Coder(sae, width=16), lambda: Coder(sae).activity(X[:, :16])):
        with pytest.raises(ClaimError, match="has width 32, and resid1 has width 16"):
            call()
    with pytest.raises(ClaimError, match="no feature 64"):
        Coder(sae).features(X, [1, 64])
    with pytest.raises(ClaimError, match="NaN or an infinity in b_enc"):
        Coder(with_weights(tmp_path, b_enc=WEIGHTS["b_enc"].log()))


class Plain:
    def __init__(self, dtype=torch.float32):
        vars(self).update({name: tensor.to(dtype) for name, tensor in WEIGHTS.items()})

    def encode(self, x):
        return (x.sub_(self.b_dec) @ self.W_enc + self.b_enc).relu()

    def decode(self, features):
        return features @ self.W_dec + self.b_dec


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wrapped_object_is_tried_for_its_width_and_size(dtype):
    sae = Dictionary(Plain(dtype), "resid1")
    assert (sae.size, sae[64].index) == (None, 64)
    assert_matches(Coder(sae, memory=12_000), "standard")
    assert (sae.width, sae.size) == (32, 64)


def test_wrapped_object_that_gives_values_and_indices():
    w = load_file(SAMPLES / "sparsify_topk/layers.1/sae.safetensors")

    def encode(x):
        values, indices = ((x - w["b_dec"]) @ w["encoder.weight"].T + w["encoder.bias"]).relu().topk(8)
        return SimpleNamespace(top_acts=values, top_indices=indices)

    def decode(values, indices):
        return (values[..., None] * w["W_dec"][indices]).sum(1) + w["b_dec"]

    own = SimpleNamespace(encode=encode, decode=decode, num_latents=64)
    assert_matches(Coder(Dictionary(own, "resid2")), "sparsify_topk/layers.1")


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("encode", lambda features: features * (features > features.mean(0)), "encoded again alone"),
        ("decode", torch.tanh, "not a bias plus a sum"),
        ("encode", lambda features: (features, None), "Cannot run"),
    ],
)
def test_wrapped_object_that_is_no_dictionary_is_refused(method, change, message):
    own = Plain()
    original = getattr(own, method)
    setattr(own, method, lambda x: change(original(x)))
    with pytest.raises(ClaimError, match=message):
        Coder(Dictionary(own, "resid1"))


@pytest.mark.parametrize("name", ["jumprelu", "gated", "topk"])
def test_65536_features_stay_within_the_budget(name, tmp_path):
    config = json.loads((SAMPLES / name / "cfg.json").read_text())
    (tmp_path / "cfg.json").write_text(json.dumps(config | {"d_sae": 65_536}))
    small = load_file(SAMPLES / name / "sae_weights.safetensors")
    large = {key: w.repeat([1024 if n == 64 else 1 for n in w.shape]) for key, w in small.items()}
    save_file(large, tmp_path / "sae_weights.safetensors")
    coder, x = Coder(Dictionary.load(tmp_path), memory=2**23), X.repeat(8, 1)  # every feature would be 25 MB
    with torch.profiler.profile(profile_memory=True) as profile:
        coder.features(x, [0, 65_535]), coder.reconstruct(x), coder.activity(x)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0)
    assert 2**18 < held.max() <= coder.memory


@pytest.mark.slow
@pytest.mark.real_model
def test_reference_values_with_plain_hooks_on_gpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained("gpt2"), AutoTokenizer.from_pretrained("gpt2")
    expected = json.loads((REFERENCE / "mechanisms.json").read_text())["sentiment"]["features"]
    coder, chosen = Coder(Dictionary.load(REFERENCE / "sentiment_sae")), expected["features"]
    groups = {}
    for row in map(json.loads, (REFERENCE / "sentiment.jsonl").read_text().splitlines()):
        if row.get("split") in (None, "train"):
            groups.setdefault((row["group"], len(tokenizer.encode(row["clean"]))), []).append(row)

    @torch.no_grad()
    def run(rows, text, change=torch.zeros_like):
        streams = []

        def hook(_, arguments):
            streams.append(arguments[0].flatten(0, 1))
            return arguments[0] + change(streams[0]).view_as(arguments[0]), *arguments[1:]

        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(row[text])] for row in rows])
        with model.transformer.h[6].register_forward_pre_hook(hook):
            logits = model(ids, logits_to_keep=1).logits[:, -1]
        right, wrong = ([tokenizer.encode(row[key])[0] for row in rows] for key in ("answer", "wrong"))
        return logits[range(len(rows)), right] - logits[range(len(rows)), wrong], streams[0]

    def measure(rows):
        def mean(values):
            return values.unflatten(0, (len(rows), -1)).mean(0).repeat(len(rows), 1)

        corrupt = run(rows, "corrupt")[1]
        features, error = mean(coder.features(corrupt, chosen)), mean(corrupt - coder.reconstruct(corrupt))
        without, _ = run(
            rows, "clean", lambda x: (features - coder.features(x, chosen)) @ coder.directions(chosen)
        )
        without_error, clean = run(rows, "clean", lambda x: error - (x - coder.reconstruct(x)))
        return without, without_error, clean.unflatten(0, (len(rows), -1))[:, 1:].flatten(0, 1)

    without, without_error, x = map(torch.cat, zip(*map(measure, groups.values()), strict=True))
    unexplained = (x - coder.reconstruct(x)).square().sum() / (x - x.mean(0)).square().sum()
    assert [float(without.mean()), float(without_error.mean()), float(unexplained)] == pytest.approx(
        [expected["mean"]["without"], expected["without_error"], expected["unexplained_variance"]], abs=2e-4
    )
