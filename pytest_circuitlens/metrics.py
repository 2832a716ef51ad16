"""Define a metric of your own with `@metrics.metric`, as the built-in ones are."""

from ._metrics.declaring import metric

__all__ = ["metric"]
