"""The fast path against the stock Hugging Face model."""

import copy

import numpy as np
import pytest
import torch

from pytest_circuitlens import Claim
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._masks import stream
from pytest_circuitlens._masks.blocks import gated_block
from pytest_circuitlens._masks.mask import NeuronMask
from pytest_circuitlens._parts.node import Node
from tests.masks.toys import labelled_rows, labelled_task, scaled, stock_outputs
from tests.models import ARCHITECTURES, tiny_model

ROWS = labelled_rows(12)
FAMILIES = [*ARCHITECTURES, "qwen2", "qwen3"]  # these two add biases to Llama, and norms on the heads


@pytest.fixture(scope="module", params=FAMILIES)
def pair(request):
    """A stock model, and a claim on a copy of it."""
    stock = tiny_model(request.param)
    return stock, Claim(copy.deepcopy(stock), labelled_task(ROWS), ["attn1"])


def streams_of(claim, key=None):
    with binding_of(claim).opened() as study:
        store = study.runner.store
        return stream.Streams(study.model.network(), claim.prompts, store, key or study.runner.default.key)


def gated_in(claim, block):
    streams = streams_of(claim)
    return gated_block(streams.network, block, streams.into(block.layer))


def random_gates(gated, *, hard):
    generator = torch.Generator().manual_seed(0)
    gates = {name: torch.rand(len(weight), generator=generator) for name, weight in gated.weights.items()}
    return {name: (gate > 0.3).float() for name, gate in gates.items()} if hard else gates


@pytest.mark.parametrize("hard", [True, False], ids=["mask", "soft gates"])
@pytest.mark.parametrize("block", [Node("attn", 0), Node("attn", 2), Node("mlp", 1)], ids=str)
def test_a_masked_block_is_the_stock_block_with_those_weights_zeroed(pair, block, hard):
    stock, claim = pair
    gated = gated_in(claim, block)
    gates = random_gates(gated, hard=hard)
    expected = stock_outputs(scaled(stock, block, gates), block, ROWS)
    torch.testing.assert_close(gated.outputs(gates, torch.arange(len(ROWS))), expected, atol=2e-4, rtol=1e-4)
    assert not torch.allclose(expected, stock_outputs(stock, block, ROWS), atol=0.05)


@pytest.mark.parametrize("engine", ["auto", "hooks"])
@pytest.mark.parametrize("block", [Node("attn", 1), Node("mlp", 1)], ids=str)
def test_ablating_a_mask_is_zeroing_its_weights_at_every_position(pair, block, engine):
    stock, claim = pair
    kept = random_gates(gated_in(claim, block), hard=True)
    mask = NeuronMask(
        block, binding_of(claim).study.shape, {name: gate.numpy() == 0 for name, gate in kept.items()}
    )
    zeroed = scaled(stock, block, kept)
    with torch.no_grad():
        logits = [zeroed(torch.tensor([row["clean"]])).logits[0, -1] for row in ROWS]
    expected = [float(out[row["answer"]] - out[row["wrong"]]) for out, row in zip(logits, ROWS, strict=True)]
    np.testing.assert_allclose(claim.replace(engine=engine).scores(without=mask), expected, atol=5e-4)
    assert not np.allclose(claim.scores(), expected, atol=0.05)


def test_the_probed_vector_is_the_stream_after_the_block(pair):
    stock, claim = pair
    with torch.no_grad():
        states = [
            stock(torch.tensor([row["clean"]]), output_hidden_states=True).hidden_states for row in ROWS
        ]
    before, after = (torch.stack([state[layer][0, -1] for state in states]) for layer in (1, 2))
    attention = stock_outputs(stock, Node("attn", 1), ROWS)
    torch.testing.assert_close(
        streams_of(claim).after(Node("attn", 1)), before + attention, atol=2e-4, rtol=1e-4
    )
    torch.testing.assert_close(streams_of(claim).after(Node("mlp", 1)), after, atol=2e-4, rtol=1e-4)


def test_neither_small_chunks_nor_starting_from_a_kept_layer_change_the_stream(pair, monkeypatch):
    _, claim = pair
    name = binding_of(claim).study.model.config.model_type
    direct = streams_of(claim, f"direct {name}").into(2)
    monkeypatch.setattr(stream, "CHUNK_TOKENS", 12)
    chunked = streams_of(claim, f"chunked {name}")
    chunked.into(1)
    continued = chunked.into(2)
    present = direct.token_rows >= 0
    assert len(direct.x) < len(continued.x) <= present.sum()
    torch.testing.assert_close(
        continued.x[continued.token_rows[present]], direct.x[direct.token_rows[present]], atol=2e-4, rtol=1e-4
    )
