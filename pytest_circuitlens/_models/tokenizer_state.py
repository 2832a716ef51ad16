"""What is read from a tokenizer to notice a change to it, and to find its start token."""

from typing import Any

# Most changes to a tokenizer alter how this is split.
PROBE_TEXT = "When Zoë paid $1,024.50, THE café\nclosed."


def tokenizer_stamp(tokenizer: Any) -> object:
    """A cheap value that changes when the user changes the tokenizer's behaviour."""
    if tokenizer is None:
        return None
    template, specials = getattr(tokenizer, "chat_template", None), tokenizer.special_tokens_map
    specials = {name: token for name, token in specials.items() if name != "pad_token"}  # claims never use it
    return len(tokenizer), tokenizer.encode(PROBE_TEXT), repr(template), repr(specials)


def start_and_end_ids(tokenizer: Any) -> list[int | None]:
    """The ids of the tokenizer's start and end tokens, with None for one that is not in its vocabulary."""
    if tokenizer is None:
        return [None, None]
    named = (
        (getattr(tokenizer, f"{end}_token"), getattr(tokenizer, f"{end}_token_id")) for end in ("bos", "eos")
    )
    return [
        number if token and tokenizer.convert_ids_to_tokens(number) == str(token) else None
        for token, number in named
    ]
