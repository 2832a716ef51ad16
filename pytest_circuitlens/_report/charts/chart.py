"""What every plot shares: its description, its look, and its way to SVG."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..._record.record import Description, Entry
from ..terminal import visible

# Colour only repeats what a marker, a dash or a label already says.
INK, GREY, PALE, BLUE, ORANGE, GREEN = "#1d232b", "#6b7480", "#c5cbd3", "#1b5e9e", "#c2590a", "#2c7a4b"
FILL = "#a6c4e2"  # of bars: light enough for a line to show across it
WIDTH, HEIGHT = 4.5, 3.7  # inches: a column of a paper, or of the page

_LOOK = {
    "text.parse_math": False,  # a prompt may hold dollar signs
    "font.size": 9,
    "font.sans-serif": ["Helvetica Neue", "Arial", "Liberation Sans", "DejaVu Sans"],
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titley": 1.0,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "lines.markersize": 5,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    "svg.fonttype": "none",  # text stays text: small, searchable and editable
    "svg.hashsalt": "circuitlens",  # the same record gives the same bytes
}
_SVG, _XLINK = "http://www.w3.org/2000/svg", "http://www.w3.org/1999/xlink"

Draw = Callable[[Axes, Entry], None]


@dataclass(frozen=True)
class Chart:
    """One kind of plot. It is drawn for an entry whose details hold all of `needs`."""

    name: str
    title: str
    caption: str
    draw: Draw
    needs: tuple[str, ...] = ()
    size: Callable[[Entry], tuple[float, float]] = lambda _: (WIDTH, HEIGHT)


def chart(name: str, title: str, needs: tuple[str, ...] = (), **more: Any) -> Callable[[Draw], Chart]:
    """Make a Chart of the function that draws it, whose docstring is its caption."""
    return lambda draw: Chart(name, title, " ".join((draw.__doc__ or "").split()), draw, needs, **more)


class Plot(Figure):
    """A figure that a notebook shows although pyplot never saw it."""

    def _repr_svg_(self) -> str:
        return to_svg(self)


def look() -> Any:
    """A context with our style in place of the user's."""
    return style.context(["default", _LOOK])


def claim_of(entry: Entry) -> Description:
    assert entry.claim, "only an entry with a claim has a circuit to draw"
    return entry.claim


def floats(values: Any) -> np.ndarray:
    """An array with NaN, which is not drawn, for each null."""
    return np.array(values, dtype=float)


def short(text: object, limit: int) -> str:
    """Printable text of at most `limit` characters, cut in the middle, since a prompt's end matters."""
    shown = visible(text)
    return shown if len(shown) <= limit else f"{shown[: limit // 2]}…{shown[-((limit - 1) // 2) :]}"


def legend(axes: Axes, handles: Any = None, columns: int = 3) -> None:
    """Below the plot, where it hides no data."""
    if handles := handles or axes.get_legend_handles_labels()[0]:
        axes.figure.legend(handles=handles, loc="outside lower center", ncols=columns)


def to_svg(figure: Figure, prefix: str = "") -> str:
    """A compact SVG element. Plots that share a page need different prefixes, which start their ids."""
    drawn = io.StringIO()
    with look(), warnings.catch_warnings():
        # The viewer draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure.savefig(
            drawn, format="svg", dpi=200, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    root = ElementTree.fromstring(drawn.getvalue())
    for element in root.iter():
        _tidy(element, prefix)
    root.set("xmlns", _SVG)
    root.set("xmlns:xlink", _XLINK)
    return ElementTree.tostring(root, encoding="unicode")


def _tidy(element: ElementTree.Element, prefix: str) -> None:
    element.tag = element.tag.removeprefix(f"{{{_SVG}}}")
    element.tail = None
    if len(element):
        element.text = None
    if element.tag == "g":
        element.attrib.pop("id", None)
    if target := element.attrib.pop(f"{{{_XLINK}}}href", None):
        element.set("xlink:href", f"#{prefix}{target[1:]}" if target.startswith("#") else target)
    for name, value in element.items():
        if name == "id":
            element.set(name, prefix + value)
        elif name in ("d", "x", "y"):
            element.set(name, " ".join(re.sub(r"(\.[0-9]{2})[0-9]+", r"\1", value).split()))
        elif name in ("clip-path", "style"):
            element.set(name, value.replace("url(#", f"url(#{prefix}"))
