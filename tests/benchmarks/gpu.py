"""On a GPU: knocking out GPT-2's heads beside a batched loop, and D01 on a Llama of 8 billion random weights.

`--device cpu --small` tries the script itself where there is no GPU.
"""

import argparse

import numpy as np
import torch
import transformers

from pytest_circuitlens import Claim, Task, load_model
from pytest_circuitlens._claim.claim import binding_of
from pytest_circuitlens._spec.circuit import part_set
from tests.benchmarks.families import task_of_ids
from tests.benchmarks.measuring import IOI_CIRCUIT, PlainLoop, timed

LLAMA_8B = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
LLAMA_8B |= {"intermediate_size": 14336, "vocab_size": 128256}
SMALL = {"num_hidden_layers": 12, "num_attention_heads": 12, "num_key_value_heads": 4, "hidden_size": 48}
SMALL |= {"intermediate_size": 64, "vocab_size": 50257}


def knockout(task, device, count):
    model = load_model("gpt2", device=device)
    claim, heads = (
        Claim(model, task, []),
        [(layer, head) for layer in range(12) for head in range(12)][-count:],
    )
    loop = PlainLoop(model, claim.prompts)
    means = loop.means()
    with binding_of(claim).opened() as study:
        study.sample.scores([study.without(part_set("m11"))])
        ours, seconds = timed(lambda: study.sample.scores([study.without(part_set(head)) for head in heads]))
    plain, taken = timed(lambda: torch.stack([loop.score(loop.knock_out(*at, means)) for at in heads]).cpu())
    gap = np.abs(plain.numpy() - ours).max()
    print(f"GPT-2: {seconds:.2f} s; the loop takes {taken / seconds:.1f} times as long; gap {gap:.1e}")


def d01(task, device, shape):
    with torch.device(device):
        config = transformers.LlamaConfig(**shape, bos_token_id=50256)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # Random weights do no task, and D01 would stop there. So the answer is whichever name the model prefers.
    scores = Claim(model, task, []).scores()
    rows = [
        {"clean": p.clean_ids, "corrupt": p.corrupt_ids, "group": p.group}
        | dict(zip(("answer", "wrong"), (p.answer_ids, p.wrong_ids)[:: 1 if score > 0 else -1], strict=True))
        for p, score in zip(Claim(model, task, []).prompts, scores, strict=True)
    ]
    claim = Claim(model, Task(rows), [member.partition("@")[0] for member in IOI_CIRCUIT])
    verdicts, seconds = timed(lambda: claim.judge("D01"))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    print(f"D01 on {weights / 1e9:.1f} GB of weights, {claim.engine_name} engine: {seconds:.1f} s")
    print("outcomes:", *(verdict.outcome for verdict in verdicts))
    if model.device.type == "cuda":
        print(f"peak memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    task = task_of_ids(16 if options.small else 64)
    knockout(task, options.device, 3 if options.small else 144)
    d01(task, options.device, SMALL if options.small else LLAMA_8B)


if __name__ == "__main__":
    main()
