"""The settings that depend on the computer and not on the claim, progress bars, and free memory."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TextIO

import platformdirs

from ._errors import ClaimError
from ._progress_log import LoggedWork, ProgressLog


def parse_size(text: str) -> int:
    """The bytes in a size such as "512MB" or "1.5 GiB"."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([kmgt])(i?)b?", text.strip().lower())
    if not match or not float(match[1]):
        raise ClaimError(f"{text!r} is not an amount of memory. Write one like 512MB or 2GB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def default_cache() -> Path | None:
    """The folder in CIRCUITLENS_CACHE, or None if that is "off". By default, the user's cache folder."""
    chosen = os.environ.get("CIRCUITLENS_CACHE")
    if chosen == "off":
        return None
    return (
        Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("pytest-circuitlens")
    )


def _default_memory() -> int | None:
    chosen = os.environ.get("CIRCUITLENS_MEMORY")
    return parse_size(chosen) if chosen else None


@dataclass(eq=False)
class MachineSettings:
    """Where and how claims run: the device, the dtype, the memory budget and the cache folder."""

    device: str | None = None  # None means CUDA if there is one
    dtype: str | None = None  # None means float32
    # Bytes for activations; None lets the device decide.
    memory: int | None = field(default_factory=_default_memory)
    cache: Path | None = field(default_factory=default_cache)
    # Where progress is shown; "auto" means a terminal or a notebook, if there is one.
    progress_file: TextIO | Literal["auto"] | None = "auto"
    # Takes lines of progress where no bar is drawn; with "auto" above, that is stderr.
    progress_log: ProgressLog | None = None
    threads: int | None = None  # None leaves torch's setting alone
    worker: int = 0  # the xdist worker's number, which picks one of several GPUs

    def progress(self, label: str, total: float) -> Any:
        """A tqdm bar that appears once the work has taken two seconds or, in a log, its stand-in."""
        from tqdm import auto, std

        if self.progress_file == "auto" and not _is_watched():
            self.progress_log = self.progress_log or ProgressLog()
        if os.environ.get("TQDM_DISABLE"):
            return std.tqdm(disable=True)
        if self.progress_log:
            return LoggedWork(self.progress_log, label, total)

        layout = "{desc}: {percentage:3.0f}%|{bar:20}| {remaining} left"
        options = {"desc": label, "total": total, "delay": 2, "leave": False, "bar_format": layout}
        if self.progress_file == "auto":
            return auto.tqdm(disable=None, **options)  # type: ignore[call-overload]
        return std.tqdm(file=self.progress_file, disable=self.progress_file is None, **options)  # type: ignore[call-overload]

    def announce(self, line: str) -> None:
        """Print a line about slow work that is about to start, where the progress bar is shown."""
        stream = self.progress_file
        if stream == "auto":
            stream = sys.stderr if _is_watched() else None
        if stream is not None:
            print(line, file=stream, flush=True)


def _is_watched() -> bool:
    return bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules


# Only one thread runs a claim at a time, since a run changes torch's global settings and models may share modules.
TURNS = threading.RLock()

# The limits of cgroups v2 and v1. In a container, psutil reports the host's memory and not these.
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


# The wordings of torch, the CUDA libraries, C++ and the operating systems.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|allocate memory|not enough memory|_ALLOC(ATION)?_FAILED|bad.alloc|paging file is too small",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    told = isinstance(error, RuntimeError | OSError) and _OUT_OF_MEMORY.search(str(error))
    return bool(told) or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def return_freed_memory() -> None:
    """glibc keeps the gaps between live blocks, which over many batches add up to most of a budget."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_memory(device: str) -> int:
    import psutil  # imported here, since collecting tests imports this module
    import torch

    if device.startswith("cuda"):
        # The driver counts the blocks in torch's cache as used, although torch can reuse them.
        kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept
    free = psutil.virtual_memory().available
    for limit in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or it says "max"
            free = min(free, max(0, int(limit.read_text()) - psutil.Process().memory_info().rss))
    return free
