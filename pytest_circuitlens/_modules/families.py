"""The table of model families: the facts about each family's block that its modules' names do not show."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from .._errors import ModelUnavailable
from .._parts.shape import Shape

# The order of q, k and v in a fused matrix, and how many times that order repeats.
Fused = tuple[str, int | Literal["key heads"]]


@dataclass(frozen=True)
class Family:
    """The defaults describe a Llama. A family that is not in the table runs on the hooks engine."""

    incremental: bool = False  # whether the incremental engine implements this block
    activation: str = "hidden_act"  # the configuration key that names the activation function
    parallel: bool | str = False  # whether the MLP runs beside attention, or the key that says so
    fused: Fused | None = None
    norms: tuple[str, ...] = ("before",)  # "before" attention and the MLP, "after" them, or both
    norm_offset: float = 0  # added to each norm's weight
    refused: str = ""  # why the family cannot be used, if its configuration does not show it
    scales_stream: bool = False  # whether the stream is scaled after an output is added to it
    sums: bool = True  # False skips the check that attn and mlp are added to the stream


_STACKED: Fused = ("qkv", 1)
_BY_HEAD: Fused = ("qkv", "key heads")
_GEMMA = Family(incremental=True, activation="hidden_activation", norms=("before", "after"), norm_offset=1)
FAMILIES: dict[str, Family] = {
    "gpt2": Family(incremental=True, activation="activation_function", fused=_STACKED),
    "gpt_neox": Family(incremental=True, parallel="use_parallel_residual", fused=_BY_HEAD),
    "llama": Family(incremental=True),
    "mistral": Family(incremental=True),
    "qwen2": Family(incremental=True),
    "qwen3": Family(incremental=True),
    "gemma": Family(incremental=True, norm_offset=1),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "olmo2": Family(incremental=True, norms=("after",)),
    "phi3": Family(incremental=True, fused=_STACKED),
    "bloom": Family(fused=_BY_HEAD),
    "codegen": Family(parallel=True, fused=("qvk", 4)),
    "cohere": Family(parallel=True),
    "cohere2": Family(parallel=True),
    "cohere2_moe": Family(parallel=True),
    "cpmant": Family(refused="its tokens also attend to those after them"),
    "doge": Family(sums=False),  # it scales each dimension of the stream
    "falcon": Family(parallel="parallel_attn", fused=_BY_HEAD),
    "gemma3n_text": Family(scales_stream=True),
    "gemma4_text": Family(scales_stream=True),
    "gemma4_unified_text": Family(scales_stream=True),
    "gpt_bigcode": Family(fused=_BY_HEAD),
    "gptj": Family(parallel=True),
    "hrm_text": Family(refused="it runs each block several times"),
    "longcat_flash": Family(refused="each of its blocks holds several layers"),
    "mpt": Family(fused=_STACKED),
    "persimmon": Family(fused=_BY_HEAD),
    "phi": Family(parallel=True),
    "prophetnet": Family(refused="it predicts several tokens at once, each in a stream of its own"),
    "xlm": Family(refused="its layers are not blocks that take the stream and give it back"),
    "xlnet": Family(refused="its tokens also attend to those after them"),
    "zamba": Family(sums=False),  # its attention feeds a state-space layer, and not the stream
    "zamba2": Family(sums=False),
}
_UNLISTED = Family(parallel="use_parallel_residual")


def family_of(config: Any) -> Family:
    return FAMILIES.get(config.model_type, _UNLISTED)


def first_layers(config: Any) -> Any:
    """The first layer's configuration. If layers differ, as in Gemma 4, the model's own gives no sizes."""
    return config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config


def shape_of(config: Any) -> Shape:
    """The model's sizes from its configuration, which does not say if some layers lack heads or an MLP."""
    if cause := family_of(config).refused:
        raise ModelUnavailable(
            f"A {config.model_type} model cannot be used, since {cause}. Use another family."
        )
    parallel, config = family_of(config).parallel, first_layers(config)
    if isinstance(parallel, str):
        parallel = bool(getattr(config, parallel, False))
    try:
        layers, heads, width = config.num_hidden_layers, config.num_attention_heads, config.hidden_size
    except AttributeError:
        raise ModelUnavailable(
            f"A {config.model_type} model has no layers of attention heads. Use a transformer."
        ) from None
    stated = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None)
    d_head = getattr(config, "v_head_dim", None) or getattr(config, "head_dim", None) or width // heads
    return Shape(
        layers,
        heads,
        width,
        parallel,
        neurons=stated if isinstance(stated, int) else 4 * width,
        d_head=d_head,
    )
