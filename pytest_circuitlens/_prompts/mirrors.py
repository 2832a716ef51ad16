"""Mirror images: two rows that are each other with `clean` and `corrupt` swapped.

Such rows are made of the same two texts, so they are not independent evidence. The bootstrap resamples them together,
and no split puts them on different sides.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence, Set

from .._digest import digest
from .._spec.prompt import Prompt

Ids = tuple[int, ...]


def mirrors_of(prompts: Sequence[Prompt]) -> dict[Ids, Ids]:
    """Map each clean prompt that has a mirror image to that image's clean prompt.

    A prompt gets at most one. Following every link would join a table of all pairs of names into a single unit.
    """
    pairs = {(prompt.clean_ids, prompt.corrupt_ids) for prompt in prompts if prompt.corrupt_ids}
    mirrors: dict[Ids, Ids] = {}
    for clean, corrupt in sorted(pairs):
        if clean != corrupt and (corrupt, clean) in pairs and clean not in mirrors and corrupt not in mirrors:
            mirrors[clean], mirrors[corrupt] = corrupt, clean
    return mirrors


def units_of_prompts(prompts: Sequence[Prompt]) -> list[Ids]:
    """A key for each row, which is the same for repeats of a prompt and for its mirror image."""
    mirrors = mirrors_of(prompts)
    return [min(prompt.clean_ids, mirrors.get(prompt.clean_ids, prompt.clean_ids)) for prompt in prompts]


def to_remember(prompts: Sequence[Prompt]) -> frozenset[str]:
    """What a ranking keeps of its prompts: the identity of each, and a hash that its mirror image has too.

    A prompt with several corrupt prompts has no one mirror image, so it gets no such hash.
    """
    pairs = {(prompt.clean_ids, prompt.corrupt_ids): prompt for prompt in prompts if prompt.corrupt_ids}
    partners = Counter(clean for clean, _ in pairs)
    hashes = (_of_pair(prompt) for prompt in pairs.values() if partners[prompt.clean_ids] == 1)
    return frozenset(hashes).union(*(prompt.identities for prompt in prompts))


def is_among(prompt: Prompt, remembered: Set[str]) -> bool:
    """Whether the prompt, or its mirror image, chose or fitted the circuit."""
    return not remembered.isdisjoint([*prompt.identities, _of_pair(prompt)])


def _of_pair(prompt: Prompt) -> str:
    return digest(sorted(repr(prompt.fields.get(side)) for side in ("clean", "corrupt")))[:16]
