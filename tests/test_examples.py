"""Examples that are more than a claim."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "example_claims"


@pytest.mark.slow
@pytest.mark.real_model
def test_the_lora_example_shows_its_regression():
    command = [sys.executable, "-m", "pytest", EXAMPLES / "lora_regression" / "test_regression.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
