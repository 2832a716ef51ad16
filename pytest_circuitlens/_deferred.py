"""NumPy and SciPy, imported on first use. The metrics are declared while tests are collected, which needs neither."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["np", "scipy"]


class _Deferred:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import numpy as np
    import scipy
else:
    np, scipy = _Deferred("numpy"), _Deferred("scipy")
