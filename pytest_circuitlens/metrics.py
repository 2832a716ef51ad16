"""Define a metric of your own with `@metrics.metric`. It can return a `Curve`, `Bars`, `Heatmap` or `Scatter`."""

from ._metrics.user import metric
from ._spec.plots import Bars, Curve, Heatmap, Scatter

__all__ = ["Bars", "Curve", "Heatmap", "Scatter", "metric"]
