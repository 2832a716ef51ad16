"""The models and prompts on which claims about directions are counted. Activations come from transformers alone."""

import itertools
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers

from pytest_circuitlens import Claim, Dictionary, Direction, Task, load_model
from tests import planted_direction as planted

FRAMES = ["I found the {} ", "We thought the {} was ", "The critics called the {} ", "I think the {} was "]
THINGS = ["book", "meal", "hotel", "album"]
# Each is one token in both tokenizers. The first eight pairs are for fitting, and the rest for judging.
POSITIVE = "great superb lovely perfect fantastic beautiful nice pleasant"
POSITIVE += " wonderful brilliant amazing delightful excellent terrific charming outstanding"
NEGATIVE = "awful dreadful horrible useless stupid ugly dull nasty"
NEGATIVE += " terrible boring disappointing poor disgusting pathetic annoying worthless"


def reviews(words):
    """Pairs of mirror images, as in the sentiment example."""
    found = []
    pairs = list(zip(POSITIVE.split(), NEGATIVE.split(), strict=True))[words]
    for frame, thing, pair, label in itertools.product(FRAMES, THINGS, pairs, (1, 0)):
        start, (own, other) = frame.format(thing), pair if label else pair[::-1]
        found.append(
            {
                "clean": f"{start}{own}. In short, it is",
                "corrupt": f"{start}{other}. In short, it is",
                "answer": " good" if label else " bad",
                "wrong": " bad" if label else " good",
                "label": label,
                "positions": {"word": len(start)},
            }
        )
    return found


def some_pairs(rows, count, rng):
    return [rows[2 * pair + half] for pair in rng.permutation(len(rows) // 2)[:count] for half in (0, 1)]


@dataclass
class Setting:
    module: Any
    model: Any
    fitting: list
    judging: list
    late: str  # the stream that enters the last block
    middle: str
    last_mlp: Any
    last_norm: Any
    dormant_site: str
    word: int  # its token, counted from the end

    @property
    def layers(self):
        return self.module.config.num_hidden_layers

    @cached_property
    def prompts(self):
        return Claim(self.model, Task(self.fitting), []).prompts

    @cached_property
    def labels(self):
        return np.array([row["label"] for row in self.fitting], bool)

    @cached_property
    def activations(self):
        """Of the fitting prompts, by site: for each prompt, [tokens, width]."""
        found = {site: [] for site in (self.late, self.middle, "last_mlp")}
        hook = self.last_mlp.register_forward_hook(lambda *call: found["last_mlp"].append(call[2][0].numpy()))
        with torch.no_grad(), hook:
            for prompt in self.prompts:
                states = self.module(
                    torch.tensor([prompt.clean_ids]), output_hidden_states=True
                ).hidden_states
                for site in {self.late, self.middle}:
                    found[site].append(states[int(site.removeprefix("resid"))][0].numpy())
        return found

    def at(self, site, position):
        token = -1 if position == "end" else self.word
        return np.array([own[token] for own in self.activations[site]], float)

    def mean_difference(self, site, position, labels=None):
        values, labels = self.at(site, position), self.labels if labels is None else labels
        return values[labels].mean(0) - values[~labels].mean(0)

    @cached_property
    def readout(self):
        """The positive answer's unembedding minus the negative one's, as the last norm passes it."""
        prompt, weights = self.prompts[0], self.module.get_output_embeddings().weight
        vector = (weights[prompt.answer_ids[0]] - weights[prompt.wrong_ids[0]]) * self.last_norm.weight
        vector = vector.detach().double().numpy().ravel()
        return unit(vector - vector.mean())

    def dormant(self, rng):
        """What the last MLP writes and nothing reads, plus what it hardly writes and the unembedding reads."""
        if self.dormant_site == "mlp0":
            unread, unwritten = planted.AXES[planted.UNREAD], planted.AXES[planted.SIGN]
        else:
            written = self.mean_difference("last_mlp", "end")
            unread, unwritten = unit(written - written @ self.readout * self.readout), self.readout
        position = "word" if self.dormant_site == "mlp0" else "end"
        return Direction(unread + rng.uniform(0.5, 1.5) * unwritten, self.dormant_site, position)

    @cached_property
    def dictionary(self):
        """The positive and negative parts of 32 principal components of the late site. It never sees a label."""
        values = np.concatenate([own[1:] for own in self.activations[self.late]])
        components = np.linalg.svd(values - values.mean(0), full_matrices=False)[2][:32]
        return Dictionary(planted.SignedAxes(components, values.mean(0)), site=self.late, name="sae")


def unit(vector):
    return vector / np.linalg.norm(vector)


def planted_setting():
    module, rows = planted.model(), planted.rows(0, pairs=200)
    blocks = module.transformer
    fitting, judging = rows[:32], rows[32:]
    return Setting(
        module,
        load_model(module),
        fitting,
        judging,
        "resid1",
        "resid1",
        blocks.h[1].mlp,
        blocks.ln_f,
        "mlp0",
        -3,
    )


def real_setting(name, mlp, norm):
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    fitting = some_pairs(reviews(slice(8)), 16, np.random.default_rng(0))
    parts = module.get_submodule(mlp), module.get_submodule(norm)
    return Setting(module, name, fitting, reviews(slice(8, 16)), "resid5", "resid3", *parts, "mlp5", -7)


SETTINGS = {
    "planted": planted_setting,
    "distilgpt2": partial(real_setting, "distilbert/distilgpt2", "transformer.h.5.mlp", "transformer.ln_f"),
    "pythia-70m": partial(
        real_setting, "EleutherAI/pythia-70m", "gpt_neox.layers.5.mlp", "gpt_neox.final_layer_norm"
    ),
}
