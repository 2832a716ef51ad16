"""Labelled prompts for tiny models, and a stock model with some neurons' weights zeroed."""

import copy
import random

import torch

from pytest_circuitlens import Task
from tests.models import HEADS, NAMES, PETS, THINGS, VOCABULARY


def labelled_rows(count=40, seed=0):
    """Prompts of several lengths that share prefixes. The label is the parity of the first token."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        clean = [1 + number % 4, *(rng.randrange(1, 4) for _ in range(number % 3 + 1)), 5 + number % 41]
        answer, wrong = rng.sample(range(1, VOCABULARY), 2)
        rows.append(
            {"clean": clean, "answer": answer, "wrong": wrong, "label": ["even", "odd"][clean[0] % 2]}
        )
    return rows


def labelled_task(rows=None, **settings):
    return Task(labelled_rows() if rows is None else rows, name="toy", bos=False, **settings)


def pet_task(answer="pet"):
    """For the planted model, in which head 1.5 copies the pet, head 1.2 the name, and none the thing."""
    rows = []
    for i, name in enumerate(NAMES[:4]):
        for j, pet in enumerate(PETS[:4]):
            for thing in THINGS:
                right, wrong = (pet, PETS[j ^ 1]) if answer == "pet" else (name, NAMES[i ^ 1])
                clean = f"ask {name} about {pet} of {thing} then thank"
                labels = {"name": name, "pet": pet, "thing": thing}
                rows.append({"clean": clean, "answer": f" {right}", "wrong": f" {wrong}", **labels})
    return Task(rows, name=answer)


def block_module(model, block):
    layer, family = block.layer, model.config.model_type
    if family == "gpt2":
        return getattr(model.transformer.h[layer], block.kind)
    attention = "attention" if family == "gpt_neox" else "self_attn"
    return getattr(model.base_model.layers[layer], attention if block.kind == "attn" else "mlp")


def scaled(model, block, gates):
    """A copy of a Hugging Face model in which each neuron's weights are multiplied by its gate."""
    model = copy.deepcopy(model)
    module, family = block_module(model, block), model.config.model_type
    with torch.no_grad():
        for name, gate in gates.items():
            weight = _weights_by_neuron(module, family, name)
            weight *= torch.as_tensor(gate).view(*weight.shape[:-1], 1)
    return model


def _weights_by_neuron(module, family, name):
    """A view in which the last dimension holds one neuron's weights."""
    if family == "gpt2":
        if name in ("q", "k", "v"):
            return module.c_attn.weight.T.chunk(3)["qkv".index(name)]
        return (module.c_fc if name == "in" else module.c_proj).weight.T
    if family == "gpt_neox":
        if name in ("q", "k", "v"):
            return module.query_key_value.weight.unflatten(0, (HEADS, 3, -1))[:, "qkv".index(name)]
        return getattr(module, {"o": "dense", "in": "dense_h_to_4h", "out": "dense_4h_to_h"}[name]).weight
    return getattr(module, f"{ {'in': 'up', 'out': 'down'}.get(name, name) }_proj").weight


@torch.no_grad()
def stock_outputs(model, block, rows):
    """The block's addition to the stream at each prompt's last token, a prompt at a time."""
    seen = []
    handle = block_module(model, block).register_forward_hook(
        lambda module, inputs, output: seen.append(
            (output[0] if isinstance(output, tuple) else output)[0, -1]
        )
    )
    for row in rows:
        model(torch.tensor([row["clean"]]))
    handle.remove()
    return torch.stack(seen)
