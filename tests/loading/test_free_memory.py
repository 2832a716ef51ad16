import numpy as np
import pytest
import torch

from pytest_circuitlens import Claim, Task
from pytest_circuitlens import _machine as free_memory
from pytest_circuitlens._engines.hooks.engine import HooksEngine
from pytest_circuitlens._models.workspace import Workspace
from tests.models import random_rows, tiny_model
from tests.oracle import own_scores_without


@pytest.mark.parametrize(("limit", "any_left"), [("1000\n", False), ("max\n", True)])
def test_a_containers_limit_counts(tmp_path, monkeypatch, limit, any_left):
    (tmp_path / "limit").write_text(limit)
    monkeypatch.setattr(free_memory, "CONTAINER_LIMITS", [tmp_path / "missing", tmp_path / "limit"])
    assert (free_memory.free_memory("cpu") > 0) == any_left


def test_the_blocks_that_torch_keeps_on_a_gpu_are_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1, 80))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 70)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 20)
    assert free_memory.free_memory("cuda:0") == 51


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 1024 bytes.",
        "std::bad_alloc",
    ],
)
def test_each_way_of_running_out_of_memory_halves_the_budget(message, monkeypatch):
    model, rows, record = tiny_model("gpt2"), random_rows(4), HooksEngine._record

    def cramped(engine, *arguments):
        if engine.memory > 10**8:
            raise RuntimeError(message)
        return record(engine, *arguments)

    monkeypatch.setattr(HooksEngine, "_record", cramped)
    with Workspace(cache=None, memory=10**9).active():
        found = Claim(model, Task(rows), [], engine="hooks", ablation="resample").scores(without="1.1")
    np.testing.assert_allclose(found, own_scores_without(model, rows, 1, 1), atol=1e-4)


def test_another_fault_of_the_device_is_not_taken_for_it():
    assert not free_memory.is_out_of_memory(
        RuntimeError("CUDA error: an illegal memory access was encountered")
    )
