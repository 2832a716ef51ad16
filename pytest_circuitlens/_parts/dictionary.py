"""Dictionary: a sparse autoencoder on one site, and Feature, which names one of its features for a circuit."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, overload

import safetensors
import xxhash

from .._errors import ClaimError, brief, counted
from .direction import as_name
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
from .position import Place, Position, as_position
from .site import STREAM_KINDS, Site, parse_site


class Dictionary:
    """A sparse autoencoder (SAE) on one site. Its features and its error can be parts of a circuit.

    `sae[21]` is a feature, `sae[1, 2]` and `sae[:64]` are lists of features, and `sae.error` is what the features
    fail to reconstruct. The constructor wraps an object that you hold. Use `load` for a saved SAE, and
    `from_pretrained` for a published one.

    Parameters
    ----------
    sae : object
        Any object with `encode` and a linear `decode`. Its code may read any state, so its runs are not cached
        between calls.
    site : str, optional
        The activation that it reads, such as "resid6". By default it is the one in the object's configuration.
    name : str, default "dictionary"
        What reports and claim files call it.
    centred : bool, optional
        Whether to subtract each token's mean over the width before encoding, as an SAE needs if it was trained on
        TransformerLens's processed weights. By default `center_writing_weights` in its configuration decides.

    Attributes
    ----------
    width : int or None
        The width of the activations that it reads.
    size : int or None
        How many features it has. If a wrapped object does not state its sizes, they are None until it has run.

    Examples
    --------
    >>> from pytest_circuitlens import Circuit, Dictionary
    >>> class Coordinates:  # each coordinate of the stream is one feature
    ...     def encode(self, x):
    ...         return x
    ...     def decode(self, features):
    ...         return features
    >>> sae = Dictionary(Coordinates(), site="resid1", name="sae")
    >>> list(Circuit([sae[24], sae[25].at("end"), sae.error]))
    ['sae.24', 'sae.25@end', 'sae.error']
    """

    site: Site
    width: int | None
    size: int | None
    name: str
    model_name: str | None  # the model that its configuration says it was trained on
    centred: bool
    source: Path | str | None = None  # its folder or hub id
    release: tuple[str, str] | None = None  # its release and id in SAELens's list
    design: Design | None = None  # None for a wrapped object
    wrapped: Any = None
    _saved: tuple[Files, Design]
    _stamp: object  # changes when the weights on disk do
    _tensors: dict[str, Any]  # only for a release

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
        """Read an SAE that SAELens or sparsify saved. Neither library is needed.

        ReLU, JumpReLU, TopK and gated SAEs are read. The weights are loaded only when a run needs them.

        Parameters
        ----------
        folder_or_hub_id : str or path
            A folder with `cfg.json`, or a hub id such as "owner/repository/layers.6@revision".
        site : str, optional
            Overrides the site in its configuration.
        name : str, optional
            What reports call it. By default it is the folder's name.
        centred : bool, optional
            Overrides what its configuration says of centring. It is required if that is too old to say.

        Returns
        -------
        Dictionary

        Raises
        ------
        ClaimError
            For a transcoder, a skip connection, a setting that is not known, or weights over half of the memory.

        Examples
        --------
        >>> import sae_lens
        >>> from pytest_circuitlens import Dictionary
        >>> _ = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=64, d_sae=128)).save_model("my_sae")
        >>> Dictionary.load("my_sae", site="resid1")
        <Dictionary my_sae: 128 features at resid1>
        """
        self, files = cls.__new__(cls), Files.find(folder_or_hub_id)
        settings, source = files.settings(), files.source
        design = design_of(settings, source)
        folders = Path(str(source).partition("@")[0]).parts if files.commit else files.folder.parts
        if design.sparsify:  # sparsify names the folder after the site, and puts any seeds in subfolders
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
        if centred is None and not design.sparsify and self.site.kind in STREAM_KINDS:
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
        """Load a published SAE, such as one of Gemma Scope, through SAELens. It needs the extra `[sae]`.

        Parameters
        ----------
        release : str
            The release's name in SAELens's list of pretrained SAEs.
        sae_id : str
            The SAE's id within the release.
        site : str, optional
            Overrides the site that SAELens gives.
        name : str, optional
            What reports call it. By default it is `sae_id`.
        centred : bool, optional
            Overrides what SAELens says of centring.

        Returns
        -------
        Dictionary

        Examples
        --------
        >>> from pytest_circuitlens import Dictionary
        >>> sae = Dictionary.from_pretrained("gpt2-small-res-jb", "blocks.6.hook_resid_pre")  # doctest: +SKIP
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
        is_centred = self.site.kind in STREAM_KINDS and processing(settings, "center_writing_weights")
        self.centred = is_centred if centred is None else bool(centred)
        self.model_name = model if isinstance(model := settings.get("model_name"), str) and model else None

    @property
    def address(self) -> Path | str | None:
        """Its folder, or its hub id at the commit that was read. A wrapped object or a release has none."""
        commit = self.source and self._saved[0].commit
        return f"{str(self.source).partition('@')[0]}@{commit}" if commit else self.source

    @property
    def digest(self) -> str | None:
        """A hash of all that a run depends on. It is None for a wrapped object, whose code may read any state."""
        return self.content_hash if self.design else None

    @property
    def content_hash(self) -> str | None:
        """A hash of its weights and its site. A baseline uses it to notice another dictionary of the same name."""
        content = self._content if self.design else wrapped.hash_of(wrapped.tensors_of(self.wrapped))
        design = tuple(self.design or ())
        facts = content, str(self.site), self.centred, design[:-1] if design[-1:] == (1.0,) else design
        return content and xxhash.xxh3_128_hexdigest(repr(facts).encode())

    @cached_property
    def _content(self) -> str | None:
        files, design = self._saved
        content = files.digest(design)
        if not files.commit:
            weights_file(self)  # raises if the file has changed since it was loaded
        return content

    @property
    def error(self) -> Feature:
        """The reconstruction error, as a part of a circuit. It stays in the model unless a run ablates it."""
        return Feature(self, None)

    @overload
    def __getitem__(self, index: int) -> Feature: ...
    @overload
    def __getitem__(self, index: slice | Iterable[int]) -> list[Feature]: ...
    def __getitem__(self, index: Any) -> Feature | list[Feature]:
        if isinstance(index, slice):
            start, stop = (
                checked_index(self, index.start or 0),
                self.size if index.stop is None else index.stop,
            )
            if stop is None:
                raise ClaimError(
                    f"The size of {self.name} is not known yet. Give the slice an end, as in [:64]."
                )
            if not isinstance(stop, numbers.Integral) or int(stop) <= start:
                raise ClaimError(
                    f"The slice [{start}:{brief(stop)}] of {self.name} is empty. Count up from 0."
                )
            index = range(start, checked_index(self, int(stop) - 1) + 1, index.step or 1)
        index = index.tolist() if hasattr(index, "tolist") else index
        if isinstance(index, Iterable) and not isinstance(index, str | bytes):
            return [Feature(self, checked_index(self, one)) for one in index]
        return Feature(self, checked_index(self, index))

    def __iter__(self) -> Iterator[Feature]:
        return iter(self[:])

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
    """One feature of a dictionary, as `sae[21]` gives it, or the dictionary's error.

    Attributes
    ----------
    dictionary : Dictionary
    index : int or None
        None stands for the error.
    position : Position or None
        None stands for every position.

    Examples
    --------
    >>> from types import SimpleNamespace
    >>> from pytest_circuitlens import Dictionary
    >>> sae = Dictionary(SimpleNamespace(encode=abs, decode=abs), site="resid1", name="sae")
    >>> sae[21]
    <Feature sae.21>
    """

    dictionary: Dictionary
    index: int | None
    position: Position | None = None

    def at(self, position: Place) -> Feature:
        """Return the same feature at another token position.

        Parameters
        ----------
        position : str, int or None
            A name from the task, "end", or an index. None stands for every position.

        Returns
        -------
        Feature

        Examples
        --------
        >>> from types import SimpleNamespace
        >>> from pytest_circuitlens import Dictionary
        >>> sae = Dictionary(SimpleNamespace(encode=abs, decode=abs), site="resid1", name="sae")
        >>> sae[21].at("end")
        <Feature sae.21@end>
        """
        return replace(self, position=as_position(position))

    def __str__(self) -> str:
        name = f"{self.dictionary.name}.{'error' if self.index is None else self.index}"
        return f"{name}@{self.position}" if self.position else name

    def __repr__(self) -> str:
        return f"<Feature {self}>"


def checked_index(dictionary: Dictionary, index: Any) -> int:
    """The index as an int, if the dictionary has such a feature."""
    index = index.tolist() if hasattr(index, "tolist") else index
    if not isinstance(index, int) or isinstance(index, bool) or index < 0:
        raise ClaimError(f"{brief(index)} is not a feature of {dictionary.name}. Give a whole number from 0.")
    if dictionary.size is not None and index >= dictionary.size:
        raise ClaimError(
            f"{dictionary.name} has {counted(dictionary.size, 'feature')}, so there is no feature {index}. "
            f"Choose from 0 to {dictionary.size - 1}."
        )
    return index


def weights(dictionary: Dictionary) -> Iterator[tuple[str, Any]]:
    """The tensors of a saved or published dictionary, by name. They may be memory-mapped from its file."""
    if dictionary.release:
        yield from dictionary._tensors.items()
        return
    with safetensors.safe_open(weights_file(dictionary), framework="pt") as file:
        yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def weights_file(dictionary: Dictionary) -> Path:
    """The file of a saved dictionary's weights, downloaded if need be."""
    files, design = dictionary._saved
    path = files.weights(design)
    if files.stamp(design) != dictionary._stamp:
        raise ClaimError(f"{path} has changed since the dictionary was loaded. Call Dictionary.load again.")
    return path
