"""The public Direction. It lies above `Claim`, since fitting one to a model needs a claim."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from .._deferred import np
from .._errors import ClaimError, brief, first_few, suggestion
from .._parts.direction import BaseDirection
from .._parts.position import Place, as_position
from .._parts.site import parse_site
from .._prompts.task import Task
from .claim import Claim, binding_of


class Direction(BaseDirection):
    """A vector or a subspace of a model's activations, which can be a part of a circuit.

    Ablating a direction replaces the activation's component in its span, so its length does not matter. Steering
    adds the vector as it is given, or the sum of a subspace's rows. Two directions are equal if their numbers, sites
    and position are.

    Parameters
    ----------
    vector : array, tensor, list or Direction
        One vector, [d], or a subspace with one vector in each row, [k, d]. Given a `Direction`, the new one keeps
        whatever the other arguments do not change.
    site : str or list of str
        The activation that it lies in. "resid6" is the residual stream that enters block 6, "attn6" and "mlp6" are
        what that block's attention and MLP add to it, and "z6" is its heads' outputs. TransformerLens's hook names
        work too. "all" is the stream at every layer.
    position : str or int, optional
        A token position: a name from the task, "end", or an index. By default it is every position.
    name : str, default "direction"
        What reports and claim files call it.
    fitted_on : list of str, default ()
        The `identity` of each prompt that it was fitted on. A claim that is judged on those gets the flag
        `in_sample`.

    Attributes
    ----------
    vector : numpy.ndarray
        A read-only copy of the numbers.

    Examples
    --------
    >>> import numpy as np
    >>> from pytest_circuitlens import Claim, Direction
    >>> name = Direction(np.eye(64)[24:32], site="resid3", position="end", name="name")
    >>> claim = Claim(model, task, name)
    >>> print(f"{claim.scores().mean():.1f}, {claim.scores(without=name).mean():.1f}")
    8.1, -0.4
    """

    @classmethod
    def from_means(
        cls,
        model: Any,
        task: Task,
        site: str,
        position: Place = None,
        *,
        by: str = "label",
        positive: Any = None,
        name: str | None = None,
    ) -> Direction:
        """Fit a difference of means: the mean activation of one class of prompts, minus that of the other.

        The direction remembers the prompts that it was fitted on, so judge it on others.

        Parameters
        ----------
        model : str, path or model
            As for `Claim`.
        task : Task
            The prompts to fit on. Its held-out prompts are not used.
        site : str
            One site, such as "resid6".
        position : str or int, optional
            The token to read, which also becomes the direction's position. By default a prompt's activation is
            its mean over all tokens but the start token, and the direction is at every position.
        by : str, default "label"
            The field of the rows that gives each prompt's class. It must have two values.
        positive : optional
            The class that the direction points to. For numbers the default is the larger one.
        name : str, default "direction"
            What reports call it.

        Returns
        -------
        Direction

        Examples
        --------
        >>> from pytest_circuitlens import Direction, Task
        >>> rows = [{"clean": "ask Ann then thank", "label": 1}, {"clean": "ask Bob then thank", "label": 0}]
        >>> ann = Direction.from_means(model, Task(rows), site="resid0", position=1, name="ann")
        >>> ann.vector[:3].round(1).tolist()
        [1.0, -1.0, 0.0]
        """
        from .._runs.readouts import SiteOutput

        if not isinstance(site, str) or site.strip().lower() == "all":
            raise ClaimError(
                f"A direction is fitted at one site, not {brief(site)}. Fit it at one, and then put it at others "
                "with Direction(fitted, site=...)."
            )
        study, place = binding_of(Claim(model, task, [])).study, as_position(position)
        study.shape.require(where := parse_site(site), study.model.name)
        prompts = study.sample.prompts
        study.sample.checks.require_positions({place} if place else set(), ClaimError)
        chosen = _is_positive(
            [prompt.fields.get(by) for prompt in prompts], positive, by, [str(n) for n in prompts[0].fields]
        )
        with study.opened():
            values = study.sample.read(SiteOutput(where, place))["output"]
        vector = values[chosen].mean(0) - values[~chosen].mean(0)
        return cls(
            vector, site, place, name=name, fitted_on=(one for prompt in prompts for one in prompt.identities)
        )


def _is_positive(labels: list[Any], positive: Any, field: str, fields: list[str]) -> np.ndarray:
    if any(label is None for label in labels):
        raise ClaimError(f"Not every prompt has the field {field!r} to split by. {suggestion(field, fields)}")
    try:
        values: np.ndarray = np.array(
            labels, float
        )  # as numbers, so that "10" from a CSV file is larger than "9"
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
