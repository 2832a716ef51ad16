"""Shortcuts that make a model's own forward pass skip the work that a run does not need."""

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
    """The shortcuts that a test has shown to leave this model's logits unchanged."""

    skip: bool = False  # start at the first block that a run changes
    narrow: bool = False  # run the last MLP on the last token alone
    pick_logits: bool = False  # compute only the answers' logits


@contextmanager
def resuming(anatomy: Anatomy, start: int, stream: Tensor, outputs: int | None) -> Iterator[None]:
    """Skip the blocks before `start`, and give that block the cached `stream`.

    The skipped blocks are restored as soon as it is reached, since the user's code may call them later. `outputs` is
    the length of the tuple that a block returns, if it returns one.
    """
    reached = False

    def pass_through(*args: Any, **kwargs: Any) -> Any:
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
            skipped.enter_context(_replaced(layer.block, pass_through))
        yield
    if not reached:
        raise ClaimError(f"The model did not pass through layer {start}, so no run can start there.")


@contextmanager
def last_token_only(
    anatomy: Anatomy, users: range, prompts: int, *, narrow: bool, columns: Tensor | None
) -> Iterator[None]:
    """Unembed the last token alone and, given `columns`, compute only those logits.

    With `narrow`, the last MLP also runs on the last token alone. Neither applies until the blocks in `users` have
    run, since the user's code there may call these modules itself, as a logit lens does.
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
    """The other logits are 0. The full shape is kept, since the model may go on to scale or cap them."""
    columns = columns.to(stream.device)
    bias = None if unembed.bias is None else unembed.bias[columns]
    wanted = torch.nn.functional.linear(stream, unembed.weight[columns], bias)
    logits = wanted.new_zeros(*wanted.shape[:-1], len(unembed.weight))
    logits[..., columns] = wanted
    return logits


@contextmanager
def _replaced(module: Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replace the module's forward for this thread alone."""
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
