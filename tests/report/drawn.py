"""Results with known figures, for the tests of the plots and the page."""

from itertools import islice, product

from tests.report.made_up import blank_entry

HOSTILE = '</script><img src=x onerror="document.title=1">$x$ $\\frac$ \x1b[31m\u202e\ud800 猫'
HOSTILE_AS_TEXT = '</script><img src=x onerror="document.title=1">$x$ $\\frac$ \\x1b[31m\\u202e\\ud800 猫'

DETAILS = {
    "effect_size": {"damage": {"0.0": 0.01, "0.1": 0.6, "1.0": -0.25, "1.1": 0.0}},
    "dose_response": {
        "fractions": [0, 0.5, 1],
        "faithfulness_at_fraction": [1, 0.4, 0.1],
        "control_curves": [{"fractions": [0, 1], "recovery": [1, 0.9]}],
        "floor": 0.05,
    },
    "output_variants": {"full_scores": [1, 2, 3], "only_scores": [1, 2.5, -1], "prompts": ["a", "b", "c"]},
    "calibration": {"bins": [{"count": 2, "only": 0.5, "full": 0.6}, {"count": 1, "only": 0.8, "full": 0.9}]},
    "per_token_nll": {"rise_by_token": [0.1, -0.2, 0.3]},
    "robustness": {"faithfulness": {"mean": 1.02, "resample": 0.68, "zero": -0.17}},
    "boundary_sweep": {"shares": [1, 0.5], "accuracy": [0.9, 0.6], "chance": 0.25},
    "epistemic_gradient": {"layers": [0, 1], "accuracy": [0.3, 0.9], "chance": 0.25},
    "circuit_probe": {"accuracy_by_label": {"a": 0.9, "b": 0.7}, "chance": 0.5, "unmasked_accuracy": 0.6},
}


def claim(**changes):
    return {
        "title": "A planted circuit",
        "model": "tiny",
        "revision": "abc123",
        "dtype": "float32",
        "device": "cpu",
        "engine": "incremental",
        "shape": {"layers": 2, "heads": 2},
        "task": "copy",
        "score": "logit_diff",
        "prompts": 3,
        "prompts_hash": "f00d",
        "circuit": {"movers": ["0.1@end", "0.1@S", "1.0"]},
        "size": 2,
        "kind": "heads",
        "method": {"ablation": "mean", "controls": 1, "seed": 0},
    } | changes


def edge_claim(count):
    """On GPT-2's shape, with the edges that reach the logits first."""
    heads = [f"{layer}.{head}" for layer in range(6) for head in range(12)]
    later = [f"{layer}.{head}:{port}" for layer in range(6, 12) for head in range(12) for port in "qkv"]
    edges = ["embed->m0", "m0->logits", *(f"{a}->{b}" for b, a in islice(product(later, heads), count - 2))]
    return claim(kind="edges", size=count, circuit={"": edges}, shape={"layers": 12, "heads": 12})


def entry(metric, quantity=None, **changes):
    """A pass of `quantity > 0.7` at 0.9."""
    name = quantity or metric
    fields = {
        "key": f"copy.claim.toml::{name}::{metric}",
        "nodeid": f"copy.claim.toml::{name}",
        "metric": metric,
        "verdict": "passed",
        "thresholds": [{"quantity": name, "comparison": ">", "bound": 0.7, "met": True, "flags": []}],
        "quantities": {
            name: {"value": 0.9, "low": 0.8, "high": 1.0, "control": 0.1},
            "full_score": {"value": 2.0, "low": 1.5, "high": 2.5, "control": None},
        },
        "details": DETAILS.get(metric, {}),
        "claim": claim(),
    }
    return blank_entry(**fields | changes)
