"""What both engines share: the memory budget, the cached runs, and the values that ablations write."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from .._modules.anatomy import Anatomy
from .._spec.components import Shape
from .._spec.prompt import Prompt
from .._spec.run import Run
from .._spec.site import Site
from .batch import SOURCES, Batch, split
from .edit import Activations
from .prompt_set import Group

# The budget's parts: the clean and the corrupt run of a batch, the group means, and the pass in progress.
CACHE_SHARE, MEANS_SHARE, WORK_SHARE = 0.6, 0.1, 0.3
LOGIT_COPIES = 5  # tensors of the vocabulary's size that reading out one prompt takes

Means = dict[Site, Tensor]  # of one group: [positions, ...]


class Engine(ABC):
    pads: ClassVar[bool]  # whether a batch may hold prompts of different lengths

    def __init__(self, anatomy: Anatomy, shape: Shape, memory: int) -> None:
        config = anatomy.config
        self.anatomy, self.shape, self.device, self.dtype = anatomy, shape, anatomy.device, anatomy.dtype
        self.d_model, self.d_head, self.d_vocab = config.hidden_size, anatomy.d_head, config.vocab_size
        stated = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None)
        self.d_mlp = stated if isinstance(stated, int) else 4 * config.hidden_size
        self.kv_heads = getattr(config, "num_key_value_heads", None) or shape.heads
        self.senders = list(dict.fromkeys(node.site for node in shape.senders()))  # their sites
        self.set_memory(memory)

    @abstractmethod
    def logits(self, batch: Batch, runs: Sequence[Run], columns: Tensor | None = None) -> Iterator[Tensor]:
        """Each run's logits at the last token, [prompts, vocabulary], or for only these tokens."""

    @abstractmethod
    def token_losses(self, batch: Batch, run: Run) -> Tensor:
        """−log P of each clean token after the first: [prompts, positions − 1]."""

    @abstractmethod
    def _record(self, batch: Batch, which: str) -> Activations:
        """Run the clean or the corrupt prompts with no intervention, and keep at least the senders' sites."""

    @abstractmethod
    def _max_tokens(self, runs: Sequence[Run]) -> float:
        """How many tokens, padding included, a batch for these runs may have."""

    def set_memory(self, memory: int) -> None:
        self.memory = memory
        self._cache: dict[tuple[str, str], Activations] = {}
        self._means: LRUCache[tuple[str, str], Means] = LRUCache(MEANS_SHARE * memory, _bytes)

    def split(self, prompts: Sequence[Prompt], runs: Sequence[Run] = ()) -> list[list[int]]:
        most = WORK_SHARE * self.memory / (LOGIT_COPIES * self.d_vocab * max(4, self.dtype.itemsize))
        return list(
            split(prompts, max_tokens=int(self._max_tokens(runs)), max_prompts=int(most), pad=self.pads)
        )

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def cached(self, batch: Batch, which: str) -> Activations:
        """The clean or the corrupt run. Both are kept until another batch is run."""
        key = (batch.digest, which)
        if key not in self._cache:
            self._cache = {other: kept for other, kept in self._cache.items() if other[0] == batch.digest}
            self._cache[key] = self._record(batch, which)
        return self._cache[key]

    def source(self, batch: Batch, runs: Sequence[Run]) -> Activations:
        """The values that these runs write, which must be of one ablation, or the full run's."""
        sites = self.senders if runs[0].on_edges else {site for run in runs for site in run.sites}
        if runs[0].writes not in SOURCES:
            stream = torch.zeros(1, self.d_model, device=self.device, dtype=self.dtype)
            z = stream.new_zeros(1, self.shape.heads, self.d_head)
            zeros = {site: z if site.kind == "z" else stream for site in sites}
            return Activations(np.zeros(batch.filled.shape, np.int64), zeros)
        which, averaged = SOURCES[runs[0].writes]
        if not averaged:
            return self.cached(batch, which)
        known = {group: self._means.get((group.digest, which)) for group in batch.groups}
        means = {group: found for group, found in known.items() if found is not None}
        means |= self._average([group for group in known if group not in means], which)
        starts = _first_rows(list(means))
        rows = np.where(batch.filled, np.array([[starts[group]] for group in batch.groups]) + batch.steps, 0)
        return Activations(rows, {site: torch.cat([mean[site] for mean in means.values()]) for site in sites})

    def _average(self, groups: list[Group], which: str) -> dict[Group, Means]:
        """Each group's mean activations, position by position, over all its prompts and not just one batch."""
        if not groups:
            return {}
        starts = _first_rows(groups)
        members = [(prompt, group) for group in groups for prompt in group.prompts]
        wide, totals = torch.promote_types(self.dtype, torch.float32), Means()
        for indices in self.split([prompt for prompt, _ in members]):
            batch = Batch([members[index][0] for index in indices])
            cached = self.cached(batch, which)
            targets = np.array([[starts[members[index][1]]] for index in indices]) + batch.steps
            rows, target = self.tensor(cached.rows[batch.filled]), self.tensor(targets[batch.filled])
            for site in self.senders:
                values = cached[site][rows].to(wide)  # [tokens, ...]
                if site not in totals:
                    totals[site] = values.new_zeros(sum(group.length for group in groups), *values.shape[1:])
                totals[site].index_add_(0, target, values)
            del cached  # so that the next batch can take its place
        means = {}
        for group in groups:
            own = slice(starts[group], starts[group] + group.length)
            means[group] = {
                site: (total[own] / len(group.prompts)).to(self.dtype) for site, total in totals.items()
            }
            if _bytes(means[group]) <= self._means.maxsize:
                self._means[group.digest, which] = means[group]
        return means


def _first_rows(groups: list[Group]) -> dict[Group, int]:
    """Where each group begins when their means are stacked."""
    return dict(zip(groups, np.cumsum([0, *(group.length for group in groups[:-1])]).tolist(), strict=True))


def _bytes(means: Means) -> int:
    return sum(tensor.nbytes for tensor in means.values())
