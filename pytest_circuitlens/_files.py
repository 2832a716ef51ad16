"""Writing a file so that a reader, or a crash, never sees half of it."""

import os
import uuid
from pathlib import Path

from ._errors import ClaimError


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replace `path` with `content`, making its folder if need be."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content.encode() if isinstance(content, str) else content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ClaimError(
            f"Cannot write {path}: {error.strerror}. Choose a path that can be written."
        ) from None
