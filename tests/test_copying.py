"""Tasks, circuits and the other values can be copied, and pickled for another process."""

import copy
import pickle
from pathlib import Path

import pytest

from pytest_circuitlens import Circuit, ClaimError, Task, circuits, probing, q, tasks

SAMPLES = Path(__file__).parent / "samples"
VALUES = {
    "rows": lambda: Task([{"clean": "a", "answer": " b"}], name="mine", bos=False, related=[tasks.ioi()]),
    "file": lambda: Task.load(SAMPLES / "format_1/related.jsonl"),
    "templates": lambda: Task.from_templates([{"clean": "{a}", "answer": " {a}"}], {"a": ["x", "y"]}, n=2),
    **{f"tasks.{name}": getattr(tasks, name) for name in tasks.__all__},
    "heads": circuits.ioi,
    "MLPs": circuits.greater_than,
    "edges": lambda: Circuit(["embed->m0", "m0->logits"]),
    "threshold": lambda: q.faithfulness > 0.7,
    "mask": lambda: probing.NeuronMask.load(SAMPLES / "format_1/mask.safetensors"),
    "error": lambda: ClaimError("bad"),
}


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_values_can_be_copied_and_sent_to_another_process(name, clone):
    value = VALUES[name]()
    other = clone(value)
    assert (type(other), repr(other)) == (type(value), repr(value))
    if isinstance(value, Task):
        assert (other.score, other.bos, repr(other.related)) == (value.score, value.bos, repr(value.related))
    elif not isinstance(value, Exception):
        assert other == value
