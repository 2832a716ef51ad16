"""Knocking out heads in each family, beside a batched TransformerLens loop on the same model.

The weights are random, with GPT-2's width, depth and vocabulary. The sweep covers `--heads` heads of every
layer. The calls are one `scores` call a head, in six layers of average depth. The loop takes the same time
whatever the head, so it runs `--loop-runs` of them.
"""

import argparse

import numpy as np
import torch
import transformers

from pytest_circuitlens import Circuit, Claim, Task, load_model
from tests.benchmarks.measuring import PlainLoop, machine, reference_task, timed
from tests.oracle import with_lora

SHAPE = {"vocab_size": 50257, "num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 768}
SHAPE |= {"bos_token_id": 50256, "eos_token_id": 50256, "pad_token_id": None}
GATED = {"intermediate_size": 2048, "num_key_value_heads": 12, "head_dim": 64}


def build(architecture, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **SHAPE | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def hooked():
    model, vector = build("llama", **GATED), torch.randn(768) / 100
    model.model.layers[8].mlp.register_forward_hook(lambda module, inputs, output: output + vector)
    return model


MODELS = {
    **{
        name: lambda name=name: build(name, **GATED)
        for name in ("llama", "gemma2", "gemma3_text", "phi3", "olmo2")
    },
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
    heads = [(layer, head) for layer in range(12) for head in range(options.heads)]
    with claim._opened() as study:
        study.sample.scores([study.without(Circuit("m11"))])  # both sides take their means beforehand
        scores, sweep = timed(lambda: study.sample.scores([study.without(Circuit(head)) for head in heads]))
    calls = [timed(lambda at=layer: claim.scores(without=(at, 11)))[1] for layer in (0, 2, 4, 7, 9, 11)]
    plain, gap = [], 0
    for index in np.linspace(0, len(heads) - 1, options.loop_runs).astype(int):
        logits, seconds = timed(lambda at=heads[index]: loop.knock_out(*at, means))
        plain.append(seconds)
        gap = max(gap, np.abs(loop.score(logits).numpy() - scores[index]).max())
    return claim.engine_name, sweep / len(heads), np.mean(calls), np.median(plain), gap


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--loop-runs", type=int, default=3)
    options = parser.parse_args()
    task = task_of_ids(options.prompts)
    print(f"{options.prompts} prompts; {machine()}")
    for name in options.models:
        engine, sweep, call, plain, gap = measure(MODELS[name](), task, options)
        print(
            f"{name} ({engine}): {sweep:.3f} s a head; the loop takes {plain / sweep:.1f} times as long as a sweep "
            f"and {plain / call:.1f} times as long as a call; gap {gap:.1e}",
            flush=True,
        )
        if gap > 0.02:
            raise SystemExit("The results are not equal.")


if __name__ == "__main__":
    main()
