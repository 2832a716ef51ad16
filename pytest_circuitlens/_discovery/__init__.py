"""Ranking a model's parts by attribution, and choosing circuits from a ranking.

A ranking is an estimate. Whatever is judged is measured afterwards, with real runs.
"""
