import contextlib
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_circuitlens import Circuit, ClaimError
from pytest_circuitlens._parts.shape import Shape
from pytest_circuitlens._spec.circuit import part_set
from pytest_circuitlens._study.fitting import fitted_to_shape

GRAPH = {
    "cfg": {"n_layers": 2, "n_heads": 2, "parallel_attn_mlp": False, "d_model": 8},
    "nodes": {"input": {"in_graph": True, "score": math.nan}},
    "edges": {
        "input->a0.h1<v>": {"score": 0.2, "in_graph": True},
        "a0.h1->logits": {"score": -0.5, "in_graph": True},
        "input->logits": {"score": 0.3, "in_graph": False},
        "m0->logits": {"score": math.nan, "in_graph": False},
    },
}


def load(folder, content, name="circuit.json", **options):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return Circuit.load(folder / name, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", ["9.10", "m0"]),
        ("a.json", [[9, 10], [0, None]]),
        ("a.json", {"movers": "L9H10", "edges": ["m0"], "none": [], "again": ["m0"]}),
        ("a.txt", "\ufeff# found on Monday\r\n9.10\r\n\r\n 'MLP 0',  # early\r\n"),
    ],
)
def test_lists_roles_and_text(tmp_path, name, content):
    assert list(load(tmp_path, content, name)) == ["9.10", "m0"]


def test_roles_are_kept(tmp_path):
    assert list(load(tmp_path, {"movers": ["9.9"], "other": ["m0"]})["movers"]) == ["9.9"]


def test_a_described_edge_list():
    circuit = Circuit.load(Path(__file__).parents[1] / "reference/ioi_edges.json")
    assert (len(circuit), circuit.roles) == (3963, ())


def test_a_graph_gives_its_marked_edges_by_size_of_score(tmp_path, capsys):
    circuit = load(tmp_path, GRAPH)
    assert (list(circuit), part_set(circuit).provenance.is_ranked) == (["0.1->logits", "embed->0.1:v"], True)
    assert "2 edges, none dangling" in capsys.readouterr().out
    with pytest.raises(ClaimError, match="made for a model with 2 layers of 2 heads, width 8"):
        fitted_to_shape(part_set(circuit), Shape(12, 12, 768), "gpt2")


def test_top_k_ranks_by_magnitude_and_says_what_dangles(tmp_path):
    with pytest.warns(UserWarning, match=r"1 dangling .*: 0\.1->logits"):
        assert list(load(tmp_path, GRAPH, top_k=2)) == ["0.1->logits", "embed->logits"]


@pytest.mark.parametrize(
    "content",
    [
        {"5-5": 0.9, "6-9": 0.7, "0-1": 0.1},
        {"6_9": [0.5, 0.9], "L5H5": [0.9, 0.9], "(0, 1)": [5, -4.8]},
        {"0.1": None, "a6.h9": -0.7, "5,5": 1},
    ],
)
@pytest.mark.parametrize("count", [int, np.int64, torch.tensor])
def test_a_table_of_scores_gives_its_best(tmp_path, content, count):
    assert list(load(tmp_path, content, top_k=count(1))) == ["5.5"]
    assert list(load(tmp_path, content, top_k=count(2))) == ["5.5", "6.9"]


def test_a_graph_without_scores_is_not_ranked(tmp_path):
    assert not part_set(
        load(tmp_path, {"edges": {"input->logits": {"score": math.nan, "in_graph": True}}})
    ).provenance.is_ranked


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("[9.10]", {}, "is a number"),
        ("null", {}, "holds None"),
        ({"movers": {"9.9": 1}}, {}, "the role 'movers' holds"),
        ({"5-5": 0.9}, {}, "Give top_k"),
        ({"5-5": 0.9, "5.5": 0.1}, {"top_k": 1}, "scores 5.5 twice"),
        ({"5-5": [0.9, math.nan]}, {"top_k": 1}, "has no mean"),
        ({"best": 0.9}, {"top_k": 1}, "'best' is not a component's name"),
        (["9.9"], {"top_k": 1}, "no scores"),
        (GRAPH, {"top_k": 4}, "scores for 3 edges"),
        (GRAPH | {"cfg": {"n_layers": "2"}}, {}, "n_layers and n_heads"),
        (GRAPH | {"nodes": {"m0": {"neurons": [1, 0]}}}, {}, "only some of its neurons"),
        ({"edges": {"m0->logits": {"score": 1, "in_graph": False}}}, {}, "marks no edge.*top_k"),
        ({"edges": {"m0->logits": {"score": "1", "in_graph": True}}}, {}, "Give a finite number"),
        ({"edges": {"m1->m0": {"in_graph": True}}}, {}, "runs backwards"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, options, message):
    with pytest.raises(ClaimError, match=f"circuit.json.*{message}"):
        load(tmp_path, content, **options)


@pytest.mark.parametrize("top_k", [0, -1, 1.5, True])
def test_top_k_is_a_count(tmp_path, top_k):
    with pytest.raises(ClaimError, match="from 1 up"):
        load(tmp_path, GRAPH, top_k=top_k)


@pytest.mark.parametrize("name", ["edges.pkl", "edges.json", "edges"])
def test_a_pickle_is_refused_whatever_its_name(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(["9.9"]))
    with pytest.raises(ClaimError, match=r"is a pickle|is not text"):
        Circuit.load(tmp_path / name)


WORDS = st.sampled_from(
    ["edges", "nodes", "cfg", "score", "in_graph", "n_layers", "neurons", "9.9", "m0->logits"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text("9.m@->:", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.filterwarnings("ignore:.*dangling")
@settings(max_examples=150, derandomize=True, deadline=None)
@given(key=WORDS, value=VALUES, top_k=st.sampled_from([None, 1]))
def test_malformed_input_gives_a_circuit_or_a_claim_error(tmp_path_factory, key, value, top_k):
    edge = {"edges": {"m0->logits": {"score": 1, "in_graph": True, key: value}}}
    for content in (value, GRAPH | {key: value}, edge):
        with contextlib.suppress(ClaimError):
            circuit = load(tmp_path_factory.getbasetemp(), content, top_k=top_k)
            assert Circuit(list(circuit)) == circuit
