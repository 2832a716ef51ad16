"""GivenModel: a model that the user loaded, and may change at any time."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from .._digest import digest
from .._errors import ClaimError
from .._modules.alterations import users_code
from .._modules.anatomy import Anatomy
from .._modules.wrappers import core_of, is_bridge
from .._spec.components import Shape
from . import fingerprint
from .intake import bridge_of, checked_name, tokenizer_of
from .model import Model, State
from .snapshot import Snapshot


class GivenModel(Model):
    def __init__(self, given: Any, *shared: Any) -> None:
        super().__init__(*shared)
        self.name, self._given = checked_name(given), given
        self.origin = str((is_bridge(given) and given.cfg.model_name) or core_of(given).name_or_path)
        self._subject = given
        self._first_lent: State | None = None
        self._bridge: Any = given if is_bridge(given) else None
        self._shared: list[set[int]] = []  # where the tensors lie that the model, and a lent bridge, share
        self._as_lent = ["", ""]  # all else of the model, and of the bridge

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return Anatomy(self._subject).shape

    def held(self) -> Any:
        return self._subject

    def _tokenizers(self) -> tuple[Any, Any]:
        return (self._own_tokenizer if self._bridge is None else self._bridge.tokenizer), self._bridge

    def lend(self) -> Any:
        self._first_lent = self._first_lent or State.of(self._given, self.device)
        if self._bridge is None or self._changes() == [True, False]:
            self._bridge = bridge_of(self._given, self._own_tokenizer, self.name)
            # A fused matrix is shared, but the bridge computes with its own split of it.
            used = (p for name, p in self._bridge.original_model.named_parameters() if ".qkv." not in name)
            own = _places(self._given.parameters())
            self._shared = [own & _places(used), own]
            self._as_lent = self._unshared()
        return self._bridge

    def undoing_edits(self) -> Callable[[], None]:
        snapshot = Snapshot(self._given)

        def undo() -> None:
            snapshot.restore()
            self._subject, self._first_lent = self._given, None
            self._bridge = self._given if is_bridge(self._given) else None

        return undo

    @cached_property
    def _own_tokenizer(self) -> Any:
        return tokenizer_of(self._given)

    def _inspect(self) -> State:
        """The user's own model is the subject, until they change the bridge that was lent for it."""
        model_changed, bridge_changed = self._changes()
        if model_changed and bridge_changed:
            raise ClaimError(
                "The Hugging Face model and the bridge that was handed out for it have both been changed, so "
                "they no longer agree. Make every change in one of them."
            )
        self._subject = self._bridge if bridge_changed else self._given
        state, first = State.of(self._subject, self.device), self._first_lent
        # The key of a model with the user's code is new at each call.
        self.edited = first is not None and (state.unknown or state.key) != (first.unknown or first.key)
        return state

    def _changes(self) -> list[bool]:
        if self._bridge is None or self._bridge is self._given:
            return [False, False]
        return [now != then for now, then in zip(self._unshared(), self._as_lent, strict=True)]

    def _unshared(self) -> list[str]:
        both = zip((self._given, self._bridge), self._shared, strict=True)
        return [
            digest(fingerprint.of_modules(model, shared), list(users_code(model))) for model, shared in both
        ]


def _places(tensors: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
