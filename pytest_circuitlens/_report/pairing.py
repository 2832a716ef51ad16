"""Two runs on the same prompts, compared in pairs, so that how hard each prompt is cancels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest

from .._deferred import scipy
from .._errors import counted

FALSE_ALARMS = 0.05  # in a whole run
ROUNDING = 1e-4  # of the values' mean size
NAMED = 3


def margin(before: Sequence[float], now: Sequence[float], comparisons: int) -> float:
    """How far chance could move the change, on one side, given each run's jackknife."""
    moves = [after - earlier for earlier, after in zip_longest(before, now, fillvalue=0.0)]
    count, mean = len(moves), sum(moves) / len(moves)
    error = math.sqrt((count - 1) / count) * math.hypot(*(move - mean for move in moves))
    return float(scipy.stats.t.isf(FALSE_ALARMS / max(comparisons, 1), max(count - 1, 1))) * error


def moves(
    subject: str, before: Sequence[float], now: Sequence[float], prompts: Sequence[str], *, rose: bool
) -> str:
    """A sentence on how many prompts moved this way, and which moved most."""
    sign, rounding = 1 if rose else -1, ROUNDING * sum(map(abs, before)) / len(before)
    sizes = [sign * (after - earlier) for earlier, after in zip(before, now, strict=True)]
    rows = sorted((row for row, size in enumerate(sizes) if size > rounding), key=lambda row: -sizes[row])
    names = prompts if len(prompts) == len(before) else [f"prompt {row + 1}" for row in range(len(before))]
    most = list(dict.fromkeys(f"{names[row]} ({before[row]:z.2f} to {now[row]:z.2f})" for row in rows))[
        :NAMED
    ]
    count = f"{subject} {'rose' if rose else 'fell'} on {len(rows)} of {counted(len(before), 'prompt')}"
    return f"{count}, most on {', '.join(most)}." if most else f"{count}."
