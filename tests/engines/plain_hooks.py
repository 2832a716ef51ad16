"""The scores that an ablation should give, computed with plain PyTorch hooks."""

import torch

from tests.claims import ROWS
from tests.oracle import own_logits, own_scores


def hooked_scores(model, module, change, ablation):
    """`change(live, source)` edits the module's input. Means are over the prompts of one group and length."""
    seen, scores = [], []
    with module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].clone())):
        for row in ROWS:
            own_logits(model, [0, *row["corrupt"]])
    for row, own in zip(ROWS, seen, strict=True):
        alike = [
            x
            for other, x in zip(ROWS, seen, strict=True)
            if (other["group"], len(x)) == (row["group"], len(own))
        ]
        sources = {"resample": own[None], "mean": torch.stack(alike)}[ablation]

        def edit(_, inputs, sources=sources):
            return (change(inputs[0][0].clone(), sources)[None], *inputs[1:])

        with module.register_forward_pre_hook(edit):
            scores += list(own_scores(model, [row]))
    return scores
