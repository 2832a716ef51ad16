"""Files with a vector for each layer, as steering papers and llama.cpp publish them."""

import json

import numpy as np
import pytest
import torch

from pytest_circuitlens import Claim, ClaimError, Direction, Task
from tests.models import random_rows, tiny_model

LAYERS = np.random.default_rng(0).standard_normal((4, 32)).astype(np.float32)


def test_row_takes_one_vector(tmp_path):
    torch.save(torch.tensor(np.stack([LAYERS, -LAYERS])), path := tmp_path / "diffs.pt")
    for row in ((1, 2), np.array([1, 2]), (-1, -2)):
        np.testing.assert_array_equal(Direction.load(path, "resid2", row=row).vector, -LAYERS[2])
    with pytest.raises(ClaimError, match="row="):
        Direction.load(path, "resid2")
    for row in ((2, 0), (0, 1.0), True, (0, 0, 0, 0)):
        with pytest.raises(ClaimError, match="row is"):
            Direction.load(path, "resid2", row=row)


def test_load_layers_puts_row_l_at_resid_l(tmp_path):
    np.save(path := tmp_path / "persona.npy", LAYERS * [[0], [1], [1], [1]])
    found = Direction.load_layers(path, "end")
    assert [(d.name, *d.site_names) for d in found] == [(f"persona_{n}", f"resid{n}") for n in range(4)]
    np.testing.assert_array_equal([d.vector for d in found[1:]], LAYERS[1:])
    claim = Claim(tiny_model("gpt2"), Task(random_rows(4)), [])
    assert claim.scores(add=found[1:]).shape == (4,)
    with pytest.raises(ClaimError, match="persona_0 is all zeros"):
        claim.scores(add=found)
    np.save(path, LAYERS[0])
    with pytest.raises(ClaimError, match="one vector"):
        Direction.load_layers(path)


@pytest.mark.parametrize("rows", [5, 6, 7])
@pytest.mark.parametrize("site", ["all", "resid2"])
def test_the_sum_of_all_layers_vectors_is_never_added(rows, site):
    claim = Claim(tiny_model("gpt2", num_hidden_layers=6), Task(random_rows(4)), [])
    with pytest.raises(ClaimError, match="row="):
        claim.scores(add=Direction(np.eye(32)[:rows], site))


def control_vector(path, tensors):
    """As repeng's export_gguf writes it."""
    writer = pytest.importorskip("gguf").GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", "llama")
    for name, vector in tensors.items():
        writer.add_tensor(name, vector)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_gguf_direction_is_added_after_its_block(tmp_path, dtype):
    vectors = LAYERS.astype(dtype)
    path = control_vector(tmp_path / "happy.gguf", {f"direction.{n}": vectors[n] for n in (2, 1)})
    found = Direction.load_layers(path)
    assert [d.site_names[0] for d in found] == ["resid2", "resid3"]
    np.testing.assert_array_equal([d.vector for d in found], vectors[1:3])
    with pytest.raises(ClaimError, match="load_layers"):
        Direction.load(path, "resid2")


def test_a_gguf_that_is_cut_or_a_model_is_refused(tmp_path):
    path = control_vector(tmp_path / "model.gguf", {"token_embd.weight": LAYERS})
    with pytest.raises(ClaimError, match="not a control vector"):
        Direction.load_layers(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ClaimError, match=r"model\.gguf"):
        Direction.load_layers(path)


def test_a_long_text_among_the_numbers_is_refused_before_numpy_pads_them_all(tmp_path):
    (path := tmp_path / "v.json").write_text(json.dumps([0.5] * 100_000 + ["x" * 10**6]))
    with pytest.raises(ClaimError, match="real numbers") as refusal:
        Direction.load(path, "resid1")
    assert len(str(refusal.value)) < 500
