"""Finding, loading, checking and caching the model of a claim.

A `Model` is either named (a folder or a hub name) or given (an object in memory). It hashes the model's current state
for the cache key, chooses an engine, and gives a claim a `Runner`. Only `bridge/` knows about TransformerLens.
"""
