"""One run of the reference edges, beside the same run through TransformerLens's split q, k and v hooks."""

import argparse
import json
import statistics
from functools import partial

import numpy as np
import torch

from pytest_circuitlens import Circuit, Claim, load_model
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._parts.node import EMBED, LOGITS, Node
from pytest_circuitlens._parts.shape import Shape
from pytest_circuitlens._spec.circuit import part_set
from tests.benchmarks.measuring import REFERENCE, PlainLoop, machine, reference_task, timed

ROUNDS = 3


class SplitHooks:
    """As edge-patching tools do it: keep each sender's (corrupt − live), and add it to the inputs that lose it."""

    def __init__(self, prompts, circuit):
        self.model = load_model("gpt2")
        self.model.set_use_split_qkv_input(True)
        self.model.set_use_attn_result(True)
        self.model.set_use_hook_mlp_in(True)
        self.loop, self.shape = PlainLoop(self.model, prompts), Shape(12, 12)
        order = {sender: index for index, sender in enumerate(self.shape.senders())}
        self.cut = {key: torch.ones(self.shape.fan_in(key[0])) for key in self.shape.inputs()}
        for edge in part_set(circuit).edges:
            self.cut[edge.receiver, edge.port][order[edge.sender]] = 0
        self.senders = {"blocks.0.hook_resid_pre": order[EMBED]}
        for layer in range(12):
            self.senders[f"blocks.{layer}.attn.hook_result"] = order[Node("head", layer, 0)]
            self.senders[f"blocks.{layer}.hook_mlp_out"] = order[Node("mlp", layer)]
        self.corrupt = self.model.run_with_cache(self.loop.corrupt, names_filter=list(self.senders))[1]
        self.swaps = torch.zeros(*self.loop.clean.shape, len(order), 768)

    def send(self, name, live, hook):
        swap = (self.corrupt[name] - live).view(*live.shape[:2], -1, 768)
        self.swaps[:, :, self.senders[name] : self.senders[name] + swap.shape[2]] = swap

    def receive(self, inputs, stream, hook):
        cut = torch.stack([self.cut[key] for key in inputs])
        return stream + torch.einsum("rs,bpsd->bprd", cut, self.swaps[:, :, : cut.shape[1]]).reshape(
            stream.shape
        )

    def scores(self):
        hooks = [(name, partial(self.send, name)) for name in self.senders]
        for layer in range(12):
            for port in "qkv":
                heads = [(Node("head", layer, head), port) for head in range(12)]
                hooks.append((f"blocks.{layer}.hook_{port}_input", partial(self.receive, heads)))
            hooks.append((f"blocks.{layer}.hook_mlp_in", partial(self.receive, [(Node("mlp", layer), "")])))
        hooks.append(("ln_final.hook_in", partial(self.receive, [(LOGITS, "")])))
        return self.loop.score(self.loop.logits(self.loop.clean, hooks)).numpy()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--edges", type=int, help="keep only this many, the most important; default: all 3,963"
    )
    circuit = Circuit(
        json.loads((REFERENCE / "ioi_edges.json").read_text())["edges"][: parser.parse_args().edges]
    )
    with Workspace().active():
        claim = Claim("gpt2", reference_task(), circuit, ablation="resample")
    hooks, ours, theirs = SplitHooks(claim.prompts, circuit), [], []
    with binding_of(claim).opened() as study:
        claim.scores(restore=[])  # the plain runs, made once for a task, are outside both timings
        for _ in range(ROUNDS):
            study.runner.store._memory.clear()
            ours.append(timed(lambda: study.sample.scores([study.only(part_set(circuit))])[0]))
            theirs.append(timed(hooks.scores))
    gap = np.abs(ours[-1][0] - theirs[-1][0]).max()
    fast, slow = (statistics.median(seconds for _, seconds in side) for side in (ours, theirs))
    print(f"{len(circuit)} edges, {len(claim.prompts)} prompts, median of {ROUNDS}; {machine()}")
    print(f"incremental engine: {fast:.2f} s; split hooks: {slow:.2f} s, {slow / fast:.1f} times as long")
    print(f"scores differ by at most {gap:.1e}")
    if gap > 0.005:
        raise SystemExit("The results are not equal.")


if __name__ == "__main__":
    main()
