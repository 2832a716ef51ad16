"""The decorator that makes a function a metric."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from .._errors import ClaimError, brief
from .._spec.catalogue import ALIASES, HIGH, LOW, METRIC_OF, METRICS, NEITHER, PROTOCOLS, Metric
from .._spec.method import check_choice
from .._spec.threshold import THRESHOLD_TEXT

_DIRECTIONS = {"high": HIGH, "low": LOW, "neither": NEITHER}


def metric(
    function: Callable[..., Any] | None = None,
    /,
    *,
    good: str = "high",
    default: str | Sequence[str] = (),
    quantities: Sequence[str] | Mapping[str, str] | None = None,
    needs_behaviour: bool = True,
) -> Any:
    """Make a function of a claim a metric, which has the function's name.

    The function returns one value a prompt, one number, or a mapping of those with the keys `quantities`.
    `good` is the side that supports a claim: "high", "low" or "neither". `quantities` may map each name to its
    own. `default` is the threshold, such as "> 0.9", or several that name their quantities. Unless
    `needs_behaviour` is False, the metric is inconclusive on a model that does not do the task.
    """
    if function is None:
        return partial(
            metric, good=good, default=default, quantities=quantities, needs_behaviour=needs_behaviour
        )
    if not inspect.isfunction(function):
        raise ClaimError(
            f"metric decorates a function, not {brief(function)}. Write @metrics.metric(default='> 0.9')."
        )
    name, built_in = function.__name__, str(function.__module__).startswith(f"{__package__}.")
    directions = _directions(name, [name] if quantities is None else quantities, good)
    texts = default if isinstance(default, list | tuple) else [default]
    thresholds = tuple(_threshold(name, text, list(directions)) for text in texts if text is not None)
    shows, _, does_not_show = " ".join((function.__doc__ or "").split()).partition(" Does not show: ")
    options = function.__kwdefaults__ or {} if built_in else {}
    new = Metric(
        name, function, built_in, directions, thresholds, shows, does_not_show, options, needs_behaviour
    )
    if not built_in:
        _require_free_names(new)
    for quantity in METRICS[name].quantities if name in METRICS else ():
        del METRIC_OF[quantity]
    METRICS[name] = new
    METRIC_OF.update(dict.fromkeys(directions, new))
    return function


def _directions(name: str, quantities: Any, good: str) -> dict[str, int]:
    names = list(quantities) if isinstance(quantities, list | tuple | Mapping) else []
    if not names or not all(str(n).isidentifier() and str(n)[0] != "_" for n in (name, *names)):
        raise ClaimError(
            f"The metric {name} has the quantities {brief(quantities)}. Give the function a name, and any "
            "quantities= as a list of names, that can be written after `q.` and start with a letter."
        )
    sides = quantities if isinstance(quantities, Mapping) else dict.fromkeys(names, good)
    for side in sides.values():
        check_choice("good direction", side, list(_DIRECTIONS))
    return {quantity: _DIRECTIONS[side] for quantity, side in sides.items()}


def _threshold(name: str, text: object, quantities: list[str]) -> str:
    bare = len(quantities) == 1 and str(text).lstrip().startswith(("<", ">"))
    whole = f"{quantities[0]} {text}" if bare else str(text)
    if not (match := THRESHOLD_TEXT.fullmatch(whole)) or match[1] not in quantities:
        raise ClaimError(
            f"The default of the metric {name}, {brief(text)}, is not a threshold on one of its quantities. "
            f"Write one like '{quantities[0]} > 0.9'."
        )
    return whole


def _require_free_names(new: Metric) -> None:
    for name in (new.name, *new.quantities):
        owner = METRICS.get(name) or METRIC_OF.get(name)
        if name in PROTOCOLS or name in ALIASES or (owner and owner.built_in):
            raise ClaimError(f"The metric {new.name} takes the built-in name {name!r}. Choose another.")
        if owner and (owner.name != new.name or _in_another_module(owner, new)):
            raise ClaimError(
                f"The metric {new.name} takes the name {name!r}, which the metric {owner.name} of "
                f"{owner.function.__module__} has. Choose another, or define it once, in conftest.py."
            )


def _in_another_module(old: Metric, new: Metric) -> bool:
    """A notebook may redefine any metric. A second test file would change what the first one measures."""
    home = old.function.__module__
    still_there = getattr(sys.modules.get(home), old.name, None) is old.function
    return still_there and new.function.__module__ not in (home, "__main__")
