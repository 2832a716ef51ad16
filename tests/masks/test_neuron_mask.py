import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_circuitlens import Claim, ClaimError
from pytest_circuitlens._masks.mask import units_of
from pytest_circuitlens._parts.node import Node
from pytest_circuitlens._parts.shape import Shape
from pytest_circuitlens.probing import NeuronMask, find_mask, search_blocks
from tests.masks.toys import labelled_task
from tests.models import tiny_model

SHAPE = Shape(3, 4, 32)
SAMPLE = Path(__file__).parents[1] / "samples" / "format_1" / "mask.safetensors"


def mask_of(layer=1, shape=SHAPE, **units):
    return NeuronMask(
        Node("attn", layer), shape, {n: np.isin(range(32), list(units.get(n, ()))) for n in "qkvo"}
    )


MASK = mask_of(q=[0, 5], v=[31], o=[1, 2, 3])


def test_a_mask_says_what_it_holds():
    assert (MASK.block, len(MASK)) == ("attn1", 6)
    assert MASK.neurons == {"q": (0, 5), "k": (), "v": (31,), "o": (1, 2, 3)}
    assert repr(MASK) == "<NeuronMask: 6 neurons of attn1 (q 2/32, k 0/32, v 1/32, o 3/32)>"


def test_it_narrows_to_one_matrix():
    assert MASK.only("qkv") == mask_of(q=[0, 5], v=[31])
    assert MASK.only("o") == mask_of(o=[1, 2, 3])
    with pytest.raises(ClaimError, match="attn1 has no matrix 'gate'"):
        MASK.only("gate")


def test_overlap_is_the_share_of_the_union():
    other = mask_of(q=[5, 6], o=[1])
    assert MASK & other == mask_of(q=[5], o=[1])
    assert (MASK.overlap(other), MASK.overlap(MASK), mask_of().overlap(mask_of())) == (2 / 7, 1, 0)


@pytest.mark.parametrize("other", [mask_of(layer=2), mask_of(shape=Shape(5, 4, 32)), "attn1"])
def test_only_masks_of_one_block_overlap(other):
    with pytest.raises(ClaimError, match=r"same block|another mask"):
        MASK.overlap(other)


@settings(max_examples=25)
@given(st.fixed_dictionaries({name: st.sets(st.integers(0, 31), max_size=16) for name in "qkvo"}))
def test_a_control_has_as_many_other_neurons_in_each_matrix(units):
    mask = mask_of(**units)
    control = NeuronMask(**vars(units_of(mask).control(np.random.default_rng(0))))
    assert not len(mask & control)
    assert [len(control.only(name)) for name in ("qkv", "o")] == [
        len(mask.only(name)) for name in ("qkv", "o")
    ]


def test_queries_keys_and_values_count_as_one_matrix_for_controls():
    assert units_of(mask_of(q=range(32), k=range(16), o=range(17))).crowded() == ["o"]
    assert units_of(mask_of(q=range(32), k=range(17), o=range(16))).crowded() == ["qkv"]


def test_a_saved_mask_loads_as_it_was(tmp_path):
    mlp = NeuronMask(Node("mlp", 2), SHAPE, {name: np.arange(48) % 5 == 0 for name in ("in", "gate", "out")})
    for mask in (MASK, mlp):
        mask.save(tmp_path / "new" / "mask.safetensors")
        assert {NeuronMask.load(tmp_path / "new" / "mask.safetensors")} == {mask}


def test_the_sample_of_format_1_still_loads():
    assert NeuronMask.load(SAMPLE) == MASK


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupt(path, content):
        path.write_text("half")
        raise KeyboardInterrupt

    MASK.save(tmp_path / "mask")
    monkeypatch.setattr(Path, "write_bytes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mask_of().save(tmp_path / "mask")
    assert [NeuronMask.load(path) for path in tmp_path.iterdir()] == [MASK]


def written(header=(), tensors=None):
    whole = {"format": 1, "block": "attn1", "shape": {"layers": 3, "heads": 4}, **dict(header)}
    return safetensors.numpy.save(
        tensors or units_of(MASK).chosen, metadata={"circuitlens_mask": json.dumps(whole)}
    )


BAD_FILES = {
    "empty": (b"", "is not a mask file"),
    "cut short": (written()[:-9], "is not a mask file"),
    "model weights": (safetensors.numpy.save({"w": np.ones(3)}), "no mask header"),
    "newer": (written({"format": 2}), "Upgrade"),
    "a head": (written({"block": "1.2"}), "no block of its model"),
    "too deep": (written({"block": "attn3"}), "no block of its model"),
    "no shape": (written({"shape": None}), "is not a mask file"),
    "other matrices": (written({"block": "m1"}), "does not have the matrices"),
    "numbers": (written(tensors={name: np.ones(32) for name in "qkvo"}), "not vectors of booleans"),
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(ClaimError, match=rf"bad\.safetensors.*{message}"):
        NeuronMask.load(tmp_path / "bad.safetensors")


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(ClaimError, match="There is no mask file"):
        NeuronMask.load(tmp_path)


def test_a_mask_is_refused_on_a_model_of_another_size():
    claim = Claim(tiny_model("gpt2", num_hidden_layers=2), labelled_task(), ["attn1"])
    with pytest.raises(ClaimError, match=r"found in a model with 3 layers.*this one has 2 layers"):
        claim.scores(without=MASK)


@pytest.mark.parametrize(
    "mask", [MASK.only("q"), NeuronMask(Node("mlp", 1), SHAPE, {"in": np.ones(128), "out": np.ones(32)})]
)
def test_a_mask_is_refused_on_a_model_with_other_matrices(mask):
    with pytest.raises(ClaimError, match="found in a model whose"):
        Claim(tiny_model("llama"), labelled_task(), ["attn1"]).scores(without=mask)


def test_a_mask_given_as_a_circuit_points_to_scores():
    with pytest.raises(ClaimError, match=r"scores\(without=mask\)"):
        Claim("gpt2", labelled_task(), ["attn1"]).replace(circuit=MASK)


@pytest.mark.parametrize("function", [find_mask, search_blocks])
def test_the_variable_is_positional_or_named_or_the_claims_own(function):
    claim = Claim(
        tiny_model("gpt2"), labelled_task(), ["attn1"], options={"circuit_probe": {"variable": "own"}}
    )
    for arguments, options, name in (
        (["first"], {}, "first"),
        ([], {"variable": "named"}, "named"),
        ([], {}, "own"),
    ):
        with pytest.raises(ClaimError, match=f"no field '{name}'"):
            function(claim, *arguments, **options)
