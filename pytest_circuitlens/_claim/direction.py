"""The public Direction, which can also be fitted to a model."""

from __future__ import annotations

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
        name: str | None = None,
    ) -> Direction:
        """The mean activation of the prompts with the larger value of the field `by`, less that of the others.

        Held-out prompts are not used, and the direction remembers those that are. With no `position`, a prompt's
        activation is its mean over all tokens but the start token.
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
        larger = _larger(
            [prompt.fields.get(by) for prompt in prompts], by, [str(n) for n in prompts[0].fields]
        )
        with study.opened():
            (values,) = study.sample.read(Outputs((Member(where, place),), whole_prompt=True)).values()  # type: ignore[arg-type]
        vector = values[larger].mean(0) - values[~larger].mean(0)
        return cls(vector, site, place, name=name, fitted_on=(prompt.identity for prompt in prompts))


def _larger(labels: list[Any], field: str, fields: list[str]) -> np.ndarray:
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
    return values == distinct[1]
