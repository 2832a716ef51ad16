"""One-layer GPT-2 models. Those that are not in `kept/` are trained on first use, into the user's cache."""

import copy
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import platformdirs
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import trange
from transformers import GPT2Config, GPT2LMHeadModel

from .arithmetic import Recipe, Row

TRAINER_VERSION = 1  # part of the cache key: raise it when a change here would give other weights
HEADS = 4
CHUNK = 1024  # prompts whose activations stay in the processor's cache
CURVE_EVERY = 25
SAVE_EVERY = 100
KEPT = Path(__file__).with_name("kept")


@dataclass(frozen=True)
class Training:
    """A finished training: weights by epoch, the learning curve, and the processor time that it took."""

    recipe: Recipe
    checkpoints: dict[int, dict[str, Tensor]]
    curve: dict[str, list[float]]
    cpu_seconds: float

    def model(self, epoch: int | None = None) -> GPT2LMHeadModel:
        """A new stock model that holds the weights after `epoch`, by default the last."""
        model = fresh_model(self.recipe)
        model.transformer.load_state_dict(self.checkpoints[self.recipe.epochs if epoch is None else epoch])
        return model


def trained(recipe: Recipe) -> Training:
    """The training that the recipe describes: kept, cached, or else run now."""
    if (path := KEPT / file_name(recipe)).exists():
        return _load(recipe, path)
    cache = os.environ.get("CIRCUITLENS_CACHE") or platformdirs.user_cache_dir("pytest-circuitlens")
    if cache == "off":
        return train(recipe)
    if not (path := Path(cache, "toy_models", path.name).expanduser()).exists():
        train_into(path, recipe)
    return _load(recipe, path)


def file_name(recipe: Recipe) -> str:
    digest = hashlib.sha256(json.dumps([TRAINER_VERSION, asdict(recipe)]).encode()).hexdigest()
    return f"{recipe.problem}-seed{recipe.seed}-{digest[:12]}.safetensors"


def train_into(path: Path, recipe: Recipe) -> None:
    """Train and save. An interrupted training goes on from the state that it left beside `path`."""
    state = path.with_suffix(".state")
    training = train(recipe, state)
    weights = {
        f"{e}/{name}": tensor for e, found in training.checkpoints.items() for name, tensor in found.items()
    }
    notes = {"curve": json.dumps(training.curve), "cpu_seconds": str(training.cpu_seconds)}
    _write(path, lambda scratch: save_file(weights, scratch, metadata=notes))
    state.unlink(missing_ok=True)


def _load(recipe: Recipe, path: Path) -> Training:
    checkpoints: dict[int, dict[str, Tensor]] = {}
    with safe_open(path, framework="pt") as file:
        for key in file.keys():  # noqa: SIM118 - not a mapping
            epoch, name = key.split("/")
            checkpoints.setdefault(int(epoch), {})[name] = file.get_tensor(key)
        notes = file.metadata()
    return Training(recipe, checkpoints, json.loads(notes["curve"]), float(notes["cpu_seconds"]))


def fresh_model(recipe: Recipe) -> GPT2LMHeadModel:
    tokens, _ = tensors(recipe.rows())
    config = GPT2Config(
        vocab_size=int(tokens.max()) + 1,
        n_positions=tokens.shape[1],
        n_embd=recipe.width,
        n_layer=1,
        n_head=HEADS,
        activation_function="relu",
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        return GPT2LMHeadModel(config).eval()


def tensors(rows: list[Row], field: str = "answer", *, split: str | None = None) -> tuple[Tensor, Tensor]:
    """The rows' tokens, and their values of one field."""
    chosen = [row for row in rows if split in (None, row["split"])]
    return torch.tensor([row["clean"] for row in chosen]), torch.tensor([row[field] for row in chosen])


def train(recipe: Recipe, state: Path | None = None) -> Training:
    """Full-batch AdamW on the loss at the last token. It saves its progress in `state`, and resumes from it."""
    rows = recipe.rows()
    seen, unseen = tensors(rows, split="train"), tensors(rows, split="test")
    model = fresh_model(recipe)
    optimizer = _optimizer(model, recipe)
    # Accuracy keeps dipping at a constant rate, so the rate falls to zero over the last tenth.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda e: min(1.0, 10 * (1 - e / recipe.epochs)))
    checkpoints = {}
    curve: dict[str, list[float]] = {"epoch": [], "train_accuracy": [], "test_accuracy": []}
    parts, done, spent = (model, optimizer, schedule), 0, 0.0
    if state and state.exists():
        saved, done, spent, checkpoints, curve = torch.load(state, weights_only=True)
        for part, values in zip(parts, saved, strict=True):
            part.load_state_dict(values)
    started = time.process_time() - spent
    with _without_denormals():
        for epoch in trange(
            done + 1, recipe.epochs + 1, desc=f"training on {recipe.problem}", disable=None, leave=False
        ):
            _step(model, optimizer, *seen)
            schedule.step()
            if epoch % CURVE_EVERY == 0 or epoch == recipe.epochs:
                curve["epoch"].append(epoch)
                curve["train_accuracy"].append(accuracy(model, *seen))
                curve["test_accuracy"].append(accuracy(model, *unseen))
            if epoch % (recipe.checkpoint_every or recipe.epochs) == 0 or epoch == recipe.epochs:
                checkpoints[epoch] = copy.deepcopy(model.transformer.state_dict())
            if state and epoch % SAVE_EVERY == 0:
                saved, spent = [part.state_dict() for part in parts], time.process_time() - started
                _write(state, partial(torch.save, (saved, epoch, spent, checkpoints, curve)))
    return Training(recipe, checkpoints, curve, time.process_time() - started)


def epochs_to_learn(model: GPT2LMHeadModel, recipe: Recipe, variable: str, *, limit: int = 450) -> int:
    """Fine-tune a copy to output `variable`: full-batch epochs to 90% held-out accuracy, at most `limit`."""
    rows = recipe.rows()
    seen, unseen = tensors(rows, variable, split="train"), tensors(rows, variable, split="test")
    model = copy.deepcopy(model)
    optimizer = _optimizer(model, recipe)
    with _without_denormals():
        for epoch in range(1, limit):
            _step(model, optimizer, *seen)
            if accuracy(model, *unseen) >= 0.9:
                return epoch
    return limit


@torch.no_grad()
def accuracy(model: GPT2LMHeadModel, tokens: Tensor, answers: Tensor) -> float:
    logits = torch.cat(
        [unembed(model, after_mlp(model, part)) for part in after_attention(model, tokens).split(CHUNK)]
    )
    return float((logits.argmax(-1) == answers).double().mean())


def after_attention(model: GPT2LMHeadModel, tokens: Tensor) -> Tensor:
    """The residual stream at the last token, after the attention block.

    With one layer, a key or value depends on its position and token alone, and every prompt ends in the same
    token. So there is one query, and scores and values are looked up in small tables.
    """
    body, block = model.transformer, model.transformer.h[0]
    (n, length), (vocabulary, width) = tokens.shape, body.wte.weight.shape
    embedded = (body.wpe.weight[:length, None] + body.wte.weight).flatten(
        0, 1
    )  # [length * vocabulary, width]
    entries = tokens + vocabulary * torch.arange(length)  # [n, length]
    last = int(entries[0, -1])
    q, k, v = block.attn.c_attn(block.ln_1(embedded)).unflatten(-1, (3, HEADS, -1)).unbind(1)
    scores = (k * q[last]).sum(-1) / q.shape[-1] ** 0.5  # [entries, heads]
    slots = entries.T[:, :, None] * HEADS + torch.arange(HEADS)  # [length, n, heads]
    pattern = scores.flatten().index_select(0, slots.flatten()).view(length, -1).softmax(0)
    z = F.embedding_bag(slots.flatten(1).T, v.flatten(0, 1), per_sample_weights=pattern.T, mode="sum")
    return embedded[last] + block.attn.c_proj(z.view(n, width))


def after_mlp(model: GPT2LMHeadModel, residual: Tensor) -> Tensor:
    block = model.transformer.h[0]
    first = block.mlp.c_fc
    return residual + block.mlp.c_proj(torch.addmm(first.bias, block.ln_2(residual), first.weight).relu_())


def unembed(model: GPT2LMHeadModel, residual: Tensor) -> Tensor:
    return model.lm_head(model.transformer.ln_f(residual))


def _optimizer(model: GPT2LMHeadModel, recipe: Recipe) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        model.parameters(),
        lr=recipe.learning_rate,
        betas=(0.9, 0.98),
        weight_decay=recipe.weight_decay,
        fused=True,
    )


def _step(model: GPT2LMHeadModel, optimizer: torch.optim.Optimizer, tokens: Tensor, targets: Tensor) -> None:
    optimizer.zero_grad()
    residual = after_attention(model, tokens)
    parts = [part.requires_grad_() for part in residual.detach().split(CHUNK)]
    for part, wanted in zip(parts, targets.split(CHUNK), strict=True):
        logits = unembed(model, after_mlp(model, part))
        (F.cross_entropy(logits, wanted, reduction="sum") / len(tokens)).backward()
    residual.backward(torch.cat([part.grad for part in parts]))
    optimizer.step()


@contextmanager
def _without_denormals() -> Iterator[None]:
    """Weight decay drives unused weights towards zero, where arithmetic is many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _write(path: Path, save: Callable[[Path], object]) -> None:
    """Write beside the target and rename, so that an interrupted run leaves no half-written file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        save(Path(scratch, path.name))
        Path(scratch, path.name).replace(path)
