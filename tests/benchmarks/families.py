"""Knocking out heads in each family, beside a batched TransformerLens loop on the same model.

The weights are random, with GPT-2's width, depth and vocabulary. The sweep covers `--heads` heads of every
layer. The calls are one `scores` call a head, in six layers of average depth. The loop takes the same time
whatever the head, so it runs a few. The two sides take turns, so that a busy machine slows both alike.

`--beside-llama` sets the families against each other: they take turns at the sweep, layer by layer.
"""

import argparse
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
import transformers

from pytest_circuitlens import Claim, Task, load_model
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._models.workspace import Workspace
from pytest_circuitlens._spec.circuit import part_set
from tests.benchmarks.measuring import PlainLoop, machine, reference_task, timed
from tests.oracle import with_lora

SHAPE = {"vocab_size": 50257, "num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 768}
SHAPE |= {"bos_token_id": 50256, "eos_token_id": 50256, "pad_token_id": None}
TURNS = 3
GATED = {"intermediate_size": 2048, "num_key_value_heads": 12, "head_dim": 64}


def build(architecture, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **SHAPE | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def hooked():
    model, vector = build("llama", **GATED), torch.randn(768) / 100
    model.model.layers[8].mlp.register_forward_hook(lambda module, inputs, output: output + vector)
    return model


FAST = ("llama", "gemma2", "gemma3_text", "phi3", "olmo2")
MODELS = {
    **{name: partial(build, name, **GATED) for name in FAST},
    "opt": lambda: build("opt", ffn_dim=3072, word_embed_proj_dim=768),
    "mixtral": lambda: build("mixtral", **GATED | {"intermediate_size": 1024}, num_local_experts=4),
    "lora": lambda: with_lora(build("llama", **GATED), "q_proj", "v_proj"),
    "hook": hooked,
}


def task_of_ids(count):
    prompts = Claim("gpt2", reference_task(), []).prompts[:count]
    rows = [
        {
            "clean": p.clean_ids,
            "corrupt": p.corrupt_ids,
            "answer": p.answer_ids,
            "wrong": p.wrong_ids,
            "group": p.group,
        }
        for p in prompts
    ]
    return Task(rows)


def measure(model, task, options):
    claim = Claim(model, task, [])
    assert claim.engine_name  # the check of the engine is not a part of the sweep
    loop = PlainLoop(load_model(model), claim.prompts)
    means = loop.means()
    swept, called, gap = np.zeros(2), np.zeros(2), 0  # the seconds of a run: ours and the loop's

    def plain(head, scores):
        nonlocal gap
        logits, seconds = timed(lambda: loop.knock_out(*head, means))
        gap = max(gap, np.abs(loop.score(logits).numpy() - scores).max())
        return seconds

    with binding_of(claim).opened() as study:
        study.sample.scores([study.without(part_set("m11"))])  # both sides take their means beforehand
        for turn in range(TURNS):
            heads = [(layer, head) for layer in range(turn, 12, TURNS) for head in range(options.heads)]
            scores, seconds = timed(partial(study.sample.scores, [study.without(part_set(h)) for h in heads]))
            swept += seconds / len(heads), plain(heads[0], scores[0])
    for layer in (0, 2, 4):
        heads = [(layer, 11), (11 - layer, 11)]
        calls = [timed(partial(claim.scores, without=head)) for head in heads]
        called += np.mean([seconds for _, seconds in calls]), plain(heads[1], calls[1][0])
    return claim.engine_name, swept / TURNS, called / 3, gap


def beside_llama(task, options):
    studies, seconds = {}, dict.fromkeys(FAST, 0)
    with ExitStack() as stack:
        for name in FAST:
            with Workspace().active():  # one each, since a workspace keeps one engine
                study = studies[name] = stack.enter_context(
                    binding_of(Claim(MODELS[name](), task, [])).opened()
                )
            study.sample.scores([study.without(part_set("m11"))])
        for layer in range(12):
            for name, study in studies.items():
                runs = [study.without(part_set((layer, head))) for head in range(options.heads)]
                seconds[name] += timed(partial(study.sample.scores, runs))[1]
    for name in FAST[1:]:
        print(f"{name}: a sweep takes {seconds[name] / seconds['llama']:.2f} times as long as Llama's")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--beside-llama", action="store_true")
    options = parser.parse_args()
    task = task_of_ids(options.prompts)
    print(f"{options.prompts} prompts; {machine()}")
    if options.beside_llama:
        beside_llama(task, options)
        return
    for name in options.models:
        engine, (sweep, beside_sweep), (call, beside_call), gap = measure(MODELS[name](), task, options)
        print(
            f"{name} ({engine}): a sweep takes {sweep:.3f} s a head, and the loop {beside_sweep / sweep:.1f} times "
            f"as long; a call takes {call:.3f} s, and the loop {beside_call / call:.1f} times as long; gap {gap:.1e}",
            flush=True,
        )
        if gap > 0.02:
            raise SystemExit("The results are not equal.")


if __name__ == "__main__":
    main()
