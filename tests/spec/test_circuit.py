import pytest

from pytest_circuitlens import Circuit, ClaimError
from pytest_circuitlens._parts.edge import edge_count
from pytest_circuitlens._parts.shape import Shape
from pytest_circuitlens._spec.circuit import part_set
from pytest_circuitlens._study.fitting import fitted_to_shape

ROLES = Circuit({"movers": ["9.9@end", "9.6@end"], "previous": ["4.11@S1+1", "4.11@S2"]})


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("9.6", ["L9H6", "a9.h6", (9, 6), "A9.6", " 9.6 "]),
        ("m10", ["mlp10", "MLP 10", (10, None)]),
        ("2.2@S1+1", ["L2H2 @ S1 + 1"]),
        ("m3@end-1", ["mlp3@end-1"]),
        ("0.1@4", ["a0.h1@4"]),
        ("5.5->8.6:v", ["a5.h5->a8.h6<v>", "A5.5->A8.6.V"]),
        ("embed->m0", ["input->m0", "Resid Start->MLP 0"]),
        ("9.9->logits", ["A9.9->Resid End"]),
    ],
)
def test_every_spelling_gives_the_same_name(name, spellings):
    assert [list(Circuit([spelling])) for spelling in [name, *spellings]] == [[name]] * (len(spellings) + 1)


def test_an_edge_with_no_input_is_all_three():
    assert list(Circuit("0.1->2.3")) == ["0.1->2.3:q", "0.1->2.3:k", "0.1->2.3:v"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([9.10], "9.10 and 9.1 are the same"),
        ([9, 6], "is a number"),
        (["head 9"], "not a component's name"),
        ([(9, -1)], "not a component's name"),
        (["9.9->logit"], "or 'logits'"),
        (["9.9@"], "no position"),
        (["logits"], "one end of an edge"),
        (["8.6->5.5"], "runs backwards"),
        (["5.5->5.6"], "runs backwards"),
        (["5.5->m8:q"], "only a head has"),
        (["attn5->m8"], "whole attention block"),
        (["5.5", "5.5->m8"], "has both"),
        ({9: [6]}, "A role's name is text"),
    ],
)
def test_bad_names_are_refused(names, message):
    with pytest.raises(ClaimError, match=message):
        Circuit(names)


def test_a_head_at_two_positions_is_one_component():
    assert (len(ROLES), len(list(ROLES))) == (3, 4)
    assert list(ROLES | "4.11") == ["9.9@end", "9.6@end", "4.11"]


def test_roles_survive_union_and_difference():
    assert list((ROLES - "9.9@end" | "m0")["movers"]) == ["9.6@end"]
    assert list(ROLES - "4.11") == list(ROLES["movers"])
    assert ((ROLES | "m0").mlps, ROLES.mlps, Circuit(ROLES, mlps=True).mlps) == (True, False, True)
    with pytest.raises(ClaimError, match="Did you mean 'movers'"):
        ROLES["mover"]


@pytest.mark.parametrize(
    ("circuit", "name"), [(ROLES, "9.1"), (Circuit("9.9"), "9.9@end"), (Circuit("attn9"), "9.9")]
)
def test_a_subtraction_that_would_silently_do_nothing_is_refused(circuit, name):
    with pytest.raises(ClaimError, match="Cannot take"):
        circuit - name


def test_equality_ignores_order_and_roles_but_not_scope():
    flat = Circuit(sorted(ROLES))
    assert (flat, hash(flat)) == (ROLES, hash(ROLES))
    assert flat != Circuit(flat, mlps=True)


def test_edges_become_nodes_only_on_request():
    edges = Circuit(["embed->0.1:v", "0.1->m2", "m2->logits", "1.0->logits"])
    assert list(edges.nodes()) == ["0.1", "1.0", "m2"]
    assert "4 edges, 1 dangling (on no path from embed to logits): 1.0->logits" in repr(edges)


def test_a_circuit_is_checked_against_the_model():
    assert fitted_to_shape(part_set(Circuit("attn1@end")), Shape(2, 2), "tiny").names == [
        "1.0@end",
        "1.1@end",
    ]
    with pytest.raises(ClaimError, match=r"there is no 12\.0"):
        fitted_to_shape(part_set(Circuit("12.0")), Shape(12, 12), "gpt2")
    with pytest.raises(ClaimError, match="runs beside its layer's heads"):
        fitted_to_shape(part_set(Circuit("1.0->m1")), Shape(2, 2, parallel=True), "tiny")


def test_the_edge_count_of_gpt2_small_is_the_known_one():
    assert edge_count(Shape(12, 12)) == len(Shape(12, 12).edges()) == 32_491


def test_members_without_a_role_are_shown_as_they_are_added():
    assert repr(Circuit({"movers": ["9.9"]}) | "m0") == "Circuit({'movers': ['9.9']}) | ['m0']"
    assert repr(Circuit(["9.9"]) | "m0") == "Circuit(['9.9', 'm0'])"


def test_one_layer_is_singular():
    assert str(Shape(1, 1)) == "1 layer of 1 head"
