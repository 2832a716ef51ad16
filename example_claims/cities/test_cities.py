"""Answers of several tokens: GPT-2 recalls where someone lives, and the two cities may begin alike.

The heads are the eight with the largest attribution on one draw of prompts, and the claim is judged on another.
"""

import pytest

from pytest_circuitlens import Task, discovery, protocol

CITIES = ["New York", "New Orleans", "San Diego", "San Francisco", "Los Angeles", "Las Vegas"]
PEOPLE = ["Anna", "Tom", "Maria", "David", "Sarah", "John", "Emma", "Paul"]


def where_they_live(frames, seed):
    templates = [
        {
            "clean": frame.replace("1", "{city}").replace("2", "{other}"),
            "corrupt": frame.replace("1", "{other}").replace("2", "{city}"),
            "answer": " {city}",
            "wrong": " {other}",
            **fields,
        }
        for frame, fields in frames
    ]
    words = {"city": CITIES, "other": CITIES, "A": PEOPLE, "B": PEOPLE}
    return {"templates": templates, "words": words, "n": 36, "seed": seed, "answer_tokens": "all"}


LIVES = [
    ("{A} lives in 1 and {B} lives in 2. {A} lives in", {}),
    ("{B} lives in 2 and {A} lives in 1. {A} lives in", {}),
    ("{A} works in 1, while {B} works in 2. {A} works in", {"split": "test"}),
]
MOVED = Task.from_templates(
    **where_they_live([("{A} moved to 1 and {B} moved to 2. {A} moved to", {})], 0), name="moved"
)

pytestmark = pytest.mark.claim(
    model="gpt2",
    task=Task.from_templates(**where_they_live(LIVES, 0), name="cities", related=[MOVED]),
    controls=3,
    title="Recalling a city of two words",
)


@pytest.fixture(scope="module")
def circuit():
    return discovery.rank("gpt2", Task.from_templates(**where_they_live(LIVES, 1)), "heads").top(8)


test_d01 = protocol(
    "D01", known_failures={"monotonicity": "the last two heads, 11.2 and 11.10, oppose the answer"}
)
test_d02 = protocol(
    "D02", known_failures={"generalization_gap": "the heads keep less on the held-out template"}
)
test_d03 = protocol(
    "D03",
    known_failures={"subnetwork_probe": "a probe reads the city from them on about half of the prompts"},
)
