"""The public `NeuronMask` class, and its file format. It imports no torch."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import cast

import numpy as np
import safetensors
import safetensors.numpy

from .._errors import ClaimError, brief, counted, suggestion
from .._files import MASK, write_output
from .._parts.names import parse
from .._parts.node import Node
from .._parts.shape import Shape
from .units import MATRICES, QKV, MaskUnits

FORMAT = 1
_KEY = "circuitlens_mask"


class NeuronMask:
    """Some neurons of one attention block or MLP, as circuit probing finds them.

    A neuron here is an output unit of one of the block's matrices. Get a mask from `find_mask` or
    `NeuronMask.load`. `len(mask)` counts its neurons, and `a & b` has the neurons that are in both masks.
    `claim.scores(without=mask)` ablates them, on any task and any model of the same shape.

    Parameters
    ----------
    block, shape, chosen
        The block, the model's sizes, and one vector of booleans for each matrix. `find_mask` and `load` supply
        these, and you do not need to.

    Examples
    --------
    >>> from pytest_circuitlens import Claim, Task, probing
    >>> words = {"X": ["Ann", "Bob"], "Y": ["Cy", "Di", "Ed"], "T": ["art", "golf", "hats"]}
    >>> pairs = Task.from_templates([{"clean": "ask {X} of {Y} about {T}", "answer": " {X}"}], words)
    >>> claim = Claim(model, pairs, ["attn0"])
    >>> mask = probing.find_mask(claim, "answer", epochs=2)
    >>> mask.block, list(mask.neurons)
    ('attn0', ['q', 'k', 'v', 'o'])
    >>> claim.scores(without=mask).shape
    (64,)
    """

    def __init__(self, block: Node, shape: Shape, chosen: Mapping[str, np.ndarray]) -> None:
        vectors = {name: np.array(chosen[name], bool) for name in MATRICES[block.kind] if name in chosen}
        self._units = MaskUnits(block, shape, vectors)

    @property
    def block(self) -> str:
        """The block's name, such as "attn6" or "m6"."""
        return str(self._units.block)

    @property
    def neurons(self) -> dict[str, tuple[int, ...]]:
        """The indices of the neurons in each matrix: q, k, v and o, or for an MLP in, out and perhaps gate."""
        return self._units.indices

    def only(self, matrix: str) -> NeuronMask:
        """Keep only the neurons in one matrix.

        Parameters
        ----------
        matrix : str
            A key of `neurons`, or `"qkv"` for the queries, keys and values together.

        Returns
        -------
        NeuronMask

        Examples
        --------
        >>> from pytest_circuitlens import Claim, Task, probing
        >>> words = {"X": ["Ann", "Bob"], "Y": ["Cy", "Di", "Ed"], "T": ["art", "golf", "hats"]}
        >>> pairs = Task.from_templates([{"clean": "ask {X} of {Y} about {T}", "answer": " {X}"}], words)
        >>> claim = Claim(model, pairs, ["attn0"])
        >>> mask = probing.find_mask(claim, "answer", epochs=2)
        >>> len(mask.only("qkv")) + len(mask.only("o")) == len(mask)
        True
        """
        known = list(self._units.chosen | self._units.pools())
        if matrix not in known:
            raise ClaimError(f"{self.block} has no matrix {brief(matrix)}. {suggestion(matrix, known)}")
        kept = QKV if matrix == "qkv" else (matrix,)
        return self._with({name: chosen & (name in kept) for name, chosen in self._units.chosen.items()})

    def overlap(self, other: NeuronMask) -> float:
        """The number of neurons in both masks, divided by the number in either.

        Parameters
        ----------
        other : NeuronMask
            A mask of the same block, in a model of the same shape.

        Returns
        -------
        float
            From 0 to 1. It is 0 if both masks are empty.

        Examples
        --------
        >>> from pytest_circuitlens import Claim, Task, probing
        >>> words = {"X": ["Ann", "Bob"], "Y": ["Cy", "Di", "Ed"], "T": ["art", "golf", "hats"]}
        >>> pairs = Task.from_templates([{"clean": "ask {X} of {Y} about {T}", "answer": " {X}"}], words)
        >>> claim = Claim(model, pairs, ["attn0"])
        >>> mask = probing.find_mask(claim, "answer", epochs=2)
        >>> mask.overlap(mask), mask.only("v").overlap(mask.only("o"))
        (1.0, 0.0)
        """
        shared = len(self & other)
        return shared / max(len(self) + len(other) - shared, 1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the mask as a safetensors file.

        The file has one vector of booleans for each matrix. Its metadata has the format (1), the block and the
        model's shape, under the key `circuitlens_mask`.

        Parameters
        ----------
        path : str or PathLike
            The file to write.

        Examples
        --------
        >>> from pytest_circuitlens import Claim, Task, probing
        >>> words = {"X": ["Ann", "Bob"], "Y": ["Cy", "Di", "Ed"], "T": ["art", "golf", "hats"]}
        >>> pairs = Task.from_templates([{"clean": "ask {X} of {Y} about {T}", "answer": " {X}"}], words)
        >>> claim = Claim(model, pairs, ["attn0"])
        >>> mask = probing.find_mask(claim, "answer", epochs=2)
        >>> mask.save("name.safetensors")
        >>> probing.NeuronMask.load("name.safetensors").block
        'attn0'
        """
        shape = {name: getattr(self._units.shape, name) for name in ("layers", "heads", "width", "parallel")}
        header = {"format": FORMAT, "block": self.block, "shape": shape}
        write_output(
            path, safetensors.numpy.save(self._units.chosen, metadata={_KEY: json.dumps(header)}), MASK
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> NeuronMask:
        """Read a mask that `save` wrote.

        Parameters
        ----------
        path : str or PathLike
            The file to read.

        Returns
        -------
        NeuronMask

        Raises
        ------
        ClaimError
            If the file is missing, is not a mask, or is in a newer format.

        Examples
        --------
        >>> from pytest_circuitlens import Claim, Task, probing
        >>> words = {"X": ["Ann", "Bob"], "Y": ["Cy", "Di", "Ed"], "T": ["art", "golf", "hats"]}
        >>> pairs = Task.from_templates([{"clean": "ask {X} of {Y} about {T}", "answer": " {X}"}], words)
        >>> claim = Claim(model, pairs, ["attn0"])
        >>> mask = probing.find_mask(claim, "answer", epochs=2)
        >>> mask.save("name.safetensors")
        >>> probing.NeuronMask.load("name.safetensors") == mask
        True
        """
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
        if self._units.layout != other._units.layout:
            raise ClaimError(
                f"One mask is for {self.block} of a model with {self._units.shape}, the other for {other.block} of "
                f"one with {other._units.shape}. Compare masks of the same block in models of the same size."
            )
        return self._with(
            {name: chosen & other._units.chosen[name] for name, chosen in self._units.chosen.items()}
        )

    def __len__(self) -> int:
        return sum(int(chosen.sum()) for chosen in self._units.chosen.values())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, NeuronMask)
            and self._units.layout == other._units.layout
            and self.neurons == other.neurons
        )

    def __hash__(self) -> int:
        return hash((self._units.block, *self.neurons.values()))

    def __repr__(self) -> str:
        counts = (f"{name} {chosen.sum()}/{len(chosen)}" for name, chosen in self._units.chosen.items())
        return f"<NeuronMask: {counted(len(self), 'neuron')} of {self.block} ({', '.join(counts)})>"

    def _with(self, chosen: Mapping[str, np.ndarray]) -> NeuronMask:
        return NeuronMask(self._units.block, self._units.shape, chosen)


def units_of(mask: NeuronMask) -> MaskUnits:
    """The mask's data, for the rest of the package."""
    return mask._units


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
        block = cast(Node, parse(header.get("block"))[0].part)
    except ClaimError:
        block = None
    if block is None or block.kind not in MATRICES or block.layer >= shape.layers:
        raise ValueError(f"{brief(header.get('block'))} is no block of its model")
    return block, shape


def _check_vectors(block: Node, chosen: Mapping[str, np.ndarray]) -> None:
    known = set(MATRICES[block.kind])
    if not known - {"gate"} <= chosen.keys() <= known:
        raise ValueError(f"{block} does not have the matrices {brief(sorted(chosen))}")
    if any(vector.dtype != bool or vector.ndim != 1 for vector in chosen.values()):
        raise ValueError("its tensors are not vectors of booleans")
