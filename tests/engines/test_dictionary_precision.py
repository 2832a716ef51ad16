"""A user's own dictionary object whose weights are in half precision."""

import numpy as np
import pytest
import torch

from pytest_circuitlens import Dictionary
from tests.claims import ENGINES, assert_close, claim_on
from tests.engines.plain_hooks import hooked_scores
from tests.tiny_parts import Smooth, model_of

pytestmark = pytest.mark.usefixtures("any_dictionary_fits")


@ENGINES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_dictionary_in_half_precision_gets_float32_arithmetic(engine, dtype):
    def change(x, sources):
        return x - wide.encode(x)[:, :4] @ wide.w_out[:4]

    model, half, wide = model_of("gpt2"), Smooth().to(dtype), Smooth().to(dtype).float()
    claim = claim_on(model, ablation="zero", engine=engine)
    expected = hooked_scores(model, model.transformer.h[1], change, "mean")
    assert_close(claim.scores(without=Dictionary(half, "resid1")[:4]), expected)
    assert half.w_in.dtype == dtype


def test_a_dictionary_whose_code_refuses_float32_works_in_its_own_precision():
    class Strict(Smooth):
        unreadable = object()  # which must not hide its weights

        def encode(self, x):
            assert x.dtype == self.w_in.dtype
            return super().encode(x)

    claim = claim_on(model_of("gpt2"), ablation="zero")
    found, wide = (claim.scores(without=Dictionary(sae, "resid1")[:4]) for sae in (Strict().half(), Smooth()))
    np.testing.assert_allclose(found, wide, atol=0.02)
