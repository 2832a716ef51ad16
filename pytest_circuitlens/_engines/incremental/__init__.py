"""The incremental engine: our own forward pass, which computes only what an edit can change.

It reads the weights of the model families that it knows. It runs a model only after it has matched that model's
own logits, and otherwise the hooks engine is used.
"""
