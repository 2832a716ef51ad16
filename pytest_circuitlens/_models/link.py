"""A bridge shares most weights with the model that it was made from. A change to anything else reaches only one."""

from __future__ import annotations

import weakref
from typing import Any

from .._digest import digest
from .._modules.alterations import users_code
from . import fingerprint
from .bridge import BridgeView, view_of
from .tokenizer_state import tokenizer_stamp


class UnsharedState:
    """The model or the bridge, with all that it does not share as it was when the bridge was made."""

    def __init__(self, model: Any, shared: set[int], tokenizer: Any = None) -> None:
        self._model, self._shared, self._tokenizer = weakref.ref(model), shared, tokenizer
        self._then, self._tokens_then = self._now(model), tokenizer_stamp(tokenizer)

    @classmethod
    def of_model(cls, model: Any, bridge: Any, tokenizer: Any = None) -> UnsharedState:
        used = BridgeView(bridge).used_parameters()
        return cls(model, _places(model.parameters()) & _places(used), tokenizer)

    @classmethod
    def of_bridge(cls, model: Any, bridge: Any) -> UnsharedState:
        return cls(bridge, _places(model.parameters()))

    @property
    def has_changed(self) -> bool:
        if tokenizer_stamp(self._tokenizer) != self._tokens_then:
            return True
        return (model := self._model()) is not None and self._now(model) != self._then

    def _now(self, model: Any) -> str:
        own = fingerprint.of_modules(model, self._shared)
        return digest(own, list(users_code(view_of(model))))


# By the bridge that load_model gave.
MADE_FROM: weakref.WeakKeyDictionary[Any, UnsharedState] = weakref.WeakKeyDictionary()


def _places(tensors: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
