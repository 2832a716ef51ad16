"""What both engines share: the memory budget, plain runs that are kept, and the values that ablations write."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from .._spec.components import Node, Position, Shape
from .._spec.prompt import Prompt
from .._spec.run import Run
from .anatomy import Anatomy
from .batch import SOURCES, Batch, split
from .prompt_set import Group

# The budget's parts: the clean and the corrupt run of a batch, the group means, and the pass in progress.
KEPT_SHARE, MEANS_SHARE, WORK_SHARE = 0.6, 0.1, 0.3
LOGIT_COPIES = 5  # tensors of the vocabulary's size that reading out one prompt takes


@dataclass
class Outputs:
    """What every sender wrote, as rows, and the row of each cell of a batch."""

    rows: np.ndarray  # [prompts, positions]
    embed: Tensor  # [rows, d_model]
    z: list[Tensor]  # for each layer, [rows, heads, d_head]
    mlp: list[Tensor]  # for each layer, [rows, d_model]

    def tensors(self) -> list[Tensor]:
        return [self.embed, *self.z, *self.mlp]

    @staticmethod
    def from_tensors(rows: np.ndarray, tensors: Sequence[Tensor]) -> Outputs:
        layers = len(tensors) // 2
        return Outputs(rows, tensors[0], list(tensors[1 : 1 + layers]), list(tensors[1 + layers :]))


class Engine(ABC):
    pads: ClassVar[bool]  # whether a batch may hold prompts of different lengths

    def __init__(self, anatomy: Anatomy, shape: Shape, memory: int) -> None:
        config = anatomy.config
        self.shape, self.device, self.dtype = shape, anatomy.device, anatomy.dtype
        self.d_model, self.d_head, self.d_vocab = config.hidden_size, anatomy.d_head, config.vocab_size
        stated = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None)
        self.d_mlp = stated if isinstance(stated, int) else 4 * config.hidden_size
        self.kv_heads = getattr(config, "num_key_value_heads", None) or shape.heads
        self.set_memory(memory)

    @abstractmethod
    def logits(self, batch: Batch, runs: Sequence[Run], columns: Tensor | None = None) -> Iterator[Tensor]:
        """Each run's logits at the last token, [prompts, vocabulary], or for only these tokens."""

    @abstractmethod
    def token_losses(self, batch: Batch, run: Run) -> Tensor:
        """−log P of each clean token after the first: [prompts, positions − 1]."""

    @abstractmethod
    def _record(self, batch: Batch, which: str) -> Outputs:
        """Run the clean or the corrupt prompts with no intervention."""

    @abstractmethod
    def _max_cells(self, runs: Sequence[Run]) -> float:
        """How many cells a batch for these runs may have."""

    def set_memory(self, memory: int) -> None:
        self.memory = memory
        self._kept: dict[tuple[str, str], Outputs] = {}
        self._means: LRUCache[tuple[str, str], list[Tensor]] = LRUCache(MEANS_SHARE * memory, _bytes)

    def split(self, prompts: Sequence[Prompt], runs: Sequence[Run] = ()) -> list[list[int]]:
        max_prompts = WORK_SHARE * self.memory / (LOGIT_COPIES * self.d_vocab * max(4, self.dtype.itemsize))
        return list(
            split(prompts, max_cells=int(self._max_cells(runs)), max_prompts=int(max_prompts), pad=self.pads)
        )

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def plain(self, batch: Batch, which: str) -> Outputs:
        """The clean or the corrupt run. Both are kept until another batch is run."""
        key = (batch.digest, which)
        if key not in self._kept:
            self._kept = {other: kept for other, kept in self._kept.items() if other[0] == batch.digest}
            self._kept[key] = self._record(batch, which)
        return self._kept[key]

    def written(self, batch: Batch, source: str | None) -> Outputs:
        """The values that a run writes: an ablation's, or for "clean" the full run's."""
        if source not in SOURCES:
            stream = torch.zeros(1, self.d_model, device=self.device, dtype=self.dtype)
            z = stream.new_zeros(1, self.shape.heads, self.d_head)
            layers = self.shape.layers
            return Outputs(np.zeros(batch.filled.shape, np.int64), stream, [z] * layers, [stream] * layers)
        which, averaged = SOURCES[source]
        if not averaged:
            return self.plain(batch, which)
        means = {group: self._means.get((group.digest, which)) for group in batch.groups}
        found = {group: mean for group, mean in means.items() if mean is not None}
        found |= self._average([group for group in means if group not in found], which)
        starts = _first_rows(list(found))
        rows = np.where(batch.filled, np.array([[starts[group]] for group in batch.groups]) + batch.steps, 0)
        return Outputs.from_tensors(rows, [torch.cat(parts) for parts in zip(*found.values(), strict=True)])

    def last_outputs(self, batch: Batch, nodes: Sequence[Node]) -> dict[str, Tensor]:
        """What these senders write at the last token of the full run."""
        full = self.plain(batch, "clean")
        rows = self.tensor(batch.at_end(full.rows))
        whole = {"embed": lambda node: full.embed, "mlp": lambda node: full.mlp[node.layer]}
        return {
            str(n): (whole[n.kind](n) if n.kind in whole else full.z[n.layer][:, n.head])[rows] for n in nodes
        }

    def _average(self, groups: list[Group], which: str) -> dict[Group, list[Tensor]]:
        """Each group's mean outputs, position by position, over all its prompts and not just one batch."""
        if not groups:
            return {}
        starts = _first_rows(groups)
        members = [(prompt, group) for group in groups for prompt in group.prompts]
        lengths = [len(group.prompts[0].clean_ids) for group in groups]
        wide, totals = torch.promote_types(self.dtype, torch.float32), list[Tensor]()
        for indices in self.split([prompt for prompt, _ in members]):
            batch = Batch([members[index][0] for index in indices])
            outputs = self.plain(batch, which)
            targets = np.array([[starts[members[index][1]]] for index in indices]) + batch.steps
            source, target = self.tensor(outputs.rows[batch.filled]), self.tensor(targets[batch.filled])
            totals = totals or [
                part.new_zeros(sum(lengths), *part.shape[1:], dtype=wide) for part in outputs.tensors()
            ]
            for total, part in zip(totals, outputs.tensors(), strict=True):
                total.index_add_(0, target, part[source].to(wide))
            del outputs, part  # so that the next batch can take their place
        means = {}
        for group, length in zip(groups, lengths, strict=True):
            rows = slice(starts[group], starts[group] + length)
            means[group] = [(total[rows] / len(group.prompts)).to(self.dtype) for total in totals]
            if _bytes(means[group]) <= self._means.maxsize:
                self._means[group.digest, which] = means[group]
        return means


def overwritten(run: Run, shape: Shape, batch: Batch, prompt: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Which components a run writes into at these cells: [layers, cells, heads and then the MLP]."""
    listed: dict[Position | None, np.ndarray] = {}
    for node, place in run.members:
        assert isinstance(node, Node)
        # An MLP's `head` is -1, which is its column.
        listed.setdefault(place, np.zeros((shape.layers, 1, shape.heads + 1), bool))[
            node.layer, 0, node.head
        ] = True
    mask = np.zeros((shape.layers, len(prompt), shape.heads + 1), bool)
    for place, components in listed.items():
        mask |= components & batch.cells_at(place)[prompt, position, None]
    if run.kind == "only":
        mask = ~mask
        mask[..., -1] &= run.scope == "heads and MLPs"
    return mask


def _first_rows(groups: list[Group]) -> dict[Group, int]:
    """Where each group begins when their means are stacked."""
    lengths = [len(group.prompts[0].clean_ids) for group in groups]
    return dict(zip(groups, np.cumsum([0, *lengths[:-1]]).tolist(), strict=True))


def _bytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
