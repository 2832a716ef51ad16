"""Heads, edges, directions and dictionaries that fit `tiny_model`, and strategies that draw them."""

from functools import cache

import numpy as np
import torch
from hypothesis import strategies as st

from pytest_circuitlens import Circuit, Dictionary, Direction
from pytest_circuitlens._parts.edge import Edge
from pytest_circuitlens._parts.shape import Shape
from tests.models import HEADS, LAYERS, tiny_model

WIDTH = 32
HEAD_NAMES = [f"{layer}.{head}" for layer in range(LAYERS) for head in range(HEADS)]
NODE_NAMES = HEAD_NAMES + [f"m{layer}" for layer in range(LAYERS)]
POSITIONS = st.sampled_from(["", "", "@end", "@end-1", "@0", "@2"])
MEMORY = st.sampled_from([10**9, 300_000, 60_000, 1])
SITES = ["resid0", "resid1", "resid3", "z1", "attn0", "attn2", "mlp1", "mlp2"]
model_of = cache(tiny_model)


def all_edges(architecture):
    shape = Shape(LAYERS, HEADS, parallel=architecture == "gpt_neox")
    return [
        str(Edge(sender, *key))
        for key in shape.inputs()
        for sender in shape.senders()[: shape.fan_in(key[0])]
    ]


class Sparse(torch.nn.Module):
    """Keeps the five largest of 24 features."""

    def __init__(self, seed=0):
        super().__init__()
        rng = torch.Generator().manual_seed(seed)
        self.w_in, self.w_out, self.bias = (
            torch.nn.Parameter(torch.randn(*shape, generator=rng) / 4)
            for shape in ((WIDTH, 24), (24, WIDTH), (WIDTH,))
        )

    def encode(self, x):
        z = (x @ self.w_in).relu()
        return z * (z >= z.topk(5).values[..., -1:])

    def decode(self, features):
        return features @ self.w_out + self.bias


class Smooth(Sparse):
    """Rounding cannot change which features are kept, so engines can be compared closely."""

    def encode(self, x):
        return (x @ self.w_in).relu()


@cache
def dictionary_at(site):
    return Dictionary(Smooth(), site=site, name=f"sae_{site}")


def vector(seed, *shape):
    return np.random.default_rng(seed).standard_normal((*shape, WIDTH)).astype(np.float32)


@st.composite
def mixed_circuits(draw):
    def position():
        return draw(POSITIONS).removeprefix("@") or None

    parts = [name + draw(POSITIONS) for name in draw(st.lists(st.sampled_from(NODE_NAMES), max_size=2))]
    parts += [
        f"m{draw(st.integers(0, 2))}.{n}{draw(POSITIONS)}"
        for n in draw(st.lists(st.integers(0, 47), max_size=3))
    ]
    for seed, site in enumerate(draw(st.lists(st.sampled_from(SITES), max_size=2))):
        parts.append(Direction(vector(seed, draw(st.integers(1, 3))), site, position()))
    for site in draw(st.lists(st.sampled_from(SITES), max_size=2)):
        sae = dictionary_at(site)
        parts.append(draw(st.sampled_from([sae[0], sae[9], sae.error])).at(position()))
    return Circuit(parts)


DIRECTION = Direction(vector(0), site="resid1", name="random")
CIRCUITS = {
    "heads": ["0.1", "1.2@end", "m1"],
    "neurons": ["m1.3", "m2.7@end"],
    "direction": [DIRECTION],
    "edges": ["a0.h1->a1.h2<q>", "a1.h2->logits", "input->a0.h1<v>"],
}
