"""One `scores` call on a direction, and on 30 neurons, beside a batched TransformerLens hook.

GPT-2 on the reference sentiment prompts, with mean ablation: a direction at resid6, and five neurons in each of
layers 6 to 11. Each run is on other parts, so that none is found in the cache. Both sides keep their means.
"""

import argparse

import numpy as np
import torch

from pytest_circuitlens import Claim, Direction, Task, load_model
from tests.benchmarks.measuring import REFERENCE, PlainLoop, machine, timed

LAYERS = range(6, 12)


def direction_case(rng, means):
    vector = torch.tensor(rng.standard_normal(768), dtype=torch.float32)
    unit = vector / vector.norm()

    def write(x, hook):
        return x + ((means[hook.name] - x) @ unit)[..., None] * unit

    return Direction(vector, "resid6"), [("blocks.6.hook_resid_pre", write)]


def neuron_case(rng, means):
    chosen = {layer: rng.choice(3072, 5, replace=False).tolist() for layer in LAYERS}

    def write(x, hook):
        x[..., chosen[hook.layer()]] = means[hook.name][..., chosen[hook.layer()]]
        return x

    names = [f"m{layer}.{unit}" for layer, units in chosen.items() for unit in units]
    return names, [(f"blocks.{layer}.mlp.out.hook_in", write) for layer in LAYERS]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=6)
    runs, rng = parser.parse_args().runs, np.random.default_rng(0)
    claim = Claim("gpt2", Task.load(REFERENCE / "sentiment.jsonl"), [])
    loop = PlainLoop(load_model("gpt2"), claim.prompts)
    names = ["blocks.6.hook_resid_pre", *(f"blocks.{layer}.mlp.out.hook_in" for layer in LAYERS)]
    means = dict(zip(names, loop.means(names), strict=True))
    means["blocks.6.hook_in"] = means[names[0]]  # the name that the hook point has for itself
    print(f"gpt2, {len(claim.prompts)} prompts; {machine()}")
    for label, case in (("a direction", direction_case), ("30 neurons", neuron_case)):
        ours, theirs, gap = [], [], 0
        for _ in range(1 + runs):  # the first takes the means
            parts, hooks = case(rng, means)
            scores, seconds = timed(lambda parts=parts: claim.scores(without=parts))
            ours.append(seconds)
            logits, seconds = timed(lambda hooks=hooks: loop.logits(loop.clean, hooks))
            theirs.append(seconds)
            gap = max(gap, np.abs(loop.score(logits).numpy() - scores).max())
        ours, theirs = np.median(ours[1:]), np.median(theirs[1:])
        print(f"{label}: {ours:.2f} s a run; the hook takes {theirs / ours:.1f} times as long; gap {gap:.1e}")
        if gap > 0.02:
            raise SystemExit("The results are not equal.")


if __name__ == "__main__":
    main()
