"""Copying a model without copying its weights."""

import copy
from typing import Any

import torch
from torch import Tensor


def shared_copy(model: Any) -> Any:
    """Copy the modules, but share the tensors and the hooks, which may refer to the user's own state."""
    kept: dict[int, Any] = {}
    with torch.inference_mode(False):
        for tensor in model.parameters():
            # A tensor that was created in inference mode cannot be a parameter outside it.
            data = tensor.clone() if tensor.is_inference() else tensor
            if type(tensor) is torch.nn.Parameter:
                kept[id(tensor)] = torch.nn.Parameter(data.detach(), tensor.requires_grad)
        for module in model.modules():
            kept |= {id(hook): hook for hook in (module._forward_hooks | module._forward_pre_hooks).values()}
            # Pruning leaves tensors that are not leaves of the graph, which deepcopy refuses.
            derived = (value for value in vars(module).values() if isinstance(value, Tensor))
            kept |= {id(tensor): tensor.detach() for tensor in derived}
            if placement := vars(module).get("_hf_hook"):  # it may hold offloaded weights
                kept[id(placement)] = placement
        clone = copy.deepcopy(model, kept)
    for module in clone.modules():
        # accelerate and torch.compile leave functions here that are bound to the original model.
        for name in ("to", "cuda", "_compiled_call_impl"):
            vars(module).pop(name, None)
        compiled = getattr(vars(module).get("forward"), "_torchdynamo_orig_callable", None)
        if getattr(compiled, "__func__", None) is type(module).forward:
            del module.forward
    return clone
