"""Loading a saved PEFT adapter onto its base model."""

from __future__ import annotations

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from .._errors import ModelUnavailable
from .._modules.anatomy import Anatomy
from .._modules.copying import shared_copy
from .._modules.exactness import disagreement, probe_tokens
from .._modules.wrappers import ModelView

_EMBEDDING = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head|embed_out)(\.base_layer)?\.weight$"
)


def check_adapter(settings: dict[str, Any], name: str, *, has_weights: bool) -> None:
    if find_spec("peft") is None:
        fault = "needs the peft package. Install it, or this package's extra [peft]"
    elif settings.get("task_type") not in (None, "CAUSAL_LM"):
        fault = f"was made for the task {settings['task_type']}, and a claim needs CAUSAL_LM. Use another"
    elif settings.get("megatron_config"):
        fault = "names a module for peft to import, which would run code. If you trust it, give the PeftModel"
    elif not has_weights:
        fault = (
            "has no adapter_model.safetensors, and only that is loaded by name. Save it with save_pretrained"
        )
    else:
        return
    raise ModelUnavailable(f"The adapter {name} {fault}.")


def saved_vocabulary(path: Path | None) -> int | None:
    """The vocabulary size of the embeddings that were saved with the adapter, or None if there are none."""
    if path is None:
        return None
    with safe_open(path, "numpy") as file:
        embeddings = filter(_EMBEDDING.search, file.keys())
        return next((file.get_slice(key).get_shape()[0] for key in embeddings), None)


def with_adapter(base: Any, folder: Path, config: Any, name: str) -> Any:
    import peft

    with torch.random.fork_rng(devices=[]):
        if (size := config.get_text_config().vocab_size) != base.config.get_text_config().vocab_size:
            base.resize_token_embeddings(size, mean_resizing=False)
        model = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu").eval()
    # For missing or extra weights peft only warns, and then runs those layers with no adapter.
    saved = peft.load_peft_weights(str(folder), device="cpu").keys()
    needed = peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    placed = peft.get_peft_model_state_dict(model, save_embedding_layers=True).keys() | needed
    if misfits := (needed - saved) | (saved - placed):
        raise ModelUnavailable(
            f"The adapter {name} does not fit {base.config.name_or_path}: only one of them has {min(misfits)}. "
            "Check its base_model_name_or_path and target_modules."
        )
    return _merged(model) or model


@torch.no_grad()
def _merged(model: Any) -> Any:
    """The model with its LoRA merged into the weights, which the incremental engine can run.

    Return None if the adapter cannot be merged, or if merging changes the logits by more than rounding.
    """
    own, settings = Anatomy(ModelView(model)), model.active_peft_config
    by_token = any(
        getattr(settings, key, None) for key in ("alora_invocation_tokens", "trainable_token_indices")
    )
    if settings.peft_type != "LORA" or by_token or own.dtype.itemsize < 4:
        return None
    clone, tokens = shared_copy(model), probe_tokens(own.config, 2)
    for module in clone.modules():
        if hasattr(module, "base_layer"):  # merging would overwrite these shared weights
            for tensor in module.base_layer.parameters():
                tensor.data = tensor.data.clone()
    expected, merged = own.logits(tokens), clone.merge_and_unload()
    return None if disagreement(Anatomy(ModelView(merged)).logits(tokens), expected, own.dtype) else merged
