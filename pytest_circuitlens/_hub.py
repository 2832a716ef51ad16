"""Names and files on the Hugging Face hub."""

from __future__ import annotations

import os
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path


class HubName(str):
    """A name that always means a repository on the hub, even if a local folder has the same name."""


@dataclass(frozen=True)
class PinnedAdapter(os.PathLike[str]):
    """A PEFT adapter, with the commit of its base model on the hub."""

    adapter: HubName | os.PathLike[str]
    base_revision: str

    def __fspath__(self) -> str:
        return os.fspath(self.adapter)


def hub_file(repository: str, name: str, revision: str | None) -> Path | None:
    """The path of a file, downloaded if need be, or None if the repository has no such file.

    If the hub cannot be reached, the client's own error is raised.
    """
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except huggingface_hub.errors.EntryNotFoundError as error:
        # A mirror's 404 lacks the hub's own header, so the client takes it for a lost connection.
        answers = (getattr(one, "response", None) for one in (error, error.__cause__))
        if any(answer is not None and answer.status_code == HTTPStatus.NOT_FOUND for answer in answers):
            return None
        raise
