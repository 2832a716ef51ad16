"""Engine: the base of both engines. It keeps the memory budget, the cached runs and the ablation values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from .._errors import ClaimError
from .._machine import return_freed_memory
from .._modules.anatomy import Anatomy
from .._modules.families import first_layers
from .._modules.point import Point
from .._parts.dictionary import Dictionary
from .._parts.shape import Shape
from .._parts.site import Site
from .._prompts.prompt_set import Group
from .._spec.prompt import Prompt
from .._spec.run import Run
from .activations import Activations, FeatureColumns, Key, keys_of
from .batch import SOURCES, Batch, split
from .coder import Coder
from .transfer import sent

# Shares of the memory budget: for the cached clean and corrupt runs, the group means, and the pass in progress.
CACHE_SHARE, MEANS_SHARE, WORK_SHARE = 0.6, 0.1, 0.3
CODER_SHARE = 0.1  # for a dictionary's features, within the pass's share
LOGIT_COPIES = 5  # how many tensors of the vocabulary's size it takes to score one prompt

Means = dict[Key, Tensor]  # of one group: [positions, ...]


class Engine(ABC):
    pads: ClassVar[bool]  # whether a batch may hold prompts of different lengths

    def __init__(self, anatomy: Anatomy, shape: Shape, memory: int) -> None:
        config = first_layers(anatomy.config)
        self.anatomy, self.shape, self.device = anatomy, shape, anatomy.device
        self.dtype = torch.promote_types(anatomy.dtype, torch.float32)
        self.d_model, self.d_head, self.d_mlp = config.hidden_size, shape.d_head, shape.neurons
        self.d_vocab = config.vocab_size
        self.kv_heads = getattr(config, "num_key_value_heads", None) or shape.heads
        # The outputs of the embedding, the heads and the MLPs.
        self.sender_sites = list(dict.fromkeys(node.site for node in shape.senders()))
        self.set_memory(memory)

    @abstractmethod
    def logits(self, batch: Batch, runs: Sequence[Run], columns: Tensor | None = None) -> Iterator[Tensor]:
        """Each run's logits at the last token: [prompts, vocabulary], or only the tokens in `columns`."""

    @abstractmethod
    def token_losses(self, batch: Batch, run: Run) -> Tensor:
        """−log P of each clean token after the first: [prompts, positions − 1]."""

    @abstractmethod
    def _record(self, batch: Batch, which: str, sites: Sequence[Site]) -> Activations:
        """Run the "clean" or "corrupt" prompts with no edit.

        Cache the embedding, head and MLP outputs. An engine may also cache `sites`.
        """

    @abstractmethod
    def _tap(self, batch: Batch, run: Run, sites: Sequence[Site]) -> Activations:
        """The activations at these sites while the run's edits are applied."""

    @abstractmethod
    def _site_values(self, batch: Batch, which: str, cached: Activations, sites: Sequence[Site]) -> Means:
        """Compute the rows of a cached run at sites that were not cached with it."""

    @abstractmethod
    def _pass_tokens(self, runs: Sequence[Run]) -> float:
        """How many tokens, padding included, the passes in progress may have between them."""

    @property
    @abstractmethod
    def _cached_width(self) -> int:
        """How many numbers a cached run keeps for each token and layer."""

    @property
    def always_cached(self) -> list[Site]:
        """The sites that every cached run keeps. Their means are computed whenever any site's are."""
        return self.sender_sites

    @property
    def takes_batches(self) -> bool:
        """Whether the model's own modules are known to treat the prompts of any batch independently."""
        return True

    def prepare(self, batch: Batch, sites: Sequence[Site]) -> None:  # noqa: B027 - most engines need nothing
        """Make any check that `point` needs for these sites. It may run the model, so call it outside a pass."""

    def point(self, site: Site, *, vectors: bool = False) -> Point:
        """The module input or output that holds the site. Set `vectors` if a direction or feature is there."""
        return self.anatomy.point(site)

    def set_memory(self, memory: int) -> None:
        """Set the budget in bytes, and drop all that is cached."""
        self.memory = memory
        self.coders: dict[Dictionary, Coder] = {}
        self._stamps: dict[Dictionary, str] = {}
        self._cache: dict[tuple[str, str], Activations] = {}
        self._means: LRUCache[tuple[str, str], Means] = LRUCache(MEANS_SHARE * memory, _bytes)

    def drop_cached(self) -> None:
        """Free the cached runs, so that other work can use their share of the budget."""
        self._cache = {}

    def split(self, prompts: Sequence[Prompt], runs: Sequence[Run] = ()) -> list[list[int]]:
        """The prompts' indices, in batches on which these runs fit the budget."""
        most = WORK_SHARE * self.memory / (LOGIT_COPIES * self.d_vocab * self.dtype.itemsize)
        return list(
            split(
                prompts,
                max_tokens=int(min(self._pass_tokens(runs), self.cache_tokens(self.extra_width(runs)))),
                max_prompts=int(most),
                pad=self.pads,
            )
        )

    def tensor(self, array: np.ndarray) -> Tensor:
        return sent(array, self.device)

    def use(self, stamps: Mapping[Dictionary, str]) -> None:
        """Load these dictionaries. If the digest of one has changed, drop all that is cached."""
        if any(self._stamps.get(dictionary, stamp) != stamp for dictionary, stamp in stamps.items()):
            self.set_memory(self.memory)
        if (
            stamps and stamps.keys() - self.coders.keys()
        ):  # their weights are large, so any others are dropped
            self.coders = {
                dictionary: self.coders.get(dictionary)
                or Coder(
                    dictionary,
                    self.device,
                    int(CODER_SHARE * self.memory),
                    width=self.shape.width_of(dictionary.site),
                )
                for dictionary in stamps
            }
        self._stamps |= stamps

    def cached(self, batch: Batch, which: str, keys: Sequence[Key] = ()) -> Activations:
        """The "clean" or "corrupt" run with these sites and features. It stays cached while the budget allows."""
        name, sites = (batch.digest, which), [key for key in keys if isinstance(key, Site)]
        if name not in self._cache:
            self._make_room(batch)
            self._cache[name] = self._record(batch, which, sites)
        cached = self._cache[name]
        if missing := [key for key in keys if key not in cached.sites]:
            for key in cached.extras - set(keys):
                del cached.sites[key]
            cached.extras &= set(keys)
            if unread := [site for site in sites if site in missing]:
                cached.sites |= self._site_values(batch, which, cached, unread)
            for key in missing:
                if isinstance(key, FeatureColumns):
                    cached.sites[key] = self._encoded(key, cached)
                cached.extras.add(key)  # only now, since computing a site may raise
        return cached

    def activations(self, batch: Batch, run: Run, keys: Sequence[Key]) -> Activations:
        """These sites and features during a run, after any edit that it makes there. List a feature's site too."""
        if run.first_layer(self.shape) == self.shape.layers:
            return self.cached(batch, run.reads, keys)
        if run.on_edges:
            raise ClaimError(
                "Activations cannot be read in a run on edges, where each receiver has its own stream."
            )
        found = self._tap(batch, run, [key for key in keys if isinstance(key, Site)])
        for key in keys:
            if isinstance(key, FeatureColumns):
                found.sites[key] = self._encoded(key, found)
        return found

    def _encoded(self, key: FeatureColumns, cached: Activations) -> Tensor:
        return key.read(self.coders[key.dictionary], cached.sites[key.dictionary.site].flatten(1))

    def _make_room(self, batch: Batch) -> None:
        """Drop other batches' runs until one more of this batch fits the cache's share.

        Corrupt runs go first, since mean ablation needs them only to compute its means. Then the oldest go.
        """
        width = self.shape.layers * self._cached_width
        extras = {name: cached.extra_width for name, cached in self._cache.items()}
        sizes = {name: cached.rows.size * (width + extras[name]) for name, cached in self._cache.items()}
        needed = batch.filled.size * (width + max(extras.values(), default=0))
        for name in sorted(sizes, key=lambda name: name[1] == "clean"):
            if (sum(sizes.values()) + needed) * self.dtype.itemsize <= CACHE_SHARE * self.memory:
                return
            if name[0] != batch.digest:
                del sizes[name], self._cache[name]
                return_freed_memory()

    def cache_tokens(self, extra_width: int) -> float:
        """For how many tokens the cache can hold both the clean and the corrupt run."""
        width = 2 * self.shape.layers * self._cached_width + extra_width
        return CACHE_SHARE * self.memory / (width * self.dtype.itemsize)

    def extra_width(self, runs: Sequence[Run]) -> int:
        """How many numbers these runs cache for each token, beyond the sites that are always cached."""
        return sum(
            self.shape.width_of(key) if isinstance(key, Site) else len(key.numbers) + self.d_model
            for key in keys_of(runs)
            if key not in self.sender_sites
        )

    def source(self, batch: Batch, runs: Sequence[Run]) -> Activations:
        """The values that these runs patch in. All the runs must have the same `writes`."""
        keys = list(self.sender_sites) if runs[0].on_edges else keys_of(runs)
        if runs[0].writes == "overall_mean":
            return self._overall(batch, keys, runs)
        if runs[0].writes not in SOURCES:
            stream = torch.zeros(1, self.d_model, device=self.device, dtype=self.dtype)
            z = stream.new_zeros(1, self.shape.heads, self.d_head)
            zeros: Means = {site: z if site.kind == "z" else stream for site in self.sender_sites}
            return Activations(np.zeros(batch.filled.shape, np.int64), zeros)
        which, averaged = SOURCES[runs[0].writes]
        if not averaged:
            return self.cached(batch, which, keys)
        known = {group: self._means.get((group.digest, which)) for group in batch.groups}
        means = {group: found for group, found in known.items() if found and found.keys() >= set(keys)}
        means |= self._average([group for group in known if group not in means], which, keys, runs)
        starts = _first_rows(list(means))
        rows = np.where(batch.filled, np.array([[starts[group]] for group in batch.groups]) + batch.steps, 0)
        return Activations(rows, {key: torch.cat([mean[key] for mean in means.values()]) for key in keys})

    def _overall(self, batch: Batch, keys: Sequence[Key], runs: Sequence[Run]) -> Activations:
        """The values for overall_mean. Row 0 is the mean. A first token gets its own value, so it is not ablated."""
        name, prompts = (batch.overall.digest, "overall"), batch.overall.prompts
        means = self._means.get(name) or {}
        if not means.keys() >= set(keys):
            totals, sites = Means(), [*dict.fromkeys([*self.always_cached, *keys])]
            for indices in self.split(prompts, runs):
                part = Batch([prompts[index] for index in indices])
                cached = self.cached(part, "clean", sites)
                rows = self.tensor(cached.rows[part.filled & (part.steps > 0)])
                for site in sites:
                    total = cached.sites[site][rows].sum(0, keepdim=True, dtype=torch.float64)
                    totals[site] = total + totals.get(site, 0)
                del cached  # so that the next batch can take its place
            count = sum(len(prompt.clean_ids) - 1 for prompt in prompts)
            means = {site: (total / count).to(self.dtype) for site, total in totals.items()}
            if _bytes(means) <= self._means.maxsize:
                self._means[name] = means
        own = self.cached(batch, "clean", keys)
        firsts, place = np.unique(own.rows[:, 0], return_inverse=True)
        rows = self.tensor(firsts)
        return Activations(
            np.where(batch.steps == 0, 1 + place[:, None], 0),
            {key: torch.cat([means[key], own.sites[key][rows].to(self.dtype)]) for key in keys},
        )

    def _average(
        self, groups: list[Group], which: str, keys: Sequence[Key], runs: Sequence[Run]
    ) -> dict[Group, Means]:
        """Each group's mean activations, position by position, over all its prompts and not just one batch."""
        if not groups:
            return {}
        starts = _first_rows(groups)
        members = [(prompt, group) for group in groups for prompt in group.sequences]
        totals, sites = Means(), [*dict.fromkeys([*self.always_cached, *keys])]
        counts = np.zeros(sum(group.length for group in groups))
        for indices in self.split([prompt for prompt, _ in members], runs):
            batch = Batch([members[index][0] for index in indices])
            cached = self.cached(batch, which, sites)
            targets = np.array([[starts[members[index][1]]] for index in indices]) + batch.steps
            # Of a prompt that is followed by part of an answer, only that part counts.
            first = np.array([[len(p.clean_ids) - p.continued if p.continued else 0] for p in batch.prompts])
            counted = batch.filled & (batch.steps >= first)
            rows, target = self.tensor(cached.rows[counted]), self.tensor(targets[counted])
            np.add.at(counts, targets[counted], 1)
            for site in sites:
                values = cached.sites[site][rows].to(self.dtype)  # [tokens, ...]
                if site not in totals:
                    totals[site] = values.new_zeros(len(counts), *values.shape[1:])
                totals[site].index_add_(0, target, values)
            del cached  # so that the next batch can take its place
        for total in totals.values():
            total.view(len(counts), -1).div_(self.tensor(counts[:, None]).to(total))
        means = {}
        for group in groups:
            own = slice(starts[group], starts[group] + group.length)
            means[group] = {site: total[own].clone() for site, total in totals.items()}
            if _bytes(means[group]) <= self._means.maxsize:
                self._means[group.digest, which] = means[group]
        return means


def _first_rows(groups: list[Group]) -> dict[Group, int]:
    """The first row of each group when their means are stacked."""
    return dict(zip(groups, np.cumsum([0, *(group.length for group in groups[:-1])]).tolist(), strict=True))


def _bytes(means: Means) -> int:
    return sum(tensor.nbytes for tensor in means.values())
