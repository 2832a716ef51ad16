"""The adapter for TransformerLens. No code outside this folder looks inside a `TransformerBridge`.

Users get a bridge from `load_model` and the `model` fixture, and may give one to a claim. `build_bridge` makes one.
`view_of` presents a bridge, or any other model, as the plain torch model that `_modules` and the engines work on.
"""

from .building import build_bridge
from .view import BridgeView, is_bridge, view_of

__all__ = ["BridgeView", "build_bridge", "is_bridge", "view_of"]
