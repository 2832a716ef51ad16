"""The kinds of part that a circuit can hold. A part is a selection in a site, and all else reads this table."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    noun: str
    controls: str  # how stand-ins are drawn: a key of SAMPLERS in _study/controls.py
    chart: str  # how damage is drawn: "grid" of layers and heads, "bars", or beside its "controls"
    many: bool = False  # too many to ablate one by one, so that a seeded sample stands in
    # The rest is for the kinds that are one of a site's equal units.
    site: str = ""
    units: str = ""  # the attribute of Shape that counts them; with none, the part is the whole site
    name: str = ""  # as reports write it
    pattern: str = ""  # as people write it, in lower case; each # is a number, the layer first
    scope: tuple[str, ...] = ()  # the kinds that are in scope in every layer, once a circuit has such a part


# Where a circuit has several kinds, the first here gives its effect size.
KINDS = {
    "head": Kind(
        "head",
        controls="same layers",
        chart="grid",
        site="z",
        units="heads",
        name="{layer}.{unit}",
        pattern=r"a?#\.h?#|l# ?h#|\( ?#, ?# ?\)",
        scope=("head",),
    ),
    "mlp": Kind(
        "MLP",
        controls="same layers",
        chart="grid",
        site="mlp",
        name="m{layer}",
        pattern=r"m(?:lp)? ?#",
        scope=("head", "mlp"),
    ),
    "neuron": Kind(
        "neuron",
        controls="same layers",
        chart="bars",
        many=True,
        site="neurons",
        units="neurons",
        name="m{layer}.{unit}",
        pattern=r"m(?:lp)? ?#\.n?#",
    ),
    "feature": Kind("feature", controls="active", chart="bars", many=True),
    "direction": Kind("direction", controls="covariance", chart="controls"),
    "edge": Kind("edge", controls="paths", chart="bars", many=True),
}
