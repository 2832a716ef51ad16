"""`load_model`: a bridge for the user to hold."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .._errors import ClaimError, ModelUnavailable
from .._machine import TURNS
from .workspace import current_workspace

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge


def load_model(
    model: Any, *, tokenizer: Any = None, device: Any = None, dtype: Any = None
) -> TransformerBridge:
    """A TransformerBridge in evaluation mode, from a hub name (`name@revision` too), a folder or a Hugging Face model.

    A Hugging Face `model` is left as it was, and keeps its `device` and `dtype` unless others are given. The bridge
    has its adapters and hooks as they are now, and shares its weights where it can. Change the bridge from here on: a
    claim on it is refused once the model has a change that the bridge lacks. `tokenizer` replaces the model's own.
    """
    # Not above, since a file of claims imports this name while it is collected, and these import torch.
    from .bridge import build_bridge, is_bridge
    from .intake import checked_name, choose_device, dtype_name
    from .link import MADE_FROM, UnsharedState
    from .own_tokenizer import tokenizer_of
    from .sources import ModelSource

    workspace = current_workspace()
    if is_bridge(model):
        if (tokenizer, device, dtype) != (None, None, None):
            raise ClaimError(
                "This model is already a TransformerBridge. Set these options when you first load it."
            )
        return model
    with TURNS:
        if isinstance(model, str | os.PathLike):
            source = ModelSource.find(model)
            device = choose_device(device or workspace.device, workspace.worker)
            workspace.announce(source.notice(device))
            loaded = source.load(device, dtype_name(dtype or workspace.dtype or "float32"), pickles=True)
            return build_bridge(loaded, source.tokenizer() if tokenizer is None else tokenizer, source.name)
        name, own = checked_name(model), tokenizer
        if own is None:
            with suppress(ModelUnavailable):  # token ids need none, and text is then refused
                own = tokenizer_of(model)
        bridge = build_bridge(model, own, name, device and choose_device(device), dtype and dtype_name(dtype))
        MADE_FROM[bridge] = UnsharedState.of_model(model, bridge, tokenizer)
        return bridge
