"""Claim, and what comes of measuring and judging it.

It is the same object in a notebook and under pytest.
"""
