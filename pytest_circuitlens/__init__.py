"""Claims about circuits in language models, run as pytest tests."""

# pytest imports this package in every project that has it installed, so names resolve on first use.
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import circuits, discovery, metrics, probing, strategies, tasks
    from ._claim.claim import Claim
    from ._claim.direction import Direction
    from ._claim.measurement import Measurement
    from ._errors import ClaimError, ClaimFailed, Inconclusive
    from ._models.loading import load_model
    from ._parts.dictionary import Dictionary
    from ._plugin.assertions import (
        assert_attends,
        assert_computes,
        assert_dose_response,
        assert_effect_size,
        assert_holds,
        assert_no_counterexample,
        assert_therapeutic_window,
    )
    from ._plugin.protocols import protocol
    from ._prompts.task import Task
    from ._spec.circuit import Circuit
    from ._spec.threshold import Threshold, d, monotonicity, q, selectivity

__all__ = [
    "Circuit",
    "Claim",
    "ClaimError",
    "ClaimFailed",
    "Dictionary",
    "Direction",
    "Inconclusive",
    "Measurement",
    "Task",
    "Threshold",
    "assert_attends",
    "assert_computes",
    "assert_dose_response",
    "assert_effect_size",
    "assert_holds",
    "assert_no_counterexample",
    "assert_therapeutic_window",
    "circuits",
    "d",
    "discovery",
    "load_model",
    "metrics",
    "monotonicity",
    "probing",
    "protocol",
    "q",
    "selectivity",
    "strategies",
    "tasks",
]

_HOMES = {
    "Circuit": "_spec.circuit",
    "Claim": "_claim.claim",
    "Dictionary": "_parts.dictionary",
    "Direction": "_claim.direction",
    "Measurement": "_claim.measurement",
    "Task": "_prompts.task",
    "load_model": "_models.loading",
    "protocol": "_plugin.protocols",
    **dict.fromkeys(("ClaimError", "ClaimFailed", "Inconclusive"), "_errors"),
    **dict.fromkeys(("Threshold", "d", "monotonicity", "q", "selectivity"), "_spec.threshold"),
    **{name: "_plugin.assertions" for name in __all__ if name.startswith("assert_")},
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _HOMES:
        import_module("._metrics", __name__)  # declares the metrics, which thresholds and protocols name
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return list(__all__)
