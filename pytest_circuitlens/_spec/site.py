"""Site: an activation that a run can read or change."""

from __future__ import annotations

from typing import NamedTuple

# In the order of a block's forward pass: the stream into it, the heads' outputs, and what the MLP adds.
SITE_KINDS = ("resid", "z", "mlp")


class Site(NamedTuple):
    kind: str
    layer: int

    def __str__(self) -> str:
        return f"{self.kind}{self.layer}"
