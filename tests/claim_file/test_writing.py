from pathlib import Path

import pytest

from pytest_circuitlens import Circuit, ClaimError, Task, d
from pytest_circuitlens._claim_file import read_claim_file
from pytest_circuitlens._parts.part import Member
from pytest_circuitlens._parts.shape import Shape
from pytest_circuitlens._spec.circuit import part_set, with_provenance
from pytest_circuitlens._spec.protocol import plan
from tests.claim_file.saving import ROW, TASK, prompts_of, save


def test_a_saved_claim_reads_back_the_same(tmp_path):
    method = {
        "ablation": "zero",
        "controls": 0,
        "seed": 3,
        "engine": "hooks",
        "title": 'A "b"\n',
        "source": "c",
    }
    method["options"] = {"circuit_probe": {"epochs": 2}}
    found = save(tmp_path / "new/a.claim.toml", {"keep": ["own"]}, **method)
    task = found.arguments.pop("task")
    assert found.arguments == method | {"model": "gpt2@abc", "circuit": Circuit("0.1")}
    assert found.checks == plan(["D01"], [d > 2], known_failures={"cohens_d": "weak"})
    assert [(t.name, t.score, p) for t, p in prompts_of(task).items()] == [
        (t.name, t.score, p) for t, p in prompts_of(TASK).items()
    ]
    assert {path.parent for path in tmp_path.rglob("*.*")} == {tmp_path / "new"}


def ranked_edges():
    circuit = Circuit([Member(edge) for edge in reversed(Shape(6, 4).edges())])
    return with_provenance(circuit, is_ranked=True)


@pytest.mark.parametrize(
    "circuit",
    [
        Circuit(),
        Circuit("0.1@a+1", mlps=True),
        Circuit({"file": ["0.1"], "name movers": ["m1@end"]}) | "1.0",
        Circuit({"mlps": ["0.1"], "thresholds": ["0.0"]}, mlps=True),
        ranked_edges(),
    ],
)
def test_every_kind_of_circuit_is_kept(tmp_path, circuit):
    back = save(tmp_path / "a.claim.toml", circuit=circuit).arguments["circuit"]
    assert (back, part_set(back).names_by_role, part_set(back).provenance.is_ranked) == (
        circuit,
        part_set(circuit).names_by_role,
        part_set(circuit).provenance.is_ranked,
    )


def test_saving_never_replaces_another_file_and_saving_again_adds_none(tmp_path):
    (tmp_path / "a.prompts.jsonl").write_text("mine")
    save(tmp_path / "a.claim.toml")
    files = set(tmp_path.iterdir())
    assert save(tmp_path / "a.claim.toml", title="again").arguments["title"] == "again"
    assert ((tmp_path / "a.prompts.jsonl").read_text(), set(tmp_path.iterdir())) == ("mine", files)


def test_a_model_folder_is_named_from_the_claims_folder(tmp_path):
    (tmp_path / "a/model").mkdir(parents=True)
    save(tmp_path / "a/a.claim.toml", model=tmp_path / "a/model")
    (tmp_path / "a").rename(tmp_path / "b")
    assert read_claim_file(tmp_path / "b/a.claim.toml").arguments["model"] == tmp_path / "b/model"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("a.toml", {}, r"End its name in \.claim\.toml"),
        ("a.claim.toml", {"task": Task([ROW], score=len, answer_tokens="first")}, "holds no code"),
        (
            "a.claim.toml",
            {"task": Task([ROW | {"own": {1}}], answer_tokens="first"), "tests": {"keep": ["own"]}},
            "cannot be written as JSON",
        ),
        ("a.claim.toml", {"model": object()}, "only in memory"),
        ("a.claim.toml", {"model": Path(__file__).parent}, "reads nothing outside"),
        ("a.claim.toml", {"options": {"circuit_probe": {"variable": len}}}, "only text, numbers and lists"),
        ("a.claim.toml", {"tests": {"protocols": ["D02"], "thresholds": []}}, "not tested here"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_before_anything_is_written(tmp_path, name, changes, message):
    with pytest.raises(ClaimError, match=message):
        save(tmp_path / name, **changes)
    assert not list(tmp_path.iterdir())
