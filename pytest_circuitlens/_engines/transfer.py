"""The one way that an engine's masks and indices reach its device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def sent(values: Any, device: torch.device) -> Tensor:
    """A plain copy would wait for the GPU to finish all that it has been given."""
    return torch.as_tensor(values, device="cpu").to(device, non_blocking=True)
