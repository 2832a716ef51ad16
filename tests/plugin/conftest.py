import json
import shutil
import textwrap
from importlib import import_module
from pathlib import Path

import pytest

HEADER = """\
import pytest
from pytest_circuitlens import *

MODEL = {model!r}
TASK = Task.load({prompts!r})
PLANTED = Circuit({{"copiers": ["0.1", "1.2", "2.0"]}})
IDLE = Circuit(["0.3", "1.6", "2.4"])
"""
MARK = "pytestmark = pytest.mark.claim(model=MODEL, task=TASK, circuit=PLANTED, controls=3)\n"


@pytest.fixture(scope="session")
def prompts_file(tmp_path_factory, planted_folder):
    """Also imports all that a run needs: pytester forgets later imports, and torch survives no second one."""
    from pytest_circuitlens import Claim
    from pytest_circuitlens._claim.watching import watched_by
    from tests.models import PLANTED, planted_task

    claim = Claim(planted_folder, planted_task(), PLANTED, controls=2)
    with watched_by(None):
        claim.judge("D01")
    import_module("transformer_lens.model_bridge")
    for module in (
        "_report.page",
        "_plugin.claim_files",
        "_plugin.entries",
        "_plugin.outputs",
        "__main__",
        "_claim.counterexample",
        "strategies",
    ):
        import_module(f"pytest_circuitlens.{module}")
    rows = (
        {name: row[name] for name in ("clean", "corrupt", "answer", "wrong", "group")}
        for row in claim.prompts
    )
    path = tmp_path_factory.mktemp("prompts") / "thanking.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def weakened_folder(tmp_path_factory):
    """The planted model with head 0.1 silenced."""
    from tests.models import save_planted

    return save_planted(tmp_path_factory.mktemp("models") / "weakened", strength=0.0)


@pytest.fixture
def shared_cache(tmp_path_factory, monkeypatch):
    """For tests that judge the same few claims many times."""
    monkeypatch.setenv("CIRCUITLENS_CACHE", str(tmp_path_factory.getbasetemp() / "shared-cache"))


class Project:
    """A user's folder of claims on the planted model."""

    def __init__(self, pytester, model, prompts):
        self.pytester, self.path, self.model, self.prompts = pytester, pytester.path, model, prompts

    def write(self, body, *, marked=True, name="test_claim.py"):
        header = HEADER.format(model=str(self.model), prompts=str(self.prompts)) + MARK * marked
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.path / name).write_text(header + textwrap.dedent(body))

    def write_claim_file(self, settings, *, folder=".", model="planted"):
        """A claim file with its prompts and model beside it."""
        home = self.path / folder
        shutil.copytree(self.model, home / "planted", dirs_exist_ok=True)
        shutil.copy(self.prompts, home)
        lines = ["format = 1", f'model = "{model}"' if model else "", "controls = 3"]
        lines += [
            'task = {prompts = "thanking.jsonl"}',
            'circuit = ["0.1", "1.2", "2.0"]',
            textwrap.dedent(settings),
        ]
        (home / "names.claim.toml").write_text("\n".join(lines))

    def make_baseline(self, *arguments):
        result = self.run(*arguments)
        assert result.ret == 0, result.text
        return (self.path / "last.json").rename(self.path / "baseline.json")

    def run(self, *arguments, **options):
        """Runs pytest in this process. The result also has the `record` and each key's `entries`."""
        output = self.path / "last.json"
        output.unlink(missing_ok=True)
        result = self.pytester.runpytest_inprocess(
            f"--circuit-json={output}", "-p", "no:cacheprovider", *arguments, **options
        )
        result.record = json.loads(output.read_text()) if output.exists() else {"results": []}
        result.entries = {entry["key"].partition("::")[2]: entry for entry in result.record["results"]}
        result.verdicts = {key: entry["verdict"] for key, entry in result.entries.items()}
        result.text = " ".join(f"{result.stdout} {result.stderr}".split())
        return result


@pytest.fixture
def project(pytester, planted_folder, prompts_file, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # a test may rewrite a file within one second
    monkeypatch.delenv("CI", raising=False)  # which makes pytest print each failure twice
    return Project(pytester, Path(planted_folder), prompts_file)
