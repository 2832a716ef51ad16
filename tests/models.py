"""Small models whose right answers are known: random ones of each architecture, and one with a planted circuit."""

import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pytest_circuitlens import Circuit, Task

VOCABULARY = 48
LAYERS, HEADS = 3, 4
ARCHITECTURES = ("gpt2", "gpt_neox", "llama")


def tiny_model(architecture, seed=0, **settings):
    """A random Hugging Face model with 3 layers of 4 heads and no tokenizer. The Llama has 2 key heads."""
    sizes = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    sizes |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "hidden_size": 32}
    sizes |= {"max_position_embeddings": 32}
    if architecture != "gpt2":
        sizes["intermediate_size"] = 48
    if architecture == "gpt_neox":
        sizes["rotary_pct"] = 0.5
    elif architecture not in ("gpt2", "opt", "gptj", "falcon", "bloom", "mpt", "codegen", "gpt_bigcode"):
        # Zero ablation of edges can leave a receiver nothing but rounding, which a tiny eps would magnify.
        sizes |= {"num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 0.01}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(architecture, **sizes | settings)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        # Large weights, and biases and gains that are not trivial, so that a slip in any of them shows.
        for name, parameter in model.named_parameters():
            is_gain = parameter.dim() == 1 and name.endswith("weight")
            torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.25)
    return model.eval()


def random_rows(count=12, lengths=(4, 6), seed=0, tokens=VOCABULARY):
    """Token-id rows in groups of at least two. Few `tokens` make prompts share their prefixes."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        length = lengths[number // 2 % len(lengths)]
        clean = [rng.randrange(1, tokens) for _ in range(length - 1)] + [1 + number]
        corrupt = [rng.choice([token, rng.randrange(1, tokens)]) for token in clean]
        answer, wrong = rng.sample(range(1, VOCABULARY), 2)
        rows.append(
            {
                "clean": clean,
                "corrupt": corrupt,
                "answer": answer,
                "wrong": wrong,
                "group": f"g{number // 2 % 3}",
            }
        )
    return rows


NAMES = ["Ann", "Bob", "Cy", "Di", "Ed", "Flo", "Gus", "Hal"]
PETS = ["cat", "dog", "fox", "hen", "owl", "pig", "ram", "yak"]
THINGS = ["art", "bread", "chess", "dance", "eggs", "films", "golf", "hats"]
OTHER_WORDS = ["ask", "tell", "call", "meet", "about", "of", "then", "thank", "please", "greet"]

# Three heads each copy part of the prompt's name to the logits. Another copies a pet; all the rest do nothing.
PLANTED = Circuit({"copiers": ["0.1", "1.2", "2.0"]})
IDLE = Circuit(["0.3", "1.6", "2.4"])
PET_HEAD = "1.5"


def planted_tokenizer():
    words = ["<s>", "<unk>", *(f"Ġ{word}" for word in NAMES + PETS + THINGS + OTHER_WORDS)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<s>", unk_token="<unk>"
    )


def planted_model(strength=1.0, noise=0.0, layers=3):
    """A GPT-2 with 8 heads a layer. `strength` scales head 0.1; `noise` lets the idle heads matter a little."""
    size = len(planted_tokenizer())
    config = transformers.GPT2Config(
        vocab_size=size,
        n_layer=layers,
        n_head=8,
        n_embd=64,
        n_inner=8,
        n_positions=32,
        bos_token_id=0,
        eos_token_id=0,
        tie_word_embeddings=False,
    )
    with torch.random.fork_rng():
        model = transformers.GPT2LMHeadModel(config).eval()
    rng, eight = torch.Generator().manual_seed(0), torch.arange(8)
    # Where each feature lies in the stream. Reading a feature less `blank` cancels LayerNorm's centring.
    name, pet, thing, name_out, pet_out, blank = 0, 8, 16, 24, 32, 40
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            parameter.fill_(float("ln_" in parameter_name and parameter_name.endswith("weight")))
        embed, unembed = model.transformer.wte.weight, model.lm_head.weight
        embed[:, 62], embed[:, 63] = 32**0.5, -(32**0.5)  # keeps the norm near 1
        for feature in (name, pet, thing):
            embed[2 + feature + eight, feature + eight] = 1
        for tokens, feature in ((name, name_out), (pet, pet_out)):
            unembed[:, feature + eight] = 3 * torch.rand(size, 8, generator=rng)
            unembed[2 + tokens : 10 + tokens, feature : feature + 8] = 9 * torch.eye(8)
        unembed[:, blank] = -unembed.sum(1)

        copiers = {
            (0, 1): (name, name_out, 0.4 * strength),
            (1, 2): (name, name_out, 0.35),
            (2, 0): (name, name_out, 0.25),
        }
        copiers[1, 5] = (pet, pet_out, 1.0)
        for layer, block in enumerate(model.transformer.h):
            weight, output = block.attn.c_attn.weight, block.attn.c_proj.weight
            for head in range(8):
                q, k, v = (64 * part + 8 * head for part in range(3))
                reads, writes, gain = copiers.get((layer, head), (thing, name_out, 0))
                block.attn.c_attn.bias[q] = 8**0.5
                weight[thing + eight, k] = torch.linspace(3, 7, 8)  # a thing draws some attention away
                weight[reads + eight, k] = 8
                weight[reads + eight, v + eight] = 1
                idle = noise * torch.randn(8, 8, generator=rng)
                output[8 * head : 8 * head + 8, writes : writes + 8] = gain * torch.eye(8) if gain else idle
            weight[blank] = -weight.sum(0)
    return model


def weakened_gpt2(scale=0.9):
    """GPT-2 with the outputs of the four S-inhibition heads scaled."""
    model = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    with torch.no_grad():
        for layer, head in ((7, 3), (7, 9), (8, 6), (8, 10)):
            model.transformer.h[layer].attn.c_proj.weight[64 * head : 64 * (head + 1)] *= scale
    return model.eval()


def save_planted(folder, **settings):
    planted_model(**settings).save_pretrained(folder)
    planted_tokenizer().save_pretrained(folder)
    return folder


def planted_task(held_out_words=NAMES, related_words=NAMES, n=48):
    """Say the name in the prompt again. With PETS for the other words, the planted circuit does not carry them."""

    def template(text, slot="X", **fields):
        other = slot.replace("X", "Y")
        return {
            "clean": text.replace("#", f"{{{slot}}}"),
            "corrupt": text.replace("#", f"{{{other}}}"),
            "answer": f" {{{slot}}}",
            "wrong": f" {{{other}}}",
            **fields,
        }

    words = {"X": NAMES, "Y": NAMES, "T": THINGS}
    related = Task.from_templates(
        [template("meet # of {T} then greet")],
        words=words | {"X": related_words, "Y": related_words},
        n=40,
        name="greeting",
    )
    return Task.from_templates(
        [
            template("ask # about {T} then thank"),
            template("please tell # about {T} then thank"),
            template("about {T} call # then thank", "X2", split="test"),
        ],
        words=words | {"X2": held_out_words, "Y2": held_out_words},
        n=n,
        name="thanking",
        related=[related],
    )
