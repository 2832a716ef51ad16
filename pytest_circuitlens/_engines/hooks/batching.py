"""Whether a model keeps a batch's prompts apart.

A library's modules are tried once, on their results. For the user's code equal results on one run do not show it:
`if x[0, -1] @ u > 0` may hold for every clean prompt, and for only some ablated ones. So that code's torch calls are
followed on a batch and on one prompt, and their sizes compared.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..._machine import is_out_of_memory
from ..._modules.alterations import from_library
from ..._modules.anatomy import Anatomy
from ..._modules.exactness import disagreement, probe_tokens
from .skipping import last_token_only

# These read no value of any tensor but their first argument, or of none.
_READ_FIRST = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_READ_NONE = {"size", "dim", "numel", "__len__", "stride", "is_contiguous", "is_floating_point"}
_SIZED_BY_VALUE = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"}
_PASSED_THROUGH = ("torch.", "pytest_circuitlens._modules.precision.")


@torch.no_grad()
def same_as_alone(anatomy: Anatomy) -> bool:
    """Whether a batch, of which only the last token is unembedded, gives a prompt the logits of its own whole pass."""
    tokens = probe_tokens(anatomy.config, 3)
    alone = anatomy.logits(tokens[1:2])[:, -1]
    try:
        with last_token_only(anatomy, range(0), len(tokens), narrow=False, columns=None):
            together = anatomy.logits(tokens)[1:2, -1]
    except Exception as error:  # the model's code, which need not expect this, may raise anything
        if is_out_of_memory(error):
            raise
        return False
    return not disagreement(together, alone, torch.promote_types(anatomy.dtype, torch.float32))


class Call(NamedTuple):
    name: str
    inputs: list[int]  # each tensor's size
    outputs: list[int] | None  # None if values may reach Python, which can branch on them


class UsersCalls(TorchFunctionMode):
    """Inside it, `calls` collects the torch calls that the user's code makes."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(function, "__name__", ""), function(*args, **kwargs or {})
        reads = name not in _READ_NONE and not name.startswith("new_") and _called_by_user()
        if reads and (name != "__get__" or isinstance(result, Tensor)):
            inputs = _tensors(args[:1] if name in _READ_FIRST else (args, kwargs))
            outputs = _tensors(args[0] if name == "__setitem__" else result)
            by_mask = name == "__getitem__" and any(index.dtype == torch.bool for index in inputs[1:])
            by_value = (
                by_mask or name in _SIZED_BY_VALUE or (name == "where" and len(inputs) == 1 == len(args))
            )
            sizes = [tensor.numel() for tensor in outputs] if outputs and not by_value else None
            self.calls.append(Call(name, [tensor.numel() for tensor in inputs], sizes))
        return result


def keeps_apart(together: list[Call], alone: list[Call], prompts: int) -> bool:
    """Whether both made the same calls, and each that read the batch gave every prompt its own result."""

    def sound(many: Call, one: Call) -> bool:
        if many.inputs == one.inputs:
            return True
        return one.outputs is not None and many.outputs == [prompts * size for size in one.outputs]

    return [call.name for call in together] == [call.name for call in alone] and all(
        map(sound, together, alone)
    )


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _called_by_user() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_PASSED_THROUGH):
        frame = frame.f_back
    home = frame.f_globals.get("__name__") or "__main__"
    return not from_library(home) and not home.startswith("pytest_circuitlens.")
