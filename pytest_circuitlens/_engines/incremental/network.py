"""Network: a GPT-2, NeoX or Llama-like model as plain matrices, read from its modules."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._modules.anatomy import Anatomy, Layer, Matrix, unbridged
from ..._modules.families import family_of
from ..._spec.run import Silenced
from ..linear import Linear, worth_packing
from .scratch import Scratch

ACTIVATED_AT_ONCE = 2**17  # numbers; few enough to stay in a core's own cache


def longest_exact_prompt(config: Any) -> float:
    """Past this many tokens a sliding window or a stretching rotary embedding sets in, which Network lacks."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [getattr(config, "sliding_window", None)]
    if rope.get("rope_type") in ("dynamic", "longrope"):
        limits.append(rope.get("original_max_position_embeddings") or config.max_position_embeddings)
    return min(filter(None, limits), default=float("inf"))


@dataclass(frozen=True, eq=False)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    centres: bool  # LayerNorm; else RMSNorm

    @classmethod
    def of(cls, component: Any) -> Norm:
        module = unbridged(component)
        if isinstance(module, torch.nn.LayerNorm):
            return cls(
                module.weight.detach(),
                None if module.bias is None else module.bias.detach(),
                module.eps,
                True,
            )
        return cls(module.weight.detach(), None, module.variance_epsilon, False)

    def __call__(self, x: Tensor) -> Tensor:
        if self.centres:
            return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
        return (x * self.scale(x)).to(x.dtype).mul_(self.weight)

    # A norm is `linear_part(x) * scale(x) + bias`, which lets a product be taken before the scaling.

    def scale(self, x: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        spread = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide).square() / x.shape[-1]
        if self.centres:
            spread -= x.mean(-1, keepdim=True, dtype=wide).square()
        return torch.rsqrt(spread.clamp_(min=0) + self.eps)

    def linear_part(self, x: Tensor) -> Tensor:
        return (x - x.mean(-1, keepdim=True) if self.centres else x) * self.weight

    def folded_into(self, weight: Tensor) -> Tensor:
        """The matrices, [..., outputs, inputs], that do the linear part and then `weight`."""
        weight = weight * self.weight
        return weight.sub_(weight.mean(-1, keepdim=True)) if self.centres else weight


@dataclass(frozen=True, eq=False)
class Rotation:
    """The rotary embedding at each token's position. It turns the first 2 × `half` dimensions of a head."""

    cos: Tensor  # [tokens, 1, half]
    sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """It overwrites `x`, unless a gradient needs it."""
        half = self.cos.shape[-1]
        first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        turned = (first * self.cos).addcmul_(second, self.sin, value=-1)
        if x.requires_grad:
            return torch.cat([turned, second * self.cos + first * self.sin, rest], -1)
        second.mul_(self.cos).addcmul_(first, self.sin)
        first.copy_(turned)
        return x


@dataclass(frozen=True, eq=False)
class Block:
    attention_norm: Norm
    mlp_norm: Norm
    matrices: dict[str, Linear]  # q, k, v, o, in, out, and gate if the MLP has one
    head_norms: dict[str, Norm]  # on each head's q and k, in the models that have them
    activation: Callable[[Tensor], Tensor]
    d_head: int
    scale: float  # of the attention scores
    scratch: Scratch  # shared by all of a network's blocks
    transient: bool = False  # whether a matrix's output may be overwritten by its next

    def apply(self, name: str, x: Tensor) -> Tensor:
        """One matrix on [rows, inputs]."""
        matrix = self.matrices[name]
        if self.transient or name in self.mlp_inputs:
            return matrix(x, self.scratch.take(name, x, len(x), len(matrix.weight)))
        return matrix(x)

    def project(self, port: str, normed: Tensor, rotation: Rotation | None) -> Tensor:
        """Queries, keys or values: [tokens, heads, d_head]. Keys and values may have fewer heads."""
        return self.position(port, self.apply(port, normed).unflatten(-1, (-1, self.d_head)), rotation)

    def position(self, port: str, projected: Tensor, rotation: Rotation | None) -> Tensor:
        """What happens to [tokens, heads, d_head], which it may overwrite, between matrix and attention."""
        if port in self.head_norms:
            projected = self.head_norms[port](projected)
        return projected if rotation is None or port == "v" else rotation(projected)

    def mlp(self, x: Tensor) -> Tensor:
        return self.apply("out", self.neurons(x))

    def neurons(self, x: Tensor) -> Tensor:
        """What the MLP's last matrix reads, [rows, d_mlp], valid until the next call."""
        normed = self.mlp_norm(x)
        return self.activated({name: self.apply(name, normed) for name in self.mlp_inputs})

    @property
    def mlp_inputs(self) -> tuple[str, ...]:
        return ("in", "gate") if "gate" in self.matrices else ("in",)

    def activate(self, hidden: Mapping[str, Tensor]) -> Tensor:
        """What the MLP's last matrix reads, from the outputs of its `mlp_inputs`, which it may overwrite."""
        if "gate" not in hidden:
            return self.activation(hidden["in"])
        values, gates = hidden["in"], self.activation(hidden["gate"])
        return values * gates if values.requires_grad else values.mul_(gates)

    def activated(self, hidden: Mapping[str, Tensor]) -> Tensor:
        """`activate`, a few rows at a time and in place."""
        values = hidden["in"]
        step = max(1, ACTIVATED_AT_ONCE // values.shape[1]) if values.is_cpu else len(values)
        for parts in zip(*(tensor.split(step) for tensor in hidden.values()), strict=True):
            rows = dict(zip(hidden, parts, strict=True))
            rows["in"].copy_(self.activate(rows))  # free where that worked in place
        return values

    def with_heads(self, heads: Tensor, key_heads: Tensor) -> Block:
        """A block whose q, k and v give only these query heads, and for each the key head that it reads."""
        within = torch.arange(self.d_head, device=heads.device)
        units = {"q": heads, "k": key_heads, "v": key_heads}
        parts = {
            p: self.matrices[p].part((units[p][:, None] * self.d_head + within).flatten()) for p in units
        }
        return replace(self, matrices=self.matrices | parts)

    def for_pass(self, neurons: Iterable[Silenced]) -> Block:
        """Transient, and with these neurons silenced."""
        silenced = {group.matrix: self.matrices[group.matrix].without(group.units) for group in neurons}
        return replace(self, matrices=self.matrices | silenced, transient=True)


class Network:
    def __init__(self, anatomy: Anatomy, *, packed: bool | None = None) -> None:
        config, decoder = anatomy.config, anatomy.core.base_model
        if packed is None:
            size = sum(parameter.nbytes for parameter in anatomy.core.parameters())
            packed = worth_packing(Linear.of(anatomy.layers[0].matrices["out"]), size)
        activation = _activation(getattr(config, family_of(config).activation))
        self.scratch = Scratch()
        self.blocks = [
            _block(layer, activation, anatomy.d_head, packed, self.scratch) for layer in anatomy.layers
        ]
        self.heads, self.parallel = anatomy.shape.heads, anatomy.shape.parallel
        self.final_norm = Norm.of(anatomy.final_norm)
        self.unembed = Linear.of(Matrix(anatomy.unembed), packed=packed)
        self._token_vectors = unbridged(anatomy.core.get_input_embeddings()).weight.detach()
        self.device = self._token_vectors.device
        self._position_vectors = self._rotary = None
        if hasattr(decoder, "wpe"):
            self._position_vectors = unbridged(decoder.wpe).weight.detach()
        else:
            self._rotary = unbridged(decoder.rotary_emb)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self._token_vectors[tokens]
        return x if self._position_vectors is None else x + self._position_vectors[positions]

    def rotation(self, positions: Tensor) -> Rotation | None:
        if self._rotary is None:
            return None
        angles = positions[:, None, None].float() * self._rotary.inv_freq.float()
        gain, dtype = self._rotary.attention_scaling, self._token_vectors.dtype
        return Rotation((angles.cos() * gain).to(dtype), (angles.sin() * gain).to(dtype))


def _block(
    layer: Layer, activation: Callable[[Tensor], Tensor], d_head: int, packed: bool, scratch: Scratch
) -> Block:
    attention = unbridged(layer.attention)
    return Block(
        attention_norm=Norm.of(layer.attention_norm),
        mlp_norm=Norm.of(layer.mlp_norm),
        matrices={name: Linear.of(matrix, packed=packed) for name, matrix in layer.matrices.items()},
        head_norms={
            port: Norm.of(getattr(attention, f"{port}_norm"))
            for port in "qk"
            if hasattr(attention, f"{port}_norm")
        },
        activation=activation,
        d_head=d_head,
        scale=attention.scaling,
        scratch=scratch,
    )


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    from transformers.activations import ACT2FN

    return _tanh_gelu if name in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh") else ACT2FN[name]


def _tanh_gelu(x: Tensor) -> Tensor:
    if x.requires_grad or x.device.type != "cpu" or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    # The same function, as (1 + tanh(u)) / 2 = 1 / (1 + e^-2u); torch's tanh is several times slower on a CPU.
    gain = -2 * (2 / math.pi) ** 0.5 / math.log(2)
    return x.div_(torch.addcmul(x.new_tensor(gain), x, x, value=gain * 0.044715).mul_(x).exp2_().add_(1))
