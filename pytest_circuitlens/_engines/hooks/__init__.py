"""The hooks engine: any model's own forward pass, with torch hooks on its modules.

It is the oracle for the incremental engine.
"""
