"""`circuitlens run`: run claim files as data, with no code and no settings from their folder."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Iterator

from ._errors import ClaimError
from ._spec.run_options import OPTIONS, SHORT, flag_of

ABOUT = (
    "Run the *.claim.toml files at each PATH. No conftest.py, test module or pytest configuration is read, so the "
    "files may be a stranger's. The exit status is pytest's."
)
# The options of pytest that load no code. Any other is refused, since the command may be pasted from a stranger's
# page.
_SWITCHES = (
    "-v",
    "--verbose",
    "-q",
    "--quiet",
    "-x",
    "--exitfirst",
    "-s",
    "--lf",
    "--runxfail",
    "--collect-only",
)
_WITH_VALUE = (
    "-k", "-m", "-n", "-r", "-p", "--maxfail", "--ignore", "--ignore-glob", "--deselect", "--junitxml", "--tb",
    "--color", "--reruns", "--timeout",
)  # fmt: skip
_DATA_ONLY = ("-c", os.devnull, "--rootdir=.", "--circuit-data-only")


class _PassOn(argparse.Action):
    """Collects a flag for pytest instead of storing its value."""

    def __call__(self, _: object, given: argparse.Namespace, value: object, flag: str | None = None) -> None:
        given.flags = [*given.flags, *_words(str(flag), value)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(flags=[])
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a claim file, or a folder of them")
    for option in OPTIONS:
        flags = [flag_of(option.name), *(short for short, name in SHORT.items() if name == option.name)]
        nargs = None if option.metavar else 0
        parser.add_argument(
            *flags, action=_PassOn, nargs=nargs, metavar=option.metavar or None, help=option.help
        )
    as_in_pytest = parser.add_argument_group(
        "as in pytest", f"{' '.join((*_SWITCHES, *_WITH_VALUE))}. -p takes no:NAME."
    )
    for flag in (*_SWITCHES, *_WITH_VALUE):
        as_in_pytest.add_argument(
            flag, action=_PassOn, nargs=0 if flag in _SWITCHES else None, help=argparse.SUPPRESS
        )


def run(given: argparse.Namespace) -> int:
    import pytest

    # `python -m` puts the working folder first on the path, so a stranger's torch.py there would be imported.
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != os.getcwd()]
    os.environ["PYTHONSAFEPATH"] = "1"  # the same for the `python -c` that starts each xdist worker
    paths = [f"./{path}" if path.startswith(("-", "@")) else path for path in given.paths]
    return int(pytest.main([*_DATA_ONLY, *given.flags, *paths]))


def _words(flag: str, value: object) -> Iterator[str]:
    """Yield the flag with its value joined on, so that pytest cannot read the value as a flag or a file of flags."""
    if flag == "-p" and not re.fullmatch(r"no:[\w-]+", str(value)):
        raise ClaimError(
            "-p would load a plugin, and `run` loads no code. Give only -p no:NAME, or use pytest itself."
        )
    if not isinstance(value, str):
        yield flag
    elif value or flag.startswith("--"):
        yield f"{flag}={value}" if flag.startswith("--") else f"{flag}{value}"
