"""Checking from the configuration alone whether a model can be loaded and run."""

from __future__ import annotations

from typing import Any

from .._errors import ModelUnavailable, gist
from .alterations import skeleton
from .anatomy import Anatomy
from .families import shape_of
from .wrappers import ModelView


def require_runnable(config: Any, name: str, *, quantised: bool = False) -> None:
    """Refuse an unusable model before its weights are downloaded. `quantised` allows quantised weights."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        fix = "Use a model that was made for it."
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            fix = "Load it with AutoModelForImageTextToText, and give the claim that model."
        raise ModelUnavailable(
            f"{name} is a {config.model_type} model, which AutoModelForCausalLM does not load. {fix}"
        )
    stated = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    if not quantised and (settings := next(filter(None, stated), None)):
        method = settings.get("quant_method") if isinstance(settings, dict) else settings.quant_method
        how = " and quantization_config=Mxfp4Config(dequantize=True)" if method == "mxfp4" else ""
        raise ModelUnavailable(
            f"The weights of {name} are quantised ({method or 'bitsandbytes'}), and only plain safetensors weights "
            f"are loaded by name. Load it with AutoModelForCausalLM{how}, and give the claim that model."
        )
    shape_of(config.get_text_config())
    try:
        plan = skeleton(config)
    except ImportError as error:
        raise ModelUnavailable(
            f"{name} needs a package that is not installed. {gist(error)} Install it, and run again."
        ) from None
    Anatomy(ModelView(plan))
