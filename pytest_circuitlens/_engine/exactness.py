"""Keeping dropout and the process's own precision settings out of a run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def exact_arithmetic(bridge: Any | None, device: str) -> Iterator[None]:
    """No dropout, autocast or TF32 inside the block: a run's key knows of none. All is restored after it."""
    with ExitStack() as restore:
        for root in () if bridge is None else (bridge, bridge.original_model):
            for module in root.modules():
                if module.training:
                    restore.callback(setattr, module, "training", True)
                    module.training = False
        restore.enter_context(torch.autocast(device.partition(":")[0], enabled=False))
        try:
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        except RuntimeError:  # torch refuses that call once the precision has been set backend by backend
            for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
                restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield
