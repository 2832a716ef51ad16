"""Every causal family in transformers against its own pass. `python -m tests.census` rewrites docs/families.md."""

import re
import sys
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import transformers

from pytest_circuitlens import Claim, ClaimError, Direction, Task
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._errors import ModelUnavailable
from pytest_circuitlens._models.workspace import Workspace
from tests import family_oracle as oracle
from tests.models import random_rows
from tests.tiny_families import FAMILIES, HEADS, tiny_family

PAGE = Path(__file__).parents[1] / "docs" / "families.md"
ROWS = random_rows(2, lengths=(6,), seed=1)
TRIED_LAYERS = (0, 2, 3)  # the first, a hybrid's two kinds, and the last
SITES = ("resid", "z", "attn", "neurons", "mlp")
CHECKS = ("heads", "MLPs", *SITES, "edges")


def built(family):
    """None if no tiny model of it can be made, or if that cannot run on tokens alone."""
    try:
        model = tiny_family(family)
        return model if np.isfinite(oracle.scores(model, ROWS)).all() else None
    except Exception:
        return None


def outcomes(model, layers=TRIED_LAYERS):
    """Each check's outcome in each layer: "right", or a ClaimError. A wrong number raises, as any other error does."""
    with Workspace(cache=None).active():
        try:
            claim = Claim(model, Task(ROWS, bos=False), [], ablation="resample")
            full = claim.scores()
        except ClaimError as error:
            return {check: [error] for check in CHECKS}
        _compare(full, oracle.scores(model, ROWS), "the full run")
        found = defaultdict(list)
        for layer in layers:
            for check, (ours, expected) in _checks(model, claim, layer).items():
                try:
                    scores = ours()
                except ClaimError as error:
                    found[check].append(error)
                else:
                    _compare(scores, expected(), f"{check} in layer {layer}")
                    found[check].append("right")
        return found


def _checks(model, claim, layer):
    head, zeroing = partial(oracle.without_head, model, ROWS, layer, 1), claim.replace(ablation="zero")
    later = range(layer + 1, len(oracle.blocks_of(model)))
    readers = [f"{n}.{h}:{port}" for n in later for h in range(HEADS) for port in "qkv"]
    readers += (
        [f"m{n}" for n in later] + ["logits"] + [f"m{layer}"] * (not binding_of(claim).study.shape.parallel)
    )
    checks = {
        "heads": (partial(claim.scores, without=f"{layer}.1"), head),
        "MLPs": (
            partial(zeroing.scores, without=f"m{layer}"),
            partial(oracle.without_mlp, model, ROWS, layer),
        ),
        # To cut every edge out of a head is to ablate it.
        "edges": (partial(claim.scores, without=[f"{layer}.1->{reader}" for reader in readers]), head),
    }
    for kind in SITES:
        try:
            width = oracle.width_of(model, layer, kind)
        except (
            StopIteration,
            AttributeError,
            IndexError,
        ):  # the layer has no such matrix, so the site must be refused
            width = 1
        vector = np.random.default_rng(layer).standard_normal(width).astype(np.float32)
        checks[kind] = (
            partial(lambda v, site: claim.scores(add=Direction(v, site=site)), vector, f"{kind}{layer}"),
            partial(oracle.steered, model, ROWS, layer, kind, vector),
        )
    return checks


def _compare(found, expected, what):
    np.testing.assert_allclose(found, expected, atol=3e-4, rtol=1e-4, err_msg=what)


def page():
    """The counts, and a table with a row for the families that have the same outcomes."""
    alike, unbuilt, refused = defaultdict(list), [], []
    for family in FAMILIES:
        print(family, file=sys.stderr, flush=True)
        if (model := built(family)) is None:
            unbuilt.append(family)
            continue
        found = outcomes(model)
        if isinstance(found["heads"][0], ModelUnavailable) or not any(
            "right" in own for own in found.values()
        ):
            refused.append(family)
        else:
            alike[tuple("right" in found[check] for check in CHECKS)].append(family)

    def names(families):
        return ", ".join(f"`{family}`" for family in families)

    def count(*checks):
        return sum(
            len(own) for row, own in alike.items() if all(row[CHECKS.index(check)] for check in checks)
        )

    lines = [
        f"With transformers {transformers.__version__}:",
        "",
        "| Families | Count |",
        "|---|---|",
        f"| In `AutoModelForCausalLM` | {len(FAMILIES)} |",
        f"| Built tiny, and tried | {len(FAMILIES) - len(unbuilt)} |",
        f"| Heads are right | {count('heads')} |",
        f"| Heads and MLPs are right | {count('heads', 'MLPs')} |",
        f"| Steering is right at `resid`, `attn` and `mlp` | {count('resid', 'attn', 'mlp')} |",
        f"| Edges are right | {count('edges')} |",
        f"| Every check is refused | {len(refused)} |",
        "| A wrong number, or an error that is no `ClaimError` | 0 |",
        "",
        f"| Families | {' | '.join(f'`{check}`' if check in SITES else check for check in CHECKS)} |",
        "|---" * (1 + len(CHECKS)) + "|",
        *(
            f"| {names(alike[row])} | {' | '.join('yes' if right else 'no' for right in row)} |"
            for row in sorted(alike, key=lambda row: (-sum(row), row))
        ),
        "",
        f"Refused in every check: {names(refused)}.",
        "",
        f"Not tried, since no tiny model of them was built that runs on tokens alone: {names(unbuilt)}.",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    results = page()
    PAGE.write_text(
        re.sub(r"(?s)(## Results\n\n).*", lambda match: f"{match[1]}{results}\n", PAGE.read_text())
    )
