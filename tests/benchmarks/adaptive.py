"""`assert_effect_size` on IOI from command to verdict, with and without --circuit-adaptive, and how often it errs.

The simulation deals GPT-2's own per-prompt scores in other seeded orders, against thresholds near and far.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

from pytest_circuitlens import Claim, circuits, tasks
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._spec.circuit import part_set
from pytest_circuitlens._study.bootstrap import Bootstrap, quantity
from pytest_circuitlens._study.looks import is_clear, looks_of
from tests.benchmarks.measuring import machine, timed

TEST = f"{Path(__file__).parents[2]}/example_claims/ioi/test_ioi.py::test_circuit_heads_stand_out"
ORDERS = 300


def commands():
    def run(*flags):
        command = [sys.executable, "-m", "pytest", TEST, "--circuit-no-cache", *flags]
        return timed(lambda: subprocess.run(command, check=True, capture_output=True))[1]

    whole, early = run(), run("--circuit-adaptive")
    print(f"command to verdict: {whole:.0f} s, and adaptive {early:.0f} s: {whole / early:.1f} times as fast")


def simulation():
    with binding_of(Claim("gpt2", tasks.ioi(), circuits.ioi())).opened() as study:
        heads, sample = study.shape.nodes("head"), study.sample
        changes = sample.scores([study.without(part_set(str(head))) for head in heads]) - sample.full
        only, empty = sample.scores([study.only(study.circuit), study.empty])
        full, inside = sample.full, np.array([str(head) in study.circuit for head in heads])

    def cohens_d(mean, rows):
        damage = np.abs(mean(changes[:, rows]))
        squares = sum(side.var(0) * len(side) for side in (damage[inside], damage[~inside]))
        return (damage[inside].mean(0) - damage[~inside].mean(0)) / np.sqrt(squares / (len(heads) - 2))

    def faithfulness(mean, rows):
        return mean((only - empty)[rows]) / mean((full - empty)[rows])

    rng, samples = np.random.default_rng(0), {size: Bootstrap(range(size), [0]) for size in (16, 32, 64)}
    for statistic in (cohens_d, faithfulness):
        truth, early, wrong = statistic(samples[64].mean, slice(None))[0], 0, 0
        for _ in range(ORDERS):
            first, second, _ = looks_of(sample.prompts, rng)
            looks = [
                samples[len(r)].finished(quantity(statistic(samples[len(r)].mean, r)))
                for r in (first, first + second)
            ]
            for bound in truth * np.linspace(0.3, 1.7, 28):
                if measured := [
                    look.value for look in looks if is_clear(look, bound, 3, rising=statistic is cohens_d)
                ]:
                    early += 1
                    wrong += (measured[0] > bound) != (truth > bound)
        share = f"{early:,} of {28 * ORDERS:,}"
        print(f"{statistic.__name__}: {share} verdicts came early, and {wrong / early:.2%} of those differ")


if __name__ == "__main__":
    print(machine())
    commands()
    simulation()
