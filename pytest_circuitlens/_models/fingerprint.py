"""Hashes of a model's weights, settings and files, so that cached results are never used for a changed model."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch.nn import Module

from .._digest import digest
from .._modules.alterations import SCALARS, settings
from .._modules.anatomy import Anatomy
from .._modules.exactness import probe_tokens
from .bridge import view_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WORTH_A_THREAD = 2**20  # bytes
SUMMED_AT_ONCE = 2**22  # how many weights are summed at a time; each is copied into 8 bytes
LARGEST_READ = 10**8  # bytes
# These do not affect a run.
_BOOKKEEPING = ("_name_or_path", "architectures", "dtype", "use_cache", "pad_token_id")
_FILES = (
    "config.json", "adapter_config.json", "*.safetensors*", "*.bin", "tokenizer*", "*.model", "vocab.*",
    "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template*",
)  # fmt: skip
# These change the prompts or the length of a text, which a run's key covers.
_OTHER_FILES = ("*chat_templates/*", "*.tiktoken", "tekken.json", "generation_config.json")


def of_modules(model: Any, skipped: Container[int] = (), unread: Container[Module] = ()) -> str:
    """Hash the modules, their settings and their tensors. Every tensor is read, since edits to `.data` leave no trace.

    A tensor whose storage address is in `skipped` is hashed by its address, and not by its values. The tensors of
    the `unread` modules are left out.
    """
    view = view_of(model)
    content, seen, read = xxhash.xxh3_128(), set[int](), list[torch.Tensor]()
    for name, module in view.named_modules():
        # TransformerLens's modules record each call in their attributes, so those are not settings.
        own = {} if type(module).__module__.startswith("transformer_lens.") else settings(module)
        content.update(repr((name, type(module).__qualname__, _plain(own))).encode())
        if module in unread:
            continue
        for key, tensor in (own | module._parameters | module._buffers | _packed(module)).items():
            if not isinstance(tensor, torch.Tensor) or tensor.is_meta or not tensor.numel():
                continue
            content.update(
                repr((key, tensor.shape, tensor.dtype, tensor.device.type, id(tensor) in seen)).encode()
            )
            if tensor.untyped_storage().data_ptr() in skipped:
                content.update(repr((tensor.data_ptr(), tensor.stride())).encode())
            elif id(tensor) not in seen:
                read.append(tensor)
            seen.add(id(tensor))
    config = {key: value for key, value in view.config.to_dict().items() if key not in _BOOKKEEPING}
    return digest(content.hexdigest(), _of_tensors(read), config)


@torch.no_grad()
def of_behaviour(anatomy: Anatomy) -> str:
    """Hash the logits of one short forward pass, which reveals changes that are not visible in any attribute."""
    return _of_values(anatomy.logits(probe_tokens(anatomy.config)))


@torch.no_grad()
def of_first_blocks(anatomy: Anatomy, count: int) -> str:
    """Hash everything that determines the residual stream after `count` blocks, without running later ones."""
    later = {module for layer in anatomy.layers[count:] for module in layer.block.modules()}
    stream = anatomy.activation(probe_tokens(anatomy.config), anatomy.layers[count].points["resid"])
    return digest(_of_values(stream), of_modules(anatomy.model, unread=later))


def _of_tensors(tensors: list[torch.Tensor]) -> list[str]:
    """Hash each tensor. Large CPU tensors are hashed in threads, and GPU tensors on the caller's CUDA stream."""

    def hashed(tensor: torch.Tensor) -> str:
        return xxhash.xxh3_128_hexdigest(_bits(tensor.detach()).cpu().numpy().data)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        large = {id(t): pool.submit(hashed, t) for t in tensors if t.is_cpu and t.nbytes >= _WORTH_A_THREAD}
        return [large[id(tensor)].result() if id(tensor) in large else hashed(tensor) for tensor in tensors]


def _of_values(values: torch.Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(values.double().cpu().numpy().tobytes())


def _plain(value: Any) -> Any:
    """Only the numbers and strings in a value, in an order that is the same in every process."""
    if isinstance(value, dict):
        return sorted((str(key), repr(_plain(item))) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(item)) for item in value)
    return value if isinstance(value, SCALARS) else None


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() == 2 and tensor.stride(0) < tensor.stride(1):
        tensor = tensor.T
    bits = tensor.contiguous().view(-1).view(_INTEGERS[tensor.element_size()])
    if tensor.device.type == "cpu" or tensor.dim() < 2:
        return bits
    # Copying every weight off a GPU would take longer than most runs, so hash exact sums along both axes.
    grid = bits.view(len(tensor), -1)
    across, down = [], []
    for columns in grid.split(SUMMED_AT_ONCE, 1):
        total = columns.new_zeros(columns.shape[1], dtype=torch.int64)
        for rows in columns.split(SUMMED_AT_ONCE // columns.shape[1]):
            wide = rows.long()
            total += wide.sum(0)
            across.append(wide.sum(1))
        down.append(total.cpu())
    return torch.cat([*down, torch.cat(across).cpu()])


def _packed(module: Module) -> dict[str, torch.Tensor | None]:
    """The weights of a module that torch has quantised, which are not among its parameters."""
    own: Any = module
    if type(module).__name__ not in ("LinearPackedParams", "EmbeddingPackedParams"):
        return {}
    weight, bias = own._weight_bias() if hasattr(own, "_weight_bias") else (own._weight(), None)
    if not weight.is_quantized:
        return {"weight": weight, "bias": bias}
    # Together with the integers, each row's sum determines its scale.
    return {"weight": weight.int_repr(), "sums": weight.dequantize().abs().sum(1), "bias": bias}


def stamp_of_folders(folders: Iterable[str]) -> str:
    """Hash the files' sizes and times. This is cheap, and changes whenever a file is written."""
    states = [(path.name, path.stat()) for path in _matching(folders, (*_FILES, *_OTHER_FILES))]
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in states])


def of_folders(folders: Iterable[str]) -> str:
    content = xxhash.xxh3_128()
    for path in _matching(folders, _FILES):
        content.update(path.name.encode())
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: content)
    return content.hexdigest()


def of_settings(folders: Iterable[Path], patterns: Iterable[str], ignored: Iterable[str] = ()) -> str:
    """Hash the files that match. Any file may be there, so a huge one counts by its size and times."""

    def is_read(path: Path) -> bool:
        return not any(map(path.match, ignored)) and path.is_file() and os.access(path, os.R_OK)

    found = (sorted({path for pattern in patterns for path in folder.glob(pattern)}) for folder in folders)
    return digest(
        [
            [(path.parent.name, path.name, _of_file(path)) for path in paths if is_read(path)]
            for paths in found
        ]
    )


def _of_file(path: Path) -> object:
    if (state := path.stat()).st_size > LARGEST_READ:
        return state.st_size, state.st_mtime_ns, state.st_ctime_ns
    return xxhash.xxh3_128_hexdigest(path.read_bytes())


def _matching(folders: Iterable[str], patterns: Sequence[str]) -> list[Path]:
    found = ({path for pattern in patterns for path in Path(folder).glob(pattern)} for folder in folders)
    return [path for paths in found for path in sorted(paths) if path.is_file()]
