"""GPT-2 in bfloat16 beside float32 arithmetic on the same weights, and short and long prompts together and apart."""

import copy

import numpy as np
import torch
import transformers

from pytest_circuitlens import Claim, Task
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._spec.circuit import part_set
from tests.benchmarks.measuring import machine, reference_task, timed

HEADS = ["0.1", "3.0", "5.5", "7.9", "8.6", "8.10", "9.6", "9.9", "10.7", "11.10"]


def effects(claim, heads=HEADS):
    """Each head's effect on each prompt, and the seconds that they took after the means."""
    with binding_of(claim).opened() as study:
        study.sample.scores([study.without(part_set("m11"))])
        scores, seconds = timed(
            lambda: study.sample.scores([study.without(part_set(head)) for head in heads])
        )
        return scores - study.sample.full, seconds


def half_precision():
    half = transformers.AutoModelForCausalLM.from_pretrained("gpt2", dtype=torch.bfloat16)
    exact, seconds = effects(Claim(copy.deepcopy(half).float(), reference_task(), []))
    for engine in ("auto", "hooks"):
        claim = Claim(half, reference_task(), [], engine=engine)
        found, taken = effects(claim)
        print(
            f"bfloat16, {claim.engine_name}: an effect is at most {np.abs(found - exact).max():.1e} off; "
            f"{taken / seconds:.2f} times as long as the incremental engine in float32"
        )


def mixed_lengths():
    rng = np.random.default_rng(0)

    def rows(count, length):
        pairs = rng.integers(1000, 9000, (count, 2, length))
        return [{"clean": clean, "corrupt": corrupt, "answer": 11, "wrong": 13} for clean, corrupt in pairs]

    short, long = rows(126, 4), rows(2, 600)
    for ablation, memory in (("mean", 1), ("resample", 1), ("resample", 2)):
        with Workspace(memory=memory * 10**9).active():
            claims = [
                Claim("gpt2", Task(part), [], ablation=ablation) for part in (short, long, short + long)
            ]
        *apart, together = (effects(claim, ["2.2", "5.5", "7.9", "9.9"])[1] for claim in claims)
        print(
            f"{ablation} ablation, a budget of {memory} GB: 126 short and 2 long prompts together take "
            f"{together / sum(apart):.2f} times as long as apart"
        )


if __name__ == "__main__":
    print(machine())
    half_precision()
    mixed_lengths()
