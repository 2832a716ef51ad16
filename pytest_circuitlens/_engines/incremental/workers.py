"""Running independent passes in parallel on a CPU, each on its own share of torch's threads.

That is faster than giving all the threads to one pass, where they synchronise after every operation and idle
while Python runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch
from torch import Tensor

Job = Callable[[], Tensor]
JOBS_PER_WORKER = 6  # in one wave, after which the progress bar moves


def worker_count(most: float) -> int:
    """The most workers, up to this many, that share torch's threads evenly."""
    threads = torch.get_num_threads()
    return max(
        count for count in range(1, threads + 1) if count == 1 or (count <= most and not threads % count)
    )


def in_workers(jobs: Iterable[Job], workers: int) -> Iterator[Tensor]:
    """Each job's result, in order. No worker runs while the caller makes a job or reads a result."""
    remaining = iter(jobs)
    while wave := list(islice(remaining, 1 if workers == 1 else JOBS_PER_WORKER * workers)):
        # Leftover jobs would leave some workers idle, so they run one by one on all the threads.
        even = 0 if workers == 1 else len(wave) - len(wave) % workers
        if even:
            yield from _side_by_side(wave[:even], workers)
        yield from (job() for job in wave[even:])


def _side_by_side(jobs: list[Job], workers: int) -> list[Tensor]:
    threads = torch.get_num_threads()

    def run(job: Job) -> Tensor:
        # Read the count first: a thread's first torch call resets its count to the process's default.
        if torch.get_num_threads() != threads // workers:
            torch.set_num_threads(threads // workers)
        with torch.no_grad():
            return job()

    try:
        with ThreadPoolExecutor(workers, thread_name_prefix="circuitlens-worker") as pool:
            return list(pool.map(run, jobs))
    finally:
        torch.set_num_threads(threads)  # a worker's count also becomes the process's default
