"""The cases on real GPT-2 that a careless verdict gets wrong."""

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from pytest_circuitlens import Circuit, Claim, circuits, d, q, tasks
from pytest_circuitlens._claim.verdicts import ruling_of
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._record.record import Record, make_record
from pytest_circuitlens._record.serialising import from_json, to_json
from pytest_circuitlens._report.baseline import Baseline
from tests.models import weakened_gpt2

pytestmark = [pytest.mark.real_model, pytest.mark.slow]


def ioi(model="gpt2", **method):
    return Claim(model, tasks.ioi(), circuits.ioi(), controls=0, **method)


def results(model="gpt2", **method):
    with Workspace().active():  # so that no run is reused
        verdicts = ioi(model, **method).judge(
            q.faithfulness > 0.7, q.output_variants_kl < 1, q.recovery < 0.5
        )
    return [
        replace(ruling_of(verdict).entry(), key=f"test_it.py::test_it::{verdict.metric}")
        for verdict in verdicts
    ]


def test_a_checkpoint_that_lost_9_percent_regresses_and_the_same_one_does_not(tmp_path):
    baseline = Baseline(from_json(to_json(make_record(results())), Record))
    for entry in map(baseline.compare, results(weakened_gpt2())):
        assert entry.verdict == "regressed"
        assert "The score fell on 62 of 64 prompts" in entry.reason

    weakened_gpt2(1.0).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained("gpt2").save_pretrained(tmp_path)
    same, threads = [*results(tmp_path), *results(engine="hooks")], torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        same += results()
    finally:
        torch.set_num_threads(threads)
    assert [(entry.verdict, entry.changed) for entry in map(baseline.compare, same)] == [("passed", [])] * 9


def test_ioi_with_30_random_heads_is_padded_and_ioi_is_not():
    claim = ioi()
    (verdict,) = claim.judge(d > 0.8)
    assert verdict.flags == ()
    assert verdict.measurement["superiority"].value == pytest.approx(0.86, abs=0.01)
    outside = list(verdict.measurement.details["damage"])[len(claim.circuit) :]
    extra = np.random.default_rng(0).permutation(outside)[:30].tolist()
    (padded,) = claim.replace(circuit=Circuit([*claim.circuit, *extra])).judge(d > 0.8)
    assert "padded" in padded.flags, padded


def test_iois_faithfulness_is_less_certain_on_new_templates():
    found = ioi().measure("output_variants")["faithfulness"]
    ends = found.low, found.high, found.group_low, found.group_high
    assert ends == pytest.approx((0.87, 1.09, 0.73, 1.22), abs=0.015)
