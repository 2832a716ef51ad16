"""A dictionary's files as SAELens and sparsify save them, in a folder or on the hub."""

from __future__ import annotations

import hashlib
import math
import os
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import xxhash

from ..._errors import ClaimError, brief, first_few
from ..._hub import HubName, hub_file
from ..._text import parse_json, read_text
from .dictionary_settings import CONFIG, SCALES, Design, check_known, flatten

_OTHER_LAYOUTS = "For another layout, such as Gemma Scope's, use Dictionary.from_pretrained(release, sae_id)."


@dataclass(frozen=True)
class Files:
    """The location of one dictionary's configuration and weights."""

    source: Path | HubName
    folder: Path  # for a hub id, the folder in the local cache
    commit: str | None = None

    @classmethod
    def find(cls, given: object) -> Files:
        """Locate a folder, or a hub id `owner/repository/subfolder@revision` with optional subfolder and revision."""
        if not isinstance(given, str | os.PathLike):
            raise ClaimError(
                f"{brief(given)} is not a folder or a hub id. Wrap an object as Dictionary(sae)."
            )
        text = os.fspath(given)
        folder = Path(text).expanduser()
        if not isinstance(given, HubName):
            if os.path.isfile(folder / CONFIG):
                return cls(folder.resolve(), Path(os.path.abspath(folder)))
            on_hub = isinstance(given, str) and "/" in text and not text.startswith((".", "/", "~"))
            if not on_hub or os.path.exists(folder) or os.path.isdir(folder.parent):
                raise ClaimError(f"There is no dictionary in {brief(text, 300)}: {_what_is_in(folder)}")
        config = _download(text, CONFIG)
        subfolders = text.partition("@")[0].strip("/").count("/") - 1
        return cls(HubName(text), config.parent, config.parents[subfolders].name)

    def settings(self) -> dict[str, Any]:
        path = self.folder / CONFIG
        config = parse_json(read_text(path), path)
        if not isinstance(config, dict):
            raise ClaimError(
                f"{path} is not a table of settings. Give a folder that SAELens or sparsify wrote."
            )
        check_known(config, self.source)
        return flatten(config)

    def training_run(self, depth: int) -> dict[str, Any]:
        """The model's name and the transcoder flag from sparsify's config.json, which is `depth` folders up."""
        run = self._optional_json("../" * depth + "config.json")
        inner = run.get("sae")
        return (
            {"model_name": run.get("model"), "transcode": run.get("transcode") or inner.get("transcode")}
            if isinstance(inner, dict)
            else {}
        )

    def scale(self) -> float | None:
        """The input scaling factor that a SAELens checkpoint stores beside its weights, or None."""
        factor = self._optional_json("activation_scaler.json").get("scaling_factor")
        return float(factor) if isinstance(factor, int | float) and 0 < factor < math.inf else None

    def _optional_json(self, name: str) -> dict[str, Any]:
        """The content of a JSON file, or {} if there is no such file."""
        path: Path | None = Path(os.path.normpath(self.folder / name))
        if self.commit:
            parts = posixpath.normpath(f"{str(self.source).partition('@')[0]}/{name}").split("/")
            path = (
                _download("/".join(parts[:2]) + f"@{self.commit}", "/".join(parts[2:]), needed=False)
                if parts[2:]
                else None
            )
        content = parse_json(read_text(path), path) if path and path.is_file() else None
        return content if isinstance(content, dict) else {}

    def stamp(self, design: Design) -> object:
        """A cheap value that changes whenever the weights file is written."""
        if self.commit:
            return self.commit
        try:
            status = (self.folder / design.file).stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ino

    def weights(self, design: Design) -> Path:
        """The path of the weights, downloaded if need be. Their shapes are checked against the configuration."""
        path = self.folder / design.file
        if self.commit:
            path = _download(f"{str(self.source).partition('@')[0]}@{self.commit}", design.file)
        if not path.is_file():
            raise ClaimError(
                f"The dictionary {self.source} has no {design.file}. Save it again with SAELens or sparsify; "
                "pickled weights are never opened."
            )
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                found = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, OSError, MemoryError) as error:
            raise ClaimError(
                f"Cannot read {path}: {error}. Check that it was saved or downloaded whole, and is no Git LFS pointer."
            ) from None
        wanted = design.shapes() | {name: [design.size] for name in SCALES if name in found}
        for name in sorted(wanted | found):
            if found.get(name) != wanted.get(name):
                raise ClaimError(
                    f"{path} does not fit its {CONFIG}: {brief(name)} is {found.get(name, 'missing')}, and a "
                    f"{design.architecture} dictionary of that size has {wanted.get(name, 'no such tensor')}. "
                    "Check that the two files were saved together."
                )
        return path

    def digest(self, design: Design) -> str:
        """A hash of the weights file. On the hub the commit identifies it, so nothing is downloaded."""
        if self.commit:
            return f"{str(self.source).partition('@')[0]}@{self.commit}"
        with self.weights(design).open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _what_is_in(folder: Path) -> str:
    """Say why this folder holds no dictionary, and what to give instead."""
    if not os.path.isdir(folder):
        cause = "it is a file" if os.path.exists(folder) else "there is no such folder"
        return (
            f"{cause}. Give the folder with {CONFIG} and the weights, or a hub id like 'owner/name/layers.6'."
        )
    inside = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG}"))
    fix = (
        f"Name one of its folders: {first_few(inside)}"
        if inside
        else "Give one that SAELens or sparsify wrote"
    )
    return f"it has no {CONFIG}. {fix}. {_OTHER_LAYOUTS}"


def _download(name: str, file: str, *, needed: bool = True) -> Any:
    """The file's path, or None if it does not exist and is not `needed`."""
    address, _, revision = name.partition("@")
    parts = address.strip("/").split("/")
    try:
        if {"", ".", ".."} & set(parts):
            raise ValueError("a hub id has no empty parts, and no '.' or '..'")
        repository, inside = "/".join(parts[:2]), "/".join([*parts[2:], file])
        if (path := hub_file(repository, inside, revision or None)) is None and needed:
            raise FileNotFoundError("the repository has no such file")
        return path
    except Exception as error:  # the hub client and its HTTP library raise many types
        cause = (str(error).strip().splitlines() or [""])[0][:200].rstrip(".")
        raise ClaimError(
            f"{brief(name, 300)} is not a folder here, and its {file} cannot be fetched from the hub "
            f"({type(error).__name__}: {cause}). Check the name, with its subfolder as in 'owner/name/layers.6', "
            f"and that the network is up; a private one needs `hf auth login`. {_OTHER_LAYOUTS}"
        ) from None
