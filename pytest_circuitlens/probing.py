"""Tools for circuit probing: get the neurons that a probe finds, and search all blocks for a variable."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ._claim.claim import Claim, binding_of
from ._errors import ClaimError, brief
from ._masks.examples import block_of
from ._masks.mask import NeuronMask
from ._masks.search import BlockSearch
from ._parts.node import Node
from ._spec.circuit import part_set
from ._study.study import Study

__all__ = ["BlockSearch", "NeuronMask", "find_mask", "search_blocks"]


def find_mask(claim: Claim, variable: str | None = None, **options: Any) -> NeuronMask:
    """Find the neurons of the claim's block that compute a variable, as the metric `circuit_probe` does.

    Parameters
    ----------
    claim : Claim
        A claim whose circuit is one whole block, such as `["attn6"]` or `["m6"]`.
    variable : str, optional
        The field of the task's rows that holds the variable. The default is the claim's option for `circuit_probe`,
        or else `"label"`.
    **options
        The other options of `circuit_probe`: `epochs` (90) is the length of the fit, and `penalty` (1e-7) is the
        cost of one weight. A higher penalty gives a smaller mask.

    Returns
    -------
    NeuronMask

    Raises
    ------
    ClaimError
        If the circuit is not one block, or a value of the variable has fewer than two prompts to train on.

    Examples
    --------
    >>> from pytest_circuitlens import Claim, Task, probing
    >>> words = {"X": ["Ann", "Bob"], "Y": ["Cy", "Di", "Ed"], "T": ["art", "golf", "hats"]}
    >>> pairs = Task.from_templates([{"clean": "ask {X} of {Y} about {T}", "answer": " {X}"}], words)
    >>> probing.find_mask(Claim(model, pairs, ["attn0"]), "answer", epochs=2)
    <NeuronMask: 4 neurons of attn0 (q 0/64, k 0/64, v 2/64, o 2/64)>
    """
    from ._metrics.block_fitting import Question

    _check_claim(claim, "find_mask")
    chosen = binding_of(claim).method.options_of("circuit_probe", _with_variable(variable, options))
    with binding_of(claim).opened() as study:
        return Question(study, chosen.pop("variable")).fit(**chosen)[0]


def search_blocks(
    claim: Claim, variable: str | None = None, *, blocks: Iterable[str] | None = None, **options: Any
) -> BlockSearch:
    """Measure `circuit_probe` on each block, to find where the model computes a variable.

    Parameters
    ----------
    claim : Claim
        Gives the model, the task and the method. Its circuit is ignored.
    variable : str, optional
        The field of the task's rows that holds the variable. The default is the claim's option for `circuit_probe`,
        or else `"label"`.
    blocks : iterable of str, optional
        The blocks to try, such as `["attn6", "m6"]`. The default is every attention block and MLP.
    **options
        The other options of `circuit_probe`, as for `find_mask`.

    Returns
    -------
    BlockSearch
        Each block's measurement, by the block's name.

    Examples
    --------
    >>> from pytest_circuitlens import Claim, Task, probing
    >>> words = {"X": ["Ann", "Bob"], "Y": ["Cy", "Di", "Ed"], "T": ["art", "golf", "hats"]}
    >>> pairs = Task.from_templates([{"clean": "ask {X} of {Y} about {T}", "answer": " {X}"}], words)
    >>> claim = Claim(model, pairs, [], controls=0)
    >>> search = probing.search_blocks(claim, "answer", blocks=["attn0", "m0"], epochs=2)
    >>> [round(search[block]["knn_accuracy"].value, 2) for block in search]
    [1.0, 0.5]
    """
    _check_claim(claim, "search_blocks")
    options = _with_variable(variable, options)
    study = binding_of(claim.replace(circuit=[])).study
    chosen = _chosen_blocks(study, blocks)
    found = {}
    with binding_of(claim).workspace.progress("block search", len(chosen)) as bar:
        # Go in the order of the forward pass, so that each block can start from the cached input of the last.
        for block in sorted(chosen, key=lambda node: node.depth):
            found[str(block)] = claim.replace(circuit=[str(block)]).measure("circuit_probe", **options)
            bar.update()
    return BlockSearch(found)


def _with_variable(variable: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Add `variable` to the options if it was given. Otherwise the claim's own option applies."""
    return options if variable is None else options | {"variable": variable}


def _chosen_blocks(study: Study, names: Iterable[str] | None) -> set[Node]:
    if names is None:
        return {Node(kind, layer) for layer in range(study.shape.layers) for kind in ("attn", "mlp")}
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not listed:
        raise ClaimError(
            "search_blocks was given no blocks. Name some, like ['attn6', 'm6'], or leave it out."
        )
    return {block_of(study.fitted(part_set([name])), study.shape) for name in listed}


def _check_claim(claim: object, function: str) -> None:
    if not isinstance(claim, Claim):
        raise ClaimError(
            f"{function} takes a Claim, not {brief(claim)}. Write {function}(Claim('gpt2', task, ['attn6']))."
        )
