"""A dictionary's files as SAELens and sparsify save them, in a folder or on the hub."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import xxhash

from .._errors import ClaimError, brief, first_few
from .._hub import HubName
from .._text import parse_json, read_text

CONFIG = "cfg.json"
# An architecture, and its vectors of one number a feature. The coder has a row for each.
ARCHITECTURES = {
    "standard": ("b_enc",),
    "jumprelu": ("b_enc", "threshold"),
    "gated": ("b_gate", "b_mag", "r_mag"),
    "topk": ("b_enc",),
    "groupmax": ("b_enc",),
}
SCALES = ("scaling_factor", "finetuning_scaling_factor")  # of each feature before decoding, in early SAELens
_TRANSCODER = "it is a transcoder, which reads one site and writes another"
_SKIP = "it has a skip connection, so its output is not a sum of features"
# A setting, the values of it that can be honoured, and why no other can.
_LIMITS: dict[str, tuple[tuple[Any, ...], str]] = {
    "transcode": ((False,), _TRANSCODER),
    "hook_name_out": ((), _TRANSCODER),
    "skip_connection": ((False,), _SKIP),
    "signed": ((False,), "its features are chosen by their absolute size"),
    "hook_head_index": ((), "it reads a single head"),
    "hook_point_head_index": ((), "it reads a single head"),
    # An expected average is folded into the weights when training ends, and SAELens does nothing more with it.
    "normalize_activations": (
        ("none", "expected_average_only_in", False, True),
        "it rescales its input, so a feature has no fixed direction",
    ),
}


class Design(NamedTuple):
    """What the weights compute."""

    architecture: str
    width: int
    size: int
    k: int | None  # how many features a row keeps
    shifts_input: bool  # b_dec is subtracted before encoding
    rescaled: bool  # features are measured along unit decoder rows
    sparsify: bool  # its encoder is a Linear layer: [size, width], under other names

    @property
    def file(self) -> str:
        return "sae.safetensors" if self.sparsify else "sae_weights.safetensors"

    def shapes(self) -> dict[str, list[int]]:
        decoder = {"W_dec": [self.size, self.width], "b_dec": [self.width]}
        if self.sparsify:
            return decoder | {"encoder.weight": [self.size, self.width], "encoder.bias": [self.size]}
        vectors = {name: [self.size] for name in ARCHITECTURES[self.architecture]}
        return decoder | {"W_enc": [self.width, self.size]} | vectors


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """SAELens 6 moved what concerns the model into `metadata`."""
    metadata = config.get("metadata")
    return {**config, **(metadata if isinstance(metadata, Mapping) else {})}


def check_settings(settings: Mapping[str, Any], place: object) -> None:
    for key, (honoured, cause) in _LIMITS.items():
        if settings.get(key) is not None and settings[key] not in honoured:
            raise ClaimError(
                f"Cannot use the dictionary {place}: {cause} ({key} is {brief(settings[key])}). Use one that "
                "reconstructs a whole site as a sum of features."
            )


def is_centred(settings: Mapping[str, Any]) -> bool:
    options = settings.get("model_from_pretrained_kwargs")
    return bool(
        {**settings, **(options if isinstance(options, Mapping) else {})}.get("center_writing_weights")
    )


def design_of(settings: Mapping[str, Any], place: object) -> Design:
    def count(key: str, value: Any, limit: float = float("inf")) -> int:
        if type(value) is not int or not 0 < value <= limit:
            bound = f" to {limit}" if limit < float("inf") else ""
            raise ClaimError(
                f"The dictionary {place} has {key} = {brief(value)} in {CONFIG}, where a whole number from "
                f"1{bound} belongs. Give a folder that SAELens or sparsify wrote."
            )
        return value

    def flag(key: str, default: bool) -> bool:
        if not isinstance(value := settings.get(key, default), bool):
            raise ClaimError(
                f"The dictionary {place} has {key} = {brief(value)} in {CONFIG}. Write true or false."
            )
        return value

    width, k = count("d_in", settings.get("d_in")), settings.get("k")
    sparsify = "d_sae" not in settings and ("num_latents" in settings or "expansion_factor" in settings)
    if sparsify:
        architecture, known = settings.get("activation", "topk"), ["topk", "groupmax"]
        size = settings.get("num_latents") or width * count(
            "expansion_factor", settings.get("expansion_factor")
        )
    else:
        architecture, known = settings.get("architecture", "standard"), [*ARCHITECTURES.keys() - {"groupmax"}]
        size = settings.get("d_sae")
        # Before version 6, TopK was an activation function of the standard architecture.
        activation = settings.get("activation_fn_str", settings.get("activation_fn")) or "relu"
        if activation != "relu" and architecture != activation:
            architecture = activation if architecture == "standard" else f"{architecture} with {activation}"
        if isinstance(options := settings.get("activation_fn_kwargs"), Mapping):
            k = options.get("k", k)
    if architecture not in known:
        cause = (
            _TRANSCODER if "transcoder" in str(architecture) else "its architecture is not one that is read"
        )
        raise ClaimError(
            f"Cannot use the dictionary {place}: {cause} ({brief(architecture)}). Those read are "
            f"{', '.join(sorted(known))}. Save a BatchTopK with save_inference_model; wrap another autoencoder "
            "as Dictionary(sae, site=...)."
        )
    size = count("num_latents" if sparsify else "d_sae", size)
    k = count("k", k, size) if architecture in ("topk", "groupmax") else None
    if architecture == "groupmax" and k and size % k:
        raise ClaimError(
            f"The dictionary {place} cannot split {size} features into {k} groups. Correct its k."
        )
    rescaled = architecture == "topk" and flag("rescale_acts_by_decoder_norm", False)
    return Design(architecture, width, size, k, flag("apply_b_dec_to_input", True), rescaled, sparsify)


@dataclass(frozen=True)
class Files:
    source: Path | HubName
    folder: Path  # for the hub, where it is cached
    commit: str | None = None

    @classmethod
    def find(cls, given: object) -> Files:
        """A folder, or `owner/repository/subfolder@revision`, whose last two parts may be left out."""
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
        return flatten(config)

    def trained_on(self) -> object:
        """sparsify names the model in the configuration of the training run, one folder up."""
        path = self.folder.parent / "config.json"
        try:
            run = parse_json(read_text(path), path) if self.commit is None else None
        except ClaimError:
            return None
        return run.get("model") if isinstance(run, dict) and "sae" in run else None

    def stamp(self, design: Design) -> object:
        """Cheap, and changes whenever the weights are written."""
        if self.commit:
            return self.commit
        try:
            status = (self.folder / design.file).stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ino

    def weights(self, design: Design) -> Path:
        """The file of weights, downloaded if need be, with its header checked against the configuration."""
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
        except (safetensors.SafetensorError, OSError) as error:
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
        """A commit fixes the content, so nothing is downloaded for this."""
        if self.commit:
            return f"{str(self.source).partition('@')[0]}@{self.commit}"
        content = xxhash.xxh3_128()
        with self.weights(design).open("rb") as file:
            while piece := file.read(2**22):
                content.update(piece)
        return content.hexdigest()


def _what_is_in(folder: Path) -> str:
    if not os.path.isdir(folder):
        cause = "it is a file" if os.path.exists(folder) else "there is no such folder"
        return (
            f"{cause}. Give the folder with {CONFIG} and the weights, or a hub id like 'owner/name/layers.6'."
        )
    inside = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG}"))
    cure = (
        f"Name one of its folders: {first_few(inside)}"
        if inside
        else "Give one that SAELens or sparsify wrote"
    )
    return f"it has no {CONFIG}. {cure}."


def _download(name: str, file: str) -> Path:
    import huggingface_hub

    address, _, revision = name.partition("@")
    parts = address.strip("/").split("/")
    try:
        if {"", ".", ".."} & set(parts):
            raise ValueError("a hub id has no empty parts, and no '.' or '..'")
        repository, inside = "/".join(parts[:2]), "/".join([*parts[2:], file])
        return Path(huggingface_hub.hf_hub_download(repository, inside, revision=revision or None))
    except Exception as error:  # the hub's own, and those of its HTTP client
        cause = (str(error).strip().splitlines() or [""])[0][:200].rstrip(".")
        raise ClaimError(
            f"{brief(name, 300)} is not a folder here, and its {file} cannot be fetched from the hub "
            f"({type(error).__name__}: {cause}). Check the name, with its subfolder as in 'owner/name/layers.6', "
            "and that the network is up; a private one needs `hf auth login`."
        ) from None
