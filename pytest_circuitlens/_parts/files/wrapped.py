"""Inspecting a user's own SAE object for its settings and weights, without calling it or importing torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

from ..._deferred import np
from .dictionary_settings import flatten

_MOST_OBJECTS = 20_000  # stop here, since the object must refer to something large, such as the model


def settings_of(sae: Any) -> dict[str, Any]:
    """The object's attributes, overridden by those of its `cfg`, where SAELens and sparsify keep their settings."""
    config = _fields(getattr(sae, "cfg", None))
    return flatten(_fields(sae) | config | {"metadata": _fields(config.get("metadata"))})


def _fields(value: Any) -> dict[str, Any]:
    return dict(value if isinstance(value, Mapping) else getattr(value, "__dict__", {}))


def first_count(settings: Mapping[str, Any], *names: str) -> int | None:
    return next((settings[n] for n in names if type(settings.get(n)) is int and settings[n] > 0), None)


def tensors_of(sae: Any) -> list[Any]:
    """The tensors and arrays that can be reached from the object, or from its `encode` and `decode`."""
    waiting, seen, found = [sae.decode, sae.encode, sae], dict[int, Any](), []
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value  # keep a reference, so that its id is not reused
            if isinstance(value, np.ndarray) or (hasattr(type(value), "detach") and hasattr(value, "shape")):
                found.append(value)
            else:
                waiting += reversed(_inside(value))
    return found


def hash_of(tensors: Iterable[Any]) -> str | None:
    """A hash of the tensors, or None if there are none or one cannot be read."""
    content, count = xxhash.xxh3_128(), 0
    try:
        for tensor in tensors:
            count += 1
            content.update(repr((tensor.shape, tensor.dtype)).encode())
            if not isinstance(tensor, np.ndarray):
                tensor = tensor.detach().cpu()
                tensor = (tensor.float() if tensor.element_size() < 4 else tensor).numpy()
            content.update(np.ascontiguousarray(tensor).data)
    except (RuntimeError, TypeError, ValueError):  # as from a sparse or a meta tensor
        return None
    return content.hexdigest() if count else None


def _inside(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        return [cell.cell_contents for cell in value.__closure__ or ()]
    return [] if isinstance(value, type | ModuleType) else list(getattr(value, "__dict__", {}).values())
