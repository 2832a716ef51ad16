"""Seeds: a separate stream of random numbers for each purpose, so that one metric's draws never shift another's."""

from __future__ import annotations

import zlib
from typing import NamedTuple

from .._deferred import np


class Seeds(NamedTuple):
    seed: int  # the claim's

    def of(self, purpose: str) -> list[int]:
        return [self.seed, zlib.crc32(purpose.encode())]

    def rng(self, purpose: str, number: int = 0) -> np.random.Generator:
        return np.random.default_rng([*self.of(purpose), number])
