"""Building a `TransformerBridge` that computes the same function as the user's model.

A component that would skip an adapter or a hook is told to call the original module. The bridge's logits are then
compared with the model's, and a bridge that still differs is refused.
"""

from __future__ import annotations

import copy
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._errors import ModelUnavailable
from ..._modules.alterations import difference_from_stock, global_users_code, users_code, users_code_in
from ..._modules.anatomy import Anatomy
from ..._modules.copying import shared_copy
from ..._modules.exactness import disagreement, exact_arithmetic, probe_tokens
from ..._modules.point import Point
from ..refusals import loading_errors
from .components import call_original, reimplemented, skipping_users_code
from .view import BridgeView, view_of

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge


def build_bridge(
    model: Any, tokenizer: Any, name: str, device: str | None = None, dtype: str | None = None
) -> TransformerBridge:
    """A bridge that gives the same logits as `model`. Bridging replaces modules, so it is done on a copy."""
    with loading_errors(name, partial(_refusal, name)):
        return _checked_bridge(model, tokenizer, name, device, dtype)


def _checked_bridge(model: Any, tokenizer: Any, name: str, device: str | None, dtype: str | None) -> Any:
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    own = Anatomy(view_of(model))
    _require_no_wrapper_code(own, name)
    clone, patched = shared_copy(own.core), global_users_code(own.config)
    if not patched:
        clone.set_attn_implementation("eager")
    architecture = next(kind for kind in type(clone).__mro__ if kind.__module__.startswith("transformers."))
    # Splitting fused matrices draws random numbers, which must not advance the user's generator.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        bridge = build_bridge_from_module(
            clone.eval(),
            architecture.__name__,
            hf_config=clone.config,
            tokenizer=_unnamed_copy(tokenizer),
            model_name=name,
            device=device,
            dtype=dtype and getattr(torch, dtype),
        ).eval()
    if patched:
        clone.config._attn_implementation = own.core.config._attn_implementation
    view = BridgeView(bridge)
    view.remember_tokenizer(tokenizer)
    for _, component, _ in list(skipping_users_code(view)):
        call_original(component)
    # Comparing logits is not enough for a patched class, which a short prompt may not exercise, or for a changed
    # setting, which half precision may hide.
    if (
        patched
        or (min(own.dtype.itemsize, view.dtype.itemsize) < 4 and difference_from_stock(view_of(own.core)))
        or _logit_gap(bridge, own)
    ):
        for _, component, _ in list(reimplemented(view)):
            call_original(component)
        if gap := _logit_gap(bridge, own):
            place = _first_difference(bridge, own)
            raise _refusal(name, f"its log-probabilities are {gap:.2g} off, and it first differs at {place}.")
    return bridge


def _require_no_wrapper_code(own: Anatomy, name: str) -> None:
    """Only the Hugging Face model goes into the bridge, so refuse a wrapper that computes something itself."""
    around = set(own.model.modules()) - set(own.core.modules())
    adapters = getattr(own.model, "peft_config", {}).values()
    if any(any(users_code_in(module)) for module in around) or any(
        getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters
    ):
        raise _refusal(name, f"it would leave out what the {type(own.model).__name__} does around it.")


def _refusal(name: str, cause: str) -> ModelUnavailable:
    return ModelUnavailable(
        f"A TransformerBridge cannot reproduce {name}: {cause} Give the claim the model itself, which needs no "
        "bridge, and do without the `model` fixture."
    )


def _unnamed_copy(tokenizer: Any) -> Any:
    """A copy of the tokenizer with no name. TransformerLens would reload a named one, and lose its added tokens."""
    if tokenizer is not None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = ""
    return tokenizer


@torch.no_grad()
def _logit_gap(bridge: Any, own: Anatomy) -> float:
    """The largest difference in log-probability on arbitrary tokens, or 0 if it is only rounding."""
    tokens, bridged = probe_tokens(own.config, 2), Anatomy(BridgeView(bridge))
    with exact_arithmetic(own.view, str(own.device)):
        try:
            expected = own.logits(tokens)
        except (IndexError, RuntimeError):
            if not users_code(own.view):
                raise
            return 0  # the user's hook may only work on their own prompts, and the bridge does call it
        coarser = min(own.dtype, bridged.dtype, key=lambda dtype: dtype.itemsize)
        return disagreement(bridged.logits(tokens), expected, coarser)


@torch.no_grad()
def _first_difference(bridge: Any, own: Anatomy) -> str:
    """The name of the first module whose output differs between the model and the bridge."""
    outputs: tuple[dict[str, Tensor], dict[str, Tensor]] = {}, {}

    def keep(seen: dict[str, Tensor], name: str, value: Tensor) -> Tensor:
        if isinstance(value, Tensor):
            seen[name] = value.double().cpu().flatten()
        return value

    with ExitStack() as hooks, exact_arithmetic(own.view, str(own.device)):
        for anatomy, seen in zip((own, Anatomy(BridgeView(bridge))), outputs, strict=True):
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
