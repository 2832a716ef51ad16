"""GivenModel: a model object that the user passed in, and may change between calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._errors import ClaimError
from .._modules.anatomy import Anatomy
from .._parts.shape import Shape
from .bridge import BridgeView, build_bridge, is_bridge, view_of
from .intake import checked_name
from .link import MADE_FROM, UnsharedState
from .model import Model, ModelState
from .own_tokenizer import tokenizer_of
from .snapshot import Snapshot


class GivenModel(Model):
    def __init__(self, given: Any, *shared: Any) -> None:
        super().__init__(*shared)
        self.name, self._given = checked_name(given), given
        view = view_of(given)
        self.origin = str(view.given_name or getattr(view.core, "name_or_path", ""))
        self._subject = given
        self._first_lent: ModelState | None = None
        self._bridge: Any = given if is_bridge(given) else None
        self._sides: list[UnsharedState] = []  # for the model, and for the bridge that was made from it

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.outline.shape

    @property
    def outline(self) -> Anatomy:  # type: ignore[override]
        return Anatomy(view_of(self._subject))

    def held(self) -> Any:
        return self._subject

    def _lent_view(self) -> BridgeView | None:
        return None if self._bridge is None else BridgeView(self._bridge)

    def lend(self) -> Any:
        self._first_lent = self._first_lent or ModelState.of(self._given, self.device)
        if self._bridge is None or self._changes() == [True, False]:
            self._bridge = build_bridge(self._given, self._own_tokenizer, self.name)
            self._sides = [
                side(self._given, self._bridge) for side in (UnsharedState.of_model, UnsharedState.of_bridge)
            ]
        return self._bridge

    def undoing_edits(self) -> Callable[[], None]:
        snapshot = Snapshot(self._given)

        def undo() -> None:
            snapshot.restore()
            self._subject, self._first_lent = self._given, None
            self._bridge = self._given if is_bridge(self._given) else None

        return undo

    def _load_tokenizer(self) -> Any:
        return tokenizer_of(self._given)

    def _inspect(self) -> ModelState:
        """Claims run the user's model, unless the user has changed the bridge that was made from it."""
        if is_bridge(self._given) and (source := MADE_FROM.get(self._given)) and source.has_changed:
            raise ClaimError(
                "The model or tokenizer that this bridge was made from has been changed since, and the bridge lacks "
                "that change. Call load_model on it again, give the claim the model itself, or change the bridge "
                "instead."
            )
        model_changed, bridge_changed = self._changes()
        if model_changed and bridge_changed:
            raise ClaimError(
                "The Hugging Face model and the bridge that was handed out for it have both been changed, so "
                "they no longer agree. Make every change in one of them."
            )
        self._subject = self._bridge if bridge_changed else self._given
        state, first = ModelState.of(self._subject, self.device), self._first_lent
        self.edited = first is not None and not state.is_like(first)
        return state

    def _changes(self) -> list[bool]:
        """Whether the model has changed since the bridge was made, and whether the bridge has."""
        if self._bridge is None or self._bridge is self._given:
            return [False, False]
        return [side.has_changed for side in self._sides]
