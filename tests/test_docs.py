"""The examples in the README and the docs run, and their links lead somewhere.

A page's Python blocks run in order in one namespace, in an empty folder. A block that begins `# some/name.py`,
or is fenced with title="name", is written to that file instead. So is every TOML block, as a claim file.
The claims among those files then go through pytest.
"""

import re
import shutil
from pathlib import Path

import pytest

from docs import hooks
from pytest_circuitlens import q
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._spec.catalogue import METRICS, PROTOCOLS
from tests.forked import needs_fork, run
from tests.pages import BLOCK, PAGES, ROOT
from tests.public_api import public_objects

FOLLOWED_AS_TUTORIALS = ("README.md", "tutorial.md")  # by test_tutorial.py, commands and all


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def generated(kind):
    """The names in all markers of this kind."""
    markers = (marker for page in PAGES for marker in hooks.MARKER.findall(page.read_text()))
    return [name for own, names in markers if own == kind for name in names.split()]


def cases():
    for page in PAGES:
        if page.name in FOLLOWED_AS_TUTORIALS:
            continue
        blocks = BLOCK.findall(page.read_text())
        quick = [block for block in blocks if "slow" not in block[1].split()]
        if any(language in ("python", "toml") for language, _, _ in quick):
            yield pytest.param(quick, id=name_of(page))
        if quick != blocks:
            yield pytest.param(blocks, id=f"{name_of(page)}-whole", marks=pytest.mark.slow)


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
    shutil.copytree(ROOT / "tests" / "reference", ".", dirs_exist_ok=True)  # some pages name its data files
    namespace = {}
    for number, (language, attributes, text) in enumerate(blocks):
        if named := re.search(r'title="(.+?)"', attributes) or re.match(r"# (\S+\.py)\n", text):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(text)
        elif language == "python":
            exec(text, namespace)
        elif language == "toml":
            Path(f"block_{number}.claim.toml").write_text(text)
    if [*Path().rglob("test_*.py"), *Path().rglob("*.claim.toml")]:
        status, output = run("pytest", workspace.cache.parent)
        assert status == 0, output
        assert " passed" in output.splitlines()[-1]


@pytest.mark.parametrize("metric", [metric for protocol in PROTOCOLS.values() for metric in protocol])
def test_the_call_that_is_shown_for_a_metric_judges_its_default_thresholds(metric, planted_claim):
    shown = eval(hooks.example_call(metric), {"claim": planted_claim, "q": q})
    defaults = planted_claim.judge(metric)
    assert [(v.metric, v.threshold) for v in shown] == [(v.metric, v.threshold) for v in defaults]


def test_the_reference_has_each_metric_once():
    assert sorted(generated("metric")) == sorted(name for name, own in METRICS.items() if own.built_in)


def test_the_reference_has_each_public_name_once():
    assert sorted(hooks.api_names(*generated("api"))) == sorted(public_objects())


def test_the_overview_shows_the_example_as_it_is():
    assert (ROOT / "example_claims/ioi/test_ioi.py").read_text() in (ROOT / "docs/index.md").read_text()


def test_the_readme_gives_the_test_command_that_ci_runs():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1]
    assert f" && {command}\n" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
