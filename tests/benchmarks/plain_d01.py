"""D01 on the reference prompts as a plain TransformerLens script. It prints each value and control as JSON.

It borrows only the prompts and the random circuits from the package, so that both sides make the same runs.
"""

import json
import math
from itertools import pairwise

import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge

from pytest_circuitlens import Claim
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._spec.circuit import part_set
from pytest_circuitlens._spec.prompt import token_index
from tests.benchmarks.measuring import IOI_CIRCUIT, PlainLoop, reference_task


@torch.no_grad()
def main():
    with binding_of(Claim("gpt2", reference_task(), IOI_CIRCUIT)).opened() as study:
        prompts, circuits = study.sample.prompts, study.circuits
    loop = PlainLoop(TransformerBridge.boot_transformers("gpt2", device="cpu").eval(), prompts)
    means, clean_z = loop.means(), loop.z_of(loop.clean)

    def run(members, values, tokens=loop.clean, invert=False):
        mask = torch.zeros(12, *tokens.shape, 12, 1, dtype=torch.bool)
        for node, position in members:
            mask[node.layer, loop.rows, [token_index(prompt, position) for prompt in prompts], node.unit] = (
                True
            )
        hooks = [
            (f"blocks.{n}.attn.hook_z", lambda z, hook, n=n: torch.where(mask[n] ^ invert, values[n], z))
            for n in range(12)
        ]
        return loop.logits(tokens, hooks)

    def score(logits):
        return float(loop.score(logits).mean())

    def centred(logits):
        return float((logits[loop.rows, loop.answer] - logits.mean(1)).mean())

    full, corrupt, empty = loop.logits(loop.clean), loop.logits(loop.corrupt), run([], means, invert=True)
    damage = {
        node: 1 - score(loop.knock_out(node.layer, node.unit, means)) / score(full)
        for node in study.shape.nodes("head")
    }
    found = []
    for circuit in circuits:
        members = sorted(part_set(circuit).members, key=lambda member: -damage[member.part])
        inside, outside = (
            np.abs([v for n, v in damage.items() if (n in part_set(circuit).parts) == side])
            for side in (True, False)
        )
        pooled = math.sqrt((inside.var() * len(inside) + outside.var() * len(outside)) / (len(damage) - 2))
        curve = [
            1,
            *(
                score(run(members[: math.ceil(len(members) * n / 4)], means)) / score(full)
                for n in range(1, 5)
            ),
        ]
        floor = score(empty) / score(full) + 0.1
        only, restored = run(members, means, invert=True), run(members, clean_z, loop.corrupt)
        found.append(
            {
                "cohens_d": (inside.mean() - outside.mean()) / pooled,
                "monotonicity": np.mean([b < a or max(a, b) <= floor for a, b in pairwise(curve)]),
                "selectivity": 1 - curve[-1],
                "corrupt_restore_behavioral": (score(restored) - score(corrupt))
                / (score(full) - score(corrupt)),
                "output_variants": (score(only) - score(empty)) / (score(full) - score(empty)),
                "output_variants_kl": float(
                    (full.softmax(1) * (full.log_softmax(1) - only.log_softmax(1))).sum(1).mean()
                ),
                "output_variants_topk": float(
                    (full.topk(5).indices[:, :, None] == only.topk(5).indices[:, None]).any(2).float().mean()
                ),
                "mean_centered_logit": (centred(only) - centred(empty)) / (centred(full) - centred(empty)),
            }
        )
    slope = max(np.mean([abs(control["selectivity"]) for control in found[1:]]), 0.05)
    for figures in found:
        figures["selectivity"] /= slope
    print(
        json.dumps(
            {name: [found[0][name], np.median([control[name] for control in found[1:]])] for name in found[0]}
        )
    )


if __name__ == "__main__":
    main()
