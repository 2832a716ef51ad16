"""Shows whether a stranger's code was run."""

from pathlib import Path


def plant(folder, *names):
    """Files that leave a witness when they run."""
    witness = Path("ran").absolute()
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / f"{name}.py").write_text(f"open({str(witness)!r}, 'a').close()")
    return witness
