"""Models whose arithmetic is not plain float32: quantised, or in half precision with kernels of their own."""

import copy

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations import moe

from pytest_circuitlens import ClaimError, Task
from pytest_circuitlens._engines.hooks import engine as hooks_engine
from pytest_circuitlens._models import fingerprint
from pytest_circuitlens._modules import precision
from pytest_circuitlens._modules.exactness import exact_arithmetic
from pytest_circuitlens.discovery import rank
from tests.claims import assert_close, claim_on
from tests.models import random_rows, tiny_model
from tests.oracle import answered, own_scores, own_scores_without
from tests.tiny_families import tiny_family

pytestmark = pytest.mark.filterwarnings("ignore:.*group of one prompt", "ignore:.*quantiz")
ROWS = random_rows(6, lengths=(5,))


def quantised(model):
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, dtype=torch.qint8)


def check(model, oracle=None):
    claim, oracle = claim_on(model, rows=ROWS, ablation="resample"), oracle or model
    assert_close(claim.scores(), own_scores(oracle, ROWS))
    for layer in (0, 2):
        assert_close(claim.scores(without=(layer, 1)), own_scores_without(oracle, ROWS, layer, 1))


@pytest.mark.parametrize("known", [True, False], ids=["by its class", "by a trial"])
def test_a_dynamically_quantised_model_gives_each_prompt_its_own_score(known, monkeypatch):
    if not known:
        monkeypatch.setattr(hooks_engine, "scales_by_batch", lambda model: None)
    model = quantised(tiny_model("gpt_neox"))
    together = model(torch.tensor([[0, *row["clean"]] for row in ROWS])).logits
    assert (together[0] - model(torch.tensor([[0, *ROWS[0]["clean"]]])).logits[0]).abs().max() > 0.01
    check(model)


def test_and_so_it_does_with_a_hook_before_the_quantised_blocks():
    model = tiny_model("gpt_neox")
    model.gpt_neox.layers[2] = quantised(model.gpt_neox.layers[2])
    model.gpt_neox.layers[0].mlp.register_forward_hook(lambda _, __, x: 2 * x)
    check(model)


def test_what_a_quantised_model_cannot_give_is_refused():
    model = quantised(tiny_model("gpt_neox"))
    with pytest.raises(ClaimError, match="before it is quantised"):
        rank(model, Task(answered(model, ROWS)))
    with pytest.raises(ClaimError, match="Edges are not defined"):
        claim_on(model, rows=ROWS).scores(without="0.1->m2")


def test_the_fingerprint_reads_quantised_weights():
    model = tiny_model("gpt_neox")
    before = fingerprint.of_modules(quantised(model))
    assert fingerprint.of_modules(quantised(model)) == before
    model.gpt_neox.layers[1].mlp.dense_h_to_4h.weight.data.mul_(2)  # the same integers, on another scale
    assert fingerprint.of_modules(quantised(model)) != before


@pytest.mark.parametrize("engine", ["auto", "hooks"])
def test_flash_attention_gives_way_to_the_models_eager_attention(engine):
    """Flash attention is not installed, so reaching it would raise."""
    model = tiny_model("llama").bfloat16()
    wide = copy.deepcopy(model).float()
    model.config._attn_implementation_internal = "flash_attention_2"
    found = claim_on(model, rows=ROWS, ablation="resample", engine=engine).scores(without="1.1")
    assert_close(found, own_scores_without(wide, ROWS, 1, 1))
    assert model.config._attn_implementation == "flash_attention_2"


class HalfOnly(torch.nn.Linear):
    """As bitsandbytes' 8-bit matrix, which casts its input for a kernel that takes nothing else."""

    def forward(self, x):
        half = x.to(torch.float16)
        assert half.dtype == torch.float16, "A must be float16"
        return torch.nn.functional.linear(half, self.weight.half()).to(x.dtype)


def test_a_kernel_that_takes_only_half_precision_is_refused_and_the_cure_works():
    model = tiny_model("llama").half()
    model.model.layers[1].mlp.up_proj.__class__ = HalfOnly
    with pytest.raises(ClaimError, match=r"takes only float16.*A must be float16.*dtype=torch.float32"):
        claim_on(model, rows=ROWS).scores()
    np.testing.assert_allclose(
        claim_on(model.float(), rows=ROWS).scores(), own_scores(model, ROWS), atol=5e-3
    )


def test_an_error_that_the_models_own_pass_raises_too_is_left_as_it_is():
    model = tiny_model("llama").half()
    model.model.layers[1].register_forward_hook(lambda _, __, x: x.view(7, 7))
    with pytest.raises(RuntimeError, match="invalid for input"):
        claim_on(model, rows=ROWS).scores()


def experts(family, kernel, monkeypatch):
    monkeypatch.setattr(moe, "_can_use_grouped_mm", lambda *_: kernel != "fallback")
    model = tiny_family(family, intermediate_size=256).bfloat16()
    wide = copy.deepcopy(model).float()
    if family != "llama4_text":  # which has one kernel, a batched product
        model.set_experts_implementation("grouped_mm" if kernel == "fallback" else kernel)
        wide.set_experts_implementation("eager")
    return model, wide


@pytest.mark.parametrize("kernel", ["eager", "batched_mm", "grouped_mm", "fallback"])
def test_experts_in_half_precision(kernel, monkeypatch):
    check(*experts("mixtral", kernel, monkeypatch))


class Widened(TorchDispatchMode):
    """The most bytes of float32 copies of half-precision tensors that were alive at once."""

    most = 0

    def __init__(self):
        super().__init__()
        self.copies = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten._to_copy.default and args[0].dtype == torch.bfloat16:
            self.copies = [(copy, size) for copy, size in self.copies if not copy.expired()]
            self.copies.append((StorageWeakRef(result.untyped_storage()), result.nbytes))
            self.most = max(self.most, sum(size for _, size in self.copies))
        return result


@pytest.mark.parametrize(
    ("family", "kernel"),
    [("mixtral", "grouped_mm"), ("mixtral", "fallback"), ("gpt_oss", "eager"), ("llama4_text", "")],
)
def test_ranking_keeps_no_float32_copy_of_the_experts(family, kernel, monkeypatch):
    monkeypatch.setattr(precision, "WIDENED_AT_ONCE", 2**14)
    model, wide = experts(family, kernel, monkeypatch)
    task = Task(answered(wide, ROWS))
    with Widened() as seen:
        found = rank(model, task, steps=1).scores
    of_a_layer = sum(
        4 * p.numel() for name, p in model.named_parameters() if ".0." in name and "experts" in name
    )
    assert seen.most < of_a_layer / 2
    assert dict(found) == pytest.approx(dict(rank(wide, task, steps=1).scores), abs=1e-3)


def test_cudnn_uses_no_tf32_and_is_left_as_it_was():
    assert torch.backends.cudnn.allow_tf32
    with exact_arithmetic(None, "cpu"):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32
