"""Built-in tasks. Each chooses its words when it meets a tokenizer, so it runs on other models than GPT-2.

Each takes `n` prompts and a `seed`, and all but `plain_text` take `held_out` more (by default half of `n`).
"""

from ._acronyms import acronyms
from ._induction import induction
from ._ioi import copy_suppression, ioi
from ._numbers import greater_than, sequence_continuation
from ._plain_text import plain_text
from ._syntax import agreement, reflexives

__all__ = [
    "acronyms",
    "agreement",
    "copy_suppression",
    "greater_than",
    "induction",
    "ioi",
    "plain_text",
    "reflexives",
    "sequence_continuation",
]
