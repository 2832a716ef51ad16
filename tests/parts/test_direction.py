import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import scipy.linalg
import torch

from pytest_circuitlens import ClaimError, Direction
from pytest_circuitlens._parts.position import Position
from pytest_circuitlens._parts.site import Site, parse_site

TESTS = Path(__file__).parents[1]
VECTOR = [1.5, -2.0, 0.0, 4.0]  # exact in bfloat16


@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("resid6", "resid6"),
        (" MLP 6", "mlp6"),
        (Site("neurons", 2), "neurons2"),
        ("blocks.6.hook_resid_pre", "resid6"),
        ("blocks.6.hook_resid_post", "resid7"),
        ("blocks.6.hook_mlp_out", "mlp6"),
        ("blocks.6.hook_attn_out", "attn6"),
        ("blocks.6.attn.hook_z", "z6"),
        ("layers.6", "resid7"),
        ("transformer.h.6", "resid7"),
        ("layers.6.mlp", "mlp6"),
        ("layers.6.attention", "attn6"),
        ("model.layers.6.self_attn", "attn6"),
    ],
)
def test_names_of_sites(name, site):
    assert str(parse_site(name)) == site


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("blocks.6.hook_resid_mid", "between attention and the MLP"),
        ("blocks.6.ln2.hook_normalized", "transcoder"),
        *[(name, "not a site's name") for name in ("resid", "resid-1", "layers.6.mlp.act", 6, None, "")],
    ],
)
def test_other_sites_are_refused(name, message):
    with pytest.raises(ClaimError, match=message):
        parse_site(name)


@pytest.mark.parametrize(
    "given",
    [
        tuple(VECTOR),
        np.array(VECTOR, np.float16),
        torch.tensor(VECTOR, dtype=torch.bfloat16),
        torch.tensor(VECTOR, requires_grad=True),
        list(torch.tensor(VECTOR, requires_grad=True)),
    ],
)
def test_every_form_of_a_vector_is_the_same_direction(given):
    direction = Direction(given, "resid1")
    assert direction.vector.tolist() == VECTOR
    assert len({direction, Direction(VECTOR, "blocks.0.hook_resid_post", name="other")}) == 1


def test_numbers_site_and_position_each_tell_directions_apart():
    one = Direction(VECTOR, "resid1")
    others = Direction(np.multiply(VECTOR, 2), "resid1"), Direction(VECTOR, "all"), one.at(0), one.at("end")
    assert len({direction.digest for direction in (one, *others)}) == 5


def test_direction_cannot_change():
    source = torch.tensor(VECTOR)
    direction = Direction(source, "resid1")
    source[0] = 9
    assert direction.vector[0] == 1.5
    for array in (direction.vector, direction.basis, copy.deepcopy(direction).vector):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 9
    with pytest.raises(AttributeError):
        direction.position = None


def test_places():
    direction = Direction(VECTOR, ["resid2", "mlp1", "resid2"], name="mood", fitted_on=["a"]).at("word+1")
    assert (direction.sites, direction.position) == ((Site("mlp", 1), Site("resid", 2)), Position("word", 1))
    assert (str(direction), direction.fitted_on) == ("mood@word+1", {"a"})
    assert Direction(VECTOR, "all").at("end").sites == "all"


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_basis_of_one_vector_keeps_its_sign(scale):
    np.testing.assert_allclose(Direction([-3 * scale, 4 * scale], "resid0").basis, [[-0.6, 0.8]])


def test_basis_spans_the_rows_whatever_their_lengths():
    rows = np.random.default_rng(0).normal(size=(3, 16)).astype(np.float32)
    basis = Direction([rows[0], rows[1], rows[2] * 1e-9, rows[0] + rows[1], rows[0] * 0], "resid0").basis
    expected = scipy.linalg.orth(rows.T.astype(float))
    assert (basis.shape, basis.dtype) == ((3, 16), np.float64)
    np.testing.assert_allclose(basis.T @ basis, expected @ expected.T, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 0],), "all zeros"),
        (([1, float("nan")],), r"NaN or an infinity at \[1\]"),
        (([[1, 2], [3]],), "different lengths"),
        ((np.ones((1, 2, 3)),), r"shape \[1, 2, 3\]"),
        (([],), r"shape \[0\]"),
        ((np.ones((8, 1)),), "transpose"),
        ((np.broadcast_to(1.0, (10**5, 10**5)),), "limit"),
        ((torch.ones(1).expand(10**5, 10**5),), "limit"),
        (([1, None],), "real numbers"),
        (([1j, 1],), "real numbers"),
        (("mood.json",), "Direction.load"),
        ((VECTOR, []), "no site"),
        ((VECTOR, "resid1", -1), "not a position"),
    ],
)
def test_bad_directions_are_refused(arguments, message):
    with pytest.raises(ClaimError, match=message):
        Direction(*arguments)


def half(values):
    return torch.tensor(values, dtype=torch.bfloat16)


SEVERAL = {
    "v.json": lambda path: path.write_text(json.dumps({"a": [1, 1], "6": VECTOR, "layer": 6})),
    "v.safetensors": lambda path: safetensors.torch.save_file({"a": half([1]), "6": half(VECTOR)}, path),
    "v.pt": lambda path: torch.save({"a": half([1]), 6: half(VECTOR)}, path),
}
ONE = {
    "v.json": lambda path: path.write_text(json.dumps({"v": VECTOR, "layer": 6}), encoding="utf-16"),
    "v.npy": lambda path: np.save(path, np.array(VECTOR, ">f4")),
    "v.safetensors": lambda path: safetensors.torch.save_file({"any": torch.tensor(VECTOR).half()}, path),
    "v.pt": lambda path: torch.save(torch.nn.Parameter(half(VECTOR)), path),
}


@pytest.mark.parametrize("name", ONE)
def test_each_format_is_read(name, tmp_path):
    ONE[name](tmp_path / name)
    direction = Direction.load(tmp_path / name, site="mlp1", position="end")
    assert (direction, direction.name) == (Direction(VECTOR, "mlp1", "end"), "v")


@pytest.mark.parametrize("name", SEVERAL)
def test_key_picks_one_of_several(name, tmp_path):
    SEVERAL[name](tmp_path / name)
    assert Direction.load(tmp_path / name, "resid0", key=6).vector.tolist() == VECTOR
    with pytest.raises(ClaimError, match="Choose one vector with key="):
        Direction.load(tmp_path / name)
    with pytest.raises(ClaimError, match="no key 'b'"):
        Direction.load(tmp_path / name, key="b")


@pytest.mark.parametrize("name", ONE)
def test_missing_and_broken_files_are_refused(name, tmp_path):
    path = tmp_path / name
    with pytest.raises(ClaimError, match="There is no file"):
        Direction.load(path)
    ONE[name](path)
    for content in (path.read_bytes()[:-6], b"", b"<html>Not found</html>"):
        path.write_bytes(content)
        with pytest.raises(ClaimError, match=name):
            Direction.load(path)


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("v.pt", lambda path, code: torch.save({"v": code}, path)),
        ("v.pt", lambda path, code: path.write_bytes(pickle.dumps(code, 2))),
        ("v.npy", lambda path, code: np.save(path, np.array([code]))),
        ("v.npy", lambda path, code: path.write_bytes(pickle.dumps(code))),
    ],
)
def test_pickled_code_is_not_run(name, write, tmp_path):
    code = Marker(tmp_path / "ran")
    write(tmp_path / name, code)
    with pytest.raises(ClaimError, match=name):
        Direction.load(tmp_path / name)
    assert not code.path.exists()
    pickle.loads(pickle.dumps(code))
    assert code.path.exists()


def test_saved_direction_keeps_its_numbers_place_and_prompts(tmp_path):
    path = tmp_path / "mood.safetensors"
    Direction(VECTOR, "resid6").save(path)
    direction = Direction([[0.1, 0.2, 0.3], [1 / 3, 0, 1]], "all", 0, fitted_on=["é"])
    direction.save(path)
    loaded = Direction.load(path)
    assert (loaded, loaded.fitted_on, loaded.name) == (direction, {"é"}, "mood")
    assert Direction.load(path, site="z1") == Direction(direction.vector, "z1", 0)


def test_format_1_opens():
    direction = Direction.load(TESTS / "samples/format_1/direction.safetensors")
    assert (direction, direction.fitted_on) == (Direction(VECTOR, ["mlp0", "resid1"], "word+1"), {"a", "b"})


@pytest.mark.parametrize(("header", "message"), [('{"format": 2}', "Upgrade"), ("[", "broken header")])
def test_other_headers_are_refused(header, message, tmp_path):
    path = tmp_path / "v.safetensors"
    safetensors.numpy.save_file({"vector": np.ones(2)}, path, {"circuitlens_direction": header})
    with pytest.raises(ClaimError, match=message):
        Direction.load(path)


def test_save_does_not_replace_other_weights(tmp_path):
    path = tmp_path / "v.safetensors"
    ONE[path.name](path)
    before = path.read_bytes()
    with pytest.raises(ClaimError, match="does not look like a direction file"):
        Direction(VECTOR, "resid6").save(path)
    assert path.read_bytes() == before


def test_stating_a_claims_parts_imports_no_torch():
    script = """
import sys
from pytest_circuitlens._parts.dictionary import Dictionary
from pytest_circuitlens import Direction
Direction.load("samples/format_1/direction.safetensors").basis
Dictionary.load("reference/sentiment_sae").digest
print(Direction.load("reference/sentiment_direction.json", "resid6").width, "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=TESTS, capture_output=True, text=True)
    assert done.stdout == "768 False\n", done.stderr


def test_a_site_is_never_guessed_and_a_known_place_is_kept(tmp_path):
    np.save(tmp_path / "plain.npy", VECTOR)
    for make in (lambda: Direction(VECTOR), lambda: Direction.load(tmp_path / "plain.npy")):
        with pytest.raises(ClaimError, match="has no site"):
            make()
    placed = Direction(VECTOR, "resid3", "word")
    placed.save(tmp_path / "placed.safetensors")
    assert Direction(placed) == placed
    moved = Direction(VECTOR, "resid4", "word")
    assert Direction(placed, "resid4") == Direction.load(tmp_path / "placed.safetensors", "resid4") == moved
