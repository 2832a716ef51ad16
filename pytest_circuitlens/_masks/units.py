"""The data behind a `NeuronMask`, and what the metrics do with it. It imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._errors import ClaimError
from .._parts.node import Node
from .._parts.shape import Shape
from .._spec.run import Silenced

MATRICES = {"attn": ("q", "k", "v", "o"), "mlp": ("gate", "in", "out")}
QKV = ("q", "k", "v")


@dataclass(frozen=True, eq=False)
class MaskUnits:
    """Some output units of one block's matrices. `units_of(mask)` returns it."""

    block: Node
    shape: Shape  # of the model that the mask was found in
    chosen: dict[str, np.ndarray]  # for each matrix, one boolean for each output unit

    @property
    def indices(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(np.flatnonzero(chosen).tolist()) for name, chosen in self.chosen.items()}

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(chosen) for name, chosen in self.chosen.items()}

    @property
    def layout(self) -> tuple[Any, ...]:
        """Two masks can be compared if this is equal."""
        return self.block, self.shape, self.sizes

    def silenced(self, shape: Shape) -> tuple[Silenced, ...]:
        """The units for a run to ablate. A model of another shape is refused."""
        if shape != self.shape:
            raise ClaimError(
                f"The mask was found in a model with {self.shape}, and this one has {shape}. "
                "Use it on the model that it was found in, or find a mask in this one."
            )
        return tuple(Silenced(self.block.layer, name, units) for name, units in self.indices.items() if units)

    def check_matrices(self, sizes: Mapping[str, int]) -> None:
        """Refuse a model whose matrices in the mask's layer have other numbers of output units."""
        theirs = {name: sizes[name] for name in MATRICES[self.block.kind] if name in sizes}
        if self.sizes != theirs:
            raise ClaimError(
                f"The mask was found in a model whose {self.block} has the matrices {self.sizes}, and this one's "
                f"has {theirs}. Use it on the model that it was found in, or find a mask in this one."
            )

    def whole_block(self) -> MaskUnits:
        return replace(self, chosen={name: np.ones_like(chosen) for name, chosen in self.chosen.items()})

    def pools(self) -> dict[str, np.ndarray]:
        """The sets of units that a control is drawn from. Queries, keys and values count as one set."""
        if self.block.kind == "mlp":
            return self.chosen
        return {"qkv": np.concatenate([self.chosen[name] for name in QKV]), "o": self.chosen["o"]}

    def crowded(self) -> list[str]:
        """The pools in which the mask has over half of the units, which leaves too few for a control."""
        return [name for name, chosen in self.pools().items() if 2 * chosen.sum() > len(chosen)]

    def control(self, rng: np.random.Generator) -> MaskUnits:
        """Draw as many units from each pool as the mask has there, from those that it does not have."""
        drawn = {}
        for name, chosen in self.pools().items():
            drawn[name] = np.zeros_like(chosen)
            drawn[name][rng.choice(np.flatnonzero(~chosen), chosen.sum(), replace=False)] = True
        if "qkv" in drawn:
            ends = np.cumsum([self.sizes[name] for name in QKV])
            drawn.update(zip(QKV, np.split(drawn.pop("qkv"), ends[:-1]), strict=True))
        return replace(self, chosen={name: drawn[name] for name in self.chosen})
