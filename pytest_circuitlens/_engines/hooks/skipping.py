"""Leaving out of a model's own forward pass the work that a run does not need."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..._modules.anatomy import Anatomy, Point
from ..._parts.site import Site


@contextmanager
def skipping(anatomy: Anatomy, count: int, outputs: int | None) -> Iterator[None]:
    """The first blocks hand on their input. `outputs` is their tuple's length, if they give one."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        stream: Tensor = args[0] if args else kwargs["hidden_states"]
        return stream if outputs is None else (stream, *[None] * (outputs - 1))

    with ExitStack() as restore:
        for block in dict.fromkeys(layer.block for layer in anatomy.layers[:count]):
            restore.enter_context(_replaced(block, forward))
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


@contextmanager
def unembedding_last(anatomy: Anatomy, columns: Tensor | None) -> Iterator[None]:
    """The unembedding reads the last token alone and, given `columns`, computes those logits alone.

    It does so once the blocks have run, since a user's hook in one may call it as a logit lens.
    """
    unembed = anatomy.unembed

    def shorten(stream: Tensor) -> Tensor:
        # On a slice that is not contiguous, torch reads a frozen matrix once for each prompt.
        added.enter_context(Point(unembed, "input").hook(lambda x: x[:, -1:].contiguous()))
        if columns is not None and type(unembed) is torch.nn.Linear and "forward" not in vars(unembed):
            added.enter_context(_replaced(unembed, partial(_some_logits, unembed, columns)))
        return stream

    with ExitStack() as added, Point(anatomy.layers[-1].block, "output").hook(shorten):
        yield


def _some_logits(unembed: torch.nn.Linear, columns: Tensor, stream: Tensor) -> Tensor:
    """The others are 0. They keep their places, for what the model does to its logits afterwards."""
    columns = columns.to(stream.device)
    bias = None if unembed.bias is None else unembed.bias[columns]
    wanted = torch.nn.functional.linear(stream, unembed.weight[columns], bias)
    logits = wanted.new_zeros(*wanted.shape[:-1], len(unembed.weight))
    logits[..., columns] = wanted
    return logits


@contextmanager
def _replaced(module: Module, forward: Callable[..., Any]) -> Iterator[None]:
    """The module has this forward, in this thread alone."""
    thread, own = threading.get_ident(), module.forward

    def either(*args: Any, **kwargs: Any) -> Any:
        return (forward if threading.get_ident() == thread else own)(*args, **kwargs)

    with ExitStack() as restore:
        if "forward" in vars(module):
            restore.callback(vars(module).update, forward=own)
        else:
            restore.callback(vars(module).pop, "forward")
        vars(module)["forward"] = either
        yield
