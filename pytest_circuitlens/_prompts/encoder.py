"""Text to tokens: prompts in batches, and answers with the checks on their spaces."""

from __future__ import annotations

import bisect
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from .._errors import brief, first_few
from .columns import RowFault

_BATCH = 2048
_TAIL = re.compile(r"\s*\S+\s*\Z")


class NoLeadingSpace(RowFault):
    """An answer looks like a new word, and has no space before it."""


class Encoder:
    """One tokenizer, with what it has worked out so far. It never adds a special token."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._ids: dict[str, tuple[int, ...]] = {}
        self._ends: dict[str, list[int]] = {}
        self._alone: dict[str, int | None] = {}

    def prepare(self, texts: Iterable[str], *, offsets: bool = False) -> None:
        offsets = offsets and getattr(self._tokenizer, "is_fast", False)
        known = self._ends if offsets else self._ids
        new = [text for text in dict.fromkeys(texts) if text not in known]
        for start in range(0, len(new), _BATCH):
            batch = new[start : start + _BATCH]
            encoded = self._tokenizer(
                batch,
                add_special_tokens=False,
                return_attention_mask=False,
                return_offsets_mapping=offsets,
                verbose=False,
            )
            self._ids.update(zip(batch, map(tuple, encoded["input_ids"]), strict=True))
            if offsets:
                ends = ([end for _, end in spans] for spans in encoded["offset_mapping"])
                self._ends.update(zip(batch, ends, strict=True))

    def ids(self, text: str) -> tuple[int, ...]:
        if text not in self._ids:
            self.prepare([text])
        return self._ids[text]

    def text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def spelling(self, ids: tuple[int, ...]) -> str | None:
        """The text that has these ids, if one has. A model's vocabulary may be larger than its tokenizer's."""
        text = self.text(ids) if max(ids) < self._size else ""
        return next((one for one in (text.lstrip(), text) if one and self.ids(one) == ids), None)

    @cached_property
    def _size(self) -> int:
        return len(self._tokenizer)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's text. Decoded after another token, since SentencePiece drops a first space."""
        anchor = self.ids("a")[-1:]
        skipped = len(self.text(anchor))
        return [self.text([*anchor, token])[skipped:] for token in ids]

    def shown(self, ids: Sequence[int]) -> str:
        return f"[{first_few([repr(piece) for piece in self.pieces(ids[:200])], 40)}]"

    def spells_one_text(self, ids: Sequence[int]) -> bool:
        """Whether these are the very tokens that their text, taken together, is split into."""
        return any(self.ids(text) == tuple(ids) for text in (self.text(ids), "".join(self.pieces(ids))))

    def token_holding(self, text: str, index: int) -> int:
        if text in self._ends:
            return min(bisect.bisect_right(self._ends[text], index), len(self._ends[text]) - 1)
        ids = self.ids(text)
        return bisect.bisect_right(range(1, len(ids)), index, key=lambda count: len(self.text(ids[:count])))

    def answer_ids(
        self, prompt: str, answer: str, wanted: str, *, opens_turn: bool = False
    ) -> tuple[int, ...]:
        """`answer` after `prompt`, which is empty for a prompt of ids: its "one" token, its "first" or "all"."""
        if prompt and not opens_turn and answer[0].isalnum() and self._lacks_space(prompt, answer):
            raise NoLeadingSpace(
                f"the answer {answer!r} has no leading space, so the text would run on as "
                f"{self.shown(self.ids(_tail(prompt) + answer))}. Write {' ' + answer!r}; a spreadsheet may "
                "have stripped the space. If it does continue the word, give its token id as correct_idx."
            )
        if answer.startswith("  ") and answer.strip() and self._single(answer) is None:
            raise RowFault(
                f"the answer {brief(answer)} begins with two spaces. Leave the space out of the words, or of "
                "the template."
            )
        ids = self._after(prompt, answer)
        scored = ids if wanted == "all" else ids[:1]
        if not ids or (self._tokenizer.unk_token_id in scored and answer != self._tokenizer.unk_token):
            raise RowFault(f"the tokenizer has no token for the answer {brief(answer)}. Use another word.")
        if len(ids) > 1 and wanted == "one":
            raise RowFault(
                f"the answer {brief(answer)} is {len(ids)} tokens, {self.shown(ids)}. Use a word of one "
                'token, or give the task answer_tokens="all" (answer_tokens="first" scores only its first).'
            )
        if wanted == "first" and len(ids) > 1 and not self.text(ids[:1]).strip():
            raise RowFault(
                f"the answer {brief(answer)} is {self.shown(ids)}, so its first token is only a space. "
                "Move the space to the end of the prompt."
            )
        return scored

    def prepare_joins(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Tokenise at once what `before` will ask of these prompts and answers."""
        tails = ((_tail(prompt), answer) for prompt, answer in pairs if _may_change(prompt, answer))
        self.prepare(text for tail, answer in tails for text in (tail, tail + answer))

    def before(self, prompt: str, answers: Sequence[str | int]) -> tuple[str, tuple[int, ...]]:
        """The prompt's tokens as they are when an answer follows, and the text whose first tokens those are.

        GPT-2 has one token for two line breaks at the end of a text, and two tokens for them before a word.
        """
        tail = _tail(prompt)
        endings: dict[tuple[int, ...], str] = {}  # the tail's tokens -> an answer that gives them
        for answer in answers:
            text = answer if isinstance(answer, str) else self.pieces([answer])[0]
            if not _may_change(prompt, text):
                endings.setdefault((), text)
                continue
            ending = self._ending(tail, text)
            if ending is None and text.isspace():  # as it stands in running text
                ending = self._ending(tail, text := f"{text}a")
            if prompt.endswith(" ") and (ending is None or text.startswith(" ")):
                raise RowFault(
                    f"the prompt ends in a space, as {self.shown(self.ids(tail))}, and this tokenizer joins a "
                    f"space to the word after it. End the prompt at {tail.strip()!r} and write the answer as "
                    f"{' ' + text.lstrip()!r}."
                )
            if ending is None and (isinstance(answer, str) or prompt[-1].isspace()):
                raise self._merging(tail, text)
            endings.setdefault(() if ending in (None, self.ids(tail)) else ending or (), text)
        if len(endings) > 1:
            first, second, *_ = endings.values()
            raise RowFault(
                f"the prompt's last tokens depend on the answer: {self.shown(self.ids(tail + first))} or "
                f"{self.shown(self.ids(tail + second))}. Begin all answers alike, with a space or without."
            )
        if not any(endings):
            return prompt, self.ids(prompt)
        ((ending, text),) = endings.items()
        return prompt + text, self.ids(prompt + text)[: len(ending) - len(self.ids(tail + text))]

    def keeps_apart(self, prompt: str, answer: str) -> bool:
        return self._ending(_tail(prompt), answer) is not None

    def _ending(self, tail: str, answer: str) -> tuple[int, ...] | None:
        """The tokens of `tail` in the joined text, or None if one token holds some of each."""
        alone, joined = self.ids(tail), self.ids(tail + answer)
        if joined[: len(alone)] == alone:
            return alone
        starts = (joined[:count] for count in range(1, min(len(joined), len(tail.encode()) + 2)))
        return next((ids for ids in starts if self.text(ids) == self.text(alone)), None)

    def _merging(self, tail: str, answer: str) -> RowFault:
        return RowFault(
            f"the answer {brief(answer)} merges with the end of the prompt, as {self.shown(self.ids(tail + answer))}. "
            "End the prompt where a token ends, and move the rest to the answer."
        )

    def _single(self, answer: str) -> int | None:
        """The one token that spells `answer`, if there is one."""
        if answer not in self._alone:
            ids = self.ids(answer)
            self._alone[answer] = ids[0] if len(ids) == 1 and self.pieces(ids) == [answer] else None
        return self._alone[answer]

    def _after(self, prompt: str, answer: str) -> tuple[int, ...]:
        if (token := self._single(answer)) is not None:
            return (token,)
        tail = _tail(prompt) or "a"
        ending = self._ending(tail, answer)
        if ending is not None and (ending == self.ids(tail) or _may_change(prompt, answer)):
            return self.ids(tail + answer)[len(ending) :]
        if len(self.ids(answer)) > 1 and "".join(self.pieces(self.ids(answer))) == answer:
            return self.ids(answer)
        raise self._merging(tail, answer)

    def _lacks_space(self, prompt: str, answer: str) -> bool:
        """Whether `answer` looks like a new word. Word endings, acronyms and digits after digits do not."""
        last = prompt[-1]
        if last.isdigit() and answer[0].isdigit():
            return False
        if not (last.isalnum() or last in ",.;:!?") or not _is_spaced_script(answer[0]):
            return False
        if last.isupper() and answer.isupper():
            return False
        word = _tail(prompt).strip()
        if word + answer in prompt:
            return False
        if self._single(answer) is not None and len(self._after(prompt, " " + answer)) > 1:
            return False
        return last.isalpha() or f" {answer}" in prompt or (len(answer) > 1 and answer.istitle())


def _may_change(prompt: str, answer: str) -> bool:
    """Whether the joined text decides the prompt's last tokens.

    A new word changes none. A word or number that the answer completes, as in "17" and "32", is cut on purpose.
    """
    if not prompt or not answer or (prompt[-1].isalnum() and answer[0].isalnum()):
        return False
    return prompt[-1].isspace() or answer[0] != " "


def _tail(prompt: str) -> str:
    """The last word with its spaces: all of a prompt that can change how an answer is tokenised."""
    match = _TAIL.search(prompt[-100:])
    return match[0] if match else prompt[-100:]


def _is_spaced_script(character: str) -> bool:
    unspaced = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
    return not unicodedata.name(character, "").startswith(unspaced)
