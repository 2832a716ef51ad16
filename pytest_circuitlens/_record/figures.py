"""How a number is written, in the sentences that a record stores and in every report."""

import math


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    if isinstance(value, int) or 1000 <= abs(value) < 1e6:
        return f"{value:.0f}"
    if abs(value) < 1e-9:  # rounding error
        return "0.000"
    return f"{value:.3f}" if 0.001 <= abs(value) < 1000 else f"{value:.1e}"
