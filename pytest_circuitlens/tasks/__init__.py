"""Built-in tasks from the interpretability literature, such as `tasks.ioi()`.

Most choose their words once they know the model's tokenizer, so they also run on models other than GPT-2. The wording
is this project's own, so figures differ somewhat from the papers'. `circuits` has the published circuits for them.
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
