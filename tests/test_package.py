"""What a user installs and imports."""

import ast
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest_circuitlens

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_whole_package_and_its_entry_point(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        entry_points = wheel.read(next(name for name in names if name.endswith("entry_points.txt"))).decode()
    sources = (path for path in (ROOT / "pytest_circuitlens").rglob("*.*") if "__pycache__" not in path.parts)
    assert {name for name in names if "dist-info" not in name} == {
        path.relative_to(ROOT).as_posix() for path in sources
    }
    assert "pytest_circuitlens/py.typed" in names
    assert "[pytest11]\ncircuitlens = pytest_circuitlens._plugin" in entry_points


def test_every_public_name_resolves():
    assert [name for name in pytest_circuitlens.__all__ if not hasattr(pytest_circuitlens, name)] == []


def test_type_checkers_see_every_public_name():
    stub = ast.parse((ROOT / "pytest_circuitlens/__init__.pyi").read_text())
    exported = [alias.asname for statement in stub.body for alias in statement.names]
    assert set(exported) == set(pytest_circuitlens.__all__)  # a stub exports only what it imports with `as`


def test_only_the_adapter_looks_inside_a_bridge():
    inside = re.compile(
        r"original_model|original_component|hook_dict|hook_pattern|_weights_processed|model\.cfg"
    )
    package = ROOT / "pytest_circuitlens"
    found = {path.parent for path in package.rglob("*.py") if inside.search(path.read_text())}
    assert found == {package / "_models/bridge"}
