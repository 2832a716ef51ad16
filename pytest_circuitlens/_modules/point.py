"""Point: the place of one activation among a model's modules, and the hook that changes it."""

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
    """Raised by a hook to stop the forward pass early. It carries the activation."""


class Point(NamedTuple):
    """A module's first input, or its first output."""

    module: Module
    side: Literal["input", "output"]
    # A second module with the same input, whose output is added, such as a shared expert.
    beside: Module | None = None
    gain: float = 1  # the factor that the block applies to the output

    def hook(self, change: Change) -> ExitStack:
        """Replace the activation `x` with `change(x)`. This runs after the user's hooks, and only in this thread."""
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
        """Apply `change` once for `module` and `beside` together.

        Both get the same changed input. For outputs, the first returns zeros and the second returns the changed sum.
        """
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
