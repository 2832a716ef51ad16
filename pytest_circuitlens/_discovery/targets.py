"""For each kind of part that can be ranked: where its gradients are taken, and how they become its score."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._engines.engine import Engine
from .._engines.hooks.differentiable import DifferentiablePass, Values
from .._engines.linear import Linear
from .._modules.layers import Matrix
from .._modules.point import Point
from .._modules.wrappers import applied
from .._parts.dictionary import Dictionary
from .._parts.kinds import KINDS
from .._parts.node import LOGITS, Node
from .._parts.site import Site

EMBEDDING = Site("resid", 0)


class Target(ABC):
    """Accumulates the scores of one batch, in the order of `Level.parts`."""

    points: list[Point]  # where gradients are taken
    keeps_graph = False  # whether `add` backpropagates through the pass again

    def __init__(self, engine: Engine, clean: Values) -> None:
        self.engine, self.anatomy, self.shape, self.clean = engine, engine.anatomy, engine.shape, clean

    @abstractmethod
    def compare(self, corrupt: Values) -> None:
        """Take the corrupt run's activations. It is called once, before `add`."""

    @abstractmethod
    def add(self, step: DifferentiablePass, gradients: Values) -> None:
        """Add one step of the integrated gradient."""

    @abstractmethod
    def scores(self) -> Tensor: ...


class UnitTarget(Target):
    """Heads, MLPs and neurons, each an equal slice of its site."""

    def __init__(self, engine: Engine, clean: Values, kinds: Sequence[str]) -> None:
        super().__init__(engine, clean)
        shape = self.shape
        sites = {Site(KINDS[kind].site, n): kind for kind in kinds for n in range(shape.layers)}
        self.units = {
            engine.point(site): shape.units(kind) for site, kind in sites.items() if site not in shape.absent
        }
        self.points = list(self.units)
        self.total = torch.tensor(0.0)

    def compare(self, corrupt: Values) -> None:
        self.changes = {point: self.clean.pop(point) - corrupt[point] for point in self.points}

    def add(self, step: DifferentiablePass, gradients: Values) -> None:
        sums = [
            (self.changes[point] * gradients[point]).sum((0, 1)).view(units, -1).sum(1).double().cpu()
            for point, units in self.units.items()
        ]
        self.total = self.total + torch.cat(sums)

    def scores(self) -> Tensor:
        return self.total


class FeatureTarget(Target):
    """A dictionary's features, followed by its error."""

    def __init__(self, engine: Engine, clean: Values, dictionary: Dictionary) -> None:
        super().__init__(engine, clean)
        self.coder, self.points = engine.coders[dictionary], [engine.point(dictionary.site, vectors=True)]
        self.gradient = torch.tensor(0.0)

    def compare(self, corrupt: Values) -> None:
        self.corrupt = corrupt[self.points[0]]

    def add(self, step: DifferentiablePass, gradients: Values) -> None:
        self.gradient = self.gradient + gradients[self.points[0]]

    def scores(self) -> Tensor:
        coder, clean = self.coder, self.clean[self.points[0]]
        matters = (clean != self.corrupt).any(2) & self.gradient.any(2)
        tokens = [x[matters].to(coder.device, torch.float32) for x in (clean, self.corrupt, self.gradient)]
        total, every = torch.zeros(coder.size + 1, dtype=torch.float64), torch.arange(coder.size)
        rows, columns = (max(1, coder.memory // (16 * width)) for width in (coder.size, coder.width))
        for x, other, gradient in zip(*(values.split(rows) for values in tokens), strict=True):
            change = coder.features(x, every).sub_(coder.features(other, every))  # [tokens, features]
            for active in change.any(0).nonzero()[:, 0].split(columns):
                along = gradient @ coder.directions(active).T
                total[active.cpu()] += (change[:, active] * along).sum(0).cpu()
            error = x - coder.reconstruct(x) - (other - coder.reconstruct(other))
            total[-1] += (error * gradient).sum().cpu()
        return total


class EdgeTarget(Target):
    """An edge's score is the change in its sender's output, times the gradient of its receiver's input."""

    keeps_graph = True

    def __init__(self, engine: Engine, clean: Values) -> None:
        super().__init__(engine, clean)
        self.read = Point(self.anatomy.final_norm, "input")
        self.points = [self.read]
        for layer in self.anatomy.layers:
            self.points += [layer.points[name] for name in ("resid", "z", "attn", "mlp_in", "mlp")]
            self.points += [Point(layer.matrices[name].module, "output") for name in "qkvo"]
        self.points = list(dict.fromkeys(self.points))
        self.total = torch.tensor(0.0)

    def compare(self, corrupt: Values) -> None:
        clean, entry, heads = self.clean, self.anatomy.point(EMBEDDING), self.shape.heads
        changes = clean[entry].new_empty(self.shape.fan_in(LOGITS), *clean[entry].shape)
        changes[0] = clean[entry] - corrupt[entry]
        for layer, own in zip(self.anatomy.layers, changes[1:].split(heads + 1), strict=True):
            z, mlp, o = layer.points["z"], layer.points["mlp"], layer.matrices["o"]
            by_head = (clean[z] - corrupt[z]).unflatten(2, (heads, -1))
            weight = self._weight(o, clean[z]).unflatten(1, (heads, -1))
            own[:-1] = torch.einsum("bphe,dhe->hbpd", by_head, weight)
            if layer.norms_after:  # what the norm's output loses when one head is swapped
                norm, summed = layer.norms_after[0], clean[Point(o.module, "output")]
                own[:-1] = applied(norm, summed) - applied(norm, (summed - own[:-1]).flatten(0, 1)).view_as(
                    own[:-1]
                )
            own[-1] = clean[mlp] - corrupt[mlp]
        self.changes = changes.flatten(1)  # [senders, tokens × d_model]
        clean.clear()

    def add(self, step: DifferentiablePass, gradients: Values) -> None:
        scores = []
        for number, layer in enumerate(self.anatomy.layers):
            stream = step.values[layer.points["resid"]]
            of_ports = [
                self._against(Node("head", number), _through(layer.attention_norm, stream, normed))
                for normed in self._at_ports(number, step, gradients)
            ]
            scores.append(torch.stack(of_ports, 1).flatten())  # [heads, ports, senders]
            if not self.shape.parallel:
                stream = stream + step.values[layer.points["attn"]]
            normed = gradients[layer.points["mlp_in"]][None]
            scores.append(self._against(Node("mlp", number), _through(layer.mlp_norm, stream, normed))[0])
        scores.append(self._against(LOGITS, gradients[self.read][None])[0])
        self.total = self.total + torch.cat(scores)

    def scores(self) -> Tensor:
        return self.total

    def _against(self, receiver: Node, gradients: Tensor) -> Tensor:
        """Multiply the gradients of some receivers' inputs by each sender's change: [receivers, senders]."""
        senders = self.changes[: self.shape.fan_in(receiver)]
        return (gradients.flatten(1).to(senders) @ senders.T).double().cpu()

    def _at_ports(self, number: int, step: DifferentiablePass, gradients: Values) -> list[Tensor]:
        """For q, k and v, the gradient of the normed stream as each head reads it: [heads, sequences, positions, d]."""
        layer, heads, found = self.anatomy.layers[number], self.shape.heads, []
        z, stream = layer.points["z"], step.values[layer.points["resid"]]
        weights = {port: self._weight(layer.matrices[port], stream) for port in "qkv"}
        for port, weight in weights.items():
            matrix = layer.matrices[port]
            point = Point(matrix.module, "output")
            units = matrix.units(gradients[point].shape[-1])
            turns = 1 if port == "q" else heads * self.shape.d_head // len(weights["v"])
            by_turn = [gradients[point]] if turns == 1 else []
            # Query heads that share keys and values each have their own edge, so we backpropagate them in turns.
            for turn in range(len(by_turn), turns):
                own = torch.arange(heads, device=stream.device) % turns == turn
                of_heads = gradients[z].unflatten(2, (heads, -1)) * own[:, None]
                (gradient,) = torch.autograd.grad(
                    step.outputs[z],
                    step.probes[point],
                    of_heads.view_as(step.outputs[z]).to(step.outputs[z]),
                    retain_graph=True,
                )
                by_turn.append(step.grid(gradient))
            shared = torch.stack(by_turn)[..., units].unflatten(3, (heads // turns, -1))
            weight = weight.unflatten(0, (heads // turns, -1))
            found.append(torch.einsum("tbpke,ked->ktbpd", shared, weight).flatten(0, 1))
        return found

    def _weight(self, matrix: Matrix, like: Tensor) -> Tensor:
        """The matrix, [outputs, inputs], that the module really applies, with any adapter or hook."""
        try:
            if not matrix.module._forward_hooks and not matrix.module._forward_pre_hooks:
                return Linear.of(matrix).wide.to(like.device)
        except TypeError:
            pass
        images = applied(matrix.module, torch.eye(like.shape[-1] + 1, like.shape[-1]).to(like)[None]).flatten(
            2
        )[0]
        return (images[:-1] - images[-1]).T[matrix.units(images.shape[-1])]


def _through(norm: Any, stream: Tensor, gradients: Tensor) -> Tensor:
    """Backpropagate gradients of a norm's output, [receivers, *stream.shape], to its input."""
    with torch.enable_grad():
        copies = stream.repeat(len(gradients), 1, 1).requires_grad_()
        return torch.autograd.grad(applied(norm, copies), copies, gradients.flatten(0, 1))[0].view_as(
            gradients
        )
