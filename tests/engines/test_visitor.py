"""Reading activations under an edit, and a visitor in the differentiable pass, against plain PyTorch hooks."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

from pytest_circuitlens import ClaimError, Direction
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._engines.batch import Batch
from pytest_circuitlens._engines.hooks.differentiable import DifferentiablePass, differentiable
from pytest_circuitlens._engines.visitor import Visitor
from pytest_circuitlens._parts.site import Site
from pytest_circuitlens._spec.circuit import part_set
from tests.claims import ENGINES, ROWS, assert_close, claim_on
from tests.oracle import output_matrix, own_logits
from tests.tiny_parts import WIDTH, dictionary_at, model_of, vector

LAYOUT = {
    "gpt2": ("transformer.h", "mlp.c_proj"),
    "gpt_neox": ("gpt_neox.layers", "mlp.dense_4h_to_h"),
    "llama": ("model.layers", "mlp.down_proj"),
}


def inputs_with_zeroed(architecture, row, zeroed):
    """The inputs of some modules of one prompt, while a head at token 2, or MLP 1's output, is set to zero."""
    model, (path, last) = model_of(architecture), LAYOUT[architecture]
    blocks, seen = model.get_submodule(path), {}

    def zero_head(module, inputs):
        z = inputs[0].clone()
        z[0, 2, 8:16] = 0
        return (z,)

    modules = {f"resid{n}": blocks[n] for n in range(3)}
    modules |= {f"z{n}": output_matrix(model, n) for n in range(3)}
    modules |= {f"neurons{n}": blocks[n].get_submodule(last) for n in range(3)}
    with ExitStack() as hooks:
        if zeroed == "m1":
            hooks.enter_context(
                blocks[1].mlp.register_forward_hook(lambda module, inputs, output: 0 * output)
            )
        else:
            hooks.enter_context(modules["z1"].register_forward_pre_hook(zero_head))
        for name, module in modules.items():
            hook = lambda module, inputs, name=name: seen.update({name: inputs[0][0].clone()})  # noqa: E731
            hooks.enter_context(module.register_forward_pre_hook(hook))
        own_logits(model, [0, *row["clean"]])
    return seen


@ENGINES
@pytest.mark.parametrize("architecture", LAYOUT)
@pytest.mark.parametrize("zeroed", ["1.1@1", "m1"])
def test_parts_are_read_after_the_edit(engine, architecture, zeroed):
    axis, sae = Direction(vector(3), "resid2", 1), dictionary_at("resid2")
    expected = {
        "0.2": lambda seen: seen["z0"][-1, 16:24],  # before the edit
        "1.1@1": lambda seen: seen["z1"][2, 8:16],  # at it
        "m1.5@1": lambda seen: seen["neurons1"][2, 5:6],
        "2.3": lambda seen: seen["z2"][-1, 24:],
        "2.3@0": lambda seen: seen["z2"][1, 24:],  # a token that a head's edit cannot reach
        "m2.7@2": lambda seen: seen["neurons2"][3, 7:8],
        axis: lambda seen: seen["resid2"][2].double() @ torch.tensor(axis.basis).T,
        sae[4]: lambda seen: sae.wrapped.encode(seen["resid2"][-1]).detach()[4:5],
    }
    members = [next(iter(part_set([name]).members)) for name in expected]
    claim = claim_on(model_of(architecture), [zeroed], engine=engine, ablation="zero")
    with binding_of(claim).opened() as study:
        found = study.sample.outputs(members, study.without(study.circuit))
        unedited = study.sample.outputs(members)
    seen = [inputs_with_zeroed(architecture, row, zeroed) for row in ROWS]
    for member, read in zip(members, expected.values(), strict=True):
        assert_close(found[member], np.stack([read(one) for one in seen]))
    assert np.abs(found[members[3]] - unedited[members[3]]).max() > 0.01


def test_nothing_is_read_in_a_run_on_edges():
    with binding_of(claim_on(model_of("gpt2"), ["0.1->logits"])).opened() as study:
        head = list(part_set("1.1").members)
        with pytest.raises(ClaimError, match="run on edges"):
            study.sample.outputs(head, study.without(study.circuit))


class Steering(Visitor):
    sites = (Site("resid", 1),)

    def __init__(self):
        self.vector = torch.zeros(WIDTH, requires_grad=True)

    def visit(self, site, x, tokens):
        return x + torch.as_tensor(tokens.position == 2)[:, None] * self.vector


@ENGINES
def test_a_visitors_own_parameter_gets_the_gradient_that_plain_autograd_gives(engine):
    model, visitor, rows = model_of("llama"), Steering(), ROWS[:2]
    with binding_of(claim_on(model, engine=engine)).opened() as study:
        loaded = study.runner.default.load()
        with differentiable(loaded.anatomy):
            logits = DifferentiablePass(loaded, Batch(study.sample.prompts[:2])).run("clean", [], visitor)
            (found,) = torch.autograd.grad(logits[:, -1, 5].sum(), visitor.vector)
    ids = torch.tensor([[0, *row["clean"]] for row in rows])
    output = model(ids, output_hidden_states=True)
    (expected,) = torch.autograd.grad(output.logits[:, -1, 5].sum(), output.hidden_states[1])
    assert_close(found, expected[:, 2].sum(0))
    assert all(parameter.grad is None for parameter in model.parameters())
