"""Running a model exactly, and telling whether two of its forward passes agree."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .wrappers import ModelView

PROBE_LENGTH = 8


@contextmanager
def exact_arithmetic(view: ModelView | None, device: str) -> Iterator[None]:
    """No dropout, autocast, TF32 or compiled graph inside the block: a run's key knows of none.

    All is restored after it.
    """
    with ExitStack() as restore:
        for _, module in () if view is None else view.named_modules():
            if module.training:
                restore.callback(setattr, module, "training", True)
                module.training = False
        restore.enter_context(torch.autocast(device.partition(":")[0], enabled=False))
        if view is not None:  # a compiled graph would skip the hooks that were added after it
            restore.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        except RuntimeError:  # torch refuses that call once the precision has been set backend by backend
            for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
                restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        cudnn: Any = torch.backends.cudnn  # its convolutions use TF32 unless they are told not to
        try:
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        except RuntimeError:
            for backend in (cudnn.conv, cudnn.rnn):
                restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


def probe_tokens(config: Any, count: int = 1, length: int = PROBE_LENGTH) -> Tensor:
    """The same few arbitrary prompts every time: [count, length]."""
    context = getattr(config, "max_position_embeddings", None) or 0
    length = min(length, context) if context > 0 else length
    return torch.as_tensor(
        np.random.default_rng(0).integers(min(config.vocab_size, 5000), size=(count, length))
    )


def disagreement(found: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The largest gap between two sets of logits' log-probabilities, or 0 if rounding in `dtype` explains it."""
    found, expected = found.double().cpu(), expected.double().cpu()
    if found.shape != expected.shape:
        return float("inf")
    known = expected.isfinite()  # what is not is refused when a run is read out, with its prompt
    found, expected = found.where(known, 0), expected.where(known, 0)
    gap = float((found.log_softmax(-1) - expected.log_softmax(-1)).abs().max())
    # Rounding grows with the logits' spread and, as some models add a large constant to them, with their size.
    spread, size = float(expected.std(-1).mean()), float(expected.abs().max())
    half = dtype.itemsize < 4
    allowed = 0.1 * spread + 4 * torch.finfo(dtype).eps * size if half else 2e-4 * spread + 2e-5 * size
    return 0 if gap <= allowed else gap
