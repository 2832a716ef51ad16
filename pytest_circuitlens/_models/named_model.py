"""NamedModel: a model in a folder or on the hub, whose weights are loaded only when a run needs them."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from types import SimpleNamespace
from typing import Any

import msgspec

from .._digest import digest
from .._errors import ClaimError, ModelUnavailable, short_name
from .._machine import TURNS, MachineSettings
from .._modules.alterations import global_users_code, skeleton
from .._modules.anatomy import Anatomy
from .._modules.families import family_of, shape_of
from .._modules.wrappers import ModelView
from .._parts.shape import Shape
from .._runs.runner import Runner
from .._spec.run import Needs
from . import fingerprint
from .bridge import BridgeView, build_bridge
from .intake import choose_device
from .model import Model, ModelState
from .patches import noting_imports
from .recall import Answers, StandIn
from .refusals import loading_errors
from .sources import ModelSource
from .tokenizer_state import tokenizer_stamp

_GENERATION = "generation_config.json"
_CONFIG_FILES = ("config*", "adapter_*")
# A tokenizer's class names its own files, so all count but those that cannot be a tokenizer's.
_TOKENIZER_FILES = (
    ("*", "*chat_templates/*"),
    (
        _GENERATION,
        "*.safetensors*",
        "pytorch_model*",
        "*.pt",
        "*.pth",
        "*.py",
        "*.toml",
        "*.md",
        "*.log",
        ".*",
    ),
)


class NamedModel(Model):
    """Its state is the hash of its files, until the user edits the bridge that was lent for it."""

    source: ModelSource

    def __init__(self, source: ModelSource, name: str, machine: MachineSettings, *shared: Any) -> None:
        super().__init__(machine, *shared)
        self.source, self.name, self.revision = source, short_name(name), source.revision
        self.origin = source.name
        self._stamp = fingerprint.stamp_of_folders(source.folders)  # taken before any file is read
        self.answers = Answers(self._store, source)
        self._require_same_files = partial(_require_same_files, source, self._stamp, self.name)
        self._whole_config = whole = cache(source.config)
        self._config = self._stand_in("AutoConfig", lambda: whole().get_text_config(), _CONFIG_FILES)
        _ = self._config.model_type  # refuses a bad configuration now
        self._as_requested = (
            self._config,
            machine.dtype or "float32",
            choose_device(machine.device, machine.worker),
        )
        self.loaded: Any = None  # the Hugging Face model
        self._bridge: Any = None  # kept alive with `loaded`, since the two share weights
        self.lent: Callable[[], Any] = lambda: None  # a weak reference to the bridge
        self._as_lent, self._settings = ModelState(""), ""
        self.on_loan = False  # whether it has been lent since the last `take_back`
        self.retired = False  # a test edited it, so new claims get a fresh copy
        self._failure: ModelUnavailable | None = None

    def _stand_in(self, loader: str, load: Callable[[], Any], *patterns: Sequence[str]) -> StandIn:
        # It must not refer to this model, or the cycle would keep each checkpoint's tokenizer in memory.
        source, require_same_files = self.source, self._require_same_files

        def hash_files() -> str:
            hashed = fingerprint.of_settings(source.on_disk, *patterns)
            require_same_files()
            return hashed

        return StandIn(self.answers, loader, load, hash_files)

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        stated = shape_of(self.config)
        if family_of(self.config).incremental:
            return stated
        # In a hybrid model, some layers have no heads.
        return msgspec.convert(
            self._config.recall(("shape",), lambda _: msgspec.to_builtins(self.outline.shape)), Shape
        )

    @cached_property
    def outline(self) -> Anatomy:  # type: ignore[override]
        with noting_imports(), loading_errors(self.name):
            return Anatomy(ModelView(skeleton(self._whole_config())))

    @property
    def outdated(self) -> bool:
        return self._stamp != fingerprint.stamp_of_folders(self.source.folders)

    @contextmanager
    def opened(self, engine: str, needs: Needs) -> Iterator[Runner]:
        with TURNS:
            try:
                with super().opened(engine, needs) as runner:
                    yield runner
            finally:
                if not self.in_use:
                    self.answers.save()

    def _generation_settings(self) -> Any:
        def load() -> Any:
            with loading_errors(self.name):
                from transformers import GenerationConfig

                return GenerationConfig.from_pretrained(folder)

        with (source := self.source.base or self.source).reading():
            folder = (path := source.file(_GENERATION)) and path.parent
        return folder and self._stand_in("GenerationConfig", load, [_GENERATION])

    def held(self) -> Any | None:
        return self.lent() if self.edited else None

    def subject(self) -> Any:
        if self._failure:
            raise self._failure.with_traceback(None)
        if self.held() is not None:
            return self.held()
        if self.loaded is None:
            self._release_others(self)
            self._machine.announce(self.source.notice(self.device))
            try:
                with noting_imports():
                    loaded = self.source.load(self.device, self.dtype)
            except ModelUnavailable as error:
                self._require_same_files()
                self._failure = error
                raise
            self._require_same_files()
            self.loaded = loaded
        return self.loaded

    def lend(self) -> Any:
        if self.lent() is None:
            if self._own_tokenizer is None and self._no_tokenizer:
                raise self._no_tokenizer.with_traceback(None)
            tokenizer = self._own_tokenizer and self._own_tokenizer.original()
            self._bridge = build_bridge(self.subject(), tokenizer, self.source.name)
            self.lent, self._as_lent = weakref.ref(self._bridge), ModelState.of(self._bridge, self.device)
            self._settings = _settings(self._bridge)
        self.on_loan = True
        return self.lent()

    def forget_failures(self) -> None:
        """Allow another try at loading, since the user may have logged in or freed memory."""
        self._failure = None
        if self._no_tokenizer:
            self._no_tokenizer = None
            del self._own_tokenizer

    def take_back(self) -> None:
        """End the loan after a test. If the test changed the bridge, retire this model."""
        self.on_loan, bridge = False, self.lent()
        if bridge is None or self.retired:
            return
        try:
            self.retired = (
                _settings(bridge) != self._settings or ModelState.of(bridge, self.device) != self._as_lent
            )
        except Exception:  # an edit may leave a model that cannot run
            self.retired = True

    def address(self) -> str | os.PathLike[str]:
        if self._inspect() != self._state_of_files:
            super().address()
        return self.source.address

    def release(self) -> bool:
        had, self.loaded, self._bridge = self.loaded is not None, None, None
        return super().release() or had

    def _lent_view(self) -> BridgeView | None:
        bridge = self.lent()
        return None if bridge is None else BridgeView(bridge)

    def _load_tokenizer(self) -> Any:
        tokenizer = self._stand_in("AutoTokenizer", self.source.tokenizer, *_TOKENIZER_FILES)
        return tokenizer if tokenizer.recall(("exists",), lambda own: own is not None) else None

    @cached_property
    def _state_of_files(self) -> ModelState:
        state = ModelState(digest(self.source.commits, fingerprint.of_folders(self.source.folders)))
        self._require_same_files()
        return state

    def _inspect(self) -> ModelState:
        """The state of the files, or that of the bridge if the user has changed it."""
        state = self._as_lent if self.lent() is None else ModelState.of(self.lent(), self.device)
        self.edited = state != self._as_lent
        if self.edited:
            return state
        # The configuration's class leads to the family's modules. Until they are imported, only torch can be patched.
        config = self._config.original() if "transformers" in sys.modules else SimpleNamespace()
        return ModelState.of_code(global_users_code(config)) or self._state_of_files


def _require_same_files(source: ModelSource, stamp: str, name: str) -> None:
    """Refuse files that changed during loading, or one checkpoint's results would be cached under another's key."""
    if stamp != fingerprint.stamp_of_folders(source.folders):
        raise ClaimError(
            f"The files of {name} changed while they were being read. Wait until the checkpoint is saved, and run "
            "again."
        )


def _settings(bridge: Any) -> str:
    """Hash the settings that do not affect our runs, but do affect what the next test gets by calling the bridge."""
    view = BridgeView(bridge)
    tokenizer = view.tokenizer
    return digest(
        [module.training for module in bridge.modules()],
        [parameter.requires_grad for parameter in bridge.parameters()],
        [view.prepends_start_token, id(tokenizer)],
        tokenizer_stamp(tokenizer),
        tokenizer and tokenizer.padding_side,
    )
