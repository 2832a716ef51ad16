"""The public function `load_model`."""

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
    """Load a model as a TransformerLens `TransformerBridge`, in evaluation mode.

    A claim does not need this, since it also takes a name, a folder or a Hugging Face model. Use it to add
    TransformerLens hooks, to supply a tokenizer, or to load a trusted checkpoint that has only `pytorch_model.bin`.

    A Hugging Face model is not modified. The bridge has the adapters and hooks that the model has now, and shares its
    weights where it can. Make any later changes to the bridge. If the model gets a change that the bridge lacks,
    claims on the bridge raise `ClaimError`.

    Parameters
    ----------
    model : str, PathLike or torch.nn.Module
        A hub name (or `name@revision`), the folder of a model or of a PEFT adapter, or a Hugging Face model. A
        bridge is returned as it is, and takes no other argument.
    tokenizer : transformers.PreTrainedTokenizerBase, optional
        The tokenizer to use. The default is the one that was saved with the model.
    device : str or torch.device, optional
        A Hugging Face model keeps its device by default. For a name or folder the default is `--circuit-device`, or
        else CUDA if there is one.
    dtype : {"float32", "float64", "bfloat16", "float16"} or torch.dtype, optional
        A Hugging Face model keeps its dtype by default. For a name or folder the default is `--circuit-dtype`, or
        else float32.

    Returns
    -------
    TransformerBridge

    Raises
    ------
    ClaimError
        If the model cannot be loaded, is not a causal language model, or computes something that a bridge cannot
        reproduce.

    Examples
    --------
    >>> from pytest_circuitlens import Claim, load_model
    >>> bridge = load_model(model)
    >>> bridge.cfg.n_layers, bridge.cfg.n_heads
    (3, 8)
    >>> Claim(bridge, task, circuit).scores().shape
    (48,)
    """
    # These import torch, and a test file imports load_model while pytest collects it.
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
            # Prompts of token ids need no tokenizer, and text is refused later.
            with suppress(ModelUnavailable):
                own = tokenizer_of(model)
        bridge = build_bridge(model, own, name, device and choose_device(device), dtype and dtype_name(dtype))
        MADE_FROM[bridge] = UnsharedState.of_model(model, bridge, tokenizer)
        return bridge
