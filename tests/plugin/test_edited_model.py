"""Each test gets the model as it was loaded."""

import pytest

from pytest_circuitlens._models.sources import ModelSource

SILENCE = """
import torch, transformers

def silence(model):
    with torch.no_grad():
        model.original_model.transformer.h[0].attn.c_proj.weight.zero_()

def hook(model):
    model.add_hook("blocks.0.attn.hook_z", lambda z, hook: z * 0)

def swap(model):
    weight = model.original_model.transformer.h[0].attn.c_proj.weight
    weight.data = torch.zeros_like(weight)
"""
# Without head 0.1, the other two heads are the whole circuit.
FALSE = "pytest.mark.claim(model={}, task=TASK, circuit=['1.2', '2.0'], controls=1)"
MODELS = {
    "named": "MODEL",
    "in memory": "transformers.AutoModelForCausalLM.from_pretrained(MODEL)",
    "bridge": "load_model(MODEL)",
}


@pytest.fixture
def loads(monkeypatch):
    found, load = [], ModelSource.load
    monkeypatch.setattr(
        ModelSource, "load", lambda self, *a, **k: found.append(self.name) or load(self, *a, **k)
    )
    return found


def faithfulness(result):
    return [
        (round(entry["quantities"]["output_variants"]["value"], 2), entry["claim"].get("edited", False))
        for entry in result.record["results"]
        if entry["metric"]
    ]


@pytest.mark.parametrize("edit", ["silence", "hook", "swap"])
@pytest.mark.parametrize("model", MODELS)
def test_an_edit_ends_with_its_test(project, model, edit):
    project.write(
        f"""{SILENCE}
pytestmark = {FALSE.format(MODELS[model])}

def test_edits(model):
    {edit}(model)
    assert_holds(q.faithfulness > 0.7)

def test_next():
    assert_holds(q.faithfulness > 0.7)

def test_edits_and_judges_nothing(claim):
    {edit}(claim.model)

def test_last(model):
    assert_holds(q.faithfulness > 0.7)
""",
        marked=False,
    )
    result = project.run()
    result.assert_outcomes(passed=2, failed=2)
    assert faithfulness(result) == [(1.0, True), (0.6, False), (0.6, False)]
    assert "planted (edited), 48 prompts" in result.text


def test_the_model_is_loaded_again_only_if_it_was_changed(project, loads):
    project.write(f"""{SILENCE}
def test_reads(model):
    model.run_with_cache(torch.tensor([[0, 3]]))

def test_undoes_its_hook(model):
    hook(model)
    model.reset_hooks()

def test_judges(model):
    assert_holds(q.faithfulness > 0.7)
""")
    project.run().assert_outcomes(passed=3)
    assert len(loads) == 1


@pytest.mark.parametrize(
    "edit", ["model.train()", "model.tokenizer.add_tokens(['new'])", "model.blocks[0].attn.forward = None"]
)
def test_what_changes_no_weight_ends_with_its_test_too(project, edit):
    project.write(f"""
        def test_edits(model):
            {edit}

        def test_next(model):
            assert not model.training and "new" not in model.tokenizer.get_vocab()
            assert_holds(q.faithfulness > 0.7)
    """)
    project.run().assert_outcomes(passed=2)


def test_a_retry_gets_a_fresh_model_and_so_does_a_claim_of_the_module(project):
    project.write(f"""{SILENCE}
FALSE = Claim(MODEL, TASK, ["1.2", "2.0"], controls=1)

def test_retried():
    holds = bool(FALSE.judge(q.faithfulness > 0.7))
    silence(FALSE.model)
    assert holds

def test_next():
    assert FALSE.judge(q.faithfulness > 0.7)
""")
    result = project.run("--reruns=1")
    assert (result.ret, faithfulness(result)) == (1, [(0.6, False)] * 2)


@pytest.mark.parametrize("scope", ["module", "session"])
def test_a_wider_fixture_keeps_its_own_edit_and_shares_it_with_no_other_claim(project, scope):
    project.write(
        f"""{SILENCE}
pytestmark = {FALSE.format("MODEL")}

@pytest.fixture(scope="{scope}")
def lesioned():
    own = Claim(MODEL, TASK, ["1.2", "2.0"], controls=1)
    silence(own.model)
    return own

@pytest.mark.parametrize("turn", [0, 1])
def test_both(lesioned, claim, turn):
    assert lesioned.judge(q.faithfulness > 0.7)
    assert not claim.judge(q.faithfulness > 0.7)
""",
        marked=False,
    )
    result = project.run()
    assert (result.ret, faithfulness(result)) == (0, [(1.0, True), (0.6, False)] * 2)
