"""A model's own forward pass, one prompt at a time and with plain PyTorch hooks. It uses none of the package."""

import contextlib

import numpy as np
import torch

OUTPUT_MATRICES = (
    "attn.c_proj",
    "attention.dense",
    "self_attn.o_proj",
    "self_attn.out_proj",
    "self_attn.dense",
)


@torch.no_grad()
def own_logits(model, ids):
    output = model(torch.tensor([ids]))
    return getattr(output, "logits", output)[0, -1].double()


def own_scores(model, rows, start=(0,)):
    logits = [own_logits(model, [*start, *row["clean"]]) for row in rows]
    return np.array([own[row["answer"]] - own[row["wrong"]] for own, row in zip(logits, rows, strict=True)])


def answered(model, rows):
    """The rows with the model's likeliest token for the answer and its least likely for the wrong one."""
    logits = [own_logits(model, [0, *row["clean"]]) for row in rows]
    return [
        row | {"answer": int(own.argmax()), "wrong": int(own.argmin())}
        for own, row in zip(logits, rows, strict=True)
    ]


def output_matrix(model, layer):
    names = (name for name, _ in model.named_modules() if f".{layer}." in name)
    return model.get_submodule(next(name for name in names if name.endswith(OUTPUT_MATRICES)))


def own_scores_without(model, rows, layer, head, ablation="resample", heads=4):
    """With one head's output zeroed, or taken from the corrupt prompt."""
    matrix, scores, seen = output_matrix(model, layer), [], []

    def swap(module, inputs):
        z = inputs[0].clone().unflatten(-1, (heads, -1))
        z[..., head, :] = seen[-1].unflatten(-1, (heads, -1))[..., head, :] if ablation == "resample" else 0
        return (z.flatten(-2), *inputs[1:])

    for row in rows:
        with matrix.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].clone())):
            own_logits(model, [0, *row["corrupt"]])
        with matrix.register_forward_pre_hook(swap):
            scores += list(own_scores(model, [row]))
    return np.array(scores)


def with_lora(model, *targets, seed=0, **settings):
    """A PeftModel whose adapter is random, so that it changes what the model computes."""
    import peft

    config = peft.LoraConfig(
        r=2, lora_alpha=8, target_modules=list(targets), init_lora_weights=False, **settings
    )
    with torch.random.fork_rng(), contextlib.redirect_stderr(None):
        torch.manual_seed(seed)
        return peft.get_peft_model(model, config).eval()
