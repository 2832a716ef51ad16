"""Checking the model, the device and the dtype that the user asks for."""

from __future__ import annotations

from typing import Any

import torch

from .._errors import ClaimError, ModelUnavailable, gist, short_name
from .._spec.method import DTYPES, check_choice
from .bridge import view_of
from .refusals import require_language_model


def checked_name(model: Any) -> str:
    """The name of a model object in reports. Anything but a causal language model is refused."""
    view = view_of(model)
    view.require_one_model()
    config, kind = getattr(view.core, "config", None), type(view.core).__name__
    names = (view.given_name, getattr(config, "name_or_path", None), kind)
    name = short_name(next(name for name in names if name and name != "external"))
    require_language_model(config, kind, "This model" if name == kind else name)
    if not view.gives_logits:
        raise ClaimError(f"A {kind} gives no logits. Load it with AutoModelForCausalLM.")
    return name


def dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    return name


def choose_device(given: Any, worker: int = 0) -> str:
    """The device's full name. The default is CUDA if there is one, with xdist workers spread over the GPUs."""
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
