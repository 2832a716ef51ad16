"""What can be learnt of a user's own dictionary object without calling it, and without importing torch."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import xxhash

from .._deferred import np
from .dictionary_files import flatten

_PLAIN = (str, bytes, numbers.Number, type(None), type(...))
_MOST_OBJECTS = 20_000  # past this it holds something else, such as the model
_OPAQUE = "something that may change the object's behaviour cannot be read"


def settings_of(sae: Any) -> dict[str, Any]:
    """Its attributes, and over them those of its `cfg`, where SAELens and sparsify keep theirs."""
    config = _fields(getattr(sae, "cfg", None))
    return flatten(_fields(sae) | config | {"metadata": _fields(config.get("metadata"))})


def _fields(value: Any) -> dict[str, Any]:
    return dict(value if isinstance(value, Mapping) else getattr(value, "__dict__", {}))


def first_count(settings: Mapping[str, Any], *names: str) -> int | None:
    return next((settings[n] for n in names if type(settings.get(n)) is int and settings[n] > 0), None)


def tensors_of(sae: Any) -> list[Any]:
    return [part for part in _parts(sae) if not isinstance(part, str)]


def digest_of(sae: Any) -> str | None:
    """Of its tensors, settings and code as they are now. None if it has no tensors, or some of it is opaque."""
    content, tensors = xxhash.xxh3_128(), 0
    try:
        for part in _parts(sae):
            if part is _OPAQUE:
                return None
            if isinstance(part, str):
                content.update(part.encode(errors="backslashreplace"))
                continue
            tensors += 1
            content.update(repr((part.shape, part.dtype)).encode())
            if not isinstance(part, np.ndarray):
                part = part.detach().cpu()
                part = (part.float() if part.element_size() < 4 else part).numpy()
            content.update(np.ascontiguousarray(part).data)
    except (RuntimeError, TypeError, ValueError):  # as from a sparse or a meta tensor
        return None
    return content.hexdigest() if tensors else None


def _parts(sae: Any) -> Iterator[Any]:
    """Each tensor that the object holds or that its code names, and as text everything else."""
    waiting, seen = [sae.decode, sae.encode, sae], dict[int, Any]()
    while waiting:
        value = waiting.pop()
        if isinstance(value, _PLAIN) or type(value).__name__ in ("dtype", "device"):
            yield repr(value)
        elif id(value) not in seen:
            seen[id(value)] = value  # kept, so that its id is not used again
            if len(seen) > _MOST_OBJECTS:
                yield _OPAQUE
                return
            if isinstance(value, np.ndarray) or (hasattr(type(value), "detach") and hasattr(value, "shape")):
                yield value
            elif (inside := _inside(value)) is None:
                yield _OPAQUE
            else:
                yield type(value).__qualname__
                waiting += reversed(inside)


def _inside(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        if release := _release(value.__globals__.get("__name__")):
            return [value.__qualname__, release, getattr(value, "__wrapped__", None)]
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [value.__code__, value.__defaults__, [c.cell_contents for c in value.__closure__ or ()], named]
    if isinstance(value, type):
        if release := _release(value.__module__):
            return [value.__qualname__, release]
        own = {k: v for k, v in vars(value).items() if not k.startswith(("__", "_abc_")) or k == "__call__"}
        return [value.__qualname__, own, value.__bases__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, ModuleType | type(len)):
        return [value.__name__]
    if hasattr(value, "__dict__"):
        return [vars(value), type(value)]  # its own tensors come first, in case its code names a great deal
    return None


def _release(module: object) -> str | None:
    """An installed library's name and version, which stand for its code. None for the user's own."""
    name = str(module).partition(".")[0]
    package = sys.modules.get(name)
    if name in sys.stdlib_module_names or "-packages" in str(getattr(package, "__file__", "")):
        return f"{name} {getattr(package, '__version__', '')}"
    return None
