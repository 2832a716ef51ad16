"""Leaving out prompts that are no evidence: those that chose the circuit, and held-out copies of judged ones."""

from __future__ import annotations

from collections.abc import Sequence

from .._errors import Inconclusive, counted
from .._prompts.mirrors import is_among
from .._spec.prompt import Prompt
from .sample import FEWEST_PROMPTS

Kept = tuple[tuple[Prompt, ...], list[str]]  # the prompts to judge, and a note if any were left out


def is_mostly_new(prompts: Sequence[Prompt], seen: frozenset[str]) -> bool:
    """Whether over half of the distinct prompts are not among those that chose the circuit."""
    is_new = {prompt.identity: not is_among(prompt, seen) for prompt in prompts}
    return 2 * sum(is_new.values()) > len(is_new)


def mostly_new(prompts: tuple[Prompt, ...], seen: frozenset[str], name: str) -> Kept:
    """Drop the prompts that chose the circuit, since two random draws can overlap by chance.

    If half or more did, all stay, and the verdict gets the flag in_sample.
    """
    new = tuple(prompt for prompt in prompts if not is_among(prompt, seen)) if seen else prompts
    if len(new) == len(prompts) or not is_mostly_new(prompts, seen):
        return prompts, []
    return new, [
        f"The circuit was fitted or chosen on {len(prompts) - len(new):,} of {name}, so it is judged on the "
        f"{counted(len(new), 'new prompt')} alone."
    ]


def repeats_removed(prompts: Sequence[Prompt], judged: Sequence[Prompt]) -> tuple[Prompt, ...]:
    """The prompts that are neither a judged prompt nor its mirror image, ignoring a start token."""

    def texts(prompt: Prompt) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return prompt.clean_ids[prompt.start_tokens :], (prompt.corrupt_ids or ())[prompt.start_tokens :]

    known = {texts(prompt)[0] for prompt in judged}
    mirrored = {texts(prompt)[::-1] for prompt in judged}
    return tuple(
        prompt for prompt in prompts if texts(prompt)[0] not in known and texts(prompt) not in mirrored
    )


def without_repeats(prompts: tuple[Prompt, ...], judged: Sequence[Prompt], name: str, other: str) -> Kept:
    kept = repeats_removed(prompts, judged)
    if len(kept) == len(prompts):
        return prompts, []
    found = f"Of {name}, {len(prompts) - len(kept):,} of {len(prompts):,} repeat {other}"
    if (left := len({prompt.clean_ids for prompt in kept})) < FEWEST_PROMPTS:
        raise Inconclusive(
            f"{found}. That leaves {counted(left, 'distinct prompt')}, too few to show that the circuit "
            f"generalises. Give at least {FEWEST_PROMPTS} that are new."
        )
    return kept, [f"{found}, and were left out."]
