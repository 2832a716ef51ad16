"""Finding, loading, checking and keeping models.

A Model says what it computes now, which is the key of its runs, and chooses the engine that may run it.
"""
