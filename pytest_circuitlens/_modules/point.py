"""Point: an activation among a model's modules, and the hook that changes it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

Change = Callable[[Tensor], Tensor]


class Reached(Exception):
    """Ends a forward pass, and carries the activation that was wanted."""


class Point(NamedTuple):
    """A module's first input, or its first output."""

    module: Module
    side: Literal["input", "output"]
    beside: Module | None = None  # reads the same input and adds to the output, as a shared expert does
    gain: float = 1  # what the block multiplies the output by

    def hook(self, change: Change) -> ExitStack:
        """Pass the activation through `change`, after the user's own hooks and in this thread alone."""
        thread, handles = threading.get_ident(), ExitStack()
        whole = self._joined(change if self.gain == 1 else lambda x: change(x * self.gain) / self.gain)

        def before(_: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if threading.get_ident() != thread:
                return None
            if args:
                return (whole(args[0]), *args[1:]), kwargs
            name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
            return args, kwargs | {name: whole(kwargs[name])}

        def after(_: Module, __: Any, output: Any) -> Any:
            if threading.get_ident() != thread:
                return None
            if isinstance(output, Tensor):
                return whole(output)
            if isinstance(output, dict):  # a ModelOutput
                first = next(iter(output))
                return type(output)(**{**output, first: whole(output[first])})
            changed = [whole(output[0]), *output[1:]]
            return getattr(output, "_make", type(output))(changed)  # a named tuple, a tuple or a list

        for module in [self.module] if self.beside is None else [self.module, self.beside]:
            handles.enter_context(
                module.register_forward_pre_hook(before, with_kwargs=True)
                if self.side == "input"
                else module.register_forward_hook(after)
            )
        return handles

    def _joined(self, change: Change) -> Change:
        """Of two modules, both read one changed input, and the later one writes for both."""
        held: list[Tensor] = []

        def read(x: Tensor) -> Tensor:
            if held:
                return held.pop()
            held.append(change(x))
            return held[0]

        def write(y: Tensor) -> Tensor:
            if held:
                return change(held.pop().to(y.device) + y)
            held.append(y)
            return torch.zeros_like(y)

        return change if self.beside is None else read if self.side == "input" else write
