"""Scratch: buffers for a pass's largest tensors, reused from pass to pass."""

from __future__ import annotations

import math
import threading

import torch
from torch import Tensor


class Scratch:
    """On a CPU, the page faults of allocating large tensors anew can take a fifth of a run's time."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, str], Tensor] = {}

    def take(self, name: str, like: Tensor, *shape: int) -> Tensor:
        """An uninitialised tensor, valid until this worker takes this name again."""
        key, size = (threading.current_thread().name, name), math.prod(shape)
        if key not in self._buffers or len(self._buffers[key]) < size:
            self._buffers.pop(key, None)
            # A tensor made in inference mode could not be written to once the caller leaves that mode.
            with torch.inference_mode(False):
                self._buffers[key] = torch.empty(size, dtype=like.dtype, device=like.device)
        return self._buffers[key][:size].view(shape)

    def rows(self, name: str, table: Tensor, index: Tensor) -> Tensor:
        """`table[index]`, in the buffer of this name."""
        buffer = self.take(name, table, index.numel(), *table.shape[1:])
        return torch.index_select(table, 0, index.flatten(), out=buffer).unflatten(0, index.shape)

    def clear(self) -> None:
        self._buffers.clear()
