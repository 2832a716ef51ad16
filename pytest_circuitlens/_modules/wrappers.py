"""The Hugging Face model inside whatever wraps it, and its dtype, device and configuration."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module

from .._errors import ClaimError, brief


def is_bridge(model: Any) -> bool:
    return any(kind.__name__ == "TransformerBridge" for kind in type(model).__mro__)


def unbridged(module: Any) -> Any:
    """The model's own module inside a bridge's component; any other module itself."""
    while "_original_component" in module._modules:
        module = module._modules["_original_component"]
    return module


def core_of(model: Any) -> Any:
    """The Hugging Face model inside a bridge, a PeftModel, a compiled model or another wrapper."""
    if is_bridge(model):
        return model.original_model
    from transformers import PreTrainedModel

    inside = model.modules() if isinstance(model, Module) else ()
    core = next((module for module in inside if isinstance(module, PreTrainedModel)), None)
    if core is None:
        raise ClaimError(
            f"A model is a hub name, a folder, a Hugging Face model or a TransformerBridge, not {brief(model)}."
        )
    return core


def checked_core(model: Any) -> Any:
    """The core, if it is the only one and no other bridge has taken it. This reads every module."""
    from transformers import PreTrainedModel

    core = core_of(model)
    if is_bridge(model):
        return core
    own = set(core.modules())
    if any(isinstance(module, PreTrainedModel) for _, module in model.named_modules(memo=set(own))):
        raise ClaimError(
            f"The {type(model).__name__} holds two models, so a head's name is ambiguous. Give one."
        )
    if any("_original_component" in module._modules for module in own):
        raise ClaimError(
            "This Hugging Face model is already inside a TransformerBridge. Give the bridge instead."
        )
    return core


def dtype_of(model: Any) -> torch.dtype:
    return next(tensor.dtype for tensor in core_of(model).parameters() if tensor.is_floating_point())


def device_of(model: Any) -> torch.device:
    """Where the tokens go in. Weights that are offloaded lie on no device."""
    placed = (tensor.device for tensor in core_of(model).parameters() if not tensor.is_meta)
    return next(placed, torch.device("cpu"))


def applied(module: Module, x: torch.Tensor) -> torch.Tensor:
    """The module's output on the device of `x`, wherever its own weights lie."""
    placed = (tensor.device for tensor in module.parameters() if not tensor.is_meta)
    return module(x.to(next(placed, x.device))).to(x.device)


def config_of(model: Any) -> Any:
    """The language model's configuration. For TransformerLens's native model, one is made from the bridge's."""
    from transformers import PretrainedConfig

    if isinstance(config := getattr(core_of(model), "config", None), PretrainedConfig):
        return config.get_text_config()
    native = model.cfg
    return PretrainedConfig(
        model_type="native",
        num_hidden_layers=native.n_layers,
        num_attention_heads=native.n_heads,
        num_key_value_heads=native.n_key_value_heads,
        head_dim=native.d_head,
        hidden_size=native.d_model,
        vocab_size=native.d_vocab,
        max_position_embeddings=native.n_ctx,
        use_parallel_residual=native.parallel_attn_mlp,
    )
