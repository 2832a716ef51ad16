"""Rows with named slots, the words that fill them, and a seeded, balanced way to draw prompts."""

from __future__ import annotations

import itertools
import random
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import ClaimError, brief, suggestion
from .columns import TOKEN_FIELDS, RowFault, field_names
from .rows import as_builtin, as_list, is_conversation, is_text, own_text, split_named

MAX_TEMPLATES = 1_000
MAX_SLOTS = 500
MAX_WORDS = 100_000
# A small file could otherwise ask for more text than memory holds.
MAX_ROW_SIZE, MAX_GENERATED_SIZE = 1_000_000, 200_000_000
_SLOT = re.compile(r"\{\{|\}\}|\{([^\W\d]\w*)(?:\.(\w+))?\}")
_TRIES_FOR_A_NEW_PROMPT = 20


@dataclass(frozen=True, eq=False)
class Template:
    """One row with slots. Slots that share a word list share the same tuple."""

    fields: Mapping[str, Any]
    words: Mapping[str, tuple[Any, ...]]  # the slots that draw a word, those of `clean` first
    repeats: Mapping[str, str]  # a slot -> the slot whose word it takes
    size: int  # about the most characters that a row can have

    @property
    def held_out(self) -> bool:
        return self.fields.get("split") == "test"

    def draw(self, pick: Callable[[int], int]) -> dict[str, Any]:
        """A row. `pick(count)` chooses one of the `count` words that no other slot has taken."""
        picks: dict[str, int] = {}
        for slot, words in self.words.items():
            taken = sorted(self.taken(slot, picks))
            index = pick(len(words) - len(taken))
            for other in taken:
                index += other <= index
            picks[slot] = index
        return self.fill(picks)

    def taken(self, slot: str, picks: Mapping[str, int]) -> list[int]:
        return [index for other, index in picks.items() if self.words[other] is self.words[slot]]

    def chosen(self, picks: Mapping[str, int]) -> dict[str, Any]:
        drawn = {slot: self.words[slot][index] for slot, index in picks.items()}
        return drawn | {slot: drawn[source] for slot, source in self.repeats.items()}

    def fill(self, picks: Mapping[str, int]) -> dict[str, Any]:
        """The row with the word at each slot's index, and a position for each slot of `clean`."""
        chosen = self.chosen(picks)
        texts = (*TOKEN_FIELDS, "prefill", "system") if is_text(self.fields["clean"]) else ()
        # In a text prompt the word 7 is the text "7", never the token with that id.
        row = {field: _filled(value, chosen, as_text=field in texts) for field, value in self.fields.items()}
        given = row.get("positions", {})
        if isinstance(given, dict):
            row["positions"] = {**_positions(self.fields["clean"], chosen), **given}
        return row


def checked_templates(
    templates: Any, words: Any, source: str, own: Collection[str] = ()
) -> tuple[Template, ...]:
    if isinstance(templates, Mapping):
        templates = [templates]
    if not isinstance(templates, list | tuple) or not 0 < len(templates) <= MAX_TEMPLATES:
        raise ClaimError(
            f"{source}: give a list of 1 to {MAX_TEMPLATES:,} templates, each like "
            "{'clean': 'A {pet} is a', 'answer': ' {pet}'}."
        )
    lists = _WordLists()
    checked = []
    try:
        place = "words"
        shared = lists.read(words)
        for number, template in enumerate(templates, 1):
            place = f"template {number}"
            checked.append(_template(template, place, shared, lists, own))
    except RowFault as fault:
        raise ClaimError(f"{source}, {place}: {fault}") from None
    except RecursionError:
        raise ClaimError(f"{source}, {place}: its values are nested too deeply. Flatten them.") from None
    if all(template.held_out for template in checked):
        raise ClaimError(f"{source}: every template is held out. Take 'split': 'test' off some of them.")
    return tuple(checked)


def generate(
    templates: Sequence[Template], n: int, held_out: int, seed: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows with their places. Each side has its own stream, so a change of `n` keeps the held-out rows."""
    if (n + held_out) * max(template.size for template in templates) > MAX_GENERATED_SIZE:
        raise ClaimError(
            f"{n + held_out:,} rows from these templates could take over {MAX_GENERATED_SIZE:,} characters, "
            "the limit. Generate fewer, or shorten the templates."
        )
    for is_held_out, count in ((False, n), (True, held_out)):
        side = [(i, template) for i, template in enumerate(templates, 1) if template.held_out == is_held_out]
        # The mean of a group of one prompt is that prompt, so a template is used twice or not at all.
        side = side[: max(1, count // 2)]
        dealt = deal([template for _, template in side], f"{seed} {is_held_out}")
        for index, (at, picks) in enumerate(itertools.islice(dealt, count if side else 0), 1):
            number, template = side[at]
            yield f"prompt {index} (template {number})", template.fill(picks)


def deal(templates: Sequence[Template], seed: str) -> Iterator[tuple[int, dict[str, int]]]:
    """Without end, each template's index in turn, with words that make a new prompt where they can.

    Each slot is dealt its words from a shuffled deck, so that all come up equally often.
    """
    rng = random.Random(seed)
    decks: dict[tuple[str, int], list[int]] = {}
    seen: set[str] = set()
    exhausted: set[Template] = set()
    for index, template in itertools.cycle(enumerate(templates)):
        for _ in range(1 if template in exhausted else _TRIES_FOR_A_NEW_PROMPT):
            picks: dict[str, int] = {}
            for slot, words in template.words.items():
                deck, taken = decks.setdefault((slot, id(words)), []), template.taken(slot, picks)
                if all(card in taken for card in deck):
                    deck[:0] = rng.sample(range(len(words)), len(words))
                picks[slot] = deck.pop(next(at for at in reversed(range(len(deck))) if deck[at] not in taken))
            clean = repr(_filled(template.fields["clean"], template.chosen(picks), as_text=False))
            if clean not in seen:
                break
        else:
            exhausted.add(template)
        seen.add(clean)
        yield index, picks


class _WordLists:
    """The lists of one task. Equal lists become one tuple, which is how slots come to share it."""

    def __init__(self) -> None:
        self._lists: dict[frozenset[str], tuple[Any, ...]] = {}
        self._longest: dict[tuple[int, str | None], int] = {}

    def read(self, words: Any) -> dict[str, Any]:
        """Each slot's words without repeats, or the slot that it repeats."""
        if not isinstance(words, Mapping) or len(words) > MAX_SLOTS:
            raise RowFault(
                f"give up to {MAX_SLOTS} slots a list of words each, like {{'pet': ['cat', 'dog']}}."
            )
        return {
            slot: given if isinstance(given, str) else self._shared(slot, given)
            for slot, given in words.items()
        }

    def longest(self, words: tuple[Any, ...], slot: str, part: str | None) -> int:
        """The most characters that `{slot}` or `{slot.part}` can stand for, if it fits every word."""
        if (id(words), part) not in self._longest:
            for word in words:
                if isinstance(word, dict) != bool(part) or (part and part not in word):
                    raise RowFault(
                        f"{{{slot}{f'.{part}' if part else ''}}} does not fit the word {brief(word)}. Write "
                        f"{{{slot}}} for a plain word, and {{{slot}.key}} for a mapping with that key."
                    )
            self._longest[id(words), part] = max(len(str(word[part] if part else word)) for word in words)
        return self._longest[id(words), part]

    def _shared(self, slot: str, given: Any) -> tuple[Any, ...]:
        if isinstance(given, range):
            given = given[: MAX_WORDS + 1]
        listed = as_builtin(sorted(given, key=repr) if isinstance(given, set | frozenset) else given)
        if not isinstance(listed, list) or not 0 < len(listed) <= MAX_WORDS:
            raise RowFault(f"give the slot {slot!r} a list of 1 to {MAX_WORDS:,} words, or a slot to repeat.")
        distinct = {repr(word): word for word in listed}
        return self._lists.setdefault(frozenset(distinct), tuple(distinct.values()))


def _template(
    given: Any, name: str, shared: dict[str, Any], lists: _WordLists, own: Collection[str]
) -> Template:
    if not isinstance(given, Mapping):
        raise RowFault(f"{brief(given)} is not a row. Write {{'clean': ..., 'answer': ...}}.")
    fields = {field: as_builtin(given[key]) for field, key in field_names(list(given), {}, own)}
    known = shared | lists.read(fields.pop("words", {}))
    fields.setdefault("group", name)
    if fields.get("split") and not any(_slots(fields["split"])):
        fields["split"] = split_named(fields["split"])
    if "clean" not in fields:
        raise RowFault("it has no 'clean'. Add the prompt, with its slots in braces.")
    words, repeats, size = {}, {}, len(repr(fields))
    for (slot, part), count in Counter(match.groups() for match in _slots(list(fields.values()))).items():
        source = _source(slot, known)
        words[source] = known[source]
        if source != slot:
            repeats[slot] = source
        size += count * lists.longest(known[source], slot, part)
    if size > MAX_ROW_SIZE:
        raise RowFault(f"its longest words make a row of over {MAX_ROW_SIZE:,} characters. Shorten them.")
    for listed in words.values():
        sharing = [slot for slot in words if words[slot] is listed]
        if len(sharing) > len(listed):
            raise RowFault(
                f"the slots {', '.join(sharing)} share a list and so get different words, but it has only "
                f"{len(listed)}. Add words."
            )
    return Template(fields, words, repeats, size)


def _source(slot: str, known: Mapping[str, Any]) -> str:
    """The slot whose list gives this one its word."""
    chain = [slot]
    while isinstance(known.get(chain[-1]), str):
        if known[chain[-1]] not in known or known[chain[-1]] in chain:
            raise RowFault(
                f"the slot {chain[-1]!r} repeats {brief(known[chain[-1]])}, which is no slot with words of "
                "its own. Name such a slot, or give a list of words."
            )
        chain.append(known[chain[-1]])
    if chain[-1] not in known:
        hint = suggestion(slot, map(str, known)) if known else "Add them to words."
        raise RowFault(f"there are no words for the slot {{{slot}}}. {hint} For a brace itself, write two.")
    return chain[-1]


def _slots(value: Any) -> Iterator[re.Match[str]]:
    if isinstance(value, str):
        yield from (match for match in _SLOT.finditer(value) if match[1])
    elif isinstance(value, list):
        for item in value:
            yield from _slots(item.get("content") if isinstance(item, dict) else item)


def _word(match: re.Match[str], chosen: Mapping[str, Any]) -> Any:
    if not match[1]:
        return match[0][0]
    return chosen[match[1]][match[2]] if match[2] else chosen[match[1]]


def _filled(value: Any, chosen: Mapping[str, Any], *, as_text: bool) -> Any:
    """A value that is one slot alone takes the word as it is, which may be an id or a list."""
    if isinstance(value, list):
        parts = (_filled(item, chosen, as_text=as_text) for item in value)
        return [item for part in parts for item in as_list(part)]
    if isinstance(value, dict) and "content" in value:  # a message
        return value | {"content": _filled(value["content"], chosen, as_text=True)}
    if not isinstance(value, str):
        return value
    if whole := _SLOT.fullmatch(value):
        word = _word(whole, chosen)
        if not as_text:
            return word
        return [str(item) for item in word] if isinstance(word, list) else str(word)
    return _SLOT.sub(lambda match: str(_word(match, chosen)), value)


def _positions(clean: Any, chosen: Mapping[str, Any]) -> dict[str, int]:
    """Where each slot and each key first stands: the index of a first character, or of an id."""
    found: dict[str, int] = {}
    if is_conversation(clean):
        clean = own_text(clean)
    if isinstance(clean, str):
        shift = 0
        for match in _SLOT.finditer(clean):
            word = str(_word(match, chosen))
            if match[1] and word.strip():
                for name in filter(None, match.groups()):
                    found.setdefault(name, match.start() + shift + len(word) - len(word.lstrip()))
            shift += len(word) - len(match[0])
    elif isinstance(clean, list):
        index = 0
        for item in clean:
            if isinstance(item, str) and (whole := _SLOT.fullmatch(item)) and whole[1]:
                for name in filter(None, whole.groups()):
                    found.setdefault(name, index)
            index += len(_filled([item], chosen, as_text=False))
    found.pop("end", None)  # always the last token
    return found
