"""The public `BlockSearch` class, which is the result of `search_blocks`. It imports no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from .._errors import UnknownKey, brief, suggestion
from .._spec.results import Quantity

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Measured = Mapping[str, Quantity]
_KINDS = {"attn": ("attention", "#0072b2", -0.12), "m": ("MLP", "#d55e00", 0.12)}  # label, colour, offset


class BlockSearch(Mapping[str, Measured]):
    """The result of `search_blocks`: a mapping from each block's name to its `circuit_probe` measurement.

    Printing it gives a table with a row for each block.

    Parameters
    ----------
    found : mapping of str to Measurement
        The measurements, by block. `search_blocks` supplies them.

    Examples
    --------
    >>> from pytest_circuitlens import Claim, Task, probing
    >>> words = {"X": ["Ann", "Bob"], "Y": ["Cy", "Di", "Ed"], "T": ["art", "golf", "hats"]}
    >>> pairs = Task.from_templates([{"clean": "ask {X} of {Y} about {T}", "answer": " {X}"}], words)
    >>> claim = Claim(model, pairs, [], controls=0)
    >>> search = probing.search_blocks(claim, "answer", blocks=["attn0", "m0"], epochs=2)
    >>> list(search)
    ['attn0', 'm0']
    >>> round(search["m0"]["block_drop"].value, 2)
    0.0
    """

    def __init__(self, found: Mapping[str, Measured]) -> None:
        self._found = dict(found)

    @property
    def strongest(self) -> str:
        """The name of the block with the largest `ablation_drop`."""
        return max(self, key=lambda block: self[block]["ablation_drop"].value)

    def plot(self) -> Figure:
        """Plot `knn_accuracy`, `ablation_drop` and `block_drop` against the layer, with intervals and controls.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> from pytest_circuitlens import Claim, Task, probing
        >>> words = {"X": ["Ann", "Bob"], "Y": ["Cy", "Di", "Ed"], "T": ["art", "golf", "hats"]}
        >>> pairs = Task.from_templates([{"clean": "ask {X} of {Y} about {T}", "answer": " {X}"}], words)
        >>> claim = Claim(model, pairs, [], controls=0)
        >>> search = probing.search_blocks(claim, "answer", blocks=["attn0", "m0"], epochs=2)
        >>> [axes.get_ylabel() for axes in search.plot().axes]
        ['knn_accuracy', 'ablation_drop', 'block_drop']
        """
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(10, 3.2), layout="constrained")
        titles = {
            "knn_accuracy": "The circuit sorts the prompts",
            "ablation_drop": "Ablating the circuit",
            "block_drop": "Ablating the whole block",
        }
        panels = figure.subplots(1, 3, sharex=True)
        for axes, (name, title) in zip(panels, titles.items(), strict=True):
            for prefix, (label, colour, offset) in _KINDS.items():
                blocks = [block for block in self if block.startswith(prefix)]
                x = [int(block.removeprefix(prefix)) + offset for block in blocks]
                found = [self[block][name] for block in blocks]
                if found:
                    axes.plot(x, [q.value for q in found], "o", color=colour, markersize=4, label=label)
                    axes.vlines(x, [q.low for q in found], [q.high for q in found], color=colour, linewidth=1)
                if controls := [
                    (at, q.control) for at, q in zip(x, found, strict=True) if q.control is not None
                ]:
                    axes.plot(
                        *zip(*controls, strict=True), "x", color=colour, alpha=0.5, label=f"random, {label}"
                    )
            if name != "knn_accuracy":
                axes.axhline(0, color="grey", linewidth=0.6)
            axes.set(title=title, xlabel="layer", ylabel=name)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.spines[["top", "right"]].set_visible(False)
        figure.legend(
            *panels[1].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
        )
        return figure

    def __getitem__(self, block: str) -> Measured:
        if block not in self._found:
            raise UnknownKey(f"The search has no block {brief(block)}. {suggestion(block, self._found)}")
        return self._found[block]

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def __repr__(self) -> str:
        rows = [["block", "knn_accuracy", "ablation_drop", "random", "block_drop", "circuit_neurons"]]
        for block, found in self.items():
            drop = found["ablation_drop"]
            shares = (found["knn_accuracy"].value, drop.value, drop.control, found["block_drop"].value)
            texts = ("-" if share is None else f"{share:.3f}" for share in shares)
            rows.append([block, *texts, f"{found['circuit_neurons'].value:,.0f}"])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
        )
