"""Sending the plain matrix products of a model's own forward pass to the faster kernel. The model is not touched."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function

from . import kernels
from .precision import wide_linear

_MATMUL = (Tensor.matmul, Tensor.__matmul__, torch.matmul)


def fast_products(largest_weight: Tensor, parameters: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """The context in which to run the model that has these weights."""
    # A mode that is already on may be the user's, and must see the calls that the model makes.
    is_watched = has_torch_function((largest_weight,)) or torch._C._len_torch_dispatch_stack()
    return (
        _FastProducts(parameters)
        if not is_watched and kernels.suits_onednn(largest_weight)
        else nullcontext()
    )


class _FastProducts(TorchFunctionMode):
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        # We take gradients of activations only, so in such a pass the model's parameters may get none.
        self._constants = set(map(id, parameters)) if torch.is_grad_enabled() else set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs:
            if function is torch._C._nn.linear and self._takes(*args):
                return wide_linear(*args)
            if function is torch.addmm and len(args) == 3 and args[1].dim() == 2 == args[2].dim():
                bias, x, weight = args  # as GPT-2's Conv1D calls it
                if self._takes(x, weight.T, bias):
                    return wide_linear(x, weight.T, bias)
            if function in _MATMUL and isinstance(args[1], Tensor) and args[1].dim() == 2:
                x, weight = args  # as Falcon calls it
                if self._takes(x, weight.T):
                    return wide_linear(x, weight.T)
        return function(*args, **kwargs or {})

    def _takes(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        """Whether this is a plain product, in a pass that is as we began it."""
        if not (kernels.suits_onednn(weight) and kernels.is_plain(x) and x.shape[-1:] == weight.shape[1:]):
            return False
        if bias is not None and not (kernels.is_plain(bias) and bias.shape == weight.shape[:1]):
            return False
        weights = [weight if weight._base is None else weight._base, *([] if bias is None else [bias])]
        return not (
            (torch.is_grad_enabled() and not self._constants.issuperset(map(id, weights)))
            or torch.is_autocast_enabled("cpu")
            or torch._C._len_torch_dispatch_stack()
            or torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
        )
