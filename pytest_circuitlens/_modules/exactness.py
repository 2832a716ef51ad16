"""Running a model deterministically at full precision, and comparing the logits of two forward passes."""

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
    """Turn off dropout, autocast, TF32 and torch.compile in the block, since the cache key does not include them."""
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
        except RuntimeError:  # torch raises this if the precision was set for single backends
            for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
                restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        cudnn: Any = torch.backends.cudnn  # its convolutions use TF32 by default
        try:
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        except RuntimeError:
            for backend in (cudnn.conv, cudnn.rnn):
                restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


def probe_tokens(config: Any, count: int = 1, length: int = PROBE_LENGTH) -> Tensor:
    """Arbitrary token ids for trying a model, the same on every call: [count, length]."""
    context = getattr(config, "max_position_embeddings", None) or 0
    length = min(length, context) if context > 0 else length
    return torch.as_tensor(
        np.random.default_rng(0).integers(min(config.vocab_size, 5000), size=(count, length))
    )


def disagreement(found: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The largest difference in log-probability between two sets of logits, or 0 if rounding in `dtype` explains it."""
    found, expected = found.double().cpu(), expected.double().cpu()
    if found.shape != expected.shape:
        return float("inf")
    known = expected.isfinite()  # non-finite logits are reported later, with their prompt
    found, expected = found.where(known, 0), expected.where(known, 0)
    gap = float((found.log_softmax(-1) - expected.log_softmax(-1)).abs().max())
    # Rounding error grows with the logits' spread, and with their size, since some models add a large constant.
    spread, size = float(expected.std(-1).mean()), float(expected.abs().max())
    half = dtype.itemsize < 4
    allowed = 0.1 * spread + 4 * torch.finfo(dtype).eps * size if half else 2e-4 * spread + 2e-5 * size
    return 0 if gap <= allowed else gap
