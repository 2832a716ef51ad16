"""The examples in the README and the docs run, and their links lead somewhere.

A page's Python blocks run in order in one namespace, in an empty folder. A block that begins `# some/name.py`,
or is fenced with title="name", is written to that file instead, and the claims among those files go through pytest.
"""

import re
import tomllib
from pathlib import Path

import pytest

from pytest_circuitlens import q
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._spec.catalogue import PROTOCOLS
from tests.forked import needs_fork, run
from tests.pages import BLOCK, PAGES, ROOT


def cases():
    for page in PAGES:
        if page.name == "tutorial.md":  # test_tutorial.py follows it, commands and all
            continue
        blocks = BLOCK.findall(page.read_text())
        quick = [block for block in blocks if "slow" not in block[1].split()]
        if any(language in ("python", "toml") for language, _, _ in quick):
            yield pytest.param(quick, id=page.name)
        if quick != blocks:
            yield pytest.param(blocks, id=f"{page.name}-whole", marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The pages share their models and runs, as a reader's would."""
    with (shared := Workspace(cache=tmp_path_factory.mktemp("docs") / "cache")).active():
        yield shared


@pytest.mark.real_model
@needs_fork
@pytest.mark.parametrize("blocks", list(cases()))
def test_the_examples_run(blocks, workspace, tmp_path, monkeypatch):
    # Not in pytester, which afterwards unloads the modules that the examples imported, and torch cannot reload.
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, attributes, text in blocks:
        if named := re.search(r'title="(.+?)"', attributes) or re.match(r"# (\S+\.py)\n", text):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(text)
        elif language == "python":
            exec(text, namespace)
        elif language == "toml":
            assert tomllib.loads(text)
    if [*Path().rglob("test_*.py"), *Path().rglob("*.claim.toml")]:
        status, output = run("pytest", workspace.cache.parent)
        assert status == 0, output
        assert " passed" in output.splitlines()[-1]


def test_each_metric_has_a_line_that_runs_with_its_default_threshold(planted_claim):
    lines = re.findall(
        r"\? `(claim\.judge\(.*\))`$", (ROOT / "docs" / "metrics.md").read_text(), re.MULTILINE
    )
    documented = set()
    for line in lines:
        verdicts = eval(line, {"claim": planted_claim, "q": q})
        defaults = planted_claim.judge(verdicts[0].metric)
        assert [verdict.threshold for verdict in verdicts] == [verdict.threshold for verdict in defaults], (
            line
        )
        documented.add(verdicts[0].metric)
    assert documented >= {metric for protocol in PROTOCOLS.values() for metric in protocol}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
