"""BaseDirection: a vector or a subspace of the activations at some sites, and the files that hold one."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import xxhash

from .._deferred import np
from .._errors import ClaimError, brief
from .._files import DIRECTION, write_output
from .files.vectors import as_array, read_layers, read_vector, row_of
from .position import Place, Position, as_position
from .site import SITE_KINDS, Site, parse_site

FORMAT = 1
_KEY = "circuitlens_direction"
Sites = str | Site | Sequence[str | Site]


@dataclass(frozen=True, init=False, eq=False, repr=False)
class BaseDirection:
    """All of the public `Direction` that needs no model. That class documents the constructor."""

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
        if isinstance(vector, BaseDirection):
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
        """The length of the vector, which must equal the width of its sites."""
        return self.vector.shape[-1]

    @cached_property
    def basis(self) -> np.ndarray:
        """Orthonormal rows, [rank, d], that span the direction. For one vector, that vector at unit length."""
        return span_of(np.atleast_2d(self.vector))

    @property
    def site_names(self) -> list[str]:
        """The names of its sites, or `["all"]`."""
        return ["all"] if self.sites == "all" else [str(site) for site in self.sites]

    @cached_property
    def digest(self) -> str:
        """A hash of the numbers, the sites and the position. The name is not part of it."""
        place = repr((self.vector.shape, self.site_names, str(self.position or ""))).encode()
        return xxhash.xxh3_128_hexdigest(place + (self.vector.astype("<f8") + 0.0).tobytes())

    def at(self, position: Place) -> Self:
        """Return the same direction at another token position.

        Parameters
        ----------
        position : str, int or None
            A name from the task such as "word", "end", a name with an offset such as "word+1", or an index.
            None stands for every position.

        Returns
        -------
        Direction

        Examples
        --------
        >>> from pytest_circuitlens import Direction
        >>> Direction([1.0, 0.0], "resid1", name="mood").at("end")
        <Direction mood@end: [2] at resid1>
        """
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
        """Read a direction from a file. No format can run code.

        Parameters
        ----------
        path : str or path
            A `.json`, `.npy`, `.safetensors` or `.pt` file.
        site : str or list of str, optional
            Where the direction is. It is required unless `save` wrote the file.
        position : str or int, optional
            Its token position. By default it is the one that `save` wrote, or else every position.
        key : str or int, optional
            Which array to read, if the file has several.
        row : int or tuple of int, optional
            Which vector of the array to take, with one index for each axis before the last.
        name : str, optional
            What reports call it. By default it is the file's name without its suffix.

        Returns
        -------
        Direction

        Raises
        ------
        ClaimError
            If the file cannot be read, or does not hold exactly one vector or subspace.

        Examples
        --------
        >>> import numpy as np
        >>> from pytest_circuitlens import Direction
        >>> np.save("persona.npy", np.eye(4, 64))
        >>> Direction.load("persona.npy", site="resid2", row=2)
        <Direction persona: [64] at resid2>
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
        """Read a file that has one vector for each layer, as published steering vectors often do.

        Row l of an array is placed at `resid{l}`. In a GGUF control vector, `direction.l` is placed at
        `resid{l+1}`; that format needs the extra `[sae]`.

        Parameters
        ----------
        path : str or path
            A file that `load` reads, or a `.gguf` file.
        position : str or int, optional
            The token position of every direction. By default it is every position.
        key : str or int, optional
            Which array to read, if the file has several.
        name : str, optional
            Each direction is called this, followed by its layer. By default it is the file's name.

        Returns
        -------
        list of Direction

        Examples
        --------
        >>> import numpy as np
        >>> from pytest_circuitlens import Direction
        >>> np.save("persona.npy", np.eye(4, 64))
        >>> Direction.load_layers("persona.npy")[2]
        <Direction persona_2: [64] at resid2>
        """
        layers = read_layers(file := _file(path), key)
        stem = as_name(name, file.stem)
        found = []
        for layer, vector in layers.items():
            # The first row is often all zeros. It keeps its place in the list, and is refused only when it is used.
            found.append(
                cls(vector if vector.any() else vector + 1, f"resid{layer}", position, name=f"{stem}_{layer}")
            )
            vars(found[-1])["vector"] = (
                found[-1].vector if vector.any() else _read_only(np.zeros(vector.shape))
            )
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the vector, its sites, its position and the hashes of the prompts that it was fitted on.

        Parameters
        ----------
        path : str or path
            It must end in `.safetensors`.

        Examples
        --------
        >>> from pytest_circuitlens import Direction
        >>> mood = Direction([1.0, 0.0], "resid1", "end")
        >>> mood.save("mood.safetensors")
        >>> Direction.load("mood.safetensors") == mood
        True
        """
        if Path(path).suffix.lower() != ".safetensors":
            raise ClaimError(
                f"Cannot write {path}: a direction is saved as safetensors. End it in .safetensors."
            )
        write_output(Path(path).expanduser(), file_content(self), DIRECTION)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseDirection) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Make the arrays of a copy read-only too, since the digest is cached."""
        vars(self).update({k: _read_only(v) if isinstance(v, np.ndarray) else v for k, v in state.items()})

    def __str__(self) -> str:
        return f"{self.name}@{self.position}" if self.position else self.name

    def __repr__(self) -> str:
        return f"<Direction {self}: {list(self.vector.shape)} at {', '.join(self.site_names)}>"


def span_of(vectors: np.ndarray) -> np.ndarray:
    """Orthonormal rows with the same span as these rows."""
    rows = vectors.astype(np.float64)
    rows = rows[rows.any(axis=1)]
    rows /= np.abs(rows).max(axis=1, keepdims=True)  # so that the squares neither overflow nor vanish
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    if len(rows) > 1:
        _, lengths, axes = np.linalg.svd(rows, full_matrices=False)
        # A row adds no dimension if only float32 rounding separates it from the span of the others.
        rows = axes[lengths > 4 * np.finfo(np.float32).eps * len(rows) ** 0.5]
    return _read_only(rows)


def file_content(direction: BaseDirection) -> bytes:
    """The bytes of the file that `save` writes."""
    import safetensors.numpy

    header = {
        "format": FORMAT,
        "site": direction.site_names,
        "position": direction.position and str(direction.position),
        "fitted_on": sorted(direction.fitted_on),
    }
    return safetensors.numpy.save({"vector": direction.vector}, metadata={_KEY: json.dumps(header)})


def _file(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ClaimError(f"{brief(path)} is not a path. For numbers in memory, use Direction(vector, site).")
    return Path(path).expanduser()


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
