"""A small claim, written to a claim file and read back."""

from pytest_circuitlens import Circuit, Task, d
from pytest_circuitlens._claim_file import read_claim_file, write_claim_file
from pytest_circuitlens._prompts.tokenising import resolve_task
from tests.small_tokenizers import vocabulary

ROW = {
    "clean": "When Tom\u2028gave é to",
    "answer": " Tomato",
    "wrong": [" John"],
    "word_idxs": {"S": 1},
    "own": 1,
}
TEMPLATE = {"clean": "When {a} and {b} went to", "answer": " {a}", "wrong": " {b}"}
NAMES = ["Mary", "John", "Tom"]
TASK = Task.from_templates(
    [TEMPLATE, TEMPLATE | {"split": "test"}],
    {"a": NAMES, "b": NAMES},
    n=4,
    name="walks",
    score="prob_diff",
    related=[Task([ROW], name="../other", bos=False, answer_tokens="first")],
)
TESTS = {
    "protocols": ["D01"],
    "thresholds": [d > 2],
    "known_failures": {"cohens_d": "weak"},
    "skip": {},
    "keep": [],
}


def prompts_of(task):
    return {each: resolve_task(each, vocabulary()) for each in (task, *task.related)}


def save(path, tests=None, **changes):
    arguments = {"model": "gpt2@abc", "task": TASK, "circuit": Circuit("0.1")} | changes
    write_claim_file(
        path, arguments=arguments, prompts=prompts_of(arguments["task"]), **TESTS | (tests or {})
    )
    return read_claim_file(path)
