"""Every format that a release wrote has a sample in samples/, and each sample still opens with its content.

The samples are never regenerated. A new format gets a new sample. Baselines are also compared with a run, in
plugin/test_regression_is_red.py and plugin/test_redefined.py.
"""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from pytest_circuitlens import Dictionary, Direction, probing
from pytest_circuitlens.__main__ import main
from pytest_circuitlens._claim_file import read_claim_file
from pytest_circuitlens._claim_file.reading import FORMAT

SAMPLES = Path(__file__).parent / "samples"
CLAIMS = {
    1: (["9.9@end", "9.6@end"], "gifts"),
    2: (["mood@end", "sae.21", "sae.error@1", "m1.9"], "task"),
    3: (["0.1", "1.2", "2.0"], "thanking"),
}  # the circuit and the task's name
DIRECTIONS = {
    "format_1/direction.safetensors": "0f5bb68f93998b106898bbc0444cf914",
    "format_2/mood.safetensors": "7bf4213681aca5d82bd4b82c170c28ea",
}
RECORDS = [
    *(f"results-format-{n}.json" for n in (1, 2, 3)),
    *(f"baseline-format-{n}.json" for n in (1, 2)),
    "baseline-directions-format-2.json",
]


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_claim_file_opens(version):
    path = SAMPLES / f"format_{version}/sample.claim.toml"
    stored, claim = tomllib.loads(path.read_text()), read_claim_file(path)
    assert stored["format"] == version
    for key in stored.keys() & {"title", "source", "ablation", "controls", "seed", "allow"}:
        assert claim.arguments[key] == stored[key]
    assert (list(claim.arguments["circuit"]), claim.arguments["task"].name) == CLAIMS[version]
    assert claim.checks


@pytest.mark.parametrize("name", RECORDS)
def test_results_and_baselines_open(name, tmp_path):
    merged = tmp_path / "merged.json"
    assert (
        main(["report", str(SAMPLES / name), "--json", str(merged), "--html", str(tmp_path / "a.html")]) != 2
    )
    before, after = (json.loads(path.read_text())["results"] for path in (SAMPLES / name, merged))
    assert sorted(entry["verdict"] for entry in after) == sorted(entry["verdict"] for entry in before)


def test_a_mask_opens():
    path = SAMPLES / "format_1/mask.safetensors"
    mask = probing.NeuronMask.load(path)
    assert len(mask) > 0
    assert mask.neurons == {name: tuple(np.flatnonzero(chosen)) for name, chosen in load_file(path).items()}


@pytest.mark.parametrize("name", DIRECTIONS)
def test_a_direction_opens_with_the_digest_that_results_hold(name):
    assert Direction.load(SAMPLES / name, "resid1").digest == DIRECTIONS[name]


def test_a_dictionary_has_the_digest_that_results_hold():
    assert Dictionary.load(SAMPLES / "format_2/sae").content_hash == "3d9e402116233c07e70b461835f079fa"
