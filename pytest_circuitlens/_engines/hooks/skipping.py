"""Leaving out of a model's own forward pass the work that a run does not need."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..._errors import ClaimError
from ..._modules.anatomy import Anatomy
from ..._modules.point import Point
from ..._parts.site import Site


class Shortcuts(NamedTuple):
    """Those that a trial has shown to change nothing."""

    skip: bool = False
    narrow: bool = False  # the last MLP
    pick_logits: bool = False


@contextmanager
def resuming(anatomy: Anatomy, start: int, stream: Tensor, outputs: int | None) -> Iterator[None]:
    """The blocks before `start` hand on their input, and it gets `stream`. From then on all are themselves again.

    `outputs` is the length of a block's tuple, if it gives one.
    """
    reached = False

    def hand_on(*args: Any, **kwargs: Any) -> Any:
        given: Tensor = args[0] if args else kwargs["hidden_states"]
        return given if outputs is None else (given, *[None] * (outputs - 1))

    def resume(live: Tensor) -> Tensor:
        nonlocal reached
        if reached:
            return live
        reached = True
        skipped.close()
        return stream.to(live, copy=True).reshape(live.shape)

    with ExitStack() as skipped, anatomy.point(Site("resid", start)).hook(resume):
        for layer in anatomy.layers[:start]:
            skipped.enter_context(_replaced(layer.block, hand_on))
        yield
    if not reached:
        raise ClaimError(f"The model did not pass through layer {start}, so no run can start there.")


@contextmanager
def last_token_only(
    anatomy: Anatomy, users: range, prompts: int, *, narrow: bool, columns: Tensor | None
) -> Iterator[None]:
    """The unembedding reads the last token alone and, given `columns`, computes those logits alone.

    With `narrow` so does the last MLP, which writes that token's output at every position. Neither changes
    until the `users` blocks have run, since code in those may call them, as a logit lens does.
    """
    unembed, shapes = anatomy.unembed, list[torch.Size]()
    started = False

    def start(stream: Tensor) -> Tensor:
        nonlocal started
        started = True
        # On a slice that is not contiguous, torch reads a frozen matrix once for each prompt.
        added.enter_context(Point(unembed, "input").hook(lambda x: x[:, -1:].contiguous()))
        if columns is not None and type(unembed) is torch.nn.Linear and "forward" not in vars(unembed):
            added.enter_context(_replaced(unembed, partial(_some_logits, unembed, columns)))
        return stream

    def last(x: Tensor) -> Tensor:
        if not started:
            return x
        shapes.append(x.shape[:-1])
        token = x.reshape(prompts, -1, x.shape[-1])[:, -1:].contiguous()
        return token if x.dim() == 3 else token[:, 0]

    def everywhere(y: Tensor) -> Tensor:
        if not started:
            return y
        shape = shapes.pop()
        return y.reshape(prompts, 1, -1).repeat(1, shape.numel() // prompts, 1).view(*shape, -1)

    final = len(anatomy.layers) - 1
    moment = (
        Point(anatomy.layers[users[-1]].block, "output") if users else anatomy.point(Site("resid", final))
    )
    with ExitStack() as added, moment.hook(start):
        if narrow:
            added.enter_context(anatomy.point(Site("mlp_in", final)).hook(last))
            added.enter_context(anatomy.point(Site("mlp", final)).hook(everywhere))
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
