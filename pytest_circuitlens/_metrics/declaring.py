"""How a function becomes a metric: the decorator of built-in metrics, and the steps shared with the users' one."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from .._errors import ClaimError, brief
from .._record.record import Entry
from .._spec.catalogue import METRIC_OF, METRICS, Facts, Metric
from .._spec.threshold import THRESHOLD_TEXT

F = TypeVar("F", bound=Callable[..., Any])

_PARAMETERS = re.compile(r"^Parameters\n-+\n", re.MULTILINE)
_PARAMETER = re.compile(r"^(\w+)(?: :.*)?\n((?: +.*\n?)+)", re.MULTILINE)


def draws_directions(entry: Entry) -> int:
    """The `definition` of a quantity that rests on controls. Version 1 drew directions over all tokens."""
    return 2 if entry.claim and entry.claim.has_directions else 1


def splits_mirrors(entry: Entry) -> int:
    """The `definition` of a quantity that splits the prompts. Version 1 could part a row from its mirror image."""
    return 2 if entry.claim and entry.claim.mirrored else 1


def built_in(
    quantities: Facts | Mapping[str, Facts], *, default: str | Sequence[str] = (), **facts: Any
) -> Callable[[F], F]:
    """Declare a built-in metric: a function that takes a Study and returns a Finding.

    `quantities` maps each quantity to its facts. A bare `Facts` is for one quantity with the function's name.
    `default` has the default thresholds, and `facts` are the optional fields of `Metric`.

    The docstring is a part of the declaration. Its first paragraph says what a pass shows, and is printed in
    reports. Then come what the metric is for, a paragraph that starts with "Does not show:", and a "Parameters"
    section for its options.
    """

    def declare(function: F) -> F:
        named = {function.__name__: quantities} if isinstance(quantities, Facts) else quantities
        register(described(function, named, default, built_in=True, **facts))
        return function

    return declare


def described(
    function: Callable[..., Any],
    quantities: Mapping[str, Facts],
    default: str | Sequence[str],
    *,
    built_in: bool,
    **facts: Any,
) -> Metric:
    """Build the catalogue's entry from the function's name, signature and docstring."""
    name = function.__name__
    texts = default if isinstance(default, list | tuple) else [default]
    prose, *sections = _PARAMETERS.split(inspect.cleandoc(function.__doc__ or ""), maxsplit=1)
    about, _, does_not_show = prose.partition("Does not show:")
    # A user's metric has no page in the manual, so its report gets the whole description.
    shows, _, purpose = about.partition("\n\n") if built_in else (about, "", "")
    return Metric(
        name=name,
        function=function,
        built_in=built_in,
        quantities=quantities,
        thresholds=tuple(_threshold(name, text, list(quantities)) for text in texts if text is not None),
        shows=_one_line(shows),
        purpose=_one_line(purpose),
        does_not_show=_one_line(does_not_show),
        options=_options(function),
        option_help={option: _one_line(text) for option, text in _PARAMETER.findall("".join(sections))},
        **facts,
    )


def register(metric: Metric) -> None:
    """Add the metric to the catalogue, in the place of an earlier one with its name."""
    for quantity in METRICS[metric.name].quantities if metric.name in METRICS else ():
        del METRIC_OF[quantity]
    METRICS[metric.name] = metric
    METRIC_OF.update(dict.fromkeys(metric.quantities, metric))


def _options(function: Callable[..., Any]) -> dict[str, Any]:
    """Map the function's keyword arguments to their defaults. The first argument is the claim or the study."""
    rest = list(inspect.signature(function, follow_wrapped=False).parameters.values())[1:]
    named = [one for one in rest if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    if required := [one.name for one in named if one.default is one.empty]:
        raise ClaimError(
            f"The option {required[0]} of the metric {function.__name__} has no default. Give it one, as in "
            f"def {function.__name__}(claim, {required[0]}=1)."
        )
    return {one.name: one.default for one in named}


def _threshold(name: str, text: object, quantities: list[str]) -> str:
    """Check a default threshold, and add the quantity's name to one like "> 0.9"."""
    bare = len(quantities) == 1 and str(text).lstrip().startswith(("<", ">"))
    whole = f"{quantities[0]} {text}" if bare else str(text)
    if not (match := THRESHOLD_TEXT.fullmatch(whole)) or match[1] not in quantities:
        raise ClaimError(
            f"The default of the metric {name}, {brief(text)}, is not a threshold on one of its quantities. "
            f"Write one like '{quantities[0]} > 0.9'."
        )
    return whole


def _one_line(text: str) -> str:
    return " ".join(text.split())
