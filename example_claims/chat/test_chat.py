"""A chat model, in its own template: SmolLM2-135M-Instruct says a name from the user's turn.

The heads are the twelve with the largest attribution on prompts with other names than those that judge the claim.
"""

import pytest

from pytest_circuitlens import Task, discovery, protocol

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["Anna", "Tom", "Maria", "David", "Sarah", "John", "Emma", "Paul"]
TO_RANK = ["Mary", "James", "Laura", "Peter", "Alice", "Mark", "Kate", "Sam"]


def asked(question, prefill, **fields):
    corrupt = question.replace("{name}", "{other}")
    return {
        "clean": question,
        "corrupt": corrupt,
        "prefill": prefill,
        "answer": " {name}",
        "wrong": " {other}",
        **fields,
    }


def task(templates, names=NAMES, **options):
    words = {"name": names, "other": names, "pet": ["dog", "cat", "horse", "bird", "fish", "rabbit"]}
    return Task.from_templates(templates, words, n=32, chat=True, system="Be brief.", **options)


OWNERS = [
    asked("Today {name} got a {pet}. Whose is it?", "It belongs to"),
    asked("I saw {name} feed a {pet}. Who fed it?", "It was fed by", split="test"),
]
PETS = task([asked("My {pet} is {name}. What is its name?", "Its name is")], name="pets")

pytestmark = pytest.mark.claim(
    model=MODEL,
    task=task(OWNERS, name="owners", related=[PETS]),
    controls=3,
    title="Naming the owner, in a chat",
)


@pytest.fixture(scope="module")
def circuit():
    return discovery.rank(MODEL, task(OWNERS, TO_RANK), "heads").top(12)


test_d01 = protocol("D01", known_failures={"monotonicity": "the last three heads oppose the answer"})
test_d02 = protocol("D02")
test_d03 = protocol("D03")
