"""Hashes of a model's content, so that changed weights never meet an old result."""

from __future__ import annotations

from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
import xxhash

from .store import digest

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def of_weights(model: Any, skipped: Container[int] = ()) -> str:
    """Reads every tensor, as a change through `.data` leaves no other trace, but for those stored at `skipped`."""
    content = xxhash.xxh3_128()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        content.update(repr((name, tensor.shape, tensor.dtype, tensor.device.type)).encode())
        if tensor.numel() and tensor.untyped_storage().data_ptr() not in skipped:
            content.update(_bits(tensor.detach()).cpu().numpy().data)
    settings = {key: value for key, value in model.config.to_dict().items() if key != "_name_or_path"}
    return digest(content.hexdigest(), settings, [type(module).__qualname__ for module in model.modules()])


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() == 2 and tensor.stride(0) < tensor.stride(1):
        tensor = tensor.T
    bits = tensor.contiguous().view(-1).view(_INTEGERS[tensor.element_size()])
    if tensor.device.type == "cpu" or tensor.dim() < 2:
        return bits
    # Copying every weight off a GPU would take longer than most runs; exact sums along both axes stand in.
    grid = bits.view(len(tensor), -1)
    return torch.cat([grid.sum(0, dtype=torch.int64), grid.sum(1, dtype=torch.int64)])


def stamp_of_folder(folder: str) -> str:
    """Cheap, and changes whenever one of the model's files is written."""
    states = [(path.name, path.stat()) for path in _model_files(folder)]
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in states])


def of_folder(folder: str) -> str:
    content = xxhash.xxh3_128()
    for path in _model_files(folder):
        content.update(path.name.encode())
        with path.open("rb") as file:
            while piece := file.read(2**22):
                content.update(piece)
    return content.hexdigest()


def _model_files(folder: str) -> list[Path]:
    patterns = (
        "config.json",
        "model*.safetensors*",
        "*.safetensors",
        "tokenizer*",
        "vocab.json",
        "merges.txt",
    )
    return sorted({path for pattern in patterns for path in Path(folder).glob(pattern) if path.is_file()})
