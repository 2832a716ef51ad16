"""The public Direction, which can also be fitted to a model."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from .._deferred import np
from .._errors import ClaimError, brief, first_few, suggestion
from .._parts import direction
from .._parts.site import parse_site
from .._prompts.task import Task
from .._spec.components import Member
from .claim import Claim


class Direction(direction.Direction):
    __doc__ = direction.Direction.__doc__

    @classmethod
    def from_means(
        cls,
        model: Any,
        task: Task,
        site: str,
        position: direction.Place = None,
        *,
        by: str = "label",
        positive: Any = None,
        name: str | None = None,
    ) -> Direction:
        """The mean activation at `site` of the prompts whose field `by` is `positive`, less that of the others.

        Of two numbers, the larger is positive by default. The `task`'s held-out prompts are not used, and the
        direction remembers those that are. With no `position`, a prompt's activation in the `model` is its mean over
        all tokens but the start token. `name` is what reports call it.
        """
        from .._runs.readouts import Outputs

        if not isinstance(site, str) or site.strip().lower() == "all":
            raise ClaimError(
                f"A direction is fitted at one site, not {brief(site)}. Fit it at one, and then put it at others "
                "with Direction(fitted, site=...)."
            )
        study, place = Claim(model, task, [])._study, direction.as_position(position)
        study.shape.require(where := parse_site(site), study.model.name)
        prompts = study.sample.prompts
        study.sample.check_positions({place} if place else set(), ClaimError)
        chosen = _is_positive(
            [prompt.fields.get(by) for prompt in prompts], positive, by, [str(n) for n in prompts[0].fields]
        )
        with study.opened():
            (values,) = study.sample.read(Outputs((Member(where, place),), whole_prompt=True)).values()  # type: ignore[arg-type]
        vector = values[chosen].mean(0) - values[~chosen].mean(0)
        return cls(
            vector, site, place, name=name, fitted_on=(one for prompt in prompts for one in prompt.identities)
        )


def _is_positive(labels: list[Any], positive: Any, field: str, fields: list[str]) -> np.ndarray:
    if any(label is None for label in labels):
        raise ClaimError(f"Not every prompt has the field {field!r} to split by. {suggestion(field, fields)}")
    try:
        values: np.ndarray = np.array(labels, float)  # a table's "10" is larger than its "9"
    except (TypeError, ValueError):
        values = np.array(list(map(str, labels)))
    if len(distinct := np.unique(values)) != 2:
        raise ClaimError(
            f"A difference of means needs two values of {field!r}, and the prompts have {len(distinct)}: "
            f"{first_few(list(map(str, distinct)))}. Give by= a field with two."
        )
    names, are_numbers = [brief(value) for value in distinct.tolist()], values.dtype.kind == "f"
    if positive is None and are_numbers:
        return values == distinct[1]
    with suppress(TypeError, ValueError):
        if positive is not None and (chosen := values == (float if are_numbers else str)(positive)).any():
            return chosen
    raise ClaimError(
        f"The values of {field!r} are {' and '.join(names)}. Say which the direction points to, with "
        f"positive={names[0]} or positive={names[1]}."
    )
