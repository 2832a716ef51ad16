"""Scratch: room for a pass's largest tensors, used again and again."""

from __future__ import annotations

import math

import torch
from torch import Tensor


class Scratch:
    """On a CPU each large new tensor is faulted in page by page, which can cost a fifth of a run."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}

    def take(self, name: str, like: Tensor, *shape: int) -> Tensor:
        """An uninitialised tensor, valid until this name is taken again."""
        size = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = torch.empty(size, dtype=like.dtype, device=like.device)
        return self._buffers[name][:size].view(shape)

    def clear(self) -> None:
        self._buffers.clear()
