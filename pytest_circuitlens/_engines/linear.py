"""Matrix products, by whichever kernel is faster on this machine."""

from __future__ import annotations

import timeit
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from .._machine import free_memory
from .._modules.layers import Matrix
from .._modules.precision import wide_linear, widened
from .transfer import sent

TYPICAL_ROWS = 512
SMALLEST_PACKED = 2**16  # weights in a matrix


@dataclass(frozen=True, eq=False)
class Linear:
    """A view of one of the model's weight matrices. If `packed`, it also holds a copy in oneDNN's layout."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    packed: bool = False
    silenced: tuple[int, ...] = ()  # outputs whose weights count as zero

    @classmethod
    def of(cls, matrix: Matrix, *, packed: bool = False) -> Linear:
        """Raises TypeError if the module does more than a matrix product, as an adapter does."""
        module = matrix.original
        kind = type(module)
        if kind.__name__ not in ("Linear", "Conv1D", "FalconLinear") or kind.__module__.startswith("peft."):
            raise TypeError(f"one of its matrices is a {kind.__module__}.{kind.__name__}")
        if not isinstance(module.weight, Tensor) or "_hf_hook" in vars(module):
            raise TypeError("one of its matrices is quantised, or dispatched by accelerate")
        weight = module.weight.detach().T if kind.__name__ == "Conv1D" else module.weight.detach()
        units = matrix.units(len(weight))
        return cls(
            weight[units], None if module.bias is None else widened(module.bias.detach()[units]), packed
        )

    def __call__(self, x: Tensor, buffer: Tensor | None = None) -> Tensor:
        """The result may be written into `buffer`."""
        if self.packed and not x.requires_grad:
            y = torch.ops.mkldnn._linear_pointwise(
                x.contiguous(), self._packed_weight, self.bias, "none", [], ""
            )
        elif self.weight.dtype.itemsize < 4:
            y = wide_linear(x, self.weight, self.bias)
        elif buffer is None:
            y = F.linear(x, self.weight, self.bias)
        elif self.bias is None:
            y = torch.mm(x, self.weight.T, out=buffer)
        else:
            y = torch.addmm(self.bias, x, self.weight.T, out=buffer)
        return self.silence(y)

    @property
    def wide(self) -> Tensor:
        """The weight in the dtype of the arithmetic. For half precision it is a copy."""
        return widened(self.weight)

    def silence(self, y: Tensor) -> Tensor:
        """Set the silenced outputs of `y` to their bias."""
        if self.silenced:
            units = sent(self.silenced, y.device)
            y[..., units] = 0 if self.bias is None else self.bias[units]
        return y

    def without(self, units: tuple[int, ...]) -> Linear:
        return replace(self, packed=False, silenced=units)

    def part(self, outputs: Tensor | slice) -> Linear:
        return Linear(self.weight[outputs], None if self.bias is None else self.bias[outputs])

    @cached_property
    def _packed_weight(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), TYPICAL_ROWS)


def worth_packing(sample: Linear, model_bytes: int) -> bool:
    """Whether a second copy of the weights fits with room to spare, and oneDNN is clearly faster on it."""
    weight = sample.weight
    usable = (
        weight.device.type == "cpu" and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    )
    if not usable or weight.numel() < SMALLEST_PACKED or 4 * model_bytes > free_memory("cpu"):
        return False
    x, packed = torch.ones(TYPICAL_ROWS, weight.shape[1]), replace(sample, packed=True)
    try:
        rounds = [[timeit.timeit(lambda k=k: k(x), number=1) for k in (sample, packed)] for _ in range(6)]  # type: ignore[misc]
    except (AttributeError, RuntimeError):
        return False
    plain_seconds, packed_seconds = map(min, zip(*rounds, strict=True))
    return packed_seconds < 0.9 * plain_seconds
