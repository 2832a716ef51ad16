"""A probe's data: the block to probe, and prompts that are labelled by one variable. It imports no torch."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence

from .._deferred import np
from .._errors import ClaimError, brief, counted, first_few, suggestion
from .._parts.node import Node
from .._parts.part import Member
from .._parts.shape import Shape
from .._prompts.mirrors import mirrors_of
from .._spec.part_set import PartSet
from .._spec.prompt import Prompt, TaskPrompts

# Training prompts for each label, since the loss pulls each towards another with its label.
FEWEST_A_LABEL = 2


def block_of(circuit: PartSet, shape: Shape) -> Node:
    """The block that this circuit consists of: all of one layer's heads, or one MLP."""
    members = set(circuit.members)
    for layer in range(shape.layers):
        if members == {Member(Node("mlp", layer))}:
            return Node("mlp", layer)
        if members == {Member(Node("head", layer, head)) for head in range(shape.heads)}:
            return Node("attn", layer)
    raise ClaimError(
        f"Probing is about one whole block, and the circuit is {first_few(circuit.names) or 'empty'}. "
        "Name one layer's attention, like ['attn6'], or one MLP, like ['m6'], with no position."
    )


class Examples:
    """The distinct prompts with the indices of their labels. The training prompts come first."""

    def __init__(self, resolved: TaskPrompts, variable: object, task: str, seed: int) -> None:
        """Hold out the task's own held-out prompts, or a seeded third if it has none."""
        _check_variable([*resolved.prompts, *resolved.held_out], variable, task)
        train, test = (_distinct(side, str(variable)) for side in (resolved.prompts, resolved.held_out))
        notes = []
        if not test:
            test = _third(train, seed)
            notes.append(f"The task has no held-out prompts, so a seeded third ({len(test):,}) was held out.")
        elif repeated := len({p.clean_ids for p, _ in train} & {p.clean_ids for p, _ in test}):
            notes.append(f"Training leaves out {counted(repeated, 'prompt')} that the task also holds out.")
        held_out = {prompt.clean_ids for prompt, _ in test}
        train = [(prompt, name) for prompt, name in train if prompt.clean_ids not in held_out]

        names = sorted(
            {name for _, name in train + test}, key=lambda name: (len(name) if name.isdigit() else 0, name)
        )
        _check_counts(names, Counter(name for _, name in train), variable, task)
        if len({name for _, name in test}) < 2:
            raise ClaimError(
                f"The held-out prompts of the task {task!r} do not have two values of {variable!r}, so "
                "they cannot test a probe. Hold out prompts with each value."
            )
        index = {name: number for number, name in enumerate(names)}
        self.names = tuple(names)  # of the labels
        self.prompts = tuple(prompt for prompt, _ in train + test)
        self.labels = np.array([index[name] for _, name in train + test])
        self.trained_on = len(train)
        self.notes = tuple(notes)
        self.held_out = self.prompts[self.trained_on :]
        self.trained_labels, self.held_out_labels = np.split(self.labels, [self.trained_on])


def _check_variable(prompts: Sequence[Prompt], variable: object, task: str) -> None:
    fields = sorted({name for prompt in prompts for name in prompt.fields})
    if not isinstance(variable, str) or variable not in fields:
        raise ClaimError(
            f"The prompts of the task {task!r} have no field {brief(variable)} to probe for. "
            f"Give each row its value of the variable, or name another field as `variable`. "
            f"{suggestion(variable, fields)}"
        )
    # pandas writes an empty cell as NaN, which is the only value that differs from itself.
    values = [prompt.fields.get(variable) for prompt in prompts]
    if blank := [repr(p) for p, v in zip(prompts, values, strict=True) if v is None or v == "" or v != v]:
        raise ClaimError(
            f"The task {task!r} has {counted(len(blank), 'prompt')} with no {variable!r}: "
            f"{first_few(blank, 3)}. Give every row a value."
        )


def _distinct(prompts: Sequence[Prompt], variable: str) -> list[tuple[Prompt, str]]:
    """Each distinct prompt with its label. A repeated prompt would be its own nearest neighbour."""
    found: dict[tuple[tuple[int, ...], str], Prompt] = {}
    for prompt in prompts:
        found.setdefault((prompt.clean_ids, str(prompt[variable])), prompt)
    return [(prompt, name) for (_, name), prompt in found.items()]


def _third(labelled: list[tuple[Prompt, str]], seed: int) -> list[tuple[Prompt, str]]:
    """A seeded third of each label's prompts. A prompt's mirror image goes with it."""
    mirrors, labels = (
        mirrors_of([prompt for prompt, _ in labelled]),
        {p.clean_ids: name for p, name in labelled},
    )
    seen: Counter[frozenset[str]] = Counter()
    chosen, dealt = set(), set()
    for prompt, name in random.Random(seed).sample(labelled, len(labelled)):
        if prompt.clean_ids in dealt:
            continue
        mirror = [mirrors[prompt.clean_ids]] if prompt.clean_ids in mirrors else []
        dealt.update(mirror)
        seen[stratum := frozenset([name, *(labels[ids] for ids in mirror)])] += 1
        if seen[stratum] % 3 == 0:
            chosen.update([prompt.clean_ids, *mirror])
    return [(prompt, name) for prompt, name in labelled if prompt.clean_ids in chosen]


def _check_counts(names: list[str], counts: Counter[str], variable: object, task: str) -> None:
    if len(names) < 2:
        raise ClaimError(
            f"Every prompt of the task {task!r} has the same {variable!r}, {brief(names[0])}, so there is "
            "nothing to tell apart. Add prompts with another value."
        )
    if scarce := [f"{brief(name)} has {counts[name]}" for name in names if counts[name] < FEWEST_A_LABEL]:
        raise ClaimError(
            f"In the task {task!r}, {len(scarce):,} of the {len(names):,} values of {variable!r} have too "
            f"few prompts to train on: {first_few(scarce)}. Each needs {FEWEST_A_LABEL} distinct prompts "
            "that are not held out. Add prompts, or merge rare values."
        )
