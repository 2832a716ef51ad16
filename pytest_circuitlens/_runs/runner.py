"""Runner: gives the results of runs, computing only those that nobody has computed yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .._digest import digest
from .._engines.batch import Batch
from .._engines.engine import Engine
from .._errors import ClaimError, counted
from .._machine import Machine, is_out_of_memory
from .._parts.dictionary import Dictionary
from .._prompts.prompt_set import PromptSet
from .._spec.components import Shape
from .._spec.run import Run
from .readouts import Readout
from .store import Arrays, Store

# Runs are finished, stored and shared out among processes this many at a time. With several batches of
# prompts each round repeats the cached runs, and a GPU wants many runs a pass, so rounds are then longer.
SHORT_ROUND, LONG_ROUND = 12, 96
ANNOUNCED_RUNS = 100
SMALLEST_MEMORY = 2**20


@dataclass(frozen=True)
class Runner:
    """One state of one model's weights, on one engine."""

    machine: Machine
    store: Store
    shape: Shape
    key: str  # covers the weights, the dtype, the engine and its code
    call: str  # names the user's call that this runner serves
    durable: bool  # False when the key cannot mean the same in another process
    engine_name: str
    engine_note: str | None  # why it is not the incremental engine
    engine: Callable[[], Engine]  # loads the model, which finished runs do not need
    _stamps: dict[Dictionary, str] = field(default_factory=dict)

    def measure(self, prompts: PromptSet, runs: Sequence[Run], readout: Readout, label: str) -> list[Arrays]:
        """Each run's results, with a row for each prompt. `label` goes on the progress bar."""
        store = self.store
        dictionaries = dict.fromkeys([*readout.dictionaries, *(d for run in runs for d in run.dictionaries)])
        stamps = {dictionary: self.stamp(dictionary) for dictionary in dictionaries}
        durable = self.durable and not readout.is_users and self.call not in stamps.values()
        of_readout = [stamps[dictionary] for dictionary in readout.dictionaries]
        setting = digest(
            self.key, prompts.digest, readout, of_readout, self.call if readout.is_users else None
        )
        # These prompts' own digest covers their groups, and an overall mean is also taken over all the others.
        overall = {"overall_mean": prompts.groups.overall.digest}
        keys = [
            digest(
                setting,
                run.text,
                [(d.name, stamps[d]) for d in run.dictionaries],
                overall.get(run.ablation or ""),
            )
            for run in runs
        ]
        found = {key: results for key in keys if (results := store.get(key)) is not None}
        ordered = sorted(
            zip(keys, runs, strict=True), key=lambda item: (item[1].reads, item[1].first_layer(self.shape))
        )
        missing = {key: run for key, run in ordered if key not in found}
        if len(missing) >= ANNOUNCED_RUNS:
            self.machine.announce(
                f"{label}: {len(missing):,} model runs on {counted(len(prompts.prompts), 'prompt')} "
                f"({len(found):,} already done)"
            )
        if missing:
            with self.machine.progress(label, sum(map(self._cost, missing.values()))) as bar:
                while missing:
                    with store.reserved(missing, self._round(prompts), durable=durable) as reserved:
                        # Another process may have finished some in the meantime.
                        done = {key: results for key in reserved if (results := store.get(key)) is not None}
                        bar.update(sum(self._cost(missing.pop(key)) for key in done))
                        mine = {key: missing.pop(key) for key in reserved if key not in done}
                        computed = self._compute(prompts, list(mine.values()), readout, bar) if mine else []
                        for key, results in zip(mine, computed, strict=True):
                            done[key] = store.put(key, results, durable=durable)
                        found |= done
        return [found[key] for key in keys]

    def stamp(self, dictionary: Dictionary) -> str:
        """Its content's digest or, where that cannot be known, this call's name."""
        if dictionary not in self._stamps:
            self._stamps[dictionary] = dictionary.digest or self.call
        return self._stamps[dictionary]

    def _cost(self, run: Run) -> int:
        return (
            self.shape.layers + 1 - (run.first_layer(self.shape) if self.engine_name == "incremental" else 0)
        )

    def _round(self, prompts: PromptSet) -> int:
        engine = self.engine()
        return (
            SHORT_ROUND
            if engine.device.type == "cpu" and len(Engine.split(engine, prompts.prompts)) == 1
            else LONG_ROUND
        )

    def _compute(self, prompts: PromptSet, runs: list[Run], readout: Readout, bar: Any) -> list[Arrays]:
        engine, progress = self.engine(), bar.n if not bar.disable else 0
        while True:
            try:
                with torch.no_grad():
                    needed = [*readout.dictionaries, *(d for run in runs for d in run.dictionaries)]
                    engine.use({dictionary: self.stamp(dictionary) for dictionary in needed})
                    return self._over_batches(engine, prompts, runs, readout, bar)
            except (RuntimeError, MemoryError, OSError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the tensors that did not fit.
            if engine.memory < 2 * SMALLEST_MEMORY:
                raise ClaimError(
                    f"There is too little memory on {engine.device} to run even one prompt. Free some, or "
                    "use shorter prompts, another --circuit-device or --circuit-dtype bfloat16."
                )
            engine.set_memory(engine.memory // 2)
            torch.cuda.empty_cache()
            bar.n = progress

    def _over_batches(
        self, engine: Engine, prompts: PromptSet, runs: list[Run], readout: Readout, bar: Any
    ) -> list[Arrays]:
        results: list[Arrays] = [{} for _ in runs]
        count = len(sequences := readout.sequences(prompts))
        for indices in readout.batches(engine, sequences, runs):
            batch = Batch([sequences[index] for index in indices], prompts.groups)
            for run, result, part in zip(runs, results, readout.read(engine, batch, runs), strict=True):
                for name, rows in part.items():
                    if readout.pooled:
                        result[name] = result.get(name, 0) + rows
                    else:
                        result.setdefault(name, np.empty((count, *rows.shape[1:])))[indices] = rows
                bar.update(self._cost(run) * len(batch) / count * 0.9999)  # rounding must not pass the total
        return [readout.combined(result, prompts) for result in results]
