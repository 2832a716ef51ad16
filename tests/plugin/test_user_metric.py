"""A metric that a test file defines goes through pytest, the page and a baseline."""

import shutil
import subprocess
import sys

import pytest

from pytest_circuitlens import metrics

pytestmark = pytest.mark.usefixtures("own_metrics")

AGREEMENT = '''
    @metrics.metric(good="high", default="> 0.9")
    def agreement(claim):
        """The circuit alone is <b>about</b> as sure as the model."""
        return claim.scores(only=claim.circuit) > {share} * claim.scores()

    test_agreement = protocol("agreement"{threshold})
'''


def test_it_is_judged_shown_and_compared(project):
    project.write(AGREEMENT.format(share=0.9, threshold=""))
    (entry,) = project.run().entries.values()
    assert entry["verdict"] == "passed"
    assert entry["quantities"]["agreement"].items() >= {"value": 1, "low": 1, "high": 1, "control": 0}.items()
    shutil.copy(project.path / "last.json", project.path / "base.json")

    # Another process has none of the user's code.
    command = [sys.executable, "-m", "pytest_circuitlens", "report", "base.json", "--html", "page.html"]
    subprocess.run(command, cwd=project.path, check=True)
    assert "The circuit alone is &lt;b&gt;about" in (project.path / "page.html").read_text()

    project.write(AGREEMENT.format(share=2, threshold=", q.agreement > -1"))
    result = project.run("--circuit-baseline=base.json")
    assert list(result.verdicts.values()) == ["regressed"]
    assert "agreement fell from 1" in result.text
    assert 'Prompt by prompt, agreement fell on 48 of 48 prompts, most on "' in result.text


LEAD = """
    @metrics.metric(default="> 0.9")
    def lead(claim, margin=0):
        alone = claim.scores(only=claim.circuit)
        return alone > margin, metrics.Bars({{__file__: alone.min()}}, title=f"Over {{margin}}")

    test_lead = pytest.mark.claim(options={options})(protocol("lead"))
"""


def test_its_options_and_its_plot_are_recorded(project):
    project.write(LEAD.format(options={"lead": {"margin": 2}}))
    (entry,) = project.run().entries.values()
    assert (entry["verdict"], entry["options"]) == ("passed", {"margin": 2})
    assert str(project.path) not in str(entry["plots"])
    shutil.copy(project.path / "last.json", project.path / "base.json")

    command = [sys.executable, "-m", "pytest_circuitlens", "report", "base.json", "--svg", "plots"]
    subprocess.run(command, cwd=project.path, check=True)
    assert ">Over 2<" in (project.path / "plots/1-thanking-lead.svg").read_text(encoding="utf-8")

    assert list(project.run("--circuit-baseline=base.json").verdicts.values()) == ["passed"]
    project.write(LEAD.format(options={}))
    assert "its margin was 2, and this run's is 0" in project.run("--circuit-baseline=base.json").text


def test_a_claim_file_sets_its_options(project, planted_claim, planted_folder):
    def lead(claim, margin=0):
        return claim.scores(only=claim.circuit) > margin

    metrics.metric(default="> 0.9")(lead)
    shutil.copytree(planted_folder, project.path / "model")
    claim = planted_claim.replace(model=project.path / "model", options={"lead": {"margin": 1000}})
    claim.save(project.path / "lead.claim.toml", protocols=["lead"])
    (entry,) = project.run("lead.claim.toml").entries.values()
    assert (entry["verdict"], entry["options"]) == ("failed", {"margin": 1000})


def test_two_test_files_cannot_define_one_name(project):
    for name in ("test_a.py", "test_b.py"):
        project.write(AGREEMENT.format(share=0.9, threshold=""), name=name)
    assert "which the metric agreement of test_a has" in project.run().text
