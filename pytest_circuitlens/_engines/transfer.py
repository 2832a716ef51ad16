"""Sending an engine's masks and indices to its device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def sent(values: Any, device: torch.device) -> Tensor:
    """The copy does not block, since a blocking one would wait for all the work that is queued on a GPU."""
    return torch.as_tensor(values, device="cpu").to(device, non_blocking=True)
