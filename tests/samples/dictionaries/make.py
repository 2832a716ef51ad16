"""Makes the samples beside this file, with the libraries' own features and reconstructions of one input.

Run it in an environment with `pip install sae-lens eai-sparsify`. versions.json records what was used.
"""

import json
import os
from importlib.metadata import version
from pathlib import Path

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"

import sae_lens
import sparsify
import torch
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import save_file

HERE, WIDTH, SIZE = Path(__file__).parent, 32, 64
SAE_LENS = {
    "standard": ("StandardSAE", "blocks.1.hook_resid_pre", {}),
    "standard_no_shift": ("StandardSAE", "blocks.2.hook_resid_post", {"apply_b_dec_to_input": False}),
    "standard_z": ("StandardSAE", "blocks.1.attn.hook_z", {"reshape_activations": "hook_z"}),
    "jumprelu": ("JumpReLUSAE", "blocks.1.hook_mlp_out", {}),
    "gated": ("GatedSAE", "blocks.1.hook_attn_out", {}),
    "topk": ("TopKSAE", "blocks.2.hook_resid_pre", {"k": 8}),
    "topk_rescaled": ("TopKSAE", "blocks.0.hook_resid_post", {"k": 8, "rescale_acts_by_decoder_norm": True}),
    "batchtopk": ("BatchTopKTrainingSAE", "blocks.1.hook_resid_pre", {"k": 8}),
}
SPARSIFY = {"sparsify_topk/layers.1": "topk", "sparsify_groupmax/h.1.mlp": "groupmax"}
# Before version 6 the configuration was flat. Today's library still reads it, and gives the expected values.
FLAT = {"d_in": WIDTH, "d_sae": SIZE, "dtype": "float32", "device": "cpu", "model_name": "tiny"}
OLD = {
    "old_standard": {
        "hook_point": "blocks.1.hook_resid_pre",
        "normalize_activations": False,
        "model_from_pretrained_kwargs": {},
    },
    "old_topk": {
        "hook_name": "blocks.1.hook_resid_post",
        "architecture": "standard",
        "activation_fn_str": "topk",
        "activation_fn_kwargs": {"k": 8},
        "apply_b_dec_to_input": False,
        "sae_lens_version": "5.0.0",
    },
}


def randomised(sae):
    for name, parameter in sae.named_parameters():
        parameter.data = torch.rand(SIZE) if name == "threshold" else torch.randn_like(parameter) * 0.3
    return sae


def record(name):
    sae = sae_lens.SAE.load_from_disk(HERE / name)
    features = sae.encode(x.view(-1, 4, 8) if sae.cfg.reshape_activations == "hook_z" else x)
    expected[f"{name}:features"], expected[f"{name}:reconstruction"] = (
        features,
        sae.decode(features).flatten(1),
    )


torch.manual_seed(0)
torch.set_grad_enabled(False)
x = torch.randn(12, WIDTH) + 0.5
expected = {"x": x}

for name, (kind, hook, options) in SAE_LENS.items():
    metadata = SAEMetadata(model_name="tiny", hook_name=hook)
    config = getattr(sae_lens, f"{kind}Config")(d_in=WIDTH, d_sae=SIZE, metadata=metadata, **options)
    sae = randomised(getattr(sae_lens, kind)(config))
    if name == "batchtopk":
        sae.topk_threshold.fill_(1.5)
        sae.save_inference_model(HERE / name)
    else:
        sae.save_model(HERE / name)
    record(name)

for name, config in OLD.items():
    randomised(sae_lens.StandardSAE(sae_lens.StandardSAEConfig(WIDTH, SIZE))).save_model(HERE / name)
    (HERE / name / "cfg.json").write_text(json.dumps(FLAT | config))
    record(name)

for name, activation in SPARSIFY.items():
    config = sparsify.SparseCoderConfig(activation=activation, num_latents=SIZE, k=8)
    randomised(sparsify.SparseCoder(WIDTH, config)).save_to_disk(HERE / name)
    output = sparsify.SparseCoder.load_from_disk(HERE / name)(x)
    features = torch.zeros(len(x), SIZE).scatter(1, output.latent_indices, output.latent_acts)
    expected[f"{name}:features"], expected[f"{name}:reconstruction"] = features, output.sae_out

save_file(expected, HERE / "expected.safetensors")
versions = {package: version(package) for package in ("sae-lens", "eai-sparsify", "torch")}
(HERE / "versions.json").write_text(json.dumps(versions, indent=2) + "\n")
