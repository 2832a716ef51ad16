"""What is refused from a folder that holds a configuration and no weights."""

import pytest

from pytest_circuitlens import Claim, ClaimError, Task
from pytest_circuitlens._models import sources
from tests.models import random_rows
from tests.tiny_families import tiny_config


@pytest.mark.parametrize(
    ("family", "settings", "cure"),
    [
        ("mistral3", {}, "AutoModelForImageTextToText"),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, "Mxfp4Config"),
    ],
)
def test_a_model_that_cannot_be_loaded_by_name(family, settings, cure, tmp_path):
    tiny_config(family, **settings).save_pretrained(tmp_path)
    with pytest.raises(ClaimError, match=cure):
        Claim(tmp_path, Task(random_rows()), ["1.1"]).scores()


def test_a_model_that_fits_the_gpu_and_not_the_host(monkeypatch, tmp_path):
    monkeypatch.setattr(sources, "free_memory", lambda device: 1 if device == "cpu" else 10**12)
    tiny_config("llama").save_pretrained(tmp_path)
    with pytest.raises(ClaimError, match=r"cpu has 0\.0 GB free.*device_map"):
        sources.ModelSource.find(tmp_path).load("cuda:0", "float32")
