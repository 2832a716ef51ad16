"""A program written against release ee3eb4f keeps working, and the files that it stored still open.

samples/surface-1.json lists what that release offered, as the `offered_*` functions here describe it.
It is never regenerated: a later release gets a sample of its own.
"""

import ast
import copy
import inspect
import json
import pickle
import pkgutil
import re
import textwrap
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

import pytest_circuitlens as package
from pytest_circuitlens import Circuit, ClaimError, Task, circuits, probing, q, tasks
from pytest_circuitlens.__main__ import main
from pytest_circuitlens._claim_file import read_claim_file

SAMPLES = Path(__file__).parent / "samples"
RELEASED = json.loads((SAMPLES / "surface-1.json").read_text())
RETURNED = (
    "Counterexample",
    "Prompt",
    "Quantity",
    "Verdict",
    "Verdicts",
)  # classes that users are handed, but do not import
OPERATORS = "getitem iter len contains eq hash bool float or and sub gt ge lt le call"
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
REQUIRED = "required"


def parameters(function):
    """Each as "name KIND default"."""
    described = []
    for p in inspect.signature(function).parameters.values():
        default = REQUIRED if p.default is p.empty else re.sub(r" at 0x\w+", "", repr(p.default))
        described.append(f"{p.name} {p.kind.name} {default}")
    return described


def incompatibilities(released, current):
    """Why a call that fitted the released parameters may not mean the same with the current ones."""
    old, new = ([text.split(" ", 2) for text in listed] for listed in (released, current))
    now = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    for index, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [other for _, other, _ in new]:
                yield f"*{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif now[name][1] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is now {now[name][1]}"
        elif kind in POSITIONAL and now[name][0] != index:
            yield f"{name} has moved"
        elif default not in (REQUIRED, now[name][2]):
            yield f"{name} has another default"
    for name, kind, default in new:
        if default == REQUIRED and not kind.startswith("VAR_") and name not in [p[0] for p in old]:
            yield f"{name} is new and required"


def members(cls):
    """A class's public methods with their parameters, and its properties and attributes with None."""
    names = dir(cls)
    for base in [base for base in cls.__mro__ if base.__module__.startswith(package.__name__)]:
        assigned = [
            node.attr
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base))))
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if ast.unparse(node.value) == "self"
        ]
        names += [*assigned, *inspect.get_annotations(base)]
    found = {name: None for name in names if not name.startswith("_")}
    for name in found:
        if inspect.isfunction(member := getattr(cls, name, None)) or inspect.ismethod(member):
            found[name] = parameters(member)
    for name in (f"__{operator}__" for operator in OPERATORS.split()):
        if inspect.isfunction(getattr(cls, name, None)):
            found[name] = None
    return found | {
        f"is a {base.__name__}": None for base in cls.__mro__[:-1] if base.__module__ == "builtins"
    }


@cache
def offered_names():
    pending = {name: getattr(package, name) for name in package.__all__}
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        for name, value in vars(import_module(module.name)).items():
            if name in RETURNED and inspect.isclass(value) and "_report" not in value.__module__:
                pending[name] = value
    found = {}
    while pending:
        name, value = pending.popitem()
        found[name] = None
        if inspect.ismodule(value):
            pending |= {f"{name}.{inner}": getattr(value, inner) for inner in value.__all__}
        elif inspect.isclass(value):
            found |= {f"{name}.{inner}": signature for inner, signature in members(value).items()}
            if inspect.isfunction(value.__init__) and name not in RETURNED:
                found[name] = parameters(value)
        elif inspect.isfunction(value):
            found[name] = parameters(value)
    return found


def offered_by_plugin(request):
    parser, fixtures = request.config._parser, request.config.pluginmanager.get_plugin("circuitlens-fixtures")
    options = [option for group in parser._groups for option in group.options]
    return {
        "flags": [
            f"{flag} store {0 if option.attrs().get('action') == 'store_true' else option.attrs().get('nargs')}"
            for option in options
            for flag in option.names()
            if option.dest.startswith("circuit")
        ],
        "ini keys": [
            f"{key} {kind.replace('linelist', 'args')} {default!r}"  # we split its lines, to keep backslashes
            for key, (_, kind, default) in parser._inidict.items()
            if key.startswith("circuit")
        ],
        "fixtures": [name for name in vars(fixtures) if not name.startswith("_")],
        "markers": [re.match(r"\w+", line)[0] for line in request.config.getini("markers")],
    }


def offered_by_report(capsys):
    with pytest.raises(SystemExit):
        main(["report", "--help"])
    return sorted(set(re.findall(r"\[(--\w+ \w+)\]", capsys.readouterr().out)))


def test_every_name_takes_the_calls_that_it_took():
    current = offered_names()
    assert [name for name in RELEASED["names"] if name not in current] == []
    faults = [
        f"{name}: {fault}"
        for name, released in RELEASED["names"].items()
        for fault in incompatibilities(released or [], current[name] or [])
        if released is not None
    ]
    assert faults == []
    attributes = [name for name, released in RELEASED["names"].items() if released is None and "." in name]
    assert [name for name in attributes if current[name] is not None] == []


@pytest.mark.parametrize(
    ("current", "faults"),
    [
        (lambda a, b=1, e=0, *, c=2, d=3: 0, []),
        (lambda a, b=1, c=2: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, *, b=1, c=2: 0, ["b is now KEYWORD_ONLY"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, b=1, *, c=3: 0, ["c has another default"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new and required"]),
    ],
)
def test_a_changed_signature_would_be_caught(current, faults):
    assert list(incompatibilities(parameters(lambda a, b=1, *, c=2: 0), parameters(current))) == faults


@pytest.mark.parametrize("kind", ["flags", "ini keys", "fixtures", "markers"])
def test_the_plugin_offers_what_it_did(kind, request):
    assert set(RELEASED[kind]) <= set(offered_by_plugin(request)[kind])


def test_the_report_command_has_its_options(capsys):
    assert set(RELEASED["report options"]) <= set(offered_by_report(capsys))


def test_the_environment_variables_are_still_named():
    source = "".join(path.read_text() for path in Path(package.__file__).parent.rglob("*.py"))
    assert [name for name in RELEASED["environment"] if f'"{name}"' not in source] == []


def checks_of(name, folder, options=""):
    path = folder / "a.claim.toml"
    path.write_text(f'format = 1\nprotocols = ["{name}"]\ncircuit = ["0.0"]\ntask.builtin = "ioi"\n{options}')
    return read_claim_file(path).checks


@pytest.mark.parametrize("name", RELEASED["metrics"])
def test_a_metric_has_its_quantities_options_and_default_thresholds(name, tmp_path):
    released = RELEASED["metrics"][name]
    options = "".join(f"options.{name}.{key} = {json.dumps(v)}\n" for key, v in released["options"].items())
    found = [
        str(check.threshold) for check in checks_of(name, tmp_path, options) if check.threshold is not None
    ]
    assert found == released["thresholds"]
    for quantity in released["quantities"]:
        assert (getattr(q, quantity) > 0).quantity == quantity


@pytest.mark.parametrize("name", RELEASED["protocols"])
def test_a_protocol_has_its_metrics(name, tmp_path):
    assert {check.metric for check in checks_of(name, tmp_path)} == set(RELEASED["protocols"][name])


def test_the_other_names_of_quantities():
    for name in RELEASED["other names of quantities"]:
        assert str(getattr(q, name) > 1) == f"{name} > 1"


def test_the_samples_of_format_1_open(tmp_path):
    assert read_claim_file(SAMPLES / "format_1/sample.claim.toml").arguments["title"] == "Name movers"
    assert len(probing.NeuronMask.load(SAMPLES / "format_1/mask.safetensors")) > 0
    results, merged = SAMPLES / "results-format-1.json", tmp_path / "merged.json"
    assert main(["report", str(results), "--json", str(merged), "--html", str(tmp_path / "a.html")]) != 2
    before, after = (json.loads(path.read_text())["results"] for path in (results, merged))
    assert sorted(entry["verdict"] for entry in after) == sorted(entry["verdict"] for entry in before)


VALUES = {
    "rows": lambda: Task([{"clean": "a", "answer": " b"}], name="mine", bos=False, related=[tasks.ioi()]),
    "file": lambda: Task.load(SAMPLES / "format_1/related.jsonl"),
    "templates": lambda: Task.from_templates([{"clean": "{a}", "answer": " {a}"}], {"a": ["x", "y"]}, n=2),
    **{f"tasks.{name}": getattr(tasks, name) for name in tasks.__all__},
    "heads": circuits.ioi,
    "MLPs": circuits.greater_than,
    "edges": lambda: Circuit(["embed->m0", "m0->logits"]),
    "threshold": lambda: q.faithfulness > 0.7,
    "mask": lambda: probing.NeuronMask.load(SAMPLES / "format_1/mask.safetensors"),
    "error": lambda: ClaimError("bad"),
}


@pytest.mark.parametrize("name", VALUES)
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_values_can_be_copied_and_sent_to_another_process(name, clone):
    value = VALUES[name]()
    other = clone(value)
    assert (type(other), repr(other)) == (type(value), repr(value))
    if isinstance(value, Task):
        assert (other.score, other.bos, repr(other.related)) == (value.score, value.bos, repr(value.related))
    elif not isinstance(value, Exception):
        assert other == value
