"""Every report: the terminal summary, Markdown, CSV, LaTeX, the HTML page, plots and the baseline comparison.

Each is made from a results record alone, so it needs no model and none of the user's code.
Nothing here imports torch or pytest.
"""

from .. import _metrics  # noqa: F401 - reports look up the built-in metrics in the catalogue, which this fills
