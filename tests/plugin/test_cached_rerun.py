"""The loop of someone who edits a threshold: every run is in the cache, and no slow library is imported."""

import json
import os
from pathlib import Path

import transformers

from tests.models import planted_model, planted_tokenizer
from tests.planted_text import save_counting

SLOW = ("transformers", "transformer_lens", "scipy.stats", "matplotlib", "sklearn")
CLAIMS = """
import numpy as np

NAMES, NUMBERS = "Ann Bob Cy Di Ed Flo".split(), "one two three four five six".split()

def test_heads():
    assert_holds(q.faithfulness > {bound})

def test_chat():
    rows = [{{"clean": f"of {{a}}", "answer": f" {{a}}", "wrong": " cat"}} for a in NAMES]
    Claim("./chat", Task(rows, chat=True), PLANTED, controls=1).measure("knockout")

def test_a_family_of_the_hooks_engine():
    Claim("./neo", TASK, ["0.1"], controls=1).scores(without=["0.1"])

def test_a_direction_on_text():
    task = Task(NUMBERS, behaviour=lambda texts, _: [text.isupper() for text in texts], max_new_tokens=3)
    Claim("./counting", task, Direction(np.eye(288)[12], "resid1"), controls=1).measure("steering")
"""
WITNESS = f"""
import sys

def pytest_unconfigure():
    print("imported:", [name for name in {SLOW} if name in sys.modules])
"""


def test_it_imports_no_slow_library_and_gives_the_same_results(project, shared_cache, monkeypatch):
    tokenizer = planted_tokenizer()
    tokenizer.chat_template = "ask {{ messages[-1].content }} then thank"
    sizes = {"hidden_size": 8, "num_layers": 2, "num_heads": 2, "attention_types": [[["global"], 2]]}
    neo = transformers.GPTNeoForCausalLM(transformers.GPTNeoConfig(vocab_size=48, **sizes))
    for name, model in (("chat", planted_model()), ("neo", neo)):
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
    save_counting(project.path / "counting")
    project.write_claim_file('protocols = ["D01", "D02", "D03"]')
    project.pytester.makeconftest(WITNESS)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)

    def run(bound):
        project.write(CLAIMS.format(bound=bound))
        result = project.pytester.runpytest_subprocess("--circuit-json=results.json")
        assert result.parseoutcomes()["failed"] == 1  # D03 finds no related task
        return result, json.loads((project.path / "results.json").read_text())["results"]

    (_, first), (rerun, second) = run(0.5), run(0.6)
    rerun.stdout.fnmatch_lines(["imported: [[][]]"])
    differing = [new["key"] for old, new in zip(first, second, strict=True) if old != new]
    assert differing == ["test_claim.py::test_heads::output_variants"]
