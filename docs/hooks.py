"""MkDocs hooks that fill each `<!-- generated: KIND NAMES -->` of a page from the code."""

import contextlib
import inspect
import io
import os
import re
import sys
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))  # MkDocs loads this file by its path

import pytest_circuitlens._metrics  # noqa: F401 - fills the catalogue
from pytest_circuitlens.__main__ import main
from pytest_circuitlens._spec.catalogue import METRICS, PROTOCOLS, shown_name
from pytest_circuitlens._spec.run_options import OPTIONS, flag_of
from tests.public_api import members_of, public_objects

MARKER = re.compile(r"^<!-- generated: (\w+)(.*?) -->$", re.MULTILINE)


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = markdown.replace("```python slow\n", "```python\n")  # that word is only for the tests
    return MARKER.sub(lambda found: SECTIONS[found[1]](*found[2].split()), markdown)


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def api_names(*names: str) -> list[str]:
    """The public functions and classes with these names. A module's name stands for all that it exports."""
    return [own for name in names for own in public_objects() if name in (own, own.partition(".")[0])]


def api(*names: str) -> str:
    """A mkdocstrings directive for each function or class, with only its public members."""
    directives = [
        "In the examples, `model`, `task` and `circuit` are [a tiny model with a known circuit](claim.md#the-examples)."
    ]
    for name in api_names(*names):
        thing = public_objects()[name]
        members = list(members_of(thing)) if inspect.isclass(thing) else []
        options = f"heading: {name}, toc_label: {name}, members: [{', '.join(members)}]"
        if inspect.isclass(thing) and not re.search(r"^ *Parameters$", thing.__doc__ or "", re.MULTILINE):
            options += ", merge_init_into_class: false"  # users never build it, so its arguments stay hidden
        directives.append(f"::: {thing.__module__}.{thing.__name__}\n    options: {{{options}}}")
    return "\n\n".join(directives)


def example_call(name: str) -> str:
    """The call that judges a metric on its default thresholds, or reports it if it has none."""
    if name == "attention":  # the one metric with an option that must be given
        return 'claim.measure("attention", query="end", key="IO")'
    thresholds = [text.split(" ", 1) for text in METRICS[name].thresholds]
    arguments = ", ".join(f"q.{shown_name(quantity)} {rest}" for quantity, rest in thresholds)
    return f"claim.judge({arguments})" if arguments else f'claim.judge("{name}")'


def metric(name: str) -> str:
    own = METRICS[name]
    by_side = {"high": "Higher is better", "low": "Lower is better", "neither": "No better side"}
    sides = {
        words: [
            f"`{shown_name(quantity)}`" for quantity, facts in own.quantities.items() if facts.good == side
        ]
        for side, words in by_side.items()
    }
    parts = [
        f"```python\n{example_call(name)}\n```",
        own.purpose,
        f"**Shows:** {own.shows}",
        f"**Does not show:** {own.does_not_show}",
        "**Quantities.** "
        + " ".join(f"{words}: {', '.join(names)}." for words, names in sides.items() if names),
    ]
    if own.options:
        rows = [[f"`{key}`", f"`{default!r}`", own.option_help[key]] for key, default in own.options.items()]
        parts.append(table(["Option", "Default", "Meaning"], rows))
    return "\n\n".join(parts)


def protocols() -> str:
    rows = [
        [f"`{name}`", ", ".join(f"[{shown}](#{shown})" for shown in map(shown_name, members))]
        for name, members in PROTOCOLS.items()
    ]
    return table(["Protocol", "Metrics"], rows)


def pytest_flags() -> str:
    rows = [
        [f"`{flag_of(option.name)} {option.metavar}`", re.sub(r"--[\w-]+|\*\S+\w", r"`\g<0>`", option.help)]
        for option in OPTIONS
    ]
    return table(["Flag", "Meaning"], rows)


def command(name: str) -> str:
    """What `circuitlens NAME --help` prints."""
    with (
        patch.dict(os.environ, COLUMNS="84", NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit),
    ):
        main([name, "--help"])
    return f"```text\n{printed.getvalue()}```"


SECTIONS = {"api": api, "metric": metric, "protocols": protocols, "pytest": pytest_flags, "command": command}
