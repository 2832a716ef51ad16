"""Models: finds each claim's model, so that claims share it, and releases the ones that are not in use."""

from __future__ import annotations

import os
import weakref
from pathlib import Path
from typing import Any

import torch

from .._errors import ModelUnavailable
from .._spec.method import HubName
from .loading import Source
from .model import Model, NamedModel, shape_of
from .workspace import Workspace


class Models:
    """A workspace's models. Only the one in use keeps its activations, and its weights unless the user holds them."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._sources: dict[tuple[type, str, str], Source | ModelUnavailable] = {}
        self._named: dict[Source, NamedModel] = {}
        self._loaded: weakref.WeakValueDictionary[int, Model] = weakref.WeakValueDictionary()
        if workspace.threads:
            torch.set_num_threads(workspace.threads)

    def get(self, given: Any) -> Model:
        if not isinstance(given, str | os.PathLike):
            for named in self._named.values():
                if named._lent is not None and named._lent() is given:
                    return named
            return self._loaded.setdefault(id(given), Model(self._workspace, given))
        source = self._source(given)
        if source not in self._named or self._named[source].outdated:
            name = os.fspath(given) if source.revision is None else source.name
            self.make_room(None)
            self._named[source] = NamedModel(self._workspace, source, name)
        return self._named[source]

    def blueprint(self, given: Any) -> tuple[Any, ...]:
        """Equal for models in which a component's name means the same: one architecture and one shape."""
        config = (
            self._source(given).config() if isinstance(given, str | os.PathLike) else self.get(given).config
        )
        return config.model_type, shape_of(config), getattr(config, "num_key_value_heads", None)

    def make_room(self, needed: Model | None) -> None:
        for model in (*self._named.values(), *self._loaded.values()):
            if model is not needed and not model._open:
                model.release()

    def _source(self, given: str | os.PathLike[str]) -> Source:
        """Asks the hub once for each name, also when the answer is no."""
        key = (type(given), os.fspath(given), os.getcwd())
        if key not in self._sources:
            try:
                found = Source.find(given)
            except ModelUnavailable as error:
                self._sources[key] = error
            else:
                self._sources[key] = found
        source = self._sources[key]
        if isinstance(source, ModelUnavailable):
            if Path(given, "config.json").is_file() and not isinstance(given, HubName):
                return Source.find(given)
            raise source.with_traceback(None)
        return source
