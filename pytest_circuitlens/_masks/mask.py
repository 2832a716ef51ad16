"""NeuronMask: some neurons of one block, and the file that holds them. Imports no torch."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from .._errors import ClaimError, brief, counted, suggestion
from .._files import MASK, write_output
from .._spec.components import Node, Shape, parse
from .._spec.run import Silenced

FORMAT = 1
_KEY = "circuitlens_mask"
_MATRICES = {"attn": ("q", "k", "v", "o"), "mlp": ("gate", "in", "out")}
_QKV = ("q", "k", "v")


class NeuronMask:
    """Neurons of one block: output units of its matrices. `find_mask` and `NeuronMask.load` make one.

    `len` counts the neurons, and `a & b` has those in both.
    """

    def __init__(self, block: Node, shape: Shape, chosen: Mapping[str, np.ndarray]) -> None:
        self._block, self._shape = block, shape
        self._chosen = {
            name: np.array(chosen[name], bool) for name in _MATRICES[block.kind] if name in chosen
        }

    @property
    def block(self) -> str:
        """The block's name, such as "attn6" or "m6"."""
        return str(self._block)

    @property
    def neurons(self) -> dict[str, tuple[int, ...]]:
        """The units in each matrix: q, k, v and o in attention; in, out and perhaps gate in an MLP."""
        return {name: tuple(np.flatnonzero(chosen).tolist()) for name, chosen in self._chosen.items()}

    def only(self, matrix: str) -> NeuronMask:
        """The part in one matrix. "qkv" stands for the queries, keys and values together."""
        known = list(self._chosen | self._pools())
        if matrix not in known:
            raise ClaimError(f"{self.block} has no matrix {brief(matrix)}. {suggestion(matrix, known)}")
        kept = _QKV if matrix == "qkv" else (matrix,)
        return self._with({name: chosen & (name in kept) for name, chosen in self._chosen.items()})

    def overlap(self, other: NeuronMask) -> float:
        """The neurons in both masks as a share of those in either; 0 if there are none."""
        shared = len(self & other)
        return shared / max(len(self) + len(other) - shared, 1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file with one vector of booleans a matrix."""
        shape = {name: getattr(self._shape, name) for name in ("layers", "heads", "width", "parallel")}
        header = {"format": FORMAT, "block": self.block, "shape": shape}
        write_output(path, safetensors.numpy.save(self._chosen, metadata={_KEY: json.dumps(header)}), MASK)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> NeuronMask:
        """Read a file that `save` wrote."""
        hint = "Give a file that NeuronMask.save wrote."
        if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
            raise ClaimError(f"There is no mask file {path}. {hint}")
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                block, shape = _read_header(file.metadata() or {}, path)
                chosen = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - no mapping
            _check_vectors(block, chosen)
        except ClaimError:
            raise
        except (safetensors.SafetensorError, OSError, ValueError, TypeError, RecursionError) as error:
            raise ClaimError(f"{path} is not a mask file: {error}. {hint}") from None
        return cls(block, shape, chosen)

    def __and__(self, other: NeuronMask) -> NeuronMask:
        if not isinstance(other, NeuronMask):
            raise ClaimError(f"A mask overlaps with another mask, not with {brief(other)}.")
        if self._layout != other._layout:
            raise ClaimError(
                f"One mask is for {self.block} of a model with {self._shape}, the other for {other.block} of "
                f"one with {other._shape}. Compare masks of the same block in models of the same size."
            )
        return self._with({name: chosen & other._chosen[name] for name, chosen in self._chosen.items()})

    def __len__(self) -> int:
        return sum(int(chosen.sum()) for chosen in self._chosen.values())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, NeuronMask) and self._layout == other._layout and self.neurons == other.neurons
        )

    def __hash__(self) -> int:
        return hash((self._block, *self.neurons.values()))

    def __repr__(self) -> str:
        counts = (f"{name} {chosen.sum()}/{len(chosen)}" for name, chosen in self._chosen.items())
        return f"<NeuronMask: {counted(len(self), 'neuron')} of {self.block} ({', '.join(counts)})>"

    @property
    def _layout(self) -> tuple[Any, ...]:
        return self._block, self._shape, {name: len(chosen) for name, chosen in self._chosen.items()}

    def _with(self, chosen: Mapping[str, np.ndarray]) -> NeuronMask:
        return NeuronMask(self._block, self._shape, chosen)

    def _neurons(self, shape: Shape) -> tuple[Silenced, ...]:
        """What a run ablates, in a model of this shape."""
        if shape != self._shape:
            raise ClaimError(
                f"The mask was found in a model with {self._shape}, and this one has {shape}. "
                "Use it on the model that it was found in, or find a mask in this one."
            )
        return tuple(
            Silenced(self._block.layer, name, units) for name, units in self.neurons.items() if units
        )

    def _check_matrices(self, sizes: Mapping[str, int]) -> None:
        """`sizes` are the output units of each matrix in the mask's layer of the model to be run."""
        own = {name: len(chosen) for name, chosen in self._chosen.items()}
        theirs = {name: sizes[name] for name in _MATRICES[self._block.kind] if name in sizes}
        if own != theirs:
            raise ClaimError(
                f"The mask was found in a model whose {self.block} has the matrices {own}, and this one's "
                f"has {theirs}. Use it on the model that it was found in, or find a mask in this one."
            )

    def _whole_block(self) -> NeuronMask:
        return self._with({name: np.ones_like(chosen) for name, chosen in self._chosen.items()})

    def _pools(self) -> dict[str, np.ndarray]:
        """The matrices as controls see them, with queries, keys and values as one."""
        if self._block.kind == "mlp":
            return self._chosen
        return {"qkv": np.concatenate([self._chosen[name] for name in _QKV]), "o": self._chosen["o"]}

    def _crowded(self) -> list[str]:
        """The matrices in which too few neurons are left to draw a control from."""
        return [name for name, chosen in self._pools().items() if 2 * chosen.sum() > len(chosen)]

    def _control(self, rng: np.random.Generator) -> NeuronMask:
        """As many other neurons in each matrix, drawn at random."""
        drawn = {}
        for name, chosen in self._pools().items():
            drawn[name] = np.zeros_like(chosen)
            drawn[name][rng.choice(np.flatnonzero(~chosen), chosen.sum(), replace=False)] = True
        if "qkv" in drawn:
            ends = np.cumsum([len(self._chosen[name]) for name in _QKV])
            drawn.update(zip(_QKV, np.split(drawn.pop("qkv"), ends[:-1]), strict=True))
        return self._with(drawn)


def _read_header(metadata: Mapping[str, str], path: object) -> tuple[Node, Shape]:
    header = json.loads(metadata.get(_KEY, "null"))
    if not isinstance(header, dict) or type(header.get("format")) is not int:
        raise ValueError("it has no mask header")
    if header["format"] != FORMAT:
        raise ClaimError(
            f"{path} has mask format {header['format']}, and this version reads format {FORMAT}. "
            "Upgrade pytest-circuitlens."
        )
    shape = Shape(**header.get("shape", {}))
    try:
        block = parse(header.get("block"))[0].component
    except ClaimError:
        block = None
    if not isinstance(block, Node) or block.kind not in _MATRICES or block.layer >= shape.layers:
        raise ValueError(f"{brief(header.get('block'))} is no block of its model")
    return block, shape


def _check_vectors(block: Node, chosen: Mapping[str, np.ndarray]) -> None:
    known = set(_MATRICES[block.kind])
    if not known - {"gate"} <= chosen.keys() <= known:
        raise ValueError(f"{block} does not have the matrices {brief(sorted(chosen))}")
    if any(vector.dtype != bool or vector.ndim != 1 for vector in chosen.values()):
        raise ValueError("its tensors are not vectors of booleans")
