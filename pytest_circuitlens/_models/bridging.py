"""A TransformerBridge that computes what the user's model computes.

A bridge writes attention, norms and fused matrices anew from the raw weights, and so drops whatever else those
modules do. Such a component is made to run the original module instead, and the whole is then compared.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from .._errors import ClaimError, ModelUnavailable
from .._modules.alterations import ambient_code, departure, named_modules, users_code, users_code_in
from .._modules.anatomy import Anatomy, Point
from .._modules.exactness import disagreement, exact_arithmetic, probe_tokens
from .._modules.wrappers import dtype_of, unbridged

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

_STARTS = "_circuitlens_starts"


def shared_copy(model: Any) -> Any:
    """A copy of a model's structure that shares its tensors, and its hooks, which go on using their owner's state."""
    kept: dict[int, Any] = {}
    with torch.inference_mode(False):
        for tensor in model.parameters():
            # A tensor that was made in inference mode can be no parameter outside it.
            data = tensor.clone() if tensor.is_inference() else tensor
            if type(tensor) is torch.nn.Parameter:
                kept[id(tensor)] = torch.nn.Parameter(data.detach(), tensor.requires_grad)
        for module in model.modules():
            kept |= {id(hook): hook for hook in (module._forward_hooks | module._forward_pre_hooks).values()}
            derived = (
                value for value in vars(module).values() if isinstance(value, Tensor)
            )  # as pruning leaves
            kept |= {id(tensor): tensor.detach() for tensor in derived}
            if placement := vars(module).get("_hf_hook"):  # it may hold offloaded weights
                kept[id(placement)] = placement
        twin = copy.deepcopy(model, kept)
    for module in twin.modules():
        # accelerate and torch.compile leave functions here that act on the original.
        for name in ("to", "cuda", "_compiled_call_impl"):
            vars(module).pop(name, None)
        compiled = getattr(vars(module).get("forward"), "_torchdynamo_orig_callable", None)
        if getattr(compiled, "__func__", None) is type(module).forward:
            del module.forward
    return twin


def build_bridge(
    model: Any, tokenizer: Any, name: str, device: str | None = None, dtype: str | None = None
) -> TransformerBridge:
    """Bridging replaces a model's modules, so a copy is bridged. It must then give the model's own logits."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    own = Anatomy(model)
    _require_bare(own, name)
    twin, patched = shared_copy(own.core), ambient_code(own.config)
    if not patched:
        twin.set_attn_implementation("eager")
    architecture = next(kind for kind in type(twin).__mro__ if kind.__module__.startswith("transformers."))
    # Splitting fused matrices draws random numbers, which must not shift the user's own.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        bridge = build_bridge_from_module(
            twin.eval(),
            architecture.__name__,
            hf_config=twin.config,
            tokenizer=_detached(tokenizer),
            model_name=name,
            device=device,
            dtype=dtype and getattr(torch, dtype),
        ).eval()
    if patched:
        twin.config._attn_implementation = own.core.config._attn_implementation
    vars(bridge)[_STARTS] = bridge.tokenizer, start_tokens(tokenizer)
    for _, component, _ in list(_dropped(bridge)):
        _run_original(component)
    # A short prompt may not show a patch, and half precision's rounding may hide a changed setting.
    if (
        patched
        or (min(own.dtype.itemsize, dtype_of(bridge).itemsize) < 4 and departure(own.core))
        or _differs(bridge, own)
    ):
        for _, component, _ in list(_rewritten(bridge)):
            _run_original(component)
        if gap := _differs(bridge, own):
            place = _first_difference(bridge, own)
            raise refusal(name, f"its log-probabilities are {gap:.2g} off, and it first differs at {place}.")
    return bridge


def _require_bare(own: Anatomy, name: str) -> None:
    """Only the Hugging Face model goes into a bridge, so what is around it must add nothing."""
    around = set(own.model.modules()) - set(own.core.modules())
    adapters = getattr(own.model, "peft_config", {}).values()
    if any(any(users_code_in(module)) for module in around) or any(
        getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters
    ):
        raise refusal(name, f"it would leave out what the {type(own.model).__name__} does around it.")


def refusal(name: str, cause: str) -> ModelUnavailable:
    return ModelUnavailable(
        f"A TransformerBridge cannot reproduce {name}: {cause} Give the claim the model itself, which needs no "
        "bridge, and do without the `model` fixture."
    )


def require_faithful(bridge: Any) -> None:
    """Refuse a bridge that passes by an adapter or a hook in the model that it wraps."""
    if dropped := next(_dropped(bridge), None):
        place, _, what = dropped
        raise ClaimError(
            f"This TransformerBridge computes {place} anew from the raw weights, and so ignores {what} there. "
            "Change the Hugging Face model first and give the claim that, or hook the bridge's own hook points."
        )


def start_tokens(tokenizer: Any, bridge: Any = None) -> list[int | None]:
    """The ids of the tokenizer's own start and end tokens, or None. TransformerLens makes up those that it lacks."""
    bridged, starts = (vars(bridge) if bridge is not None else {}).get(_STARTS, (None, [None, None]))
    if tokenizer is None or tokenizer is bridged:
        return starts
    named = (
        (getattr(tokenizer, f"{end}_token"), getattr(tokenizer, f"{end}_token_id")) for end in ("bos", "eos")
    )
    return [
        number if token and tokenizer.convert_ids_to_tokens(number) == str(token) else None
        for token, number in named
    ]


def _detached(tokenizer: Any) -> Any:
    """A copy with no name, since TransformerLens would load a named one again, without its added tokens."""
    if tokenizer is not None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = ""
    return tokenizer


def _rewritten(bridge: Any) -> Iterator[tuple[str, Any, list[Module]]]:
    """The components that do not call their original module, each with the modules that it passes by."""
    from transformer_lens.model_bridge import generalized_components as components

    attention = components.AttentionBridge
    for name, part in named_modules(bridge):
        if "_original_component" not in part._modules or "forward" in vars(part):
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
            yield name, part, [module for module in unbridged(part).modules() if module not in kept]


def _dropped(bridge: Any) -> Iterator[tuple[str, Any, str]]:
    """The components that pass by an adapter or the user's own code, and what that is."""
    for name, component, passed in _rewritten(bridge):
        found = [what.rpartition(" ")[0] for module in passed for _, what in users_code_in(module)]
        found += ["an adapter" for module in passed if type(module).__module__.startswith("peft.")]
        if found:
            yield name.replace("._original_component", ""), component, found[0]


def _run_original(component: Any) -> None:
    """The component keeps its hook points in and out, and attention keeps hook_z."""
    from transformer_lens.model_bridge import generalized_components as components

    if isinstance(component, components.NormalizationBridge):
        component.use_native_layernorm_autograd = True
    else:
        is_attention = isinstance(component, components.AttentionBridge)
        base = components.AttentionBridge if is_attention else components.base.GeneralizedComponent
        vars(component)["forward"] = MethodType(base.forward, component)
        if fused := component._modules.get("qkv"):  # it lost its hook points, since it was never to be called
            vars(fused)["forward"] = unbridged(fused).__call__
        output, original = component._modules.get("o"), unbridged(component)
        for name, child in original._modules.items():
            if output is not None and child is unbridged(output):  # hook_z is on the way into it
                original._modules[name] = output


@torch.no_grad()
def _differs(bridge: Any, own: Anatomy) -> float:
    tokens, bridged = probe_tokens(own.config, 2), Anatomy(bridge)
    with exact_arithmetic(own.model, str(own.device)):
        try:
            expected = own.logits(tokens)
        except (IndexError, RuntimeError):
            if not users_code(own.model):
                raise
            return 0  # a hook may suit only the user's own prompts; the bridge runs every module that has one
        coarser = min(own.dtype, bridged.dtype, key=lambda dtype: dtype.itemsize)
        return disagreement(bridged.logits(tokens), expected, coarser)


@torch.no_grad()
def _first_difference(bridge: Any, own: Anatomy) -> str:
    """The first module, in the order of the forward pass, whose output is not the same in both."""
    outputs: tuple[dict[str, Tensor], dict[str, Tensor]] = {}, {}

    def keep(seen: dict[str, Tensor], name: str, value: Tensor) -> Tensor:
        if isinstance(value, Tensor):
            seen[name] = value.double().cpu().flatten()
        return value

    with ExitStack() as hooks, exact_arithmetic(own.model, str(own.device)):
        for anatomy, seen in zip((own, Anatomy(bridge)), outputs, strict=True):
            for name, module in own.core.named_modules():
                if not hasattr(module, "config") or not hasattr(module, "get_input_embeddings"):
                    with suppress(AttributeError):
                        point = Point(anatomy.core.get_submodule(name), "output")
                        hooks.enter_context(point.hook(partial(keep, seen, name)))
            anatomy.logits(probe_tokens(own.config))
    expected, found = outputs
    for name, value in expected.items():
        other = found.get(name, value)
        if other.shape != value.shape or (other - value).abs().max() > 1e-3 * value.abs().max():
            return name
    return f"the output of the {type(own.model).__name__}"
