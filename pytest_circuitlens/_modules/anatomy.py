"""Anatomy: a model as the engines use it, with a place to hook for each site and a way to run it.

No module is rewritten. A run is the model's own forward pass with torch hooks at these places, so the user's
adapters, hooks and subclasses all take part.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .._errors import ClaimError
from .._parts.shape import Shape
from .._parts.site import SITE_KINDS, Site
from .families import shape_of
from .layers import ATTENTION_MATRICES, Layer, Matrix
from .point import Point, Reached
from .precision import wide_pass
from .routing import fast_products
from .wrappers import ModelView

_HEAD_WIDTH = ("v_head_dim", "head_dim", "head_size")


class Anatomy:
    """The layers of one model, and its forward pass. Building one refuses a model whose layers cannot be found."""

    def __init__(self, view: ModelView) -> None:
        view.require_one_model()
        self.view, self.model, self.core, self.config = view, view.model, view.core, view.config
        self.layers, self.final_norm, self.unembed = view.stack()

    @cached_property
    def shape(self) -> Shape:
        """The model's sizes, and the sites that its layers lack."""
        absent = [
            Site(kind, n)
            for n, layer in enumerate(self.layers)
            for kind in SITE_KINDS
            if kind not in layer.points
        ]
        stated = shape_of(self.config)
        neurons = next(
            (layer.matrices["out"].in_features for layer in self.layers if "out" in layer.matrices), None
        )
        return replace(stated, absent=tuple(absent), neurons=neurons or stated.neurons)

    @property
    def d_head(self) -> int:
        return self.shape.d_head

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.view.dtype

    @cached_property
    def device(self) -> torch.device:
        return self.view.device

    def original(self, module: Any) -> Any:
        """The model's own module, which has the weights and settings, for a module of `layers`."""
        return self.view.original(module)

    def matrix(self, module: Any) -> Matrix:
        return Matrix(module, wrapped=self.original(module))

    def logits(self, tokens: Tensor, **options: Any) -> Tensor:
        """Run the model's own forward pass, in at least float32. Returns [prompts, positions, vocabulary]."""
        tokens, taken = tokens.to(self.device), self._signature.parameters
        if hasattr(self.core, "config") and any(
            p.name == "use_cache" or p.kind == p.VAR_KEYWORD for p in taken.values()
        ):
            options["use_cache"] = "past_key_values" in options
        if "attention_mask" in taken and taken["attention_mask"].default is inspect.Parameter.empty:
            options.setdefault("attention_mask", torch.ones_like(tokens))
        if self.dtype.itemsize < 4:
            with self.eager_attention(only_for="flash"):  # flash attention takes only half precision
                output = wide_pass(partial(self.model, tokens, **options), self.dtype)
        else:
            with self.fast_products():
                output = self.model(tokens, **options)
        return output if isinstance(output, Tensor) else getattr(output, "logits", output[0])

    def fast_products(self) -> AbstractContextManager[Any]:
        """`logits` enters this itself. Enter it first only to put another torch function mode inside it."""
        return fast_products(self._largest_weight, self.core.parameters())

    def activation(self, tokens: Tensor, point: Point) -> Tensor:
        """Run the forward pass as far as `point`, and return the activation there."""

        def stop(value: Tensor) -> Tensor:
            raise Reached(value)

        try:
            with point.hook(stop):
                self.logits(tokens)
        except Reached as reached:
            return reached.args[0]
        raise ClaimError(
            f"The forward pass skipped its {type(point.module).__name__}. Give a model that runs every block."
        )

    def point(self, site: Site) -> Point:
        """Where to hook this site. A site that cannot be ablated on its own is refused."""
        if site.layer == len(self.layers):  # the residual stream after the last block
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
        """Refuse a layer whose number of neurons, or width of head outputs, differs from the first layer's."""
        matrix = self.layers[site.layer].matrices.get("o" if site.kind == "z" else "out")
        if (width := matrix and matrix.in_features) and width != self.shape.width_of(site):
            raise ClaimError(
                f"The site {site} has width {width}, and elsewhere in the model {self.shape.width_of(site)}, so its "
                "units have no names. Name whole heads or MLPs there, or parts of other layers."
            )

    def other_reader(self, layer: Layer) -> str | None:
        """The name of a matrix in attention, other than q, k and v, that reads the residual stream, such as a gate."""
        known = {name for names in ATTENTION_MATRICES.values() for name in names}
        for name, child in self.original(layer.attention).named_children():
            reads = (getattr(module, "in_features", None) for module in child.modules())
            own = any(matrix.module in child.modules() for matrix in layer.matrices.values())
            if name not in known and not own and self.config.hidden_size in reads:
                return name
        return None

    def _heads_in(self, layer: Layer) -> int:
        own = {} if layer.attention is None else vars(self.original(layer.attention))
        head = next((own[name] for name in _HEAD_WIDTH if isinstance(own.get(name), int)), None)
        width = "o" in layer.matrices and layer.matrices["o"].in_features
        return width // head if head and width else self.shape.heads

    @contextmanager
    def eager_attention(self, only_for: str = "") -> Iterator[None]:
        """Use eager attention in the block, which exposes the attention weights and takes any dtype.

        With `only_for`, only a kernel that has this word in its name is replaced.
        """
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
    def _largest_weight(self) -> Tensor:
        return max(self.core.parameters(), key=lambda weight: weight.numel() * (weight.dim() == 2))

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.model.forward)
