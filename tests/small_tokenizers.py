"""Tokenizers of the two common families, trained on a few sentences so that tests need no download."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from pytest_circuitlens._prompts.tokenising import Vocabulary

START = "<s>"
_TEXT = [
    "When Mary and John went to the store, John gave a drink to Mary a Tom Anna Paul",
    "Mary\nJohn\ning\nThe walk was in 17 or 7\n32\n33\n(C\nE\nO",
]


@cache
def vocabulary(family="bytes", *, digits=False, adds_start=False, context=64):
    """`bytes` is like GPT-2's; `pieces` is like SentencePiece, which puts a space before every text."""
    core = Tokenizer(models.BPE(unk_token=None if family == "bytes" else "<unk>"))
    if family == "bytes":
        first, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        first, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        alphabet = list("0123456789")
    apart = [pre_tokenizers.Digits(individual_digits=True)] * digits
    core.pre_tokenizer = pre_tokenizers.Sequence([first, *apart])
    trainer = trainers.BpeTrainer(
        special_tokens=[START, "<unk>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(
        _TEXT if family == "bytes" else [line.replace("\n", " ") for line in _TEXT], trainer
    )
    if adds_start:
        core.post_processor = processors.TemplateProcessing(single=f"{START} $A", special_tokens=[(START, 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token=START, unk_token="<unk>")
    return Vocabulary(tokenizer, len(tokenizer), context, 0, "the small model")
