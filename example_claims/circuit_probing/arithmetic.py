"""The arithmetic problems of experiments 1 to 3, and how a model is trained on each."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a toy model's weights. A trained model is cached under its recipe."""

    problem: str
    epochs: int
    modulus: int = 113
    train_share: float = 0.6
    learning_rate: float = 1e-3
    weight_decay: float = 1.0
    width: int = 128
    checkpoint_every: int | None = None
    seed: int = 0

    def rows(self) -> list[Row]:
        """Every prompt as token ids, with its answer, its variables and its split, in a seeded order."""
        if self.problem == "two_tasks":
            return _two_tasks(self)
        problems = {"difference_of_squares": _difference_of_squares, "square_plus": _square_plus}
        rows = problems[self.problem](self.modulus)
        random.Random(self.seed).shuffle(rows)
        return _split(rows, round(self.train_share * len(rows)))


DIFFERENCE_OF_SQUARES = Recipe("difference_of_squares", epochs=10_000)
TWO_TASKS = Recipe("two_tasks", epochs=10_000)
SQUARE_PLUS = Recipe("square_plus", epochs=20_000, train_share=1 / 3, checkpoint_every=500)

SHARED_MODULUS = 29
FREE_MODULUS = {1: 31, 2: 23}


def _difference_of_squares(p: int) -> list[Row]:
    return [
        {
            "clean": [a, b, p],
            "answer": (a * a - b * b) % p,
            "a_squared": a * a % p,
            "minus_b_squared": -b * b % p,
            "a_plus_b": (a + b) % p,
            "a_minus_b": (a - b) % p,
        }
        for a, b in itertools.product(range(p), repeat=2)
    ]


def _square_plus(p: int) -> list[Row]:
    return [
        {"clean": [a, b, p], "answer": (a * a + b) % p, "a_squared": a * a % p, "b_squared": b * b % p}
        for a, b in itertools.product(range(p), repeat=2)
    ]


def _two_tasks(recipe: Recipe) -> list[Row]:
    """Prompts are `task, a, x, y, p`. Task 1 is a mod 29 + y mod 31; task 2 is a mod 29 + x mod 23.

    The operand that a task ignores is a fixed permutation of the one that it uses. With seed 0, the
    permutations and the split are those of the authors' files.
    """
    import torch  # here, so that collection stays quick

    p, generator, both = recipe.modulus, torch.Generator().manual_seed(recipe.seed), []

    def shuffled(n: int) -> list[int]:
        return torch.randperm(n, generator=generator).tolist()

    for task, other_task in ((1, 2), (2, 1)):
        permutation, rows = shuffled(p), []
        # The authors draw partners for DAS at this point, until no prompt is its own. That moves the split.
        while any(i == partner for i, partner in enumerate(shuffled(p * p))):
            pass
        for index in shuffled(p * p):
            a, used = divmod(index, p)
            unused = permutation[used]
            x, y = (unused, used) if task == 1 else (used, unused)
            shared, free = a % SHARED_MODULUS, used % FREE_MODULUS[task]
            rows.append(
                {
                    "clean": [p + task, a, x, y, p],
                    "answer": shared + free,
                    "task": task,
                    "shared": shared,
                    "free": free,
                    "unused": unused % FREE_MODULUS[other_task],
                }
            )
        both += _split(rows, int(recipe.train_share * len(rows)))
    return both


def _split(rows: list[Row], n_train: int) -> list[Row]:
    return [row | {"split": "train" if i < n_train else "test"} for i, row in enumerate(rows)]
