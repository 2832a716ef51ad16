"""What the benchmarks share: the reference prompts, a stopwatch, and plain TransformerLens to compare with."""

import json
import math
import os
import platform
import time
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import torch
from torch.utils.flop_counter import FlopCounterMode

from pytest_circuitlens import Task

os.environ["CIRCUITLENS_CACHE"] = "off"
REFERENCE = Path(__file__).parents[1] / "reference"
IOI_CIRCUIT = json.loads((REFERENCE / "expected.json").read_text())["cases"]["ioi"]["circuit"]


def reference_task():
    return Task.load(REFERENCE / "ioi.jsonl")


def timed(work):
    start = time.perf_counter()
    result = work()
    return result, time.perf_counter() - start


def machine():
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"


# Products that torch's counter has no formula for.
UNCOUNTED = {
    torch.ops.mkldnn._linear_pointwise: lambda x, *_, out_shape, **__: 2 * math.prod(x) * out_shape[-1],
    torch.ops.aten.addmm_: lambda _, x, weight, **__: 2 * math.prod(x) * weight[-1],
}


def flops(work):
    """The floating-point operations in the matrix products that this thread makes."""
    counter = FlopCounterMode(display=False, custom_mapping=UNCOUNTED)
    # Its tracker hooks every module. That would count as the user's code, and turn the shortcuts off.
    counter.mod_tracker = MagicMock(parents={"Global"})
    with counter:
        work()
    return counter.get_total_flops()


def best_matmul_rate():
    """Float32 FLOP/s: the best of torch's two kernels on large matrices."""
    x, weight, room = torch.randn(2048, 768), torch.randn(3072, 768), torch.zeros(2048, 3072)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
    kernels = (
        lambda: torch.mm(x, weight.T, out=room),
        lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""),
    )
    return 2 * len(x) * weight.numel() / min(timed(kernel)[1] for kernel in kernels for _ in range(5))


class PlainLoop:
    """Mean ablation as a notebook would write it: one padded batch, hooks on z, a whole forward pass a run."""

    def __init__(self, model, prompts):
        tensor = partial(torch.tensor, device=next(model.parameters()).device)
        self.model, self.prompts, self.rows = model, prompts, tensor(range(len(prompts)))
        self.clean, self.corrupt = (
            torch.nn.utils.rnn.pad_sequence([tensor(getattr(p, field)) for p in prompts], batch_first=True)
            for field in ("clean_ids", "corrupt_ids")
        )
        self.last = tensor([len(prompt.clean_ids) - 1 for prompt in prompts])
        self.answer = tensor([prompt.answer_ids[0] for prompt in prompts])
        self.wrong = tensor([prompt.wrong_ids[0] for prompt in prompts])

    def z_of(self, tokens, names=None):
        names = names or [f"blocks.{layer}.attn.hook_z" for layer in range(self.model.cfg.n_layers)]
        cache = self.model.run_with_cache(tokens, names_filter=names)[1]
        return [cache[name] for name in names]

    def means(self, names=None):
        groups = [(prompt.group, len(prompt.clean_ids)) for prompt in self.prompts]
        same = torch.tensor([[float(one == other) for other in groups] for one in groups]).to(
            self.rows.device
        )
        return [
            torch.tensordot(same / same.sum(1, keepdim=True), z, 1) for z in self.z_of(self.corrupt, names)
        ]

    def logits(self, tokens, hooks=(), rows=slice(None)):
        logits = self.model.run_with_hooks(tokens[rows], fwd_hooks=list(hooks))
        return logits[self.rows[: len(logits)], self.last[rows]]

    def score(self, logits):
        return logits[self.rows, self.answer] - logits[self.rows, self.wrong]

    def knock_out(self, layer, head, means, rows=slice(None)):
        def write(z, hook):
            z[:, :, head] = means[layer][rows, :, head]
            return z

        return self.logits(self.clean, [(f"blocks.{layer}.attn.hook_z", write)], rows)
