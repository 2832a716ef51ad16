"""NamedModel: a model in a folder or on the hub, whose weights are loaded only when a run needs them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from .._digest import digest
from .._errors import ClaimError, ModelUnavailable, short_name
from .._machine import Machine
from .._modules.alterations import skeleton, users_code
from .._modules.anatomy import Anatomy, config_of, device_of, dtype_of
from .._modules.families import family_of, shape_of
from .._prompts.task import Task
from .._prompts.tokenising import Vocabulary, resolve_task
from .._spec.components import Shape
from .._spec.method import HubName
from .._spec.prompt import TaskPrompts
from . import fingerprint
from .intake import bridge_of, choose_device, dtype_name
from .model import Model, State
from .sources import Source, explained

KEPT_TASKS = 16  # tokenised, for the next claim on the same model


class NamedModel(Model):
    """Until it is lent to the user, its files say what it is."""

    def __init__(self, source: Source, name: str, machine: Machine, *shared: Any) -> None:
        super().__init__(machine, *shared)
        self._source, self.name, self.revision = source, short_name(name), source.revision
        self._stamp = fingerprint.stamp_of_folders(source.folders)  # before anything is read
        self._whole_config, self._device = source.config(), choose_device(machine.device, machine.worker)
        self._loaded: Any = None  # the Hugging Face model, or once it is lent, its bridge
        self._lent: Callable[[], Any] = lambda: None
        self._as_lent = State("")
        self._lent_tokenizer: tuple[Any, int] = None, 0  # with its size, which added tokens change
        self._failure: ModelUnavailable | None = None

    @property
    def config(self) -> Any:
        return self._whole_config.get_text_config() if self.held() is None else config_of(self.held())

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        stated = shape_of(self.config)
        if family_of(self.config).incremental:
            return stated
        with explained(self.name):  # a hybrid lacks heads in some layers
            return Anatomy(skeleton(self._whole_config)).shape

    @property
    def dtype(self) -> str:  # type: ignore[override]
        if self.held() is None:
            return dtype_name(self._machine.dtype or "float32")
        return dtype_name(dtype_of(self.held()))

    @property
    def device(self) -> str:  # type: ignore[override]
        return self._device if self.held() is None else str(device_of(self.held()))

    @property
    def outdated(self) -> bool:
        return self._stamp != fingerprint.stamp_of_folders(self._source.folders)

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def held(self) -> Any | None:
        return self._lent()

    def subject(self) -> Any:
        if self._failure:
            raise self._failure.with_traceback(None)
        if (lent := self.held()) is not None:
            self._loaded = lent
        elif self._loaded is None:
            self._release_others(self)
            self._machine.announce(self._source.notice(self.device))
            try:
                loaded = self._source.load(self.device, self.dtype)
            except ModelUnavailable as error:
                self._require_same_files()
                self._failure = error
                raise
            self._require_same_files()
            self._loaded = loaded
        return self._loaded

    def lend(self) -> Any:
        if self.held() is None:
            self._loaded = bridge_of(self.subject(), self._vocabulary.tokenizer, self._source.name)
            self._lent, self._engines = weakref.ref(self._loaded), {}
            self._as_lent = State.of(self._loaded, self.device)
            self._lent_tokenizer = self._loaded.tokenizer, len(self._loaded.tokenizer or ())
        return self.subject()

    def vocabulary(self) -> Vocabulary:
        if (bridge := self.held()) is not None:
            now = bridge.tokenizer, len(bridge.tokenizer or ())
            if now != self._lent_tokenizer:
                self._lent_tokenizer, self._vocabulary = now, self._vocabulary_of(bridge.tokenizer, bridge)
                vars(self).pop("_resolve", None)
        return self._vocabulary

    def resolve(self, task: Task, n: int | None) -> TaskPrompts:
        """Claims share the prompts, since a task cannot change."""
        return self._resolve(task, n=n)

    def address(self) -> str | Path:
        if self._inspect() != self._state_of_files:
            super().address()
        source = self._source
        return Path(source.name) if source.revision is None else HubName(f"{source.name}@{source.revision}")

    def release(self) -> bool:
        had, self._loaded = self.is_loaded, None
        vars(self).pop("_resolve", None)
        return super().release() or had

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return self._vocabulary_of(self._source.tokenizer())

    @cached_property
    def _resolve(self) -> Callable[..., TaskPrompts]:
        return lru_cache(KEPT_TASKS)(partial(resolve_task, vocabulary=self.vocabulary()))

    @cached_property
    def _state_of_files(self) -> State:
        state = State(digest(self._source.commits, fingerprint.of_folders(self._source.folders)))
        self._require_same_files()
        return state

    def _inspect(self) -> State:
        if (bridge := self.held()) is None:
            nothing = torch.nn.Identity()  # which has only the hooks that are on every module
            return State.of(nothing, self.device) if users_code(nothing) else self._state_of_files
        state = State.of(bridge, self.device)
        return self._state_of_files if state == self._as_lent else state

    def _require_same_files(self) -> None:
        """Or one checkpoint's results would be kept under another's key."""
        if self.outdated:
            raise ClaimError(
                f"The files of {self.name} changed while they were being read. Wait until the checkpoint is "
                "saved, and run again."
            )
