"""Saving and restoring a model that exists only in memory, and so cannot be loaded again after a test edits it."""

from __future__ import annotations

import copy
import tempfile
from typing import Any

import torch

from . import fingerprint
from .bridge import view_of


class Snapshot:
    """A model's state. Module attributes, including hooks, are kept in memory, and tensors in a temporary file."""

    def __init__(self, model: Any) -> None:
        self._model, self._content = model, fingerprint.of_modules(model)
        view = view_of(model)
        modules = [module for _, module in view.named_modules()]
        self._attributes = [(owner, dict(vars(owner))) for owner in (*modules, view.config)]
        values = (value for _, attributes in self._attributes for value in attributes.values())
        self._containers = [
            (value, copy.copy(value)) for value in values if isinstance(value, dict | list | set)
        ]
        own = (t for module in modules for t in (*module.parameters(False), *module.buffers(False)))
        self._tensors = [
            (t, t.data, t.requires_grad) for t in {id(t): t for t in own if not t.is_meta}.values()
        ]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by restore
        for _, data, _ in self._tensors:  # one at a time, so that restoring needs little extra memory
            torch.save(data, self._file, _use_new_zipfile_serialization=False)

    def restore(self) -> None:
        for owner, attributes in self._attributes:
            vars(owner).clear()
            vars(owner).update(attributes)
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, data, requires_grad in self._tensors:
            tensor.data = data
            tensor.requires_grad_(requires_grad)
        with self._file, torch.inference_mode():
            if fingerprint.of_modules(self._model) != self._content:
                self._file.seek(0)
                for _, data, _ in self._tensors:
                    data.copy_(torch.load(self._file, "cpu", weights_only=False))  # our own file
