"""A model in which one direction carries a word's sign, among much other variance that the answer hardly depends on.

A prompt is [opening, word, filler, end], as token ids. The answer is GOOD after a positive word and BAD after a
negative one. The embedding has the sign on the axis SIGN, and 24 axes of noise. Head 1.0 copies the sign to the last
token. Neurons 0 and 1 of the last MLP turn it into the answer, and the other neurons add a little noise. The first MLP
copies the sign to the axis UNREAD, which nothing reads.
"""

import itertools
from functools import cache

import numpy as np
import torch
import transformers

from pytest_circuitlens import Direction, Task

WIDTH, NEURONS_A_LAYER, WORDS = 64, 32, 400
GOOD, BAD, END, OPENINGS, FILLERS, FIRST_WORD = 1, 2, 3, (4, 5), (6, 7), 8
SIGN, NOISE, IS_WORD, UNREAD, COPIED, COPIED_NOISE, ANSWER, BLANK = (
    0,
    range(1, 25),
    25,
    26,
    27,
    range(28, 43),
    43,
    44,
)
SIGNS = [SIGN, 45, 46, 47]
AXES = np.eye(WIDTH)
TRUE = Direction(2 * AXES[SIGN], "resid1", "word", name="sign")  # as long as the difference of the two means
DORMANT = Direction(AXES[UNREAD] + AXES[SIGN], "mlp0", "word", name="dormant")
READOUT = Direction(AXES[ANSWER] - AXES[BLANK], "resid2", "end", name="readout")
SUBSPACE = Direction(AXES[SIGNS], "resid1", "word", name="signs")  # of model(rank=4)
NEURONS = ["m1.0", "m1.1"]


@cache
def model(noise=0.5, rank=1):
    """`noise` is the standard deviation of each axis of noise. A word has its sign, ±1, on one of `rank` axes."""
    config = transformers.GPT2Config(
        vocab_size=FIRST_WORD + WORDS,
        n_layer=2,
        n_head=4,
        n_embd=WIDTH,
        n_inner=NEURONS_A_LAYER,
        n_positions=8,
        activation_function="relu",
        bos_token_id=0,
        eos_token_id=0,
        tie_word_embeddings=False,
    )
    with torch.random.fork_rng():
        made = transformers.GPT2LMHeadModel(config).eval()
    rng = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(*shape, generator=rng)

    with torch.no_grad():
        for name, parameter in made.named_parameters():
            parameter.fill_(40 / 32**0.5 * ("ln_" in name and name.endswith("weight")))
        embed, (first, second) = made.transformer.wte.weight, made.transformer.h
        embed[:, -2:] = torch.tensor([40.0, -40.0])  # so large that each norm is nearly the identity
        words = embed[FIRST_WORD:]
        each = torch.arange(WORDS)
        words[each, torch.tensor(SIGNS)[each // 2 % rank]] = (1 - 2 * (each % 2)) * (1 + 0.2 * normal(WORDS))
        words[:, NOISE], words[:, IS_WORD] = noise * normal(WORDS, len(NOISE)), 1

        first.mlp.c_fc.weight[SIGN, :2] = first.mlp.c_proj.weight[:2, UNREAD] = torch.tensor([1.0, -1.0])
        q, k, v = 0, WIDTH, 2 * WIDTH
        second.attn.c_attn.bias[q], second.attn.c_attn.weight[IS_WORD, k] = 4, 12
        for unit, (read, written) in enumerate([(SIGN, COPIED), *zip(NOISE, COPIED_NOISE, strict=False)]):
            second.attn.c_attn.weight[read, v + unit] = second.attn.c_proj.weight[unit, written] = 1
        second.attn.c_attn.weight[SIGNS, v] = 1
        second.mlp.c_fc.weight[COPIED, :2] = second.mlp.c_proj.weight[:2, ANSWER] = torch.tensor([1.0, -1.0])
        second.mlp.c_fc.weight[COPIED_NOISE, 2:] = normal(len(COPIED_NOISE), NEURONS_A_LAYER - 2) / 4
        second.mlp.c_proj.weight[2:, ANSWER] = 0.1 * normal(NEURONS_A_LAYER - 2)

        unembed = made.lm_head.weight
        unembed[[GOOD, BAD], ANSWER] = torch.tensor([2.0, -2.0])
        unembed[: FIRST_WORD - 2, -2] = (
            torch.tensor([2, 8, 8, 5, 4, 3]) / 40
        )  # the same few tokens are always likely
        # Reading an axis minus BLANK cancels the norm's centring.
        for reader in (first.mlp.c_fc.weight, second.attn.c_attn.weight, second.mlp.c_fc.weight, unembed.T):
            reader[BLANK] = -reader.sum(0)
    return made


def rows(seed, pairs=16):
    """Pairs of mirror images: a positive word against a negative one, and the reverse."""
    rng, found = np.random.default_rng(seed), []
    positive, negative = (FIRST_WORD + odd + 2 * rng.permutation(WORDS // 2)[:pairs] for odd in (0, 1))
    for pair in zip(positive.tolist(), negative.tolist(), strict=True):
        opening, filler = int(rng.choice(OPENINGS)), int(rng.choice(FILLERS))
        for label, (own, other) in ((1, pair), (0, pair[::-1])):
            found.append(
                {
                    "clean": [opening, own, filler, END],
                    "corrupt": [opening, other, filler, END],
                    "answer": GOOD if label else BAD,
                    "wrong": BAD if label else GOOD,
                    "label": label,
                    "positions": {"word": 1},
                }
            )
    return found


@torch.no_grad()
def own_logits(given, edit=lambda x: x, **kind):
    """From the model's own forward pass, with `edit` applied to the words' vectors, [rows, width], at resid1."""

    def change(block, inputs):
        stream = inputs[0].clone()
        stream[:, 2] = torch.as_tensor(edit(stream[:, 2].double().numpy()))
        return stream, *inputs[1:]

    with model(**kind).transformer.h[1].register_forward_pre_hook(change):
        return model(**kind)(torch.tensor([[0, *row["clean"]] for row in given])).logits[:, -1].double()


def own_scores(given, edit=lambda x: x, **kind):
    logits = own_logits(given, edit, **kind).numpy()
    return np.array([own[row["answer"]] - own[row["wrong"]] for own, row in zip(logits, given, strict=True)])


def own_words(given, **kind):
    seen = []
    own_logits(given, lambda x: seen.append(x) or x, **kind)
    return seen[0]


def own_damage(given, vectors, **kind):
    """The share of the score that goes when the words' part in this span is replaced by its mean."""
    basis = np.linalg.qr(np.atleast_2d(vectors).T)[0]
    ablated = own_scores(given, lambda x: x - (x - x.mean(0)) @ basis @ basis.T, **kind)
    return 1 - ablated.mean() / own_scores(given, **kind).mean()


class SignedAxes(torch.nn.Module):
    """A dictionary of the positive parts along these orthonormal rows, and then the negative parts."""

    def __init__(self, basis, centre):
        super().__init__()
        self.register_buffer("rows", torch.tensor(np.concatenate([basis, -basis]), dtype=torch.float32))
        self.register_buffer("centre", torch.tensor(centre, dtype=torch.float32))

    def encode(self, x):
        return ((x - self.centre) @ self.rows.T).relu()

    def decode(self, features):
        return features @ self.rows + self.centre


def task(seed=0, pairs=16, **options):
    return Task(rows(seed, pairs), name="signs", **options)


def off_target():
    """Prompts with no word, scored by two tokens that the sign does not move."""
    prompts = itertools.product(OPENINGS, FILLERS, FILLERS, (*FILLERS, *OPENINGS))
    return Task(
        [{"clean": [*ids, END], "answer": END, "wrong": OPENINGS[1]} for ids in prompts], name="wordless"
    )


def turned(given):
    """The negative rows, scored by the positive answer."""
    return [row | {"answer": row["wrong"], "wrong": row["answer"]} for row in given if not row["label"]]


def to_steer(given, **options):
    return Task(turned(given), name="negative", **options)
