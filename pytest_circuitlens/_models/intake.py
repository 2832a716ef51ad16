"""The checks on a model, a device and a dtype that are handed in."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from .._errors import ClaimError, ModelUnavailable, gist, short_name
from .._modules.wrappers import checked_core, is_bridge
from .._spec.method import DTYPES, check_choice
from .bridging import build_bridge, refusal
from .refusals import explained, require_language_model

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge


def bridge_of(
    model: Any, tokenizer: Any, name: str, device: str | None = None, dtype: str | None = None
) -> TransformerBridge:
    with explained(name, partial(refusal, name)):
        return build_bridge(model, tokenizer, name, device, dtype)


def checked_name(model: Any) -> str:
    """What reports call a model in memory, if it is a language model."""
    core = checked_core(model)
    config, kind = getattr(core, "config", None), type(core).__name__
    names = (is_bridge(model) and model.cfg.model_name, getattr(config, "name_or_path", None), kind)
    name = short_name(next(name for name in names if name and name != "external"))
    require_language_model(config, kind, "This model" if name == kind else name)
    if not is_bridge(model) and core.get_output_embeddings() is None:
        raise ClaimError(f"A {kind} gives no logits. Load it with AutoModelForCausalLM.")
    return name


def dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    return name


def choose_device(given: Any, worker: int = 0) -> str:
    """By default CUDA if present. Workers that are not told which GPU to use take them in turn."""
    if given in (None, "cuda") and torch.cuda.is_available():
        return f"cuda:{worker % torch.cuda.device_count()}"
    if str(given).startswith("mps"):
        raise ModelUnavailable("The device mps has no float64, in which scores are summed. Use cpu or cuda.")
    try:
        return str(torch.zeros(1, device=given or "cpu").device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ModelUnavailable(
            f"The device {given!r} cannot be used: {gist(error)} Choose another, such as cpu."
        ) from None
