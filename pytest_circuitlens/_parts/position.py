"""Position: a token of each prompt, by name or by index."""

from __future__ import annotations

import re
from typing import NamedTuple

from .._errors import ClaimError, brief

_POSITION = re.compile(r"([^\W\d]\w*)(?: ?([+-]) ?([0-9]{1,6}))?|([0-9]{1,6})")


class Position(NamedTuple):
    """A token: `offset` after a named one, or with no name, counted from the first after the start token."""

    name: str
    offset: int = 0

    def __str__(self) -> str:
        if not self.name:
            return str(self.offset)
        return f"{self.name}{self.offset:+d}" if self.offset else self.name


END = Position("end")


def parse_position(text: str, name: str) -> Position:
    """`text` is what follows the '@' in a part's `name`."""
    match = _POSITION.fullmatch(text)
    if not match:
        raise ClaimError(
            f"{brief(name)} has no position after its '@'. Write a name (@end, @S2), a name and an "
            "offset in tokens (@S1+1), or an index from 0 (@4)."
        )
    label, sign, offset, index = match.groups()
    return Position(label, int(sign + offset) if offset else 0) if label else Position("", int(index))
