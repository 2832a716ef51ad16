"""The head-by-head knockout on the 64 reference prompts, beside plain TransformerLens loops.

Both sides take turns, layer by layer, so that a busy machine slows both alike. A plain loop takes the same
time whatever the head, so `--loop-heads` and `--prompt-loop-layers` let it run a sample, scaled to all heads.
"""

import argparse

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from pytest_circuitlens import Claim, load_model
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._spec.circuit import part_set
from tests.benchmarks.measuring import PlainLoop, best_matmul_rate, machine, reference_task, timed


def flops_of_knockout(model, layers, heads):
    """The matrix products of the plain runs, and of each layer's knockouts, which grow linearly with depth."""
    with Workspace().active(), binding_of(Claim(model, reference_task(), [])).opened() as study:
        study.runner.default.load().most_workers = 1  # the counter sees this thread alone

        def count(members):
            with FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter:
                study.sample.scores([study.without(part_set(member)) for member in members])
            return counter.get_total_flops()

        plain = count([f"m{layers - 1}"])
        last, second, third = (count([(layers - back, head) for head in range(heads)]) for back in (1, 2, 3))
    return plain + last + sum(second + (third - second) * extra for extra in range(layers - 1))


# Products that torch's counter has no formula for.
UNCOUNTED = {
    torch.ops.mkldnn._linear_pointwise: lambda x, *_, out_shape, **__: 2 * np.prod(x) * out_shape[-1],
    torch.ops.aten.addmm_: lambda _, x, weight, **__: 2 * np.prod(x) * weight[-1],
}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--loop-heads", type=int, help="heads a layer for the batched loop; default: all")
    parser.add_argument(
        "--prompt-loop-layers",
        type=int,
        default=2,
        help="layers in which a head also runs a prompt at a time",
    )
    options = parser.parse_args()

    model = load_model(options.model)
    claim = Claim(model, reference_task(), [])
    layers, heads, loop = model.cfg.n_layers, model.cfg.n_heads, PlainLoop(model, claim.prompts)
    means, loop_setup = timed(loop.means)
    ours, batched, singly, gap, rates = 0, [], [], 0, []
    with binding_of(claim).opened() as study:
        for layer in range(layers):
            runs = [study.without(part_set((layer, head))) for head in range(heads)]
            scores, seconds = timed(lambda runs=runs: study.sample.scores(runs))
            ours += seconds
            rates.append(best_matmul_rate())
            for head in range(heads)[: options.loop_heads]:
                logits, seconds = timed(lambda at=(layer, head): loop.knock_out(*at, means))
                batched.append(seconds)
                gap = max(gap, np.abs(loop.score(logits).numpy() - scores[head]).max())
            if layer < options.prompt_loop_layers:
                singly.append(
                    timed(
                        lambda at=layer: [loop.knock_out(at, 0, means, slice(n, n + 1)) for n in loop.rows]
                    )[1]
                )
        engine = study.runner.default.name

    print(f"{options.model}, {layers * heads} heads, {len(claim.prompts)} prompts; {machine()}")
    print(f"{engine} engine: {ours:.1f} s; scores differ from the batched loop's by at most {gap:.1e}")
    for name, seconds in (("batched loop", batched), ("a prompt at a time", singly)):
        if seconds:
            total = loop_setup + np.mean(seconds) * layers * heads
            print(f"{name}: {total:.1f} s ({len(seconds)} heads run), {total / ours:.1f} times as long")
    rate = flops_of_knockout(model, layers, heads) / ours
    best = np.median(rates)
    print(f"matrix products: {rate / 1e9:.0f} GFLOP/s, {rate / best:.1%} of the best rate, {best / 1e9:.0f}")
    if gap > 0.02:
        raise SystemExit("The results are not equal.")


if __name__ == "__main__":
    main()
