"""Noticing when a model and the bridge that was made from it no longer agree.

They share most weights, so an edit to those reaches both. Any other change reaches only one of them.
"""

from __future__ import annotations

import weakref
from typing import Any

from .._digest import digest
from .._modules.alterations import users_code
from . import fingerprint
from .bridge import BridgeView, view_of
from .tokenizer_state import tokenizer_stamp


class UnsharedState:
    """A hash of everything that one of the two does not share, taken when the bridge was made."""

    def __init__(self, model: Any, shared: set[int], tokenizer: Any = None) -> None:
        self._model, self._shared, self._tokenizer = weakref.ref(model), shared, tokenizer
        self._then, self._tokens_then = self._now(model), tokenizer_stamp(tokenizer)

    @classmethod
    def of_model(cls, model: Any, bridge: Any, tokenizer: Any = None) -> UnsharedState:
        used = BridgeView(bridge).used_parameters()
        return cls(model, _storage_addresses(model.parameters()) & _storage_addresses(used), tokenizer)

    @classmethod
    def of_bridge(cls, model: Any, bridge: Any) -> UnsharedState:
        return cls(bridge, _storage_addresses(model.parameters()))

    @property
    def has_changed(self) -> bool:
        if tokenizer_stamp(self._tokenizer) != self._tokens_then:
            return True
        return (model := self._model()) is not None and self._now(model) != self._then

    def _now(self, model: Any) -> str:
        own = fingerprint.of_modules(model, self._shared)
        return digest(own, list(users_code(view_of(model))))


# For each bridge that load_model returned, the state of the model that it was made from.
MADE_FROM: weakref.WeakKeyDictionary[Any, UnsharedState] = weakref.WeakKeyDictionary()


def _storage_addresses(tensors: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
