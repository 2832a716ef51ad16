"""Format 2: directions and dictionaries."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from pytest_circuitlens import Circuit, Claim, ClaimError, Dictionary, Direction, Task
from pytest_circuitlens._claim_file import read_claim_file
from pytest_circuitlens._spec.circuit import part_set
from tests.models import random_rows, tiny_model
from tests.tiny_parts import Smooth

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def folder(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "model")
    shutil.copytree(SAMPLES / "dictionaries" / "standard", tmp_path / "sae")
    return tmp_path


@pytest.mark.usefixtures("any_dictionary_fits")
def test_a_saved_claim_is_read_back_with_the_same_scores(folder):
    task = Task([row | {"label": number % 2} for number, row in enumerate(random_rows())])
    mood, sae = (
        Direction.from_means(folder / "model", task, "resid1", "end", name="mood"),
        Dictionary.load(folder / "sae"),
    )
    circuit = Circuit(
        {"a": [mood, Direction(mood, "all", name="everywhere")], "b": [sae[3], sae.error.at(1), "m1.9"]}
    )
    claim = Claim(folder / "model", task, circuit)
    claim.save(path := folder / "a.claim.toml")
    again = Claim(**read_claim_file(path).arguments)
    assert (again.circuit, list(again.circuit["b"])) == (circuit, ["sae.3", "sae.error@1", "m1.9"])
    assert part_set(again.circuit).fitted_on == {prompt.identity for prompt in claim.prompts}
    np.testing.assert_array_equal(again.scores(without=again.circuit), claim.scores(without=circuit))


def test_a_claim_about_neurons_is_written_in_the_newest_format(folder):
    Claim(folder / "model", Task(random_rows()), ["m1.9"]).save(path := folder / "a.claim.toml")
    assert tomllib.loads(path.read_text())["format"] == 3


@pytest.mark.parametrize("stated", [1, 2, 3])
def test_the_sample_of_format_2_opens_whichever_format_it_states(tmp_path, stated):
    path = shutil.copytree(SAMPLES / "format_2", tmp_path / "claim") / "sample.claim.toml"
    path.write_text(path.read_text().replace("format = 2", f"format = {stated}"))
    circuit = read_claim_file(path).arguments["circuit"]
    assert list(circuit) == ["mood@end", "sae.21", "sae.error@1", "m1.9"]


@pytest.mark.parametrize(
    ("dictionary", "message"),
    [
        (lambda: Dictionary(Smooth(), "resid1"), "an object in memory"),
        (lambda: Dictionary.load(SAMPLES / "dictionaries" / "standard"), "is outside"),
    ],
)
def test_a_dictionary_that_a_file_cannot_name_is_refused_and_nothing_is_written(folder, dictionary, message):
    claim = Claim(folder / "model", Task(random_rows()), [Direction(np.ones(32), "resid1"), dictionary()[0]])
    with pytest.raises(ClaimError, match=message):
        claim.save(folder / "a.claim.toml")
    assert {path.name for path in folder.iterdir()} == {"model", "sae"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('file = "mood', 'file = "../mood', r"\[directions.mood\].*Copy it into the folder"),
        (
            'path = "sae"',
            'path = "../dictionaries/standard"',
            r"\[dictionaries.sae\].*Copy it into the folder",
        ),
        ("position =", "positon =", "Did you mean 'position'"),
        ('"mood", ', "", "no role lists 'mood'"),
        ("sae.21", "sae.64", "no feature 64"),
    ],
)
def test_a_bad_table_is_named(tmp_path, old, new, message):
    path = shutil.copytree(SAMPLES / "format_2", tmp_path / "claim") / "sample.claim.toml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ClaimError, match=message):
        read_claim_file(path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("", "either path, or release and id"),
        ('release = "a"', "either path, or release and id"),
        ('path = "sae"\nrelease = "a"\nid = "b"', "either path, or release and id"),
    ],
)
def test_a_dictionary_has_a_path_or_a_release(tmp_path, keys, message):
    top = 'format = 3\nprotocols = ["D01"]\ncircuit = ["sae.1"]\ntask.builtin = "ioi"\n'
    (path := tmp_path / "a.claim.toml").write_text(f"{top}[dictionaries.sae]\n{keys}")
    with pytest.raises(ClaimError, match=message):
        read_claim_file(path)
