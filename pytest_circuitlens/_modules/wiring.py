"""Checking, in one forward pass, that each attention and MLP output is really added to the residual stream.

A module's name does not prove that its output is the whole of a site, or that the block adds it unscaled. So we
record the stream wherever a module of the block sees it, and look for two readings with `later = earlier + gain ×
output`. The inputs and outputs of norms both count, so a block that normalises after each sum passes too.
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
NUDGE = 0.1  # noise added to each output, relative to the stream, so that a zero output shows its gain
_INSTEAD = "Name other parts, or another site."


@dataclass(frozen=True)
class Wiring:
    """What the check found for each site."""

    gains: dict[Site, float] = field(default_factory=dict)  # only the gains that are not 1
    unusable: dict[Site, str] = field(default_factory=dict)  # with the reason
    unscaled: set[Site] = field(default_factory=set)  # these can be ablated whole, but their gain is unknown

    def point(self, anatomy: Anatomy, site: Site, *, vectors: bool) -> Point:
        """Where to hook this site, with its gain.

        `vectors` says that a direction or a dictionary will be used there.
        """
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
    """Run the check on `prompt`, [1, positions].

    If the model has user code or prompt tuning, it may add tokens or call a module twice, so those are allowed.
    """
    exact = is_stock and not hasattr(anatomy.model, "peft_config")
    recorders = [
        _BlockRecorder(layer, anatomy.config.hidden_size, prompt.shape[1], exact) for layer in anatomy.layers
    ]
    with ExitStack() as hooks:
        for recorder in recorders:
            recorder.install(hooks)
        if is_stock:  # run the whole pass, since a model may loop over its blocks
            anatomy.logits(prompt)
        else:
            anatomy.activation(prompt, Point(anatomy.layers[-1].block, "output"))
    wiring, family = Wiring(), family_of(anatomy.config)
    for number, recorder in enumerate(recorders):
        is_users = any(any(users_code_in(module)) for module in recorder.layer.block.modules())
        for kind in recorder.layer.points.keys() & set(SITE_KINDS):
            site = Site(kind, number)
            if cause := recorder.obstacle(kind):
                wiring.unusable[site] = cause
            elif kind not in WRITTEN or not family.sums:
                continue
            elif gain := recorder.gain(kind, scales_stream=family.scales_stream or is_users):
                wiring.gains.update({site: gain} if abs(gain - 1) > 1e-4 else {})
            elif kind == "mlp" and (other := recorder.other_writer()):
                wiring.unusable[site] = f"the block's {other} may be a part of its MLP, and would be left out"
            elif not is_users:
                wiring.unscaled.add(site)  # the user's code may add what it likes to the stream
    if cause := recorders[-1].obstacle("out"):
        wiring.unusable[Site("resid", len(recorders))] = cause
    return wiring


class _Reading(NamedTuple):
    label: str  # a kind of site, "stream", or the name of another module with weights
    values: Tensor  # [tokens, width]


class _BlockRecorder:
    """Records one block's activations, in the order of the forward pass."""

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
                # A module that contains attention or the MLP is only a wrapper, and writes nothing itself.
                weighs = any(p.dim() > 1 for p in module.parameters()) and own.isdisjoint(module.modules())
                hooks.enter_context(module.register_forward_pre_hook(partial(self._read, "stream")))
                hooks.enter_context(
                    module.register_forward_hook(
                        partial(self._read, name if weighs else "stream"), prepend=True
                    )
                )
        # Record before the user's hooks, which may add to the stream.
        hooks.enter_context(layer.block.register_forward_hook(self._leave, prepend=True))

    def obstacle(self, kind: str) -> str | None:
        """Why this kind of site cannot be used in the block, or None."""
        if not self.calls[kind]:
            return "the forward pass skips that module, or the model was wrapped a second time"
        if self.calls[kind] > 1 and self.exact:
            return "the forward pass runs that module more than once"
        if not self._has_vector_per_token(self.shapes[kind], kind):
            return f"it holds {list(self.shapes[kind])} for {self.tokens} tokens, and not one vector a token"
        return None

    def gain(self, kind: str, *, scales_stream: bool) -> float | None:
        """The factor on the site's output when it is added to the stream, or None if no sum fits the readings."""
        labels = [reading.label for reading in self.readings]
        if kind not in labels or len({reading.values.shape for reading in self.readings}) > 1:
            return None
        site, streams = labels.index(kind), [n for n, label in enumerate(labels) if label == "stream"]
        # The MLP or a state-space mixer may run in parallel with attention, but only attention with the MLP.
        beside = [
            n
            for n, label in enumerate(labels)
            if label not in ("stream", kind) and (kind == "attn" or label == "attn")
        ]
        values = torch.stack([reading.values for reading in self.readings])  # [readings, tokens, width]
        weights = 1 / values.norm(dim=2).amax(0).clamp(min=1e-30)  # so that no large token dominates the fit
        values, unit = values * weights[:, None], weights / weights.norm()
        sizes = values.flatten(1).norm(dim=1).numpy()
        if len(unit) > 2:  # project out any bias that the block adds
            values = values - unit[:, None] * (unit @ values)[:, None]
        gram = (values.flatten(1) @ values.flatten(1).T).numpy()
        if not np.isfinite(gram).all():
            return 1  # non-finite values are reported later, with their prompt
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
        """The name of another module with weights that outputs a stream-sized vector after attention."""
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
        if isinstance(x, Tensor) and x.is_floating_point() and self._has_vector_per_token(x.shape, "resid"):
            self.rounding = max(self.rounding, torch.finfo(x.dtype).eps)
            values = x.detach().reshape(-1, self.width)[-min(self.tokens, READ_TOKENS) :]
            self.readings.append(_Reading(label, values.to("cpu", torch.float64, copy=True)))

    def _has_vector_per_token(self, shape: torch.Size, kind: str) -> bool:
        """Whether the shape is [1, positions, width] or [positions, width]. "z" may also have an axis of heads."""
        if len(shape) not in (2, 3, 4 if kind == "z" else 3) or (len(shape) > 2 and shape[0] != 1):
            return False
        positions = shape[len(shape) > 2]
        fits = kind in ("z", "neurons") or shape[-1] == self.width
        return fits and (positions == self.tokens if self.exact else positions >= self.tokens)


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, tuple | list) and value else value
