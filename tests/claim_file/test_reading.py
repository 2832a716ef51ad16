import contextlib
import json
import tomllib
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_circuitlens import Circuit, ClaimError, circuits
from pytest_circuitlens._claim_file import Search, read_claim_file
from pytest_circuitlens._claim_file.schema import ClaimTable, TomlTable, checked
from pytest_circuitlens._hub import HubName
from pytest_circuitlens._spec.circuit import part_set

SAMPLE = Path(__file__).parents[1] / "samples/format_1/sample.claim.toml"
ROW = {"clean": "a", "answer": " b"}
BASE = {"format": 1, "model": "gpt2", "protocols": ["D01"], "task": {"builtin": "ioi"}, "circuit": ["9.9"]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "claim").mkdir()
    (tmp_path / "outside.jsonl").write_text(json.dumps(ROW))
    (tmp_path / "outside.json").write_text('["9.9"]')
    return tmp_path / "claim"


def read(folder, text=None, **changes):
    content = {key: value for key, value in (BASE | changes).items() if value is not None}
    (folder / "a.claim.toml").write_text(text or tomli_w.dumps(content), encoding="utf-8")
    return read_claim_file(folder / "a.claim.toml")


def test_the_sample_of_format_1():
    found = read_claim_file(SAMPLE)
    task = found.arguments.pop("task")
    assert found.arguments == {
        "title": "Name movers",
        "source": "A sample",
        "model": "gpt2@main",
        "ablation": "resample",
        "controls": 3,
        "seed": 7,
        "engine": "hooks",
        "options": {"circuit_probe": {"epochs": 5}},
        "circuit": Circuit(["9.9@end", "9.6@end"], mlps=True),
    }
    assert [(t.name, t.score, t.bos) for t in (task, *task.related)] == [
        ("gifts", "prob_diff", False),
        ("related", "prob_diff", False),
        ("ioi", "logit_diff", True),
        ("task", "prob", True),
    ]
    assert [(str(check.threshold), check.known_failure, check.skip) for check in found.checks] == [
        ("cohens_d > 1.2", "two heads are too few", None),
        ("monotonicity >= 0.8", None, "two heads make no curve"),
        ("selectivity > 2", None, None),
        ("recovery < 0.2", None, None),
    ]
    assert found.counterexample == Search({"max_examples": 50}, "the other heads are needed too")


def test_a_search_alone_is_a_test_and_the_model_may_be_left_out(folder):
    found = read(folder, protocols=None, model=None, counterexample=True)
    assert (found.checks, found.counterexample, "model" in found.arguments) == ([], Search({}), False)


def test_circuits_from_a_builtin_a_graph_and_a_role_with_an_options_name(folder):
    edges = {"input->logits": {"score": 2}, "m0->logits": {"score": 1}}
    (folder / "graph.json").write_text(json.dumps({"edges": edges}))
    assert read(folder, circuit={"builtin": "ioi"}).arguments["circuit"] == circuits.ioi()
    graph = read(folder, circuit={"file": "graph.json", "top_k": 1}).arguments["circuit"]
    assert (list(graph), part_set(graph).provenance.is_ranked) == (["embed->logits"], True)
    assert read(folder, circuit={"mlps": ["m0"]}).arguments["circuit"].roles == ("mlps",)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 4, "novelty": 1}, "format 4.*Upgrade"),
        ({"format": None}, "format = 3"),
        ({"format": True}, "format = 3"),
        ({"protocol": ["D01"]}, "no key 'protocol' here. Did you mean 'protocols'"),
        ({"protocols": "D01"}, "Give a list"),
        ({"protocols": None}, "tests nothing"),
        ({"thresholds": ["__import__('os') > 1"]}, "not a threshold"),
        ({"ablation": "means"}, "Did you mean 'mean'"),
        ({"model": "https://example.invalid/model"}, "neither a folder"),
        ({"model": "./missing"}, "neither a folder"),
        ({"task": None}, r"no \[task\]"),
        ({"task": {"prompt": "a.csv"}}, r"\[task\].*Did you mean 'prompts'"),
        ({"task": {"prompts": "a.csv", "builtin": "ioi"}}, "exactly one of"),
        ({"task": {"builtin": "Task"}}, "no builtin 'Task'"),
        ({"task": {"builtin": "ioi", "bos": False}}, "bos does not go with builtin"),
        ({"task": {"builtin": "ioi", "pronoun": "herself"}}, "takes no pronoun"),
        ({"task": {"builtin": "ioi", "n": 10**9}}, "from 1 to 100,000"),
        ({"task": {"builtin": "ioi", "protocols": ["D01"]}}, r"Move it above the first \[table\]"),
        ({"task": {"prompts": [ROW], "score": "os.system"}}, "no score 'os.system'"),
        ({"task": {"prompts": [ROW], "related": [3]}}, "related: 3 is not a task"),
        ({"task": "missing.jsonl"}, "There is no file"),
        ({"circuit": [9.10]}, r"\[circuit\].*is a number"),
        ({"circuit": {"files": "a.json"}}, "Did you mean 'file'"),
        ({"circuit": {"a": ["9.9"], "thresholds": ["d > 1"]}}, "Move it above"),
        ({"circuit": {"a": ["9.9"], "top_k": 3}}, "Give file too"),
        ({"circuit": {}}, "exactly one of"),
        ({"known_failures": {"counterexample": "why"}}, "not tested here"),
        ({"counterexample": {"max_examples": 0}}, "whole number"),
        ({"counterexample": True, "skip": {"counterexample": 1}}, "with a reason"),
        ({"text": "format = 1\n[task"}, "not TOML"),
        ({"text": "a = " + "[" * 5000}, "not TOML"),
        ({"text": "a." * 100_000 + "a = 1"}, "dotted parts"),
        ({"text": "#" * 1_000_001}, "the limit is 1,000,000"),
    ],
)
def test_a_bad_claim_file_is_refused(folder, changes, message):
    with pytest.raises(ClaimError, match=rf"a\.claim\.toml.*{message}"):
        read(folder, **changes)


@pytest.mark.parametrize("route", ["../outside", "{parent}/outside", "link/outside", "alias", "C:\\outside"])
def test_nothing_outside_the_folder_is_read(folder, route):
    (folder / "link").symlink_to(folder.parent)
    for suffix in (".jsonl", ".json", ""):
        (folder / f"alias{suffix}").symlink_to(folder.parent / f"outside{suffix}")
    name = route.format(parent=folder.parent)
    for changes in (
        {"task": f"{name}.jsonl"},
        {"task": {"prompts": [ROW], "related": [f"{name}.jsonl"]}},
        {"circuit": {"file": f"{name}.json"}},
        {"model": name},
    ):
        with pytest.raises(ClaimError, match="inside the claim's folder"):
            read(folder, **changes)


def test_a_claim_file_that_is_a_link_out_of_its_folder_is_not_read(folder):
    (folder / "b.claim.toml").symlink_to(SAMPLE)
    with pytest.raises(ClaimError, match="leads out of its folder"):
        read_claim_file(folder / "b.claim.toml")


def test_a_model_is_a_folder_beside_the_file_or_else_a_hub_name(folder, monkeypatch):
    (folder.parent / "gpt2").mkdir()
    monkeypatch.chdir(folder.parent)
    assert type(read(folder).arguments["model"]) is HubName
    (folder / "gpt2").mkdir()
    (folder / "gpt2/again").symlink_to(folder / "gpt2")
    assert read(folder).arguments["model"] == folder / "gpt2"


@pytest.mark.parametrize("by_link", [True, False])
def test_a_model_folder_may_not_lead_outside(folder, by_link):
    (folder / "gpt2").mkdir()
    if by_link:
        (folder / "gpt2/model.safetensors").symlink_to(folder.parent / "outside.json")
    else:
        (folder / "gpt2/model.safetensors.index.json").write_text(
            '{"weight_map": {"w": "../../outside.json"}}'
        )
    with pytest.raises(ClaimError, match="inside the claim's folder"):
        read(folder)


WORDS = st.sampled_from(
    ["prompts", "builtin", "templates", "words", "file", "clean", "answer", "ioi", "{a}", "a"]
)
VALUES = st.recursive(
    st.booleans() | st.integers(-1, 3) | st.floats() | st.dates() | WORDS | st.text("a/.\0", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def slots_of(value):
    """Every place in the parsed file that holds a value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots_of(value[key])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(value=VALUES, data=st.data())
def test_any_value_anywhere_gives_a_claim_or_a_claim_error(tmp_path_factory, value, data):
    folder = tmp_path_factory.getbasetemp()
    for name in ("prompts.csv", "related.jsonl"):
        (folder / name).write_bytes(SAMPLE.with_name(name).read_bytes())
    content = tomllib.loads(SAMPLE.read_text())
    slots = list(slots_of(content))
    holder, key = slots[data.draw(st.integers(0, len(slots) - 1))]
    holder[key] = value
    with contextlib.suppress(ClaimError):
        assert read(folder, tomli_w.dumps(content)).checks


def test_an_adapter_may_not_lead_to_a_model_outside_the_folder(tmp_path, planted_folder):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "adapter_config.json").write_text(
        f'{{"base_model_name_or_path": "{planted_folder}"}}'
    )
    path = tmp_path / "a.claim.toml"
    path.write_text(
        'format = 1\nmodel = "adapter"\nprotocols = ["D01"]\ncircuit = ["0.1"]\n[task]\nbuiltin = "ioi"\n'
    )
    with pytest.raises(ClaimError, match="Copy it into the folder"):
        read_claim_file(path)


class Thing(TomlTable):
    file: str
    layer: int | None = None


class WithThings(ClaimTable):
    things: dict[str, Thing] | None = None


def test_a_family_of_tables_is_one_more_field():
    assert checked({"format": 1, "things": {"a": {"file": "x"}}}, WithThings).things == {"a": Thing("x")}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"file": "x", "layr": 1}, "no key 'layr' here. Did you mean 'layer'"),
        ({"file": "x", "layer": True}, "layer is True. Give a whole number"),
        ({"file": 1}, "file is 1. Give text in quotes"),
        ({}, "`file`. Add it"),
        (3, "3 is not a table"),
    ],
)
def test_a_fault_in_a_family_of_tables_names_the_table(table, message):
    with pytest.raises(ClaimError, match=rf"\[things\.b\]: .*{message}"):
        checked({"format": 1, "things": {"a": {"file": "x"}, "b": table}}, WithThings)
