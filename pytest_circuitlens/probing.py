"""Circuit probing beyond one claim: the mask that it finds, and a search of every block."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ._claim.claim import Claim
from ._errors import ClaimError, brief
from ._masks.examples import block_of
from ._masks.mask import NeuronMask
from ._masks.search import BlockSearch
from ._spec.circuit import Circuit
from ._spec.components import Node
from ._study.study import Study

__all__ = ["BlockSearch", "NeuronMask", "find_mask", "search_blocks"]


def find_mask(claim: Claim, variable: str | None = None, **options: Any) -> NeuronMask:
    """The neurons that `circuit_probe` finds in the claim's block. The options are that metric's."""
    from ._metrics.block_fitting import Question

    _check_claim(claim, "find_mask")
    chosen = claim._method.options_of("circuit_probe", _with_variable(variable, options))
    with claim._opened() as study:
        return Question(study, chosen.pop("variable")).fit(**chosen)[0]


def search_blocks(
    claim: Claim, variable: str | None = None, *, blocks: Iterable[str] | None = None, **options: Any
) -> BlockSearch:
    """Measure `circuit_probe` with each block in place of the claim's circuit.

    `blocks` are names such as "attn6" and "m6"; by default all of the model's.
    """
    _check_claim(claim, "search_blocks")
    options = _with_variable(variable, options)
    study = claim.replace(circuit=[])._study
    chosen = _chosen_blocks(study, blocks)
    found = {}
    with claim._workspace.progress("block search", len(chosen)) as bar:
        # In the order of the forward pass, so that each block's input continues from the one before.
        for block in sorted(chosen, key=lambda node: node.depth):
            found[str(block)] = claim.replace(circuit=[str(block)]).measure("circuit_probe", **options)
            bar.update()
    return BlockSearch(found)


def _with_variable(variable: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """With no variable given, the claim's own option stands."""
    return options if variable is None else options | {"variable": variable}


def _chosen_blocks(study: Study, names: Iterable[str] | None) -> set[Node]:
    if names is None:
        return {Node(kind, layer) for layer in range(study.shape.layers) for kind in ("attn", "mlp")}
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not listed:
        raise ClaimError(
            "search_blocks was given no blocks. Name some, like ['attn6', 'm6'], or leave it out."
        )
    return {block_of(study.fitted(Circuit([name])), study.shape) for name in listed}


def _check_claim(claim: object, function: str) -> None:
    if not isinstance(claim, Claim):
        raise ClaimError(
            f"{function} takes a Claim, not {brief(claim)}. Write {function}(Claim('gpt2', task, ['attn6']))."
        )
