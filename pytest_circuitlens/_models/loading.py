"""`load_model`: a bridge for the user to hold."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from .._errors import ClaimError
from .workspace import current_workspace

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge


def load_model(
    model: Any, *, tokenizer: Any = None, device: Any = None, dtype: Any = None
) -> TransformerBridge:
    """A TransformerBridge in evaluation mode, from a hub name (`name@revision` too), a folder or a Hugging Face model.

    A Hugging Face model is left as it was, and keeps its device and dtype unless others are given. The bridge has
    its adapters and hooks as they are now, and shares its weights where it can, so change the bridge from here on.
    """
    # Not above, since a file of claims imports this name while it is collected, and these import torch.
    from .._modules.wrappers import is_bridge
    from .intake import bridge_of, checked_name, choose_device, dtype_name, tokenizer_of
    from .sources import Source

    workspace = current_workspace()
    if is_bridge(model):
        if (tokenizer, device, dtype) != (None, None, None):
            raise ClaimError(
                "This model is already a TransformerBridge. Set these options when you first load it."
            )
        return model
    if isinstance(model, str | os.PathLike):
        source = Source.find(model)
        device = choose_device(device or workspace.device, workspace.worker)
        workspace.announce(source.notice(device))
        loaded = source.load(device, dtype_name(dtype or workspace.dtype or "float32"), pickles=True)
        return bridge_of(loaded, source.tokenizer() if tokenizer is None else tokenizer, source.name)
    name = checked_name(model)
    tokenizer = tokenizer_of(model) if tokenizer is None else tokenizer
    return bridge_of(model, tokenizer, name, device and choose_device(device), dtype and dtype_name(dtype))
