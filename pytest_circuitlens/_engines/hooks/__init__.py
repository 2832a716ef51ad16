"""The hooks engine: it runs any model's own forward pass, with torch hooks on its modules.

It is slower than the incremental engine, and is the reference that the incremental engine must match.
"""
