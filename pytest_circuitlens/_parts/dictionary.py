"""Dictionary: a sparse autoencoder on one site. Its features, and its error, are parts of a circuit."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, overload

import safetensors
import xxhash

from .._errors import ClaimError, brief, counted
from .direction import Place, as_name, as_position
from .files import wrapped
from .files.dictionary_folders import Files
from .files.dictionary_releases import load_release
from .files.dictionary_settings import (
    Design,
    check_settings,
    design_of,
    is_scaled,
    processing,
    require_stated_centring,
)
from .position import Position
from .site import Site, parse_site

_CENTRED = ("resid", "attn", "mlp")  # the stream, and what is written to it


class Dictionary:
    """Wraps any object with `encode` and `decode`. `load` reads a saved one, and `from_pretrained` a published one.

    `sae[21]` is a feature, and `sae.error` is what the features fail to reconstruct. `site` and `centred` override
    what the dictionary says of itself. A centred one reads its input less the mean over the width.
    """

    site: Site
    width: int | None
    size: int | None  # for a wrapped object that states neither, None until it has been tried
    name: str
    model_name: str | None  # the model that it says it was trained on
    centred: bool
    source: Path | str | None = None  # its folder or hub id
    release: tuple[str, str] | None = None  # and id, in SAELens's list
    design: Design | None = None
    wrapped: Any = None
    _saved: tuple[Files, Design]
    _stamp: object
    _tensors: dict[str, Any]  # of a release

    def __init__(
        self,
        sae: Any,
        site: str | Site | None = None,
        *,
        name: str | None = None,
        centred: bool | None = None,
    ) -> None:
        if not all(callable(getattr(sae, method, None)) for method in ("encode", "decode")):
            raise ClaimError(
                f"{brief(sae)} does not have both encode and decode. For a folder or a hub id, use Dictionary.load."
            )
        settings = wrapped.settings_of(sae)
        self.wrapped, self.name = sae, as_name(name, "dictionary")
        self.width = wrapped.first_count(settings, "d_in", "activation_dim", "d_model")
        self.size = wrapped.first_count(settings, "d_sae", "num_latents", "dict_size")
        check_settings(settings, type(sae).__name__)
        self._describe(settings, site, centred, type(sae).__name__)

    @classmethod
    def load(
        cls,
        folder_or_hub_id: str | PathLike[str],
        *,
        site: str | Site | None = None,
        name: str | None = None,
        centred: bool | None = None,
    ) -> Dictionary:
        """Read a folder or a hub id, as SAELens or sparsify saves it. The weights are read only when a run needs them.

        `site` and `centred` override what it says of itself, and `name` is what reports call it.
        """
        self, files = cls.__new__(cls), Files.find(folder_or_hub_id)
        settings, source = files.settings(), files.source
        design = design_of(settings, source)
        folders = Path(str(source).partition("@")[0]).parts if files.commit else files.folder.parts
        if design.sparsify:  # which names the site by the folder, or with several seeds by the one above
            depth = 2 if folders[-1].startswith("seed") else 1
            run = files.training_run(depth)
            check_settings(run, source)
            settings = {"hook_name": folders[-depth]} | run | settings
        scale = files.scale() if is_scaled(settings) else 1.0
        check_settings(settings, source, scale_is_known=scale is not None)
        design = design._replace(scale=scale or 1.0)
        self.source, self.design, self.name = source, design, as_name(name, folders[-1])
        self.width, self.size = design.width, design.size
        self._describe(settings, site, centred, source)
        if centred is None and not design.sparsify and self.site.kind in _CENTRED:
            require_stated_centring(settings, source)
        self._saved = files, design
        self._stamp = files.stamp(design)
        if not files.commit:
            files.weights(design)
        return self

    @classmethod
    def from_pretrained(
        cls,
        release: str,
        sae_id: str,
        *,
        site: str | Site | None = None,
        name: str | None = None,
        centred: bool | None = None,
    ) -> Dictionary:
        """The dictionary `sae_id` of a `release` in SAELens's list, loaded by SAELens. It needs the extra `[sae]`.

        `site` and `centred` override what SAELens says of it, and `name` is what reports call it.
        """
        self, place = cls.__new__(cls), f"{release}/{sae_id}"
        settings, self._tensors = load_release(release, sae_id)
        check_settings(settings, place)
        self.design = design = design_of(settings, place)
        self.release, self.name = (release, sae_id), as_name(name, sae_id)
        self.width, self.size = design.width, design.size
        self._describe(settings, site, centred, place)
        self._stamp = self._content = wrapped.hash_of(self._tensors[key] for key in sorted(self._tensors))
        return self

    def _describe(
        self, settings: Mapping[str, Any], site: object, centred: bool | None, place: object
    ) -> None:
        own = settings.get("hook_name") or settings.get("hook_point")
        if site is None and own is None:
            raise ClaimError(
                f"The dictionary {place} does not say where it reads. Give site=, such as 'resid6'."
            )
        try:
            self.site = parse_site(own if site is None else site)
        except ClaimError as error:
            raise ClaimError(f"The dictionary {place} needs a site, given as site=: {error}") from None
        if self.site.kind == "z" and processing(settings, "fold_value_biases"):
            raise ClaimError(
                f"The dictionary {place} was trained on heads' outputs from which TransformerLens had taken the value "
                "biases, and the model's own have them. Use one that was trained on unprocessed weights."
            )
        is_centred = self.site.kind in _CENTRED and processing(settings, "center_writing_weights")
        self.centred = is_centred if centred is None else bool(centred)
        self.model_name = model if isinstance(model := settings.get("model_name"), str) and model else None

    @property
    def address(self) -> Path | str | None:
        """Its folder, or its hub id at the commit that was read. A wrapped object or a release has none."""
        commit = self.source and self._saved[0].commit
        return f"{str(self.source).partition('@')[0]}@{commit}" if commit else self.source

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Those of a saved or published dictionary, by name. They may map its file."""
        if self.release:
            yield from self._tensors.items()
            return
        with safetensors.safe_open(self.weights_file(), framework="pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118

    def weights_file(self) -> Path:
        """Of a saved dictionary; downloaded if need be."""
        files, design = self._saved
        path = files.weights(design)
        if files.stamp(design) != self._stamp:
            raise ClaimError(
                f"{path} has changed since the dictionary was loaded. Call Dictionary.load again."
            )
        return path

    @property
    def digest(self) -> str | None:
        """Of all that a run depends on. A wrapped object has none: its code may read anything."""
        return self.content_hash if self.design else None

    @property
    def content_hash(self) -> str | None:
        """Of its numbers and its place, by which a baseline tells another dictionary of the same name."""
        content = self._content if self.design else wrapped.hash_of(wrapped.tensors_of(self.wrapped))
        design = tuple(self.design or ())
        facts = content, str(self.site), self.centred, design[:-1] if design[-1:] == (1.0,) else design
        return content and xxhash.xxh3_128_hexdigest(repr(facts).encode())

    @cached_property
    def _content(self) -> str | None:
        files, design = self._saved
        content = files.digest(design)
        if not files.commit:
            self.weights_file()
        return content

    @property
    def error(self) -> Feature:
        return Feature(self, None)

    @overload
    def __getitem__(self, index: int) -> Feature: ...
    @overload
    def __getitem__(self, index: slice | Iterable[int]) -> list[Feature]: ...
    def __getitem__(self, index: Any) -> Feature | list[Feature]:
        if isinstance(index, slice):
            start, stop = self.checked(index.start or 0), self.size if index.stop is None else index.stop
            if stop is None:
                raise ClaimError(
                    f"The size of {self.name} is not known yet. Give the slice an end, as in [:64]."
                )
            if not isinstance(stop, numbers.Integral) or int(stop) <= start:
                raise ClaimError(
                    f"The slice [{start}:{brief(stop)}] of {self.name} is empty. Count up from 0."
                )
            index = range(start, self.checked(int(stop) - 1) + 1, index.step or 1)
        index = index.tolist() if hasattr(index, "tolist") else index
        if isinstance(index, Iterable) and not isinstance(index, str | bytes):
            return [Feature(self, self.checked(one)) for one in index]
        return Feature(self, self.checked(index))

    def __iter__(self) -> Iterator[Feature]:
        return iter(self[:])

    def checked(self, index: Any) -> int:
        """The index of a feature that this dictionary has."""
        index = index.tolist() if hasattr(index, "tolist") else index
        if not isinstance(index, int) or isinstance(index, bool) or index < 0:
            raise ClaimError(f"{brief(index)} is not a feature of {self.name}. Give a whole number from 0.")
        if self.size is not None and index >= self.size:
            raise ClaimError(
                f"{self.name} has {counted(self.size, 'feature')}, so there is no feature {index}. "
                f"Choose from 0 to {self.size - 1}."
            )
        return index

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Dictionary) or self._outline != other._outline:
            return False
        if not self.design:
            return self.wrapped is other.wrapped
        return (self.source, self._stamp) == (other.source, other._stamp) or self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self._outline)

    @property
    def _outline(self) -> tuple[Any, ...]:
        return self.site, self.centred, self.design

    def __repr__(self) -> str:
        size = counted(self.size, "feature") if self.size else "features"
        return f"<Dictionary {self.name}: {size} at {self.site}>"


@dataclass(frozen=True, repr=False)
class Feature:
    """One feature of a dictionary, or with the index None, its error."""

    kind: ClassVar[str] = "feature"
    dictionary: Dictionary
    index: int | None
    position: Position | None = None

    def at(self, position: Place) -> Feature:
        """The same feature at one position, or with None at every position."""
        return replace(self, position=as_position(position))

    def __str__(self) -> str:
        name = f"{self.dictionary.name}.{'error' if self.index is None else self.index}"
        return f"{name}@{self.position}" if self.position else name

    def __repr__(self) -> str:
        return f"<Feature {self}>"
