"""Libraries that are imported on first use. The metrics are declared while tests are collected, which needs none."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._errors import ClaimError

__all__ = ["for_tables", "np", "scipy"]


def for_tables(name: str, purpose: str) -> Any:
    """A library of the extra `tables`."""
    try:
        return import_module(name)
    except ImportError as error:
        raise ClaimError(
            f"{purpose} needs {name.partition('.')[0]} ({error}). "
            "Install pytest-circuitlens with its extra [tables], or run `pip install pandas pyarrow`."
        ) from None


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
