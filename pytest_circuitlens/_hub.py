"""Names on the Hugging Face hub."""

from __future__ import annotations

import os
from dataclasses import dataclass


class HubName(str):
    """A name on the hub, never to be taken for a folder that happens to have the same name."""


@dataclass(frozen=True)
class PinnedAdapter(os.PathLike[str]):
    """An adapter, with the commit of the model on the hub that it goes on."""

    adapter: HubName | os.PathLike[str]
    base_revision: str

    def __fspath__(self) -> str:
        return os.fspath(self.adapter)
