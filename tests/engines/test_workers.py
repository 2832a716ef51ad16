"""Passes side by side: the results keep their order, and torch's threads are left as they were."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pytest_circuitlens._engines.incremental.workers import in_workers, worker_count


@pytest.mark.parametrize(
    ("threads", "most", "workers"), [(1, 9, 1), (2, 0.4, 1), (2, 9, 2), (6, 5, 3), (7, 4, 1)]
)
def test_workers_share_the_threads_evenly(use_threads, threads, most, workers):
    use_threads(threads)
    assert worker_count(most) == workers


def test_results_keep_their_order_and_a_job_left_over_gets_every_thread(use_threads):
    use_threads(4)
    jobs = [lambda n=n: (n, torch.get_num_threads()) for n in range(15)]
    assert list(in_workers(jobs, 2)) == [*((n, 2) for n in range(14)), (14, 4)]


def test_two_jobs_run_at_once(use_threads):
    use_threads(2)
    assert sorted(in_workers([threading.Barrier(2, timeout=60).wait] * 2, 2)) == [0, 1]


def test_an_error_reaches_the_caller_and_the_threads_are_as_they_were(use_threads):
    def fail():
        raise MemoryError

    use_threads(2)
    with pytest.raises(MemoryError):
        list(in_workers([fail] * 4, 2))
    with ThreadPoolExecutor(1) as later:
        assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (2, 2)
