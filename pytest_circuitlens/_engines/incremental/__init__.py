"""The incremental engine: a forward pass of our own, which computes only what an edit can change.

It reads the weights of the families that it knows, and must first match the model's own logits.
"""
