"""Anatomy: where a model's activations and matrices lie among its own modules.

Nothing is rewritten. A run is the model's own forward pass with torch hooks at these places, so adapters,
hooks and subclasses come with it.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from .._errors import ClaimError, ModelUnavailable
from .._parts.site import SITE_KINDS, Site
from .._spec.components import Shape
from .families import family_of, shape_of
from .precision import arithmetic_for
from .wrappers import checked_core, config_of, device_of, dtype_of, is_bridge, unbridged

# What transformers calls each module. Of two that a block has, the earlier here counts.
_ATTENTION = ("self_attn", "attn", "attention", "self_attention")
_MLP = ("mlp", "feed_forward", "ffn", "block_sparse_moe")
_MATRICES = {
    "q": ("q_proj",),
    "k": ("k_proj",),
    "v": ("v_proj",),
    "qkv": ("c_attn", "query_key_value", "qkv_proj", "Wqkv"),
    "o": ("o_proj", "c_proj", "out_proj", "dense"),
}
_MLP_MATRICES = {
    "in": ("up_proj", "c_fc", "dense_h_to_4h", "fc1", "fc_in", "w3"),
    "gate": ("gate_proj", "w1"),
    "gate_in": ("gate_up_proj",),
    "out": ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2"),
}
_ATTENTION_NORM = (
    "input_layernorm", "ln_1", "ln_attn", "norm_1", "self_attn_layer_norm", "attention_layernorm", "operator_norm",
)  # fmt: skip
_MLP_NORM = (
    "pre_feedforward_layernorm", "post_attention_layernorm", "ln_2", "ln_mlp", "norm_2", "final_layer_norm",
    "feedforward_layernorm", "ffn_norm", "pre_ff_layernorm",
)  # fmt: skip
_NORM_AFTER_MLP = ("post_feedforward_layernorm", "post_mlp_layernorm")
_NORM_AFTER_ATTENTION = ("post_self_attn_layernorm", "post_attention_layernorm")
_FINAL_NORM = (
    "norm",
    "ln_f",
    "final_layer_norm",
    "final_layernorm",
    "norm_f",
    "layer_norm",
    "embedding_norm",
)


class Point(NamedTuple):
    """An activation: a module's first input, or its first output."""

    module: Module
    side: Literal["input", "output"]

    def hook(self, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
        """Pass the activation through `change`, after the user's own hooks and in this thread alone."""
        thread = threading.get_ident()

        def before(_: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if threading.get_ident() != thread:
                return None
            if args:
                return (change(args[0]), *args[1:]), kwargs
            name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
            return args, kwargs | {name: change(kwargs[name])}

        def after(_: Module, __: Any, output: Any) -> Any:
            if threading.get_ident() != thread:
                return None
            return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])

        if self.side == "input":
            return self.module.register_forward_pre_hook(before, with_kwargs=True)
        return self.module.register_forward_hook(after)


class Matrix(NamedTuple):
    """A module that multiplies by one matrix, or by several that are fused."""

    module: Module
    units: Callable[[int], slice | Tensor] = lambda width: slice(None)  # this matrix's, of all the outputs


@dataclass(frozen=True, eq=False)
class Layer:
    """A hybrid's layer may lack attention or an MLP."""

    block: Module
    attention: Module | None
    points: dict[str, Point]  # of each kind of site, and mlp_in
    matrices: dict[str, Matrix]  # q, k, v, o, in, gate and out
    attention_norm: Module | None
    mlp_norm: Module | None
    norms_after: tuple[Module, Module] | None  # of what attention and the MLP write, in Gemma and OLMo


class _Reached(Exception):
    """Ends a forward pass, and carries the activation that was wanted."""


class Anatomy:
    """Of a Hugging Face model, with any wrappers around it, or of a TransformerBridge."""

    def __init__(self, model: Any) -> None:
        self.model, self.core, self.config = model, checked_core(model), config_of(model)
        if is_bridge(model):
            points = model.hook_dict
            self.layers = [self._bridged_layer(model, points, n) for n in range(len(model.blocks))]
            self.final_norm, self.unembed = model._modules.get("ln_final"), model.unembed
        else:
            decoder, blocks = self._blocks()
            self.layers = [self._layer(block) for block in blocks]
            self.final_norm, self.unembed = _child(decoder, _FINAL_NORM), self.core.get_output_embeddings()

    @cached_property
    def shape(self) -> Shape:
        absent = [
            Site(kind, n)
            for n, layer in enumerate(self.layers)
            for kind in SITE_KINDS
            if kind not in layer.points
        ]
        stated = shape_of(self.config)
        outs = (unbridged(layer.matrices["out"].module) for layer in self.layers if "out" in layer.matrices)
        neurons = next((getattr(out, "in_features", None) or getattr(out, "nx", None) for out in outs), None)
        return replace(stated, absent=tuple(absent), neurons=neurons or stated.neurons)

    @property
    def d_head(self) -> int:
        return self.shape.d_head

    @cached_property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.model)

    @cached_property
    def device(self) -> torch.device:
        return device_of(self.model)

    def logits(self, tokens: Tensor, **options: Any) -> Tensor:
        """The model's own forward pass, in float32 at least: [prompts, positions, vocabulary]."""
        tokens, taken = tokens.to(self.device), self._signature.parameters
        if hasattr(self.core, "config") and any(
            p.name == "use_cache" or p.kind == p.VAR_KEYWORD for p in taken.values()
        ):
            options["use_cache"] = False
        if "attention_mask" in taken and taken["attention_mask"].default is inspect.Parameter.empty:
            options["attention_mask"] = torch.ones_like(tokens)
        with arithmetic_for(self.dtype):
            output = self.model(tokens, **options)
        return output if isinstance(output, Tensor) else getattr(output, "logits", output[0])

    def activation(self, tokens: Tensor, point: Point) -> Tensor:
        """The model's own forward pass, cut off at this point."""

        def stop(value: Tensor) -> Tensor:
            raise _Reached(value)

        try:
            with point.hook(stop):
                self.logits(tokens)
        except _Reached as reached:
            return reached.args[0]
        raise ValueError(f"The forward pass went round its {type(point.module).__name__}.")

    def point(self, site: Site) -> Point:
        if site.layer == len(self.layers):  # the stream before the last norm
            return Point(self.layers[-1].block, "output")
        point = self.layers[site.layer].points[site.kind]
        if (
            len(sharing := [n for n, layer in enumerate(self.layers) if layer.points.get(site.kind) == point])
            > 1
        ):
            raise ClaimError(
                f"Layers {sharing[0]} and {sharing[1]} share a module, so one cannot be ablated without the other. "
                "Give each layer a copy of its own."
            )
        return point

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.model.forward)

    def _blocks(self) -> tuple[Module, torch.nn.ModuleList]:
        count = shape_of(self.config).layers
        for name, module in self.core.named_modules():
            is_stack = isinstance(module, torch.nn.ModuleList) and len(module) == count
            if is_stack and not any(word in name for word in ("vision", "visual", "audio")):
                return self.core.get_submodule(name.rpartition(".")[0]), module
        raise ModelUnavailable(
            f"The {type(self.core).__name__} has no list of {count} blocks, as its configuration's "
            "num_hidden_layers says. If you added or removed blocks, set that to their number."
        )

    def _layer(self, block: Module) -> Layer:
        attention = _descendant(block, _ATTENTION, "Attention")
        mlp = _descendant(block, _MLP, "MLP")
        matrices = self._matrices(
            {name: _descendant(attention, names) for name, names in _MATRICES.items()}
            | {name: _child(block if mlp is None else mlp, names) for name, names in _MLP_MATRICES.items()}
        )
        points, after = {"resid": Point(block, "input")}, None
        # Gemma and OLMo norm what attention writes, under the name that others give the MLP's norm.
        if mlp_after := _child(block, _NORM_AFTER_MLP):
            after = _child(block, _NORM_AFTER_ATTENTION), mlp_after
        if "o" in matrices:
            whole = matrices["o"].module if _adds_stream(attention) else attention
            points |= {
                "z": Point(matrices["o"].module, "input"),
                "attn": Point(after[0] if after else whole, "output"),
            }
        if "out" in matrices:
            points["neurons"] = Point(matrices["out"].module, "input")
        if mlp is not None:
            last = mlp_after or (matrices["out"].module if _adds_stream(mlp) else mlp)
            points |= {"mlp_in": Point(mlp, "input"), "mlp": Point(last, "output")}
        elif "out" in matrices:  # OPT's matrices stand in the block itself
            points["mlp_in"] = Point(matrices["in"].module, "input")
            points["mlp"] = Point(matrices["out"].module, "output")
        norm = _child(block, _ATTENTION_NORM)
        mlp_norm = _child(block, _MLP_NORM) or norm
        return Layer(
            block,
            attention,
            points,
            matrices,
            norm,
            None if after and mlp_norm is after[0] else mlp_norm,
            after,
        )

    def _bridged_layer(self, bridge: Any, points: dict[str, Module], number: int) -> Layer:
        """A bridge is changed at its hook points, where the user's own hooks are."""
        block = bridge.blocks[number]
        attention, mlp = _child(block, ("attn",)), _child(block, ("mlp",))
        found = {name: _child(attention, (name,)) for name in _MATRICES}
        found |= {name: _child(mlp, (name,)) for name in ("in", "gate", "out")}
        # A component that runs the original module leaves the bridge's split of a fused matrix unused.
        if attention is not None and "forward" in vars(attention) and found["qkv"] is not None:
            found |= dict.fromkeys("qkv")
        if mlp is not None and "forward" in vars(mlp):
            found |= {"in": None, "gate": None, "gate_in": _child(mlp.original_component, ("gate_up_proj",))}
        names = {
            "resid": "hook_resid_pre",
            "z": "attn.hook_z",
            "attn": "hook_attn_out",
            "neurons": "mlp.out.hook_in",
            "mlp_in": "mlp.hook_in",
            "mlp": "hook_mlp_out",
        }
        own = {
            place: Point(points[f"blocks.{number}.{name}"], "output")
            for place, name in names.items()
            if f"blocks.{number}.{name}" in points
        }
        norm, after = _child(block, ("ln1",)), None
        if "ln2_post" in block._modules:
            after = _child(block, ("ln1_post",)), block.ln2_post
        return Layer(
            block, attention, own, self._matrices(found), norm, _child(block, ("ln2",)) or norm, after
        )

    def _matrices(self, modules: dict[str, Module | None]) -> dict[str, Matrix]:
        """Each matrix by its own name, whether or not it is fused with others."""
        matrices = {name: Matrix(module) for name, module in modules.items() if module is not None}
        if (fused := matrices.pop("qkv", None)) and "q" not in matrices and family_of(self.config).fused:
            matrices |= {port: Matrix(fused.module, partial(self._fused_units, port)) for port in "qkv"}
        if fused := matrices.pop("gate_in", None):
            matrices["gate"] = Matrix(fused.module, lambda width: slice(width // 2))
            matrices["in"] = Matrix(fused.module, lambda width: slice(width // 2, None))
        return {name: matrices[name] for name in (*_MATRICES, *_MLP_MATRICES) if name in matrices}

    def _fused_units(self, port: str, width: int) -> slice | Tensor:
        order, pieces = family_of(self.config).fused  # type: ignore[misc]
        queries = self.config.num_attention_heads * self.d_head
        keys = (width - queries) // 2
        pieces = keys // self.d_head if pieces == "key heads" else pieces
        sizes = [(queries if name == "q" else keys) // pieces for name in order]
        units = torch.arange(width).view(pieces, -1).split(sizes, 1)[order.index(port)].flatten()
        return slice(int(units[0]), int(units[-1]) + 1) if pieces == 1 else units


def _adds_stream(module: Module) -> bool:
    """As Bloom's and MPT's do, to their own output."""
    return "residual" in inspect.signature(module.forward).parameters


def _child(module: Module | None, names: tuple[str, ...]) -> Any:
    children = {} if module is None else _active(module)._modules
    return next((children[name] for name in names if children.get(name) is not None), None)


def _descendant(module: Module | None, names: tuple[str, ...], class_ending: str = "") -> Any:
    """The nearest module of such a name, or else of such a class. Users wrap blocks in modules of their own."""
    named = (child for parent in _breadth_first(module) if (child := _child(parent, names)) is not None)
    others = islice(_breadth_first(module), 1, None) if class_ending else ()
    return next(
        chain(named, (other for other in others if type(other).__name__.endswith(class_ending))), None
    )


def _breadth_first(module: Module | None) -> Iterator[Module]:
    generation = [] if module is None else [module]
    while generation:
        yield from generation
        generation = [child for parent in generation for child in _active(parent).children()]


def _active(module: Any) -> Module:
    """Of a module that peft trains as a whole, the copy that runs."""
    if (copies := module._modules.get("modules_to_save")) is None:
        return module
    chosen = [name for name in module.active_adapters if name in copies and not module.disable_adapters]
    return copies[chosen[0]] if chosen else module.original_module
