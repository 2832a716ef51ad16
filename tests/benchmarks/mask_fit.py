"""One mask fit on GPT-2's attn6, against running the stock model up to that block at every step.

    python -m tests.benchmarks.mask_fit

The fit is timed whole, with its pass through layers 0 to 5. The plain way would take far longer, so a few
of its steps are timed and scaled up. Times are processor seconds. It exits with 1 under a tenfold gain.
"""

import argparse
import os
import time

import torch
from transformers import AutoModel

from pytest_circuitlens import Claim, probing, tasks
from pytest_circuitlens._masks.fitting import BATCH, FEWEST_STEPS
from pytest_circuitlens._masks.neighbours import soft_neighbour_loss

LAYER, EPOCHS = 6, 90


def plain_step_seconds(prompts, steps):
    """The quickest of some steps, in which only the probed attention block keeps a gradient."""
    model = AutoModel.from_pretrained("gpt2").eval().requires_grad_(False)
    block = model.h[LAYER]
    model.h, model.ln_f = model.h[:LAYER], torch.nn.Identity()
    strengths = {m: torch.zeros(m.nf, requires_grad=True) for m in (block.attn.c_attn, block.attn.c_proj)}
    for matrix in strengths:
        matrix.register_forward_hook(lambda m, _, out: (out - m.bias) * strengths[m].sigmoid() + m.bias)
    optimizer, seconds = torch.optim.AdamW(strengths.values(), lr=1e-3), []
    for step in range(steps):
        batch = prompts[step % FEWEST_STEPS * BATCH :][:BATCH]
        ids = [torch.tensor(prompt.clean_ids) for prompt in batch]
        tokens, ends = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True), [len(row) - 1 for row in ids]
        started = time.process_time()
        stream = model(tokens, use_cache=False).last_hidden_state
        vectors = block.attn(block.ln_1(stream))[0][range(len(batch)), ends]
        optimizer.zero_grad()
        soft_neighbour_loss(vectors, torch.tensor([prompt.label == "plural" for prompt in batch])).backward()
        optimizer.step()
        seconds.append(time.process_time() - started)
    return min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="how many plain steps to time")
    steps = parser.parse_args().steps
    os.environ["CIRCUITLENS_CACHE"] = "off"
    claim = Claim("gpt2", tasks.agreement(), [f"attn{LAYER}"])
    print(f"{len(claim.prompts):,} prompts, {claim.engine_name} engine, threads: {torch.get_num_threads()}")

    started = time.process_time()
    mask = probing.find_mask(claim, epochs=EPOCHS)
    fit = time.process_time() - started
    step = plain_step_seconds(claim.prompts, steps)
    plain = step * EPOCHS * FEWEST_STEPS
    print(f"find_mask: {fit:.1f} s for {mask}")
    print(
        f"the model at every step: {step:.2f} s a step, so {plain:,.0f} s for {EPOCHS * FEWEST_STEPS} steps"
    )
    print(f"{plain / fit:.0f} times faster")
    return int(plain < 10 * fit)


if __name__ == "__main__":
    raise SystemExit(main())
