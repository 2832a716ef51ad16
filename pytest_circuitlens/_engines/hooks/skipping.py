"""Starting a model's own forward pass at a later block, from that block's cached input."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ..._modules.alterations import ambient_code, named_modules, users_code_in
from ..._modules.anatomy import Anatomy


def first_users_block(anatomy: Anatomy) -> int:
    """No earlier block has code of the user's, which might hand state to a later one. −1 if some is in no block."""
    owner = {
        module: n
        for n, layer in reversed(list(enumerate(anatomy.layers)))
        for module in layer.block.modules()
    }
    places = [
        owner.get(module, -1) for _, module in named_modules(anatomy.model) if any(users_code_in(module))
    ]
    return -1 if ambient_code(anatomy.config) else min(places, default=len(anatomy.layers))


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
