"""Finding the tokenizer of a model object, which records its repository or folder but not its commit or subfolder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from .._digest import digest
from .._errors import ModelUnavailable
from .bridge import view_of
from .sources import ALL_WEIGHTS, CONFIG, ModelSource
from .tokenizer_state import tokenizer_stamp

_COMPARED = 64  # how many of a file's tensors are compared, each by its first row


class _Place(NamedTuple):
    """A folder that the model may have been loaded from."""

    source: ModelSource
    subfolder: str
    folder: Path


def tokenizer_of(model: Any) -> Any:
    """The tokenizer that was saved with the model, or None if there is none or the folder is gone.

    Raise ModelUnavailable if it is unclear which files the model came from.
    """
    core = view_of(model).core
    if not (name := core.config.name_or_path) or (os.path.isabs(name) and not os.path.isdir(name)):
        return None
    places = list(_places(name))
    if len(places) > 1:
        matches = [_equal_tensors(core, place.folder) for place in places]
        places = [place for place, count in zip(places, matches, strict=True) if count == max(matches)]
    if not places:
        raise ModelUnavailable(
            f"The files of {name!r} are neither a folder here nor in the hub's cache, so their commit is not known."
        )
    first, *others = (_tokenizer_at(place) for place in places)
    if any(_content(other) != _content(first) for other in others):
        raise ModelUnavailable(
            f"Several commits or subfolders of {name!r} could be its own, and their tokenizers differ."
        )
    return first


def _places(name: str) -> Iterator[_Place]:
    """The local folders with this name, including the hub's cache. The model was loaded from one of them."""
    from huggingface_hub import constants, file_download

    roots = {ModelSource(os.path.realpath(name), None, spelling=name): Path(name)}
    if not os.path.isdir(name):
        with suppress(ValueError):  # not a hub name, but a folder that is gone
            cached = Path(
                constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=name, repo_type="model")
            )
            roots = {ModelSource(name, commit.name): commit for commit in sorted(cached.glob("snapshots/*"))}
    for source, root in roots.items():
        configs = [path for depth in range(3) for path in sorted(root.glob("*/" * depth + CONFIG))]
        folders = [path.parent for path in configs]
        with_weights = [folder for folder in folders if any((folder / file).exists() for file in ALL_WEIGHTS)]
        is_only_root = len(roots) == 1 and not with_weights  # a model that was built from its configuration
        for folder in folders[:1] if is_only_root else with_weights:
            yield _Place(source, folder.relative_to(root).as_posix().removeprefix("."), folder)


def _tokenizer_at(place: _Place) -> Any:
    own = place.source.tokenizer(place.subfolder)
    return place.source.tokenizer() if own is None and place.subfolder else own


@torch.no_grad()
def _equal_tensors(core: Any, folder: Path) -> int:
    """How many saved tensors have the same first row as the model's. After more training, none may match."""
    own = {
        name.removeprefix(f"{core.base_model_prefix}."): tensor for name, tensor in core.named_parameters()
    }
    count = 0
    for path in sorted(folder.glob("model*.safetensors"))[:1]:
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            for key in islice(file.keys(), _COMPARED):
                tensor = own.get(key.removeprefix(f"{core.base_model_prefix}."))
                if tensor is not None and tensor.dim() and not tensor.is_meta:
                    count += torch.equal(file.get_slice(key)[:1].to(tensor.dtype), tensor[:1].cpu())
    return count


def _content(tokenizer: Any) -> str | None:
    return tokenizer and digest(tokenizer_stamp(tokenizer), sorted(tokenizer.get_vocab().items()))
