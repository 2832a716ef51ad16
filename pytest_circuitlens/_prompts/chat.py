"""A prompt as a turn of a conversation, in the tokenizer's own template."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from .._errors import brief, gist
from .rows import RowFault, own_text

_MARK = "\ue000\ue001"  # private-use characters, which no template writes
_TODAY = datetime(2025, 1, 1)  # some templates write the date, and a claim must be the same tomorrow
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    system: str | None

    def text(self, prompt: Any, prefill: Any) -> str:
        """What the model reads: the conversation, the opening of the assistant's turn, and the prefill."""
        if not isinstance(prefill, str):
            raise RowFault(
                f"its prefill is {brief(prefill)}. Give the text that begins the assistant's turn."
            )
        return self._rendered(self._messages(prompt)) + prefill

    def offset(self, prompt: Any) -> int:
        """Where the user's own text begins in `text`. A template may trim it."""
        messages, own = self._messages(prompt), own_text(prompt)
        last = max(number for number, message in enumerate(messages) if message["content"] == own)
        marked = [
            message | {"content": _MARK} if n == last else message for n, message in enumerate(messages)
        ]
        start = self._rendered(messages).find(own.strip(), max(self._rendered(marked).find(_MARK), 0))
        if start < 0:
            raise RowFault("the chat template rewrites its text, so its positions are lost. Leave them out.")
        return start - (len(own) - len(own.lstrip()))

    def _messages(self, prompt: Any) -> list[dict[str, Any]]:
        if isinstance(prompt, list) and not isinstance(prompt[0], dict):
            raise RowFault("it is token ids, which a chat template cannot wrap. Give text, or chat=False.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system})
        return messages

    def _rendered(self, messages: list[dict[str, Any]]) -> str:
        from jinja2 import TemplateError

        template = _DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), self.tokenizer.get_chat_template())
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True, chat_template=template
                )
            )
        except TemplateError as error:
            raise RowFault(
                f"the chat template refuses it ({gist(error)}). Change its roles, or system."
            ) from None
