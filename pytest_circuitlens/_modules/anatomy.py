"""Anatomy: where a model's activations and matrices lie among its own modules.

Nothing is rewritten. A run is the model's own forward pass with torch hooks at these places, so adapters,
hooks and subclasses come with it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._errors import ClaimError, ModelUnavailable
from .._parts.site import SITE_KINDS, Site
from .._spec.components import Shape
from .families import family_of, shape_of
from .point import Point, Reached
from .precision import wide_pass
from .wrappers import checked_core, config_of, device_of, dtype_of, is_bridge, unbridged

# What transformers calls each module. Of two that a block has, the earlier here counts.
_ATTENTION = ("self_attn", "attn", "attention", "self_attention")
_MLP = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "mlp_block")
_SHARED_MLP = ("shared_mlp",)  # beside the routed experts
_MATRICES = {
    "q": ("q_proj",),
    "k": ("k_proj",),
    "v": ("v_proj",),
    "qkv": ("c_attn", "query_key_value", "qkv_proj", "Wqkv"),
    "o": ("o_proj", "c_proj", "out_proj", "dense", "Wo"),
}
_MLP_MATRICES = {
    "in": ("up_proj", "c_fc", "dense_h_to_4h", "fc1", "fc_in", "w3"),
    "gate": ("gate_proj", "w1"),
    "gate_in": ("gate_up_proj",),
    "out": ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2", "Wo"),
}
_ATTENTION_NORM = (
    "input_layernorm", "ln_1", "ln_attn", "norm_1", "self_attn_layer_norm", "attention_layernorm", "operator_norm",
)  # fmt: skip
_MLP_NORM = (
    "pre_feedforward_layernorm", "post_attention_layernorm", "ln_2", "ln_mlp", "norm_2", "final_layer_norm",
    "feedforward_layernorm", "ffn_norm", "pre_ff_layernorm",
)  # fmt: skip
_NORM_AFTER_MLP = (
    "post_feedforward_layernorm", "post_mlp_layernorm", "post_ffn_norm", "post_norm2", "mlp_sconv",
    "post_mlp_convolution",
)  # fmt: skip
_NORM_AFTER_ATTENTION = (
    "post_self_attn_layernorm", "post_operator_norm", "post_norm1", "attn_sconv", "post_attention_convolution",
    "post_attention_layernorm",
)  # fmt: skip
_HEAD_WIDTH = ("v_head_dim", "head_dim", "head_size")
_FINAL_NORM = (
    "norm",
    "ln_f",
    "final_layer_norm",
    "final_layernorm",
    "norm_f",
    "layer_norm",
    "embedding_norm",
)


class Matrix(NamedTuple):
    """A module that multiplies by one matrix, or by several that are fused."""

    module: Module
    units: Callable[[int], slice | Tensor] = lambda width: slice(None)  # this matrix's, of all the outputs


@dataclass(frozen=True, eq=False)
class Layer:
    """A hybrid's layer may lack attention or an MLP."""

    block: Module
    attention: Module | None
    mlps: tuple[Module, ...]  # routed experts and a shared one are one MLP
    points: dict[str, Point]  # of each kind of site, and mlp_in
    matrices: dict[str, Matrix]  # q, k, v, o, in, gate and out
    attention_norm: Module | None
    mlp_norm: Module | None
    norms_after: tuple[Module, Module] | None  # of what attention and the MLP write, in Gemma and OLMo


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
        neurons = next(
            (_inputs(layer.matrices["out"]) for layer in self.layers if "out" in layer.matrices), None
        )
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
        if self.dtype.itemsize < 4:
            with self.eager_attention(only_for="flash"):  # which takes only half precision
                output = wide_pass(partial(self.model, tokens, **options), self.dtype)
        else:
            output = self.model(tokens, **options)
        return output if isinstance(output, Tensor) else getattr(output, "logits", output[0])

    def activation(self, tokens: Tensor, point: Point) -> Tensor:
        """The model's own forward pass, cut off at this point."""

        def stop(value: Tensor) -> Tensor:
            raise Reached(value)

        try:
            with point.hook(stop):
                self.logits(tokens)
        except Reached as reached:
            return reached.args[0]
        raise ClaimError(
            f"The forward pass went round its {type(point.module).__name__}. Give a model that runs every block."
        )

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
        if site.kind == "neurons":
            self.require_width(site)
        elif site.kind == "z" and (heads := self._heads_in(self.layers[site.layer])) != self.shape.heads:
            raise ClaimError(
                f"Layer {site.layer} has {heads} heads, and the configuration says {self.shape.heads}, so its "
                "heads have no names. Name parts of other layers, or a direction at what its attention writes."
            )
        return point

    def require_width(self, site: Site) -> None:
        """Refuse the neurons, or the heads' outputs, of a layer that has another number of them than the first."""
        matrix = self.layers[site.layer].matrices.get("o" if site.kind == "z" else "out")
        if (width := matrix and _inputs(matrix)) and width != self.shape.width_of(site):
            raise ClaimError(
                f"The site {site} has width {width}, and elsewhere in the model {self.shape.width_of(site)}, so its "
                "units have no names. Name whole heads or MLPs there, or parts of other layers."
            )

    def other_reader(self, layer: Layer) -> str | None:
        """A matrix of attention that reads the stream and is none of q, k and v, as a gate or an indexer does."""
        known = {name for names in _MATRICES.values() for name in names}
        for name, child in unbridged(layer.attention).named_children():
            reads = (getattr(module, "in_features", None) for module in child.modules())
            own = any(matrix.module in child.modules() for matrix in layer.matrices.values())
            if name not in known and not own and self.config.hidden_size in reads:
                return name
        return None

    def _heads_in(self, layer: Layer) -> int:
        own = {} if layer.attention is None else vars(unbridged(layer.attention))
        head = next((own[name] for name in _HEAD_WIDTH if isinstance(own.get(name), int)), None)
        width = "o" in layer.matrices and _inputs(layer.matrices["o"])
        return width // head if head and width else self.shape.heads

    @contextmanager
    def eager_attention(self, only_for: str = "") -> Iterator[None]:
        """Inside it attention forms its weights, in any dtype, in place of a library's kernel that has such a name."""
        kernel = self.config._attn_implementation or ""
        if only_for not in kernel or not any(word in kernel for word in ("sdpa", "flash", "flex")):
            yield
            return
        self.config._attn_implementation = "eager"
        try:
            yield
        finally:
            self.config._attn_implementation = kernel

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
        attention = _descendant(block, _ATTENTION, ("Attention",))
        mlp, shared = _descendant(block, _MLP, ("MLP", "MoE")), _descendant(block, _SHARED_MLP)
        if mlp is None or (shared is not None and shared in mlp.modules()):
            shared = None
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
        if "out" in matrices and shared is None:
            points["neurons"] = Point(matrices["out"].module, "input")
        if mlp is not None:
            last = mlp_after or (matrices["out"].module if _adds_stream(mlp) else mlp)
            points |= {
                "mlp_in": Point(mlp, "input", shared),
                "mlp": Point(last, "output", None if mlp_after else shared),
            }
        elif "out" in matrices:  # OPT's matrices stand in the block itself
            points["mlp_in"] = Point(matrices["in"].module, "input")
            points["mlp"] = Point(matrices["out"].module, "output")
        norm = _child(block, _ATTENTION_NORM)
        mlp_norm = _child(block, _MLP_NORM) or norm
        return Layer(
            block,
            attention,
            tuple(module for module in (mlp, shared) if module is not None),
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
        own.setdefault("resid", Point(block, "input"))
        for kind in own.keys() & {"attn", "mlp"}:
            # Where the block scales an output, its hook point fires only for TransformerLens's own hooks.
            if scaled := _child(block, (vars(block).get(f"scaled_{kind}_submodule") or "",)):
                own[kind] = Point(scaled, "output")
        norm, after = _child(block, ("ln1",)), None
        if "ln2_post" in block._modules:
            after = _child(block, ("ln1_post",)), block.ln2_post
        mlps = () if mlp is None else (mlp,)
        return Layer(
            block, attention, mlps, own, self._matrices(found), norm, _child(block, ("ln2",)) or norm, after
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


def _inputs(matrix: Matrix) -> int | None:
    module = unbridged(matrix.module)
    return getattr(module, "in_features", None) or getattr(module, "nx", None)


def _adds_stream(module: Module) -> bool:
    """As Bloom's and MPT's do, to their own output."""
    return "residual" in inspect.signature(module.forward).parameters


def _child(module: Module | None, names: tuple[str, ...]) -> Any:
    children = {} if module is None else _active(module)._modules
    return next((children[name] for name in names if children.get(name) is not None), None)


def _descendant(module: Module | None, names: tuple[str, ...], class_ending: tuple[str, ...] = ()) -> Any:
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
