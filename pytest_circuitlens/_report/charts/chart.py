"""What every plot shares: the Chart record, the style, a few drawing helpers, and the conversion to SVG."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from ..._files import PLOT_MARKER
from ..terminal import visible

# No plot relies on colour alone: a marker, a dash or a label always says the same.
INK, GREY, PALE, BLUE, ORANGE, GREEN = "#1d232b", "#6b7480", "#c5cbd3", "#1b5e9e", "#c2590a", "#2c7a4b"
FILL = "#a6c4e2"  # for bars; light enough for a line to show across it
WIDTH, HEIGHT = 4.5, 3.7  # inches: a column of a paper, or of the page
MAX_NUMBERED = 17  # the most rows or columns that a grid can have with room for a number in each cell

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


@dataclass(frozen=True)
class Chart:
    """One plot, ready to be drawn. `draw` and `size` may raise an error if the stored data is malformed."""

    name: str
    title: str
    caption: str
    draw: Callable[[Axes], None]
    size: Callable[[], tuple[float, float]] = lambda: (WIDTH, HEIGHT)


class NotebookFigure(Figure):
    """A figure that displays itself in a notebook without going through pyplot."""

    def _repr_svg_(self) -> str:
        return to_svg(self)


def look() -> Any:
    """Return a context in which matplotlib uses our style instead of the user's."""
    return style.context(["default", _LOOK])


def floats(values: Any) -> np.ndarray:
    """Convert to an array in which None is NaN, which matplotlib does not draw."""
    return np.array(values, dtype=float)


def short(text: object, limit: int) -> str:
    """Make text printable and at most `limit` characters long.

    It is cut in the middle, since a prompt's end matters.
    """
    shown = visible(text)
    return shown if len(shown) <= limit else f"{shown[: limit // 2]}…{shown[-((limit - 1) // 2) :]}"


def legend(axes: Axes, handles: Any = None, columns: int = 3) -> None:
    """Put the legend below the plot, where it hides no data."""
    if handles := handles or axes.get_legend_handles_labels()[0]:
        axes.figure.legend(handles=handles, loc="outside lower center", ncols=columns)


def squares(centres: Iterable[tuple[float, float]], half: float, **style: Any) -> PolyCollection:
    corners = half * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    return PolyCollection([corners + centre for centre in centres], **style)


def frameless(axes: Axes) -> None:
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def to_svg(figure: Figure, prefix: str = "") -> str:
    """Render a compact SVG element. `prefix` starts each id in it, and must differ between the plots of one page."""
    drawn = io.StringIO()
    with look(), warnings.catch_warnings():
        # A missing glyph does not matter, since the viewer draws the text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure.savefig(
            drawn, format="svg", dpi=200, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    root = ElementTree.fromstring(drawn.getvalue())
    for element in root.iter():
        _tidy(element, prefix)
    root.set(*PLOT_MARKER)
    root.set("xmlns", _SVG)
    root.set("xmlns:xlink", _XLINK)
    return ElementTree.tostring(root, encoding="unicode")


def _tidy(element: ElementTree.Element, prefix: str) -> None:
    """Shorten one element: no namespace, whitespace or group ids, and two decimals. Its ids get the prefix."""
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
