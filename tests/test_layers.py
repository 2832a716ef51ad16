"""Imports point one way: down the list of layers in docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pytest_circuitlens"
LAYERS = [
    "__init__", "__main__", "_plugin", "probing", "strategies", "_counterexample", "_running", "_claim",
    "_measurement", "_report", "_metrics", "_masks", "_engine", "_claim_file", "tasks", "circuits", "_spec",
    "_readers", "_files", "_errors",
]  # fmt: skip
WITH_TORCH = {"probing", "_metrics", "_masks", "_engine"}
SOURCES = sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py"))


def imports(source):
    """What a file imports, anywhere in it: our own layers, and other packages."""
    own, foreign, folder = set(), set(), Path(source).parts[:-1]
    for node in ast.walk(ast.parse((PACKAGE / source).read_text())):
        if isinstance(node, ast.Import):
            foreign |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            foreign.add(node.module.partition(".")[0])
        elif isinstance(node, ast.ImportFrom):
            start = [*folder[: len(folder) + 1 - node.level], *filter(None, (node.module or "").split("."))]
            own |= {start[0]} if start else {alias.name for alias in node.names}
    return own, foreign


@pytest.mark.parametrize("source", SOURCES)
def test_imports_point_down(source):
    layer, (own, foreign) = Path(source).parts[0].removesuffix(".py"), imports(source)
    assert own <= set(LAYERS[LAYERS.index(layer) :])
    assert "pytest_circuitlens" not in foreign
    assert layer == "_plugin" or not foreign & {"pytest", "_pytest"}
    assert layer in WITH_TORCH or "torch" not in foreign


def test_collecting_the_examples_imports_no_torch():
    script = "import pytest, sys; print(int(pytest.main(['--co', 'example_claims'])), 'torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout
    assert output.splitlines()[-1] == "0 False", output
