"""A TopK dictionary of 64 features, trained in seconds on GPT-2's resid6. It never sees a label."""

import torch
from transformers import AutoModelForCausalLM

from pytest_circuitlens import Claim

SIZE, ACTIVE, STEPS = 64, 8, 600


class TopK(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.encoder, self.decoder = torch.nn.Linear(width, SIZE), torch.nn.Linear(SIZE, width)

    def encode(self, x):
        values, kept = self.encoder(x - self.decoder.bias).relu().topk(ACTIVE)
        return x.new_zeros(len(x), SIZE).scatter(1, kept, values)

    def decode(self, features):
        return self.decoder(features)


def trained_on(*tasks):
    model = AutoModelForCausalLM.from_pretrained("gpt2")
    prompts = [prompt.clean_ids for task in tasks for prompt in Claim("gpt2", task, []).prompts]
    with torch.no_grad():
        runs = (model.transformer(torch.tensor([ids]), output_hidden_states=True) for ids in prompts)
        x = torch.cat([run.hidden_states[6][0, 1:] for run in runs])  # without the start token
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sae = TopK(x.shape[1])
    sae.decoder.bias.data = x.mean(0)
    optimizer = torch.optim.Adam(sae.parameters(), lr=1e-2)
    for _ in range(STEPS):
        (sae.decode(sae.encode(x)) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return sae.eval()
