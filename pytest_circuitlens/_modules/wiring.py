"""Wiring: what one pass shows of how each site reaches the stream.

A module's name does not say that its output is all of a site, or that the block adds it as it is. So each block's
stream is read wherever a module shows it, and some later reading must be an earlier one plus the site times a gain.
Readings on both sides of each norm count, so a block that norms its stream after each sum passes too.
"""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from .._errors import ClaimError
from .._parts.site import SITE_KINDS, ModuleOutput, Site
from .alterations import users_code_in
from .anatomy import Anatomy
from .families import family_of
from .layers import Layer
from .point import Point

WRITTEN = ("attn", "mlp")  # the kinds of site that a block adds to the stream
READ_TOKENS = 8
NUDGE = 0.1  # of the stream's size, added to each written site, so that one which is 0 shows its gain too
_INSTEAD = "Name other parts, or another site."


@dataclass(frozen=True)
class Wiring:
    gains: dict[Site, float] = field(default_factory=dict)  # those that are not 1
    unusable: dict[Site, str] = field(default_factory=dict)  # and why
    unscaled: set[Site] = field(default_factory=set)  # they can be replaced whole, but have no known gain

    def point(self, anatomy: Anatomy, site: Site, *, vectors: bool) -> Point:
        """`vectors` says that a direction or a dictionary is to be used there."""
        place = f"{site} of this {anatomy.config.model_type} model"
        if site in self.unusable:
            raise ClaimError(f"The site {place} cannot be used: {self.unusable[site]}. {_INSTEAD}")
        if vectors and site in self.unscaled:
            raise ClaimError(
                f"No direction or dictionary can be used at {place}: the block does not add that output to "
                f"the stream as it is, nor times one number. {_INSTEAD}"
            )
        if isinstance(site, ModuleOutput) and site in self.gains:
            raise site.refusal("a factor")
        point = anatomy.point(site)
        if vectors and site.kind == "z":
            anatomy.require_width(site)
        return point._replace(gain=self.gains.get(site, 1))


@torch.no_grad()
def wiring_of(anatomy: Anatomy, prompt: Tensor, *, is_stock: bool) -> Wiring:
    """`prompt` is [1, positions]. The user's code, and prompt tuning, may add tokens and call a module again."""
    exact = is_stock and not hasattr(anatomy.model, "peft_config")
    watches = [_Watch(layer, anatomy.config.hidden_size, prompt.shape[1], exact) for layer in anatomy.layers]
    with ExitStack() as hooks:
        for watch in watches:
            watch.install(hooks)
        if is_stock:  # to its end, since a model may loop over its blocks
            anatomy.logits(prompt)
        else:
            anatomy.activation(prompt, Point(anatomy.layers[-1].block, "output"))
    wiring, family = Wiring(), family_of(anatomy.config)
    for number, watch in enumerate(watches):
        is_users = any(any(users_code_in(module)) for module in watch.layer.block.modules())
        for kind in watch.layer.points.keys() & set(SITE_KINDS):
            site = Site(kind, number)
            if cause := watch.obstacle(kind):
                wiring.unusable[site] = cause
            elif kind not in WRITTEN or not family.sums:
                continue
            elif gain := watch.gain(kind, scales_stream=family.scales_stream or is_users):
                wiring.gains.update({site: gain} if abs(gain - 1) > 1e-4 else {})
            elif kind == "mlp" and (other := watch.other_writer()):
                wiring.unusable[site] = f"the block's {other} may be a part of its MLP, and would be left out"
            elif not is_users:
                wiring.unscaled.add(site)  # the user's code may add what it likes to the stream
    if cause := watches[-1].obstacle("out"):
        wiring.unusable[Site("resid", len(watches))] = cause
    return wiring


class _Reading(NamedTuple):
    label: str  # a kind of site, "stream", or the name of another module that has weights of its own
    values: Tensor  # [tokens, width]


class _Watch:
    """What one block showed, in the order of the pass."""

    def __init__(self, layer: Layer, width: int, tokens: int, exact: bool) -> None:
        self.layer, self.width, self.tokens, self.exact = layer, width, tokens, exact
        self.readings: list[_Reading] = []
        self.shapes: dict[str, torch.Size] = {}
        self.calls = Counter[str]()
        self.inside, self.size, self.rounding = False, 1.0, 1e-5

    def install(self, hooks: ExitStack) -> None:
        layer = self.layer
        for kind in SITE_KINDS:
            if kind in layer.points:
                hooks.enter_context(layer.points[kind].hook(partial(self._at_site, kind)))
        own = {
            module for part in (layer.attention, *layer.mlps) if part is not None for module in part.modules()
        }
        own |= {layer.points[kind].module for kind in WRITTEN if kind in layer.points}
        own |= {layer.block, *(matrix.module for matrix in layer.matrices.values())}
        for name, module in layer.block.named_modules():
            if module not in own:
                # A module around attention or the MLP is a wrapper, and no writer of its own.
                weighs = any(p.dim() > 1 for p in module.parameters()) and own.isdisjoint(module.modules())
                hooks.enter_context(module.register_forward_pre_hook(partial(self._read, "stream")))
                hooks.enter_context(
                    module.register_forward_hook(
                        partial(self._read, name if weighs else "stream"), prepend=True
                    )
                )
        # Before the user's hooks, which may add to the stream.
        hooks.enter_context(layer.block.register_forward_hook(self._leave, prepend=True))

    def obstacle(self, kind: str) -> str | None:
        if not self.calls[kind]:
            return "the forward pass goes round that module, or a bridge's model was wrapped a second time"
        if self.calls[kind] > 1 and self.exact:
            return "the forward pass runs that module more than once"
        if not self._is_a_grid(self.shapes[kind], kind):
            return f"it holds {list(self.shapes[kind])} for {self.tokens} tokens, and not one vector a token"
        return None

    def gain(self, kind: str, *, scales_stream: bool) -> float | None:
        """By which the site is multiplied on its way into the stream. None if no sum accounts for it."""
        labels = [reading.label for reading in self.readings]
        if kind not in labels or len({reading.values.shape for reading in self.readings}) > 1:
            return None
        site, streams = labels.index(kind), [n for n, label in enumerate(labels) if label == "stream"]
        # Beside attention may run the MLP or a state-space mixer. Beside the MLP may run only attention.
        beside = [
            n
            for n, label in enumerate(labels)
            if label not in ("stream", kind) and (kind == "attn" or label == "attn")
        ]
        values = torch.stack([reading.values for reading in self.readings])  # [readings, tokens, width]
        weights = 1 / values.norm(dim=2).amax(0).clamp(min=1e-30)  # so that no token decides
        values, unit = values * weights[:, None], weights / weights.norm()
        sizes = values.flatten(1).norm(dim=1).numpy()
        if len(unit) > 2:  # the block may add a bias of its own
            values = values - unit[:, None] * (unit @ values)[:, None]
        gram = (values.flatten(1) @ values.flatten(1).T).numpy()
        if not np.isfinite(gram).all():
            return 1  # the run is refused, with its prompt, when it is read out
        for after in (n for n in streams if n > site):
            for before in (n for n in reversed(streams) if n < site):
                terms = [site, before, *(n for n in beside if n < after)]
                fitted = np.linalg.lstsq(gram[np.ix_(terms, terms)], gram[terms, after], rcond=1e-13)[0]
                missed = max(0, gram[after, after] - fitted @ gram[terms, after]) ** 0.5
                added, kept = np.abs(fitted[:2]) * gram[terms[:2], terms[:2]] ** 0.5
                floor = self.rounding * sizes[after]
                if missed <= 1e-3 * min(added, kept) + floor and min(added, kept) > 2 * floor:
                    gain, of_stream = map(float, fitted[:2])
                    on_both = abs(gain - of_stream) * added <= abs(gain) * floor
                    return 1 if on_both and scales_stream else gain
        return None

    def other_writer(self) -> str | None:
        """A module with weights that gives a vector a token after attention has."""
        labels = [reading.label for reading in self.readings]
        later = labels[labels.index("attn") :] if "attn" in labels else labels
        return next((label for label in later if label not in ("stream", *WRITTEN)), None)

    def _at_site(self, kind: str, x: Tensor) -> Tensor:
        self.inside |= kind == "resid"
        if not self.inside:
            return x
        self.calls[kind] += 1
        self.shapes[kind] = x.shape
        if kind == "resid":
            self.size = float(x.detach().abs().float().mean()) or 1
            self._keep("stream", x)
        elif kind in WRITTEN and self.calls[kind] == 1:
            noise = np.random.default_rng(len(self.readings)).standard_normal(x.shape, np.float32)
            x = x + NUDGE * self.size * torch.from_numpy(noise).to(x)
            self._keep(kind, x)
        return x

    def _read(self, label: str, module: Module, inputs: Any, *output: Any) -> None:
        if self.inside:
            self._keep(label, _first(output[0] if output else inputs))

    def _leave(self, module: Module, inputs: Any, output: Any) -> None:
        if self.inside and isinstance(stream := _first(output), Tensor):
            self.calls["out"] += 1
            self.shapes["out"] = stream.shape
            self._keep("stream", stream)
        self.inside = False

    def _keep(self, label: str, x: Any) -> None:
        if isinstance(x, Tensor) and x.is_floating_point() and self._is_a_grid(x.shape, "resid"):
            self.rounding = max(self.rounding, torch.finfo(x.dtype).eps)
            values = x.detach().reshape(-1, self.width)[-min(self.tokens, READ_TOKENS) :]
            self.readings.append(_Reading(label, values.to("cpu", torch.float64, copy=True)))

    def _is_a_grid(self, shape: torch.Size, kind: str) -> bool:
        """Whether it is [1, positions, width] or [positions, width]. A bridge keeps heads on an axis of their own."""
        if len(shape) not in (2, 3, 4 if kind == "z" else 3) or (len(shape) > 2 and shape[0] != 1):
            return False
        positions = shape[len(shape) > 2]
        fits = kind in ("z", "neurons") or shape[-1] == self.width
        return fits and (positions == self.tokens if self.exact else positions >= self.tokens)


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, tuple | list) and value else value
