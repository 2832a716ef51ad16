"""Ranking a model's parts by attribution patching, and choosing circuits from a ranking.

The public `discovery` module and the ranking metrics use it. A ranking is only an estimate, so whatever is judged
is measured afterwards with real ablations.
"""
