"""Small chat templates with the traits of published ones, and a tokenizer for each."""

import copy
from dataclasses import replace

from tests.small_tokenizers import vocabulary


def template(reply="", opening="", turn="{{ m.content | trim }}", which="true"):
    """`reply` stands before each message of the assistant's, and `opening` where a new one is asked for."""
    return (
        f"{{{{ bos_token }}}}{{% for m in messages if {which} %}}<|{{{{ m.role }}}}|>"
        f"{{% if m.role == 'assistant' %}}{reply}{{% endif %}}{turn}<|end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|assistant|>{opening}{{% endif %}}"
    )


PLAIN = template()
CHANNEL = template(reply="<|channel|>final<|message|>")
SPACED = template(reply=" ")
ALWAYS_THINKS = template(opening="<think>")
MAY_THINK = template("<think></think>", "<think>{{ '</think>' if enable_thinking is false else '' }}")
EMPTY_THOUGHT = template(reply="<think></think>")
NO_SYSTEM = template(which="m.role in ('user', 'assistant')")
ALL = [PLAIN, CHANNEL, SPACED, ALWAYS_THINKS, MAY_THINK, EMPTY_THOUGHT]
ASKED = "John gave a drink to"


def words_for(text, **traits):
    tokenizer = copy.deepcopy(vocabulary(**traits).tokenizer)
    tokenizer.add_tokens(["<|user|>", "<|assistant|>", "<|end|>", "<think>", "</think>"])
    tokenizer.chat_template = text
    return replace(vocabulary(), tokenizer=tokenizer, size=len(tokenizer), context=200)


def said(*turns):
    return [{"role": role, "content": content} for role, content in turns]
