"""Ordinary sentences, on which an edit that is specific to some task should change little."""

from collections import defaultdict
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from .._prompts.definition import TaskDefinition, Tokenise
from .._prompts.options import TaskOptions, checked_options
from .._prompts.rows import TaskRow, checked_rows
from .._prompts.task import Task, task_from
from .._spec.method import checked_seed, whole_number

_SHORTEST = 4  # the fewest words in a prompt
_SENTENCES = """
The kettle began to whistle just as the phone started to ring
Most of the apples had fallen from the tree by the end of the summer
She opened the window to let in some fresh air
The train was late again because of work on the line
A thin layer of snow covered the roofs of the village
He could not remember where he had left his keys
The library closes early on the last day of the month
Our neighbours are planning to paint their front door
The recipe calls for two cups of flour and a pinch of salt
After the storm the river rose almost to the top of the bridge
The children spent the whole afternoon playing in the garden
Prices at the market have gone up since last year
The meeting was moved to a larger room on the second floor
I usually read for an hour before I go to bed
The old clock in the hall has not worked for many years
They walked along the beach until the sun went down
Please turn off the lights when you leave the room
The doctor told him to rest and to drink plenty of water
A small crowd had gathered outside the town hall
The company plans to open a new office in the spring
Bees carry pollen from one flower to another
The road to the coast is narrow and full of sharp bends
We ran out of milk, so I went to the shop
The museum has a large collection of maps and old coins
Nobody in the class knew the answer to the last question
The dog lay by the fire and soon fell asleep
It takes about twenty minutes to walk to the station
The farmer mended the fence before the sheep could get out
Her first novel was translated into more than a dozen languages
The software update fixed several problems with the battery
Water expands when it freezes, which can burst a pipe
The team scored twice in the second half of the game
He poured a cup of coffee and sat down at his desk
The council has promised to repair the streets before winter
A good night of sleep can make a big difference
The plane landed safely in spite of the strong wind
My grandmother taught me how to bake a loaf of bread
The report was long, and few people read it to the end
Leaves turn red and yellow as the days grow shorter
The band played until midnight and then packed up their instruments
You will need a warm coat if you go out tonight
The price of the ticket includes a meal and a drink
Scientists have been studying the lake for over a decade
The cat jumped onto the table and knocked over a glass
Traffic was heavy on the way into the city this morning
She wrote the address on the back of an envelope
The hotel is a short walk from the centre of town
Each student was asked to bring a pencil and a sheet of paper
"""


@dataclass(frozen=True, eq=False)
class _PlainText(TaskDefinition):
    """Its rows depend on the tokenizer, since each sentence is paired with another of the same token count."""

    sentences: int = 0

    @property
    def size_in_words(self) -> str:
        return f"up to {self.sentences} prompts"

    def rows_for(self, tokenise: Tokenise, n: int | None) -> tuple[tuple[TaskRow, ...], int]:
        sentences = [line.split() for line in _SENTENCES.strip().splitlines()]
        rows = _paired(Random(self.seed).sample(sentences, self.sentences), tokenise)
        return checked_rows(((f"sentence {n}", row) for n, row in enumerate(rows, 1)), self.source, {})


def plain_text(*, n: int = 48, seed: int = 0) -> Task:
    """Ordinary sentences, for measuring the side effects of an edit.

    This is the default off-target task. Each prompt is a sentence without its ending, and the score is `top_prob`:
    the probability of the token that the unedited model ranks first. The corrupt prompt is another sentence with as
    many tokens. No prompt is held out.

    Parameters
    ----------
    n : int, default=48
        The number of sentences, from 5 to 48. One that cannot be paired with another of its length is left out.
    seed : int, default=0
        The seed for choosing the sentences.

    Returns
    -------
    Task

    Examples
    --------
    >>> from pytest_circuitlens import tasks
    >>> tasks.plain_text(n=16)
    <Task 'plain_text': up to 16 prompts>
    """
    options = {"name": "plain_text", "score": "top_prob", "answer_tokens": "first"}
    task = _PlainText.empty(checked_options(options, TaskOptions, "plain_text"))
    count = whole_number("n", n, 5, len(_SENTENCES.strip().splitlines()))
    return task_from(replace(task, sentences=count, seed=checked_seed(seed)))


def _paired(sentences: list[list[str]], tokenise: Tokenise) -> list[dict[str, Any]]:
    """Pair each sentence with another of the same token count. One that has no partner is shortened until it has."""
    by_length: dict[int, list[list[str]]] = defaultdict(list)

    def place(words: list[str]) -> None:
        if len(words) > _SHORTEST:
            by_length[len(tokenise(" ".join(words[:-1])))].append(words)

    for words in sentences:
        place(words)
    rows = []
    while by_length:
        group = by_length.pop(max(by_length))
        if len(group) == 1:
            place(group[0][:-1])
            continue
        for words, other in zip(group, [*group[1:], group[0]], strict=True):
            rows.append(
                {"clean": " ".join(words[:-1]), "corrupt": " ".join(other[:-1]), "answer": f" {words[-1]}"}
            )
    return rows
