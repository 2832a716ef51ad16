"""A bridge's components, each of which wraps one of the model's own modules.

Some components reimplement their module (attention, norms and fused MLPs) from its raw weights. They skip any
adapter or hook on that module, unless they are told to call it.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch.nn import Module

from ..._modules.alterations import users_code_in
from ..._modules.wrappers import ModelView


def is_component(module: Module) -> bool:
    return "_original_component" in module._modules


def original_module(module: Any) -> Any:
    """The model's own module inside a component. Any other module is returned as it is."""
    while is_component(module):
        module = module._modules["_original_component"]
    return module


def reimplemented(bridge: ModelView) -> Iterator[tuple[str, Any, list[Module]]]:
    """Each component that does not call its original module: its name, itself, and the modules that it skips."""
    from transformer_lens.model_bridge import generalized_components as components

    attention = components.AttentionBridge
    for name, part in bridge.named_modules():
        if not is_component(part) or "forward" in vars(part):
            continue
        if isinstance(part, components.NormalizationBridge):
            rewrites = not part.use_native_layernorm_autograd
        else:
            own_attention = isinstance(part, attention) and type(part).forward is not attention.forward
            rewrites = own_attention or isinstance(part, components.JointGateUpMLPBridge)
        if rewrites:
            called = (
                child for key, child in part.named_children() if key not in ("qkv", "_original_component")
            )
            kept = {module for child in called for module in child.modules()}
            yield name, part, [module for module in original_module(part).modules() if module not in kept]


def skipping_users_code(bridge: ModelView) -> Iterator[tuple[str, Any, str]]:
    """Each component that skips an adapter or the user's code: its name, itself, and what it skips."""
    for name, component, skipped in reimplemented(bridge):
        found = [what.rpartition(" ")[0] for module in skipped for _, what in users_code_in(module)]
        found += ["an adapter" for module in skipped if type(module).__module__.startswith("peft.")]
        if found:
            yield name.replace("._original_component", ""), component, found[0]


def call_original(component: Any) -> None:
    """Make the component call its original module. It keeps its input and output hook points, and hook_z."""
    from transformer_lens.model_bridge import generalized_components as components

    if isinstance(component, components.NormalizationBridge):
        component.use_native_layernorm_autograd = True
    else:
        is_attention = isinstance(component, components.AttentionBridge)
        base = components.AttentionBridge if is_attention else components.base.GeneralizedComponent
        vars(component)["forward"] = MethodType(base.forward, component)
        if fused := component._modules.get("qkv"):  # the bridge never calls it, so it has no hook points
            vars(fused)["forward"] = original_module(fused).__call__
        output, original = component._modules.get("o"), original_module(component)
        for name, child in original._modules.items():
            if output is not None and child is original_module(output):  # hook_z is the input of this module
                original._modules[name] = output
