"""Direct logit attribution: how much of the logit difference each part writes to the stream at the last token."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._engines.batch import Batch
from .._engines.edit import edits_of
from .._engines.engine import Engine
from .._errors import ClaimError
from .._modules.exactness import disagreement
from .._modules.unembedding import NormParts, is_projected, unembedding_axes, unhooked
from .._parts.dictionary import Dictionary
from .._parts.part import Member
from .._parts.site import Site
from .._parts.whole_site import WholeSite
from .._spec.prompt import Prompt
from .._spec.run import Run
from .readout import Readout, Results
from .readouts import answer_weights

# For a site inside a block: the matrix that writes it out, the site that then holds it, and which norm comes between.
WRITERS = {"z": ("o", "attn", 0), "neurons": ("out", "mlp", 1)}
PROBES = 4  # random axes on which the stream is compared with the sum of its parts
EXACT = 1e-3  # the relative error that rounding can explain


def not_a_sum(cause: str) -> ClaimError:
    return ClaimError(
        f"The direct effects do not add up in this model: {cause}. That comes from its architecture, or from a hook "
        "of yours. Use patch_map, which takes any model."
    )


@dataclass(frozen=True)
class DirectEffects(Readout):
    """Each prompt's logit difference before any cap, and its parts. `circuits` are runs that zero-ablate one each.

    `left_over` is the stream less all its parts, on a few axes. It is the same for every prompt if they add up.
    """

    circuits: tuple[Run, ...]

    @property
    def dictionaries(self) -> tuple[Dictionary, ...]:
        return tuple(dict.fromkeys(one for run in self.circuits for one in run.dictionaries))

    def __repr__(self) -> str:
        return f"DirectEffects({[run.text for run in self.circuits]})"

    def batches(self, engine: Engine, sequences: Sequence[Prompt], runs: Sequence[Run]) -> list[list[int]]:
        read = frozenset(Member(WholeSite(site)) for site in self._sites(engine))
        return engine.split(sequences, [Run(members=read)])

    def of(self, engine: Engine, batch: Batch, runs: Sequence[Run]) -> Iterator[Results]:
        last, shape = _LastToken(engine, batch, self._sites(engine)), engine.shape
        heads = torch.eye(shape.heads, device=engine.device)
        effects, left_over = [], last.at("resid", shape.layers) - last.at("resid", 0)
        for site in engine.sender_sites[1:]:
            x = last.at(*site)
            each = x * heads.repeat_interleave(x.shape[2] // shape.heads, 1) if site.kind == "z" else x
            effects.append(last.effect(site, each))
            left_over = left_over - (last.at("attn", site.layer) if site.kind == "z" else x)
            left_over = left_over + last.unexplained(site) if site.kind == "z" else left_over
        axes = torch.from_numpy(np.random.default_rng(0).standard_normal((engine.d_model, PROBES)))
        yield {
            "difference": last.difference,
            "embedding": last.effect(Site("resid", 0), last.at("resid", 0))[:, 0],
            "parts": torch.cat(effects, 1),
            "circuits": torch.stack([last.effect_of(run) for run in self.circuits], 1),
            "left_over": left_over[:, 0] @ axes.to(left_over),
            "stream_norm": last.at("resid", shape.layers).norm(dim=(1, 2)),
        }

    def _sites(self, engine: Engine) -> list[Site]:
        attention = [Site("attn", layer) for layer in engine.shape.layers_with("head")]
        own = (site for run in self.circuits for site in run.sites)
        return [*dict.fromkeys([*engine.sender_sites, *attention, Site("resid", engine.shape.layers), *own])]


class _LastToken:
    """The full run at each prompt's last token. An activation is [prompts, vectors, width]."""

    def __init__(self, engine: Engine, batch: Batch, sites: Sequence[Site]) -> None:
        self._engine, self._batch, anatomy = engine, batch, engine.anatomy
        self._cached = cached = engine.cached(batch, "clean", sites)
        rows = engine.tensor(batch.last_tokens.pick(cached.rows))
        self._values = {site: cached.sites[site][rows].flatten(1)[:, None].to(engine.dtype) for site in sites}
        self._writers: dict[Site, tuple[Callable[[Tensor], Tensor], Tensor]] = {}

        if is_projected(anatomy):
            raise not_a_sum("the stream is projected before the unembedding")
        stream, norm = self.at("resid", engine.shape.layers), NormParts.of(anatomy, anatomy.final_norm)
        normed = stream if anatomy.final_norm is None else unhooked(anatomy, anatomy.final_norm)(stream)
        logits = self._before_cap(unhooked(anatomy, anatomy.unembed)(normed)[:, 0])
        weights = engine.tensor(
            answer_weights(batch.prompts, len(logits[0]), first_tokens=True, centred=True)
        )
        self.difference = (logits.double() * weights).sum(1)
        self._axis = self._logit_scale * unembedding_axes(anatomy, weights)[:, None]
        self._norm, self._scale = norm, _scale(norm.linear(stream), normed - norm.bias)

    def at(self, kind: str, layer: int) -> Tensor:
        return self._values[Site(kind, layer)]

    def effect(self, site: Site, x: Tensor) -> Tensor:
        """What these vectors at a site add to the logit difference: [prompts, vectors]."""
        written = self._writer(site)[0](x) if site.kind in WRITERS else x
        return (self._scale * self._norm.linear(written) * self._axis).sum(2, dtype=torch.float64)

    def effect_of(self, run: Run) -> Tensor:
        """The effect of all that the run takes out of the last token's activations."""
        total = torch.zeros_like(self.difference)
        for site, edit in edits_of(run, self._engine.shape, self._cached, self._engine.coders).items():
            edit.apply(kept := self.at(*site)[:, 0].clone(), self._batch.last_tokens)
            total += self.effect(site, self.at(*site) - kept[:, None])[:, 0]
        return total

    def unexplained(self, site: Site) -> Tensor:
        """What the block adds to the stream for this site, beyond its matrix's output."""
        return self._writer(site)[1]

    def _writer(self, site: Site) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """The linear map from a site to the stream. A norm on the way keeps its scale, as the last norm does."""
        if site not in self._writers:
            anatomy, (name, written, after) = self._engine.anatomy, WRITERS[site.kind]
            layer, live = anatomy.layers[site.layer], self.at(*site)
            matrix = unhooked(anatomy, layer.matrices[name].module)
            norm = NormParts.of(anatomy, layer.norms_after and layer.norms_after[after])
            output, added = norm.linear(matrix(live)), self.at(written, site.layer) - norm.bias
            scale, bias = _scale(output, added), matrix(torch.zeros_like(live[:1]))
            # No scale fits if a hook adds a vector, which then counts as a bias.
            fits = (scale * output - added).norm(dim=2, keepdim=True) <= EXACT * added.norm(
                dim=2, keepdim=True
            )
            scale = scale.where(fits, 1)
            self._writers[site] = lambda x: scale * norm.linear(matrix(x) - bias), added - scale * output
        return self._writers[site]

    def _before_cap(self, unembedded: Tensor) -> Tensor:
        """Some families scale or cap the logits. Refuse any other gap between these and the model's own."""
        own = next(self._engine.logits(self._batch, [Run()]))
        cap = getattr(self._engine.anatomy.config, "final_logit_softcapping", None)
        unembedded = unembedded[:, : own.shape[1]]
        self._logit_scale = 1.0 if cap else float(_scale(unembedded.flatten(), own.flatten()))
        logits = self._logit_scale * unembedded
        if disagreement(cap * (logits / cap).tanh() if cap else logits, own, self._engine.dtype):
            raise not_a_sum("its logits are not the last stream, normed and unembedded")
        return logits


def _scale(x: Tensor, target: Tensor) -> Tensor:
    """The multiple of each vector of `x` that is nearest to `target`."""
    products = (x * other for other in (target, x))
    return (
        torch.div(*(one.sum(-1, keepdim=True, dtype=torch.float64) for one in products)).nan_to_num(1).to(x)
    )
