"""Saving a claim publishes only what it reads, and saving over one loses nothing of the user's."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_circuitlens import Claim, ClaimError, Task
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._claim_file import read_claim_file
from pytest_circuitlens._prompts.task import definition_of
from pytest_circuitlens._spec.prompt import Prompt
from tests.models import PLANTED

PATH = Path("names.claim.toml")


@pytest.fixture
def claim(planted_claim, planted_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(planted_folder, "model")
    rows = [
        dict(prompt.fields) | {"email": "ann@example.org", "mood": "good"} for prompt in planted_claim.prompts
    ]
    return Claim("./model", Task(rows, related=[Task(rows, name="other")]), PLANTED)


def files_with(text):
    return sorted(path.name for path in Path().iterdir() if path.is_file() and text in path.read_text())


def test_fields_that_the_claim_does_not_read_are_named_and_left_out(claim):
    with pytest.warns(UserWarning, match=r"reads no 'email', 'mood'.*keep=\['email'\]"):
        claim.save(PATH)
    assert files_with("example.org") == []
    assert (
        Claim(**read_claim_file(PATH).arguments).scores(without="0.1") == claim.scores(without="0.1")
    ).all()


def test_a_probed_field_is_read_and_keep_names_others(claim):
    claim.replace(options={"circuit_probe": {"variable": "mood"}}).save(PATH, keep=[])
    assert (files_with("good"), files_with("example.org")) == (
        ["names.other.jsonl", "names.prompts.jsonl"],
        [],
    )
    claim.save(PATH, keep="email")
    assert len(files_with("example.org")) == 2
    with pytest.raises(ClaimError, match="Did you mean 'email'"):
        claim.save(PATH, keep=["emial"])


@pytest.mark.filterwarnings("ignore:The earlier")
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text,
        lambda text: text + '[known_failures]\ncohens_d = "mine"\n',
        lambda text: text.partition("\n# Checksums")[0],
        lambda text: text.replace("\n", "\r\n"),
    ],
    ids=["untouched", "edited", "as format 2 was saved", "checked out on Windows"],
)
def test_the_files_of_the_replaced_claim_go_with_it(claim, edit):
    claim.save(PATH, keep=["email"])
    PATH.write_text(edit(PATH.read_text()))
    claim.save(PATH, keep=[])
    assert files_with("example.org") == []
    assert len(list(Path().glob("*.jsonl"))) == 2


@pytest.mark.filterwarnings("ignore:The earlier")
def test_data_that_is_the_users_or_another_claims_stays(claim):
    rows = "".join(json.dumps(dict(prompt.fields)) + "\n" for prompt in claim.prompts)
    Path("names.rows.jsonl").write_text(rows)
    PATH.write_text('format = 1\ntask.prompts = "names.rows.jsonl"\ncircuit = ["0.1"]\nprotocols = ["D01"]\n')
    claim.save(PATH, keep=["email"])
    Path("names.prompts.jsonl").write_text(rows.replace("Ann", "Bob"))
    Path("second.claim.toml").write_text('format = 1\ntask.prompts = "names.other.jsonl"')
    claim.save(PATH, keep=[])
    assert files_with("example.org") == ["names.other.jsonl", "names.prompts.jsonl", "names.rows.jsonl"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text + '\n[known_failures]\ncohens_d = "mine"\n',
        lambda text: "# mine\n" + text,
        lambda text: text.replace('"2.0"', '"2.1"'),
    ],
    ids=["known failures", "a comment", "a value"],
)
def test_an_edited_file_is_kept_through_any_number_of_saves(claim, edit):
    claim.save(PATH, keep=[])
    PATH.write_text(edited := edit(PATH.read_text()))
    with pytest.warns(UserWarning, match=r"kept as names\.claim\.toml\.previous"):
        claim.save(PATH, keep=[])
    claim.replace(seed=1).save(PATH, keep=[], known_failures={"d": "given to save"})
    assert Path(f"{PATH}.previous").read_text() == edited
    with pytest.warns(UserWarning, match="kept as"):
        claim.save(PATH, keep=[])
    assert Path(f"{PATH}.previous-2").read_text() == edited
    assert "given to save" in Path(f"{PATH}.previous").read_text()


def test_the_sample_of_format_3_opens():
    claim = Claim(
        "gpt2", **read_claim_file(Path(__file__).parents[1] / "samples/format_3/sample.claim.toml").arguments
    )
    assert binding_of(claim).method.allow == ("padded",)
    assert binding_of(claim).seen == {
        Prompt(row.fields, (), None, (), (), {}).identity for row in definition_of(claim.task).rows
    }
