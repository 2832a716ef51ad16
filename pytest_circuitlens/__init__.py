"""Claims about circuits in language models, run as pytest tests."""

from importlib import import_module
from types import ModuleType
from typing import Any

import lazy_loader

# pytest imports this package in every project that has it installed, so nothing more is imported until it is used.
# The public names are listed in __init__.pyi.
_resolve, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    value = _resolve(name)
    if not isinstance(value, ModuleType):
        import_module("._metrics", __name__)  # declares the metrics, which thresholds and protocols refer to
    return value
