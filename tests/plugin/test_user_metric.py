"""A metric that a test file defines goes through pytest, the page and a baseline."""

import shutil
import subprocess
import sys

import pytest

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


def test_two_test_files_cannot_define_one_name(project):
    for name in ("test_a.py", "test_b.py"):
        project.write(AGREEMENT.format(share=0.9, threshold=""), name=name)
    assert "which the metric agreement of test_a has" in project.run().text
