"""Leaving out of a model's own forward pass the work that a run does not need."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._modules.anatomy import Anatomy
from ..._parts.site import Site


@contextmanager
def skipping(anatomy: Anatomy, count: int, outputs: int | None) -> Iterator[None]:
    """The first blocks hand on their input, in this thread. `outputs` is their tuple's length, if they give one."""
    thread = threading.get_ident()

    def forward(own: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return own(*args, **kwargs)
        stream: Tensor = args[0] if args else kwargs["hidden_states"]
        return stream if outputs is None else (stream, *[None] * (outputs - 1))

    with ExitStack() as restore:
        for block in dict.fromkeys(layer.block for layer in anatomy.layers[:count]):
            if "forward" in vars(block):
                restore.callback(vars(block).update, forward=block.forward)
            else:
                restore.callback(vars(block).pop, "forward")
            vars(block)["forward"] = partial(forward, block.forward)
        yield


@contextmanager
def narrowing(anatomy: Anatomy, prompts: int) -> Iterator[None]:
    """The last MLP reads each prompt's last token alone, and writes that token's output at every position."""
    shapes: list[torch.Size] = []

    def narrow(x: Tensor) -> Tensor:
        shapes.append(x.shape[:-1])
        last = x.reshape(prompts, -1, x.shape[-1])[:, -1:].contiguous()
        return last if x.dim() == 3 else last[:, 0]

    def widen(y: Tensor) -> Tensor:
        shape = shapes.pop()
        return y.reshape(prompts, 1, -1).repeat(1, shape.numel() // prompts, 1).view(*shape, -1)

    reads, writes = (anatomy.point(Site(kind, len(anatomy.layers) - 1)) for kind in ("mlp_in", "mlp"))
    with reads.hook(narrow), writes.hook(widen):
        yield
