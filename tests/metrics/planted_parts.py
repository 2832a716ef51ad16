"""A planted direction, planted neurons and planted features, on the planted model with two names."""

from functools import cache

import numpy as np
import torch

from pytest_circuitlens import Claim, Dictionary, Direction, Task, load_model
from tests.models import NAMES, PETS, THINGS, planted_model, planted_tokenizer

AXES = np.eye(64)
WHO = Direction(AXES[24] - AXES[25], "resid3", "end", name="who")  # Ann against Bob, as the logits read it
NAME = Direction(AXES[0] - AXES[1], "resid0", "X", name="name")  # the same, as the prompt has it
RANDOM = Direction(np.random.default_rng(0).standard_normal(64), "resid3", "end", name="noise")
NEURONS = ["m2.0", "m2.1"]


class Signs:
    """Feature i is the positive part of axis i, and feature 64 + i the negative part."""

    def __init__(self, gain=1.0):
        self.gain = gain

    def encode(self, x):
        return torch.cat([x, -x], -1).relu()

    def decode(self, features):
        return self.gain * (features[..., :64] - features[..., 64:])


SIGNS = Dictionary(Signs(), "resid3", name="signs")


@cache
def network(amplified=False):
    """When `amplified`, two neurons of the last MLP write most of the answer."""
    model = planted_model(noise=0.01)
    mlp = model.transformer.h[2].mlp
    with torch.no_grad():
        for unit in range(2 * amplified):
            mlp.c_fc.weight[[24 + unit, 40], unit] = torch.tensor([4.0, -4.0])
            mlp.c_proj.weight[unit, 24 + unit] = 1
    return model


@cache
def model(amplified=False):
    return load_model(network(amplified), tokenizer=planted_tokenizer())


def task(first=NAMES[:2], second=NAMES[:2], answer="X", **options):
    """Say the name again or, with answer="Y", the other one."""
    texts = ("ask # about {T} then thank", "please tell # about {T} then thank", "meet # of {T} then greet")
    templates = [
        {
            "clean": text.replace("#", "{X}"),
            "corrupt": text.replace("#", "{Y}"),
            "answer": f" {{{answer}}}",
            "wrong": " {Y}" if answer == "X" else " {X}",
            "label": "{X}",
        }
        for text in texts
    ]
    count = min(48, 24 * len(first))
    return Task.from_templates(templates, {"X": first, "Y": second, "T": THINGS}, n=count, **options)


TASK, PET_TASK = task(), task(PETS, PETS, name="pets")


def two_name_claim(circuit, on=TASK, amplified=False, **method):
    return Claim(model(amplified), on, circuit, **{"controls": 3} | method)
