"""Reading a direction's vectors from lists, arrays, tensors and files. No file is ever run as code."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import safetensors

from ..._deferred import np
from ..._errors import ClaimError, brief, first_few, plain, suggestion
from ..._text import parse_json, read_bytes, read_text

MAX_NUMBERS = 2**22  # a subspace of rank 256 in the widest models, or the whole of a stream of width 2,048
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1"}


def as_array(value: Any, what: str) -> np.ndarray:
    """Copy into a checked array [d] or [k, d]. It is float32 if that loses no precision, and otherwise float64."""
    try:
        array = np.asarray(_without_tensors(value, what))
    except ClaimError:
        raise
    except ValueError:
        raise ClaimError(f"{what} has rows of different lengths. Give every row the model's width.") from None
    except (TypeError, RuntimeError) as error:
        raise ClaimError(f"{what} cannot be read as numbers: {error}. Give a dense tensor.") from None
    if array.dtype.kind not in "fiu":
        hint = " For a file, use Direction.load." if isinstance(value, str | Path) else ""
        raise ClaimError(f"{what} is {brief(value)}. Give a list, array or tensor of real numbers.{hint}")
    if array.ndim not in (1, 2) or not array.size:
        raise ClaimError(
            f"{what} has the shape {list(array.shape)}. Give [d] for one direction, or [k, d] for a subspace. "
            "Direction.load takes one vector of a larger array with row=."
        )
    _check_count(array.size, what)
    narrow = array.dtype.kind == "f" and array.itemsize <= 4
    array = array.astype(np.float32 if narrow else np.float64, order="C")
    if not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(array))[0].tolist()
        raise ClaimError(f"{what} has NaN or an infinity at {place}. Check how it was computed.")
    return array


def _without_tensors(value: Any, what: str, depth: int = 0) -> Any:
    if hasattr(value, "detach"):
        _check_count(value.numel(), what)
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    # Refuse other items now, since NumPy would allocate the size of the longest string for every item.
    if depth and not isinstance(value, (Real, np.ndarray, np.generic, *(list, tuple) * (depth < 2))):
        raise ClaimError(
            f"{what} has the item {brief(value)}. Give real numbers, as [d] for one direction or [k, d] for a subspace."
        )
    if isinstance(value, list | tuple):
        _check_count(
            len(value) * (len(value[0]) if value and isinstance(value[0], list | tuple) else 1), what
        )
        return [_without_tensors(item, what, depth + 1) for item in value]
    return value


def _check_count(count: int, what: str) -> None:
    if count > MAX_NUMBERS:
        raise ClaimError(f"{what} has {count:,} numbers, and the limit is {MAX_NUMBERS:,}. Give fewer rows.")


def read_vector(path: Path, key: str | int | None) -> tuple[Any, Mapping[str, str]]:
    """The file's one vector, or the one under `key`, and the file's metadata."""
    if path.suffix.lower() == ".gguf":
        raise ClaimError(f"{path} has a vector for each layer. Read them with Direction.load_layers.")
    if path.suffix.lower() not in _FORMATS:
        raise ClaimError(f"Cannot tell the format of {path}. Give a file that ends in {', '.join(_FORMATS)}.")
    content, metadata = _FORMATS[path.suffix.lower()](path)
    if isinstance(content, Mapping):
        named = {str(name): value for name, value in content.items()}
        if key is None:
            vectors = [name for name, value in named.items() if _may_be_vector(value)]
            if len(vectors) != 1:
                found = first_few([brief(name) for name in vectors], 10) or "no vector"
                raise ClaimError(f"{path} holds {found}. Choose one vector with key=.")
            key = vectors[0]
        if str(key) not in named:
            raise ClaimError(f"{path} has no key {brief(key)}. {suggestion(key, named)}")
        content = named[str(key)]
    elif key is not None:
        raise ClaimError(f"{path} holds one vector with no name. Leave out key={brief(key)}.")
    return content() if isinstance(content, _StoredTensor) else content, metadata


def row_of(content: Any, row: Any, path: Path) -> Any:
    """Index the leading axes of an array that has a vector for each layer, or for each position and layer."""
    indices = plain(row)
    for axis, index in enumerate(indices if isinstance(indices, list | tuple) else [indices]):
        size = len(content) if _may_be_vector(content) else 0
        if isinstance(index, bool) or not isinstance(index, Integral) or not -size <= int(index) < size:
            raise ClaimError(
                f"row is {brief(row)}, and axis {axis} of {path} has {size} entries. Give a whole number for each axis "
                "before the last, counted from 0."
            )
        content = content[index]
    return content


def read_layers(path: Path, key: str | int | None) -> dict[int, Any]:
    """The file's vectors, each by the number of the block whose input it applies to."""
    if path.suffix.lower() == ".gguf":
        return _control_vector(path)
    content = as_array(read_vector(path, key)[0], f"The array in {path}")
    if content.ndim != 2:
        raise ClaimError(f"{path} holds one vector, not one for each layer. Use Direction.load(path, site).")
    return dict(enumerate(content))


def _control_vector(path: Path) -> dict[int, Any]:
    """Read a llama.cpp control vector. `direction.l` is added to the output of block l, which is the input of l + 1."""
    read_bytes(path)
    if find_spec("gguf") is None:
        raise ClaimError(f"Reading {path} needs the gguf package. Install it, or this package's extra [sae].")
    import gguf

    try:
        tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    except Exception as error:
        raise _broken(path, error) from None
    if not tensors or not all(re.fullmatch(r"direction\.[0-9]{1,4}", name) for name in tensors):
        raise ClaimError(
            f"{path} is not a control vector, whose tensors are direction.1, direction.2 and so on."
        )
    return dict(sorted((int(name.partition(".")[2]) + 1, vector) for name, vector in tensors.items()))


def _may_be_vector(value: object) -> bool:
    return isinstance(value, list | tuple | _StoredTensor) or bool(getattr(value, "ndim", 0))


def _broken(path: Path, error: object) -> ClaimError:
    return ClaimError(
        f"Cannot read {path} as a {path.suffix} file: {brief(str(error), 200)}. Check that it was saved or "
        "downloaded whole, and that it holds only numbers."
    )


def _json(path: Path) -> tuple[Any, dict[str, str]]:
    return parse_json(read_text(path), path), {}


def _npy(path: Path) -> tuple[Any, dict[str, str]]:
    read_bytes(path)
    # Memory-map it, so that a header cannot ask for more memory than the file holds, and pickles are refused.
    try:
        return np.lib.format.open_memmap(path, mode="r"), {}
    except Exception as error:
        raise _broken(path, error) from None


class _StoredTensor:
    """One tensor of a safetensors file, decoded when it is called. This is done here since NumPy has no bfloat16."""

    def __init__(self, path: Path, entry: dict[str, Any]) -> None:
        self._path, self._entry = path, entry

    def __call__(self) -> np.ndarray:
        dtype, shape, data = (self._entry[field] for field in ("dtype", "shape", "data"))
        if dtype == "BF16":
            return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
        if dtype not in _DTYPES:
            raise ClaimError(f"{self._path} holds numbers of the type {dtype}. Save them as float32.")
        return np.frombuffer(data, _DTYPES[dtype]).reshape(shape)


def _safetensors(path: Path) -> tuple[Any, dict[str, str]]:
    content = read_bytes(path)
    try:
        tensors = {
            name: _StoredTensor(path, entry) for name, entry in sorted(safetensors.deserialize(content))
        }
        with safetensors.safe_open(path, framework="numpy") as file:
            return tensors, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise _broken(path, error) from None


def _pt(path: Path) -> tuple[Any, dict[str, str]]:
    read_bytes(path)
    import torch  # the one format that cannot be read without it

    try:
        return torch.load(path, map_location="cpu", weights_only=True), {}
    except pickle.UnpicklingError:
        raise ClaimError(
            f"{path} is broken, or is a pickle of more than tensors. Opening such a pickle could run code, "
            "which is never done here. Save the tensor alone, or as safetensors."
        ) from None
    except Exception as error:
        raise _broken(path, error) from None


_FORMATS: dict[str, Callable[[Path], tuple[Any, dict[str, str]]]] = {
    ".json": _json,
    ".npy": _npy,
    ".safetensors": _safetensors,
    ".pt": _pt,
    ".pth": _pt,
}
