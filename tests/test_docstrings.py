"""Every public name has a docstring that names its parameters, and an example that prints what it shows.

An example runs as a doctest with ELLIPSIS and NORMALIZE_WHITESPACE, in an empty folder, with no disk cache and
outside any claim test. It imports what it needs, except for these three names:

`model`
    A fresh `GPT2LMHeadModel`, from `AutoModelForCausalLM.from_pretrained` on a folder that also holds its
    tokenizer, so `Claim(model, task, circuit)` works and `model.name_or_path` is that folder. It has 3 layers of
    8 heads, a residual stream of width 64, 8 neurons in each MLP and a context of 32. The MLPs output zero.
    Heads 0.1, 1.2 and 2.0 copy 40%, 35% and 25% of the prompt's name to the logits, head 1.5 copies a pet, and
    the other heads output zero. Axes 0 to 7 of the stream hold the name in the embedding, and the heads write
    it to axes 24 to 31, which the logits read. The vocabulary has 36 tokens: <s>, <unk> and these words,
    each with a leading space, which the tokenizer also adds to the first word.

        names    Ann Bob Cy Di Ed Flo Gus Hal
        pets     cat dog fox hen owl pig ram yak
        things   art bread chess dance eggs films golf hats
        others   ask tell call meet about of then thank please greet

`task`
    The Task "thanking": say the name again. It has 48 prompts from the templates "ask {X} about {T} then thank"
    and "please tell {X} about {T} then thank", where X is a name and T a thing. The corrupt prompt has another
    name Y, the answer is " {X}" and the wrong answer is " {Y}". The template "about {T} call {X2} then thank"
    is held out (split="test"). Its related task "greeting" has 40 prompts of "meet {X} of {T} then greet".

`circuit`
    `Circuit({"copiers": ["0.1", "1.2", "2.0"]})`, which carries the whole task.

To run the checks of one name: `pytest tests/test_docstrings.py -k "Claim.judge"`.
"""

import doctest
import inspect
import re

import pytest
import transformers

from pytest_circuitlens._models.workspace import Workspace
from tests.models import PLANTED, planted_task
from tests.public_api import function_of, members_of, public_objects

OBJECTS = public_objects()
MEMBERS = {
    f"{owner}.{name}": member
    for owner, cls in OBJECTS.items()
    if inspect.isclass(cls)
    for name, member in members_of(cls).items()
}
PROPERTIES = {
    name for name, member in MEMBERS.items() if not inspect.isroutine(member) or hasattr(member, "attrname")
}
PUBLIC = OBJECTS | {name: function_of(member) for name, member in MEMBERS.items()}


def docstring_of(thing):
    """Its own docstring: not an inherited one, and not the signature that a dataclass puts in place of one."""
    text = inspect.cleandoc(thing.__doc__ or "")
    return "" if text.startswith(f"{thing.__name__}(") else text


def parameters_of(thing):
    if inspect.isclass(thing):
        own = (vars(base).get(name) for base in thing.__mro__ for name in ("__init__", "__new__"))
        thing = next(filter(None, map(function_of, own)), lambda: None)
    return {name for name in inspect.signature(thing).parameters if name[0] != "_"} - {"self", "cls"}


def documented_in(text):
    """The names that begin an entry under Parameters or Attributes. An entry may have several: `low, high : float`."""
    parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", text, flags=re.MULTILINE)
    sections = zip(parts[1::2], parts[2::2], strict=True)
    entries = "".join(body for title, body in sections if title.endswith(("Parameters", "Attributes")))
    return {
        name for head in re.findall(r"^\S[^:\n]*", entries, re.MULTILINE) for name in re.findall(r"\w+", head)
    }


def test_the_search_reaches_the_classes_that_are_only_returned():
    returned = {
        "Verdict",
        "Verdicts",
        "Quantity",
        "Prompt",
        "Feature",
        "discovery.Ranking",
        "probing.NeuronMask",
    }
    assert returned <= set(OBJECTS)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_is_complete(name):
    text = docstring_of(PUBLIC[name])
    assert text, f"{name} has no docstring."
    if name not in PROPERTIES:
        missing = parameters_of(PUBLIC[name]) - documented_in(text)
        assert not missing, f"{name} does not list {sorted(missing)} under Parameters."
        assert re.search(r"^Examples\n-+\n(?s:.*)>>> ", text, re.MULTILINE), f"{name} has no example."


@pytest.mark.parametrize("name", [name for name, thing in PUBLIC.items() if ">>> " in docstring_of(thing)])
def test_the_example_runs(name, planted_folder, tmp_path, monkeypatch, own_metrics):
    monkeypatch.chdir(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(planted_folder)
    names = {"__name__": "example", "model": model, "task": planted_task(), "circuit": PLANTED}
    example = doctest.DocTestParser().get_doctest(docstring_of(PUBLIC[name]), names, name, None, None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    with Workspace(cache=None).active():
        failed = runner.run(example, out=report.append).failed
    if failed:
        pytest.fail("".join(report), pytrace=False)
