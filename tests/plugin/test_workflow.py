"""The commands of the documented workflow."""

import re
import shlex
from pathlib import Path

import yaml

from pytest_circuitlens.__main__ import main

PAGE = Path(__file__).parents[2] / "docs" / "ci.md"


def test_workflow_judges_its_shards_and_reports_on_them(project, capsys):
    jobs = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])["jobs"]
    commands = [step.get("run", "") for job in jobs.values() for step in job["steps"]]
    shards = jobs["judge"]["strategy"]["matrix"]["shard"]
    (project.path / ".git").mkdir()
    for shard in shards:
        project.write_claim_file('protocols = ["output_variants"]', folder=f"claims/{shard}")
    project.run("claims", "--circuit-json=baseline.json")

    (judge,) = (command for command in commands if command.startswith("pytest"))
    for shard in shards:
        assert project.run(*shlex.split(judge.replace("${{ matrix.shard }}", shard))[1:]).ret == 0
    capsys.readouterr()
    files = " ".join(map(str, Path().glob("results/*.json")))
    for command in commands:
        if arguments := re.match(r"circuitlens ([^>]*)", command):
            assert main(arguments[1].replace("results/*.json", files).split()) == 0
    text = capsys.readouterr().out
    assert "2 passed" in text
    assert "vanished" not in text
    assert Path("report.html").exists()
