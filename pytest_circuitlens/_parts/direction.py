"""Direction: a vector or a subspace of the activations at some sites, as a part of a circuit."""

from __future__ import annotations

import json
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import xxhash

from .._deferred import np
from .._errors import ClaimError, brief, plain
from .._files import DIRECTION, write_output
from .files.vectors import as_array, read_layers, read_vector, row_of
from .position import Position, parse_position
from .site import SITE_KINDS, Site, parse_site

FORMAT = 1
_KEY = "circuitlens_direction"
Sites = str | Site | Sequence[str | Site]
Place = str | int | Position | None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Direction:
    """A vector [d] or a subspace [k, d]. Ablation uses its span, and steering uses it as given.

    `site` is a name such as "resid6", a list of them, or "all" for the stream at every layer. With no `position` it
    is at every position. Given another Direction, it keeps what is not changed.
    Two directions are equal when their numbers, sites and position are.
    """

    kind: ClassVar[str] = "direction"
    vector: np.ndarray
    sites: tuple[Site, ...] | Literal["all"]
    position: Position | None
    name: str
    fitted_on: frozenset[str]  # the identities of the prompts that it was fitted on

    def __init__(
        self,
        vector: Any,
        site: Sites | None = None,
        position: Place = None,
        *,
        name: str | None = None,
        fitted_on: Iterable[str] = (),
    ) -> None:
        if isinstance(vector, Direction):
            site = vector.sites if site is None else site
            position = vector.position if position is None else position
            vector, name, fitted_on = vector.vector, name or vector.name, {*vector.fitted_on, *fitted_on}
        vars(self).update(
            vector=_checked(vector, f"The direction {name}" if name else "The direction"),
            sites=_sites(site),
            position=as_position(position),
            name=as_name(name, "direction"),
            fitted_on=frozenset(fitted_on),
        )

    @property
    def width(self) -> int:
        return self.vector.shape[-1]

    @cached_property
    def basis(self) -> np.ndarray:
        """Orthonormal rows [rank, d] with the vector's span. For one vector, that vector at unit length."""
        return self.span_of(np.atleast_2d(self.vector))

    @staticmethod
    def span_of(vectors: np.ndarray) -> np.ndarray:
        rows = vectors.astype(np.float64)
        rows = rows[rows.any(axis=1)]
        rows /= np.abs(rows).max(axis=1, keepdims=True)  # so that the squares neither overflow nor vanish
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        if len(rows) > 1:
            _, lengths, axes = np.linalg.svd(rows, full_matrices=False)
            # A row that differs from a sum of the others only by float32's rounding adds no dimension.
            rows = axes[lengths > 4 * np.finfo(np.float32).eps * len(rows) ** 0.5]
        return _read_only(rows)

    @cached_property
    def digest(self) -> str:
        """Of all that a run depends on: the numbers, the sites and the position."""
        place = repr((self.vector.shape, self.site_names, str(self.position or ""))).encode()
        return xxhash.xxh3_128_hexdigest(place + (self.vector.astype("<f8") + 0.0).tobytes())

    def _has_a_row_a_layer(self, layers: int) -> bool:
        """Whether its rows are as many as a file of one vector a layer has, with or without the stream's two ends."""
        rows = len(self.vector) if self.vector.ndim == 2 else 1
        return rows > 1 and (rows - layers in (0, 1) or rows == layers - 1 > 3)

    def at(self, position: Place) -> Self:
        """The same direction at one position, or with None at every position."""
        return type(self)(self.vector, self.sites, position, name=self.name, fitted_on=self.fitted_on)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        site: Sites | None = None,
        position: Place = None,
        *,
        key: str | int | None = None,
        row: int | Sequence[int] | None = None,
        name: str | None = None,
    ) -> Self:
        """Read the .json, .npy, .safetensors or .pt file at `path`, as a direction at this `site` and `position`.

        `key` picks one of several arrays, and `row` one vector of an array, with a tuple for several axes. `name` is
        what reports call it. A file that `save` wrote has its own sites and position, for those that are not given.
        """
        vector, metadata = read_vector(file := _file(path), key)
        vector = vector if row is None else row_of(vector, row, file)
        saved = _header(metadata, file)
        site = saved["site"] if site is None else site
        position = saved["position"] if position is None else position
        vector = _checked(vector, f"The direction in {file}")
        name = file.stem if name is None else name
        return cls(vector, site, position, name=name, fitted_on=saved["fitted_on"])

    @classmethod
    def load_layers(
        cls,
        path: str | os.PathLike[str],
        position: Place = None,
        *,
        key: str | int | None = None,
        name: str | None = None,
    ) -> list[Self]:
        """A direction at `position` for each layer of the file at `path`, which may also be a GGUF control vector.

        Row l of an array is at `resid{l}`, and a GGUF's `direction.l` at `resid{l+1}`.
        `key` picks one of several arrays, and each direction is called `name` and then its layer.
        """
        layers = read_layers(file := _file(path), key)
        stem = as_name(name, file.stem)
        found = []
        for layer, vector in layers.items():
            # The first row is often 0. It keeps its place in the list, and is refused only in a circuit.
            found.append(
                cls(vector if vector.any() else vector + 1, f"resid{layer}", position, name=f"{stem}_{layer}")
            )
            vars(found[-1])["vector"] = (
                found[-1].vector if vector.any() else _read_only(np.zeros(vector.shape))
            )
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file with the vector, its place and the prompts that it was fitted on."""
        if Path(path).suffix.lower() != ".safetensors":
            raise ClaimError(
                f"Cannot write {path}: a direction is saved as safetensors. End it in .safetensors."
            )
        write_output(Path(path).expanduser(), self.saved(), DIRECTION)

    def saved(self) -> bytes:
        """The content of that file."""
        header = {
            "format": FORMAT,
            "site": self.site_names,
            "position": self.position and str(self.position),
            "fitted_on": sorted(self.fitted_on),
        }
        import safetensors.numpy

        return safetensors.numpy.save({"vector": self.vector}, metadata={_KEY: json.dumps(header)})

    @property
    def site_names(self) -> list[str]:
        return ["all"] if self.sites == "all" else [str(site) for site in self.sites]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Direction) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy's arrays would otherwise be writable."""
        vars(self).update({k: _read_only(v) if isinstance(v, np.ndarray) else v for k, v in state.items()})

    def __str__(self) -> str:
        return f"{self.name}@{self.position}" if self.position else self.name

    def __repr__(self) -> str:
        return f"<Direction {self}: {list(self.vector.shape)} at {', '.join(self.site_names)}>"


def _file(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ClaimError(f"{brief(path)} is not a path. For numbers in memory, use Direction(vector, site).")
    return Path(path).expanduser()


def as_position(position: object) -> Position | None:
    if position is None or isinstance(position, Position):
        return position
    if isinstance(position := plain(position), str | numbers.Integral) and not isinstance(position, bool):
        try:
            return parse_position(str(position).strip().removeprefix("@"), "")
        except ClaimError:
            pass
    raise ClaimError(
        f"{brief(position)} is not a position. Write a name ('end', 'word'), a name and an offset in tokens "
        "('word+1'), or an index from 0."
    )


def as_name(name: object, default: str) -> str:
    if name is None:
        return default
    if not isinstance(name, str) or not name.strip():
        raise ClaimError(f"{brief(name)} is not a name. Give some text, as in name='mood'.")
    return name


def _read_only(array: np.ndarray) -> np.ndarray:
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def _checked(vector: Any, what: str) -> np.ndarray:
    array = as_array(vector, what)
    if not array.any():
        raise ClaimError(f"{what} is all zeros, so it points nowhere. Check how it was computed.")
    if len(np.atleast_2d(array)) > array.shape[-1]:
        raise ClaimError(
            f"{what} has the shape {list(array.shape)}, with more rows than columns. A subspace is [k, d], "
            "with one direction a row: transpose it."
        )
    return _read_only(array)


def _sites(site: Any) -> tuple[Site, ...] | Literal["all"]:
    several = isinstance(site, Iterable) and not isinstance(site, str | bytes | Site)
    names = list(site) if several else [site]
    if site is None or not names:
        raise ClaimError("The direction has no site. Give one such as 'resid6', a list of them, or 'all'.")
    if len(names) == 1 and isinstance(names[0], str) and names[0].strip().lower() == "all":
        return "all"
    return tuple(sorted(set(map(parse_site, names)), key=lambda s: (s.layer, SITE_KINDS.index(s.kind))))


def _header(metadata: Mapping[str, str], path: Path) -> dict[str, Any]:
    if _KEY not in metadata:
        return {"site": None, "position": None, "fitted_on": []}
    try:
        header = json.loads(metadata[_KEY])
        if header["format"] != FORMAT:
            raise ClaimError(
                f"{path} is a direction file of format {brief(header['format'])}, and this version reads format "
                f"{FORMAT}. Upgrade pytest-circuitlens."
            )
        prompts = header["fitted_on"]
        if not isinstance(prompts, list) or not all(isinstance(prompt, str) for prompt in prompts):
            raise TypeError
        return {"site": header["site"], "position": header["position"], "fitted_on": prompts}
    except ClaimError:
        raise
    except (LookupError, RecursionError, TypeError, ValueError):
        raise ClaimError(f"{path} has a broken header. Save the direction again.") from None
