"""Finding a Hugging Face model's blocks, and the attention, MLP, norms and matrices in each, by their names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._errors import ModelUnavailable
from .families import family_of, shape_of
from .point import Point

# The names that transformers uses for each module. If a block has two of them, the earlier name here wins.
_ATTENTION = ("self_attn", "attn", "attention", "self_attention")
_MLP = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "mlp_block")
_SHARED_MLP = ("shared_mlp",)  # a shared expert, which runs beside the routed ones
ATTENTION_MATRICES = {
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
    """One weight matrix. Its module may multiply by several matrices that are fused into one."""

    module: Module  # the one to hook
    # From the number of the module's outputs, the outputs that belong to this matrix.
    units: Callable[[int], slice | Tensor] = lambda width: slice(None)
    wrapped: Module | None = None  # the model's own module, if `module` only stands in for it

    @property
    def original(self) -> Any:
        """The module that holds the weights."""
        return self.module if self.wrapped is None else self.wrapped

    @property
    def in_features(self) -> int | None:
        return getattr(self.original, "in_features", None) or getattr(self.original, "nx", None)


@dataclass(frozen=True, eq=False)
class Layer:
    """The modules of one block. In a hybrid model, a layer may have no attention or no MLP."""

    block: Module
    attention: Module | None
    mlps: tuple[Module, ...]  # routed experts and a shared expert count as one MLP
    points: dict[str, Point]  # where to hook each kind of site, and "mlp_in"
    matrices: dict[str, Matrix]  # q, k, v, o, in, gate and out
    attention_norm: Module | None
    mlp_norm: Module | None
    norms_after: tuple[Module, Module] | None  # on the outputs of attention and the MLP, in Gemma and OLMo


class Stack(NamedTuple):
    """A model's layers, and the modules that turn the last layer's output into logits."""

    layers: list[Layer]
    final_norm: Any
    unembed: Any


def find_stack(core: Any, config: Any) -> Stack:
    decoder, blocks = _blocks(core, config)
    layers = [_layer(block, config) for block in blocks]
    return Stack(layers, named_child(decoder, _FINAL_NORM), core.get_output_embeddings())


def _blocks(core: Module, config: Any) -> tuple[Module, torch.nn.ModuleList]:
    count = shape_of(config).layers
    for name, module in core.named_modules():
        is_stack = isinstance(module, torch.nn.ModuleList) and len(module) == count
        if is_stack and not any(word in name for word in ("vision", "visual", "audio")):
            return core.get_submodule(name.rpartition(".")[0]), module
    raise ModelUnavailable(
        f"The {type(core).__name__} has no list of {count} blocks, as its configuration's "
        "num_hidden_layers says. If you added or removed blocks, set that to their number."
    )


def _layer(block: Module, config: Any) -> Layer:
    attention = _descendant(block, _ATTENTION, ("Attention",))
    mlp, shared = _descendant(block, _MLP, ("MLP", "MoE")), _descendant(block, _SHARED_MLP)
    if mlp is None or (shared is not None and shared in mlp.modules()):
        shared = None
    matrices = split_fused(
        {name: _descendant(attention, names) for name, names in ATTENTION_MATRICES.items()}
        | {name: named_child(block if mlp is None else mlp, names) for name, names in _MLP_MATRICES.items()},
        config,
    )
    points, after = {"resid": Point(block, "input")}, None
    # In Gemma and OLMo, post_attention_layernorm is applied to attention's output. Elsewhere it is the MLP's norm.
    if mlp_after := named_child(block, _NORM_AFTER_MLP):
        after = named_child(block, _NORM_AFTER_ATTENTION), mlp_after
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
    elif "out" in matrices:  # OPT has no MLP module, and keeps its matrices in the block
        points["mlp_in"] = Point(matrices["in"].module, "input")
        points["mlp"] = Point(matrices["out"].module, "output")
    norm = named_child(block, _ATTENTION_NORM)
    mlp_norm = named_child(block, _MLP_NORM) or norm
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


def split_fused(modules: dict[str, Module | None], config: Any) -> dict[str, Matrix]:
    """Give each matrix an entry of its own, so that "qkv" becomes "q", "k" and "v"."""
    matrices = {name: Matrix(module) for name, module in modules.items() if module is not None}
    if (fused := matrices.pop("qkv", None)) and "q" not in matrices and family_of(config).fused:
        matrices |= {port: Matrix(fused.module, partial(_fused_units, config, port)) for port in "qkv"}
    if fused := matrices.pop("gate_in", None):
        matrices["gate"] = Matrix(fused.module, lambda width: slice(width // 2))
        matrices["in"] = Matrix(fused.module, lambda width: slice(width // 2, None))
    return {name: matrices[name] for name in (*ATTENTION_MATRICES, *_MLP_MATRICES) if name in matrices}


def _fused_units(config: Any, port: str, width: int) -> slice | Tensor:
    order, pieces = family_of(config).fused  # type: ignore[misc]
    d_head = shape_of(config).d_head
    queries = config.num_attention_heads * d_head
    keys = (width - queries) // 2
    pieces = keys // d_head if pieces == "key heads" else pieces
    sizes = [(queries if name == "q" else keys) // pieces for name in order]
    units = torch.arange(width).view(pieces, -1).split(sizes, 1)[order.index(port)].flatten()
    return slice(int(units[0]), int(units[-1]) + 1) if pieces == 1 else units


def _adds_stream(module: Module) -> bool:
    """Whether the module adds the residual stream to its own output, as in Bloom and MPT."""
    return "residual" in inspect.signature(module.forward).parameters


def named_child(module: Module | None, names: tuple[str, ...]) -> Any:
    """The module's child that has the first of these names, or None."""
    children = {} if module is None else _active(module)._modules
    return next((children[name] for name in names if children.get(name) is not None), None)


def _descendant(module: Module | None, names: tuple[str, ...], class_ending: tuple[str, ...] = ()) -> Any:
    """The nearest descendant with one of these names, or else with such a class name. Users may wrap blocks."""
    named = (child for parent in _breadth_first(module) if (child := named_child(parent, names)) is not None)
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
    """For a module in peft's `modules_to_save`, the copy that runs. Any other module is returned as it is."""
    if (copies := module._modules.get("modules_to_save")) is None:
        return module
    chosen = [name for name in module.active_adapters if name in copies and not module.disable_adapters]
    return copies[chosen[0]] if chosen else module.original_module
