"""The public `Claim`, and the measurements and verdicts that it gives.

A claim is the same object in a notebook and under pytest. `claim.py` is its public face, `binding.py` connects it
to a model, and `judging.py` measures it. The plugin learns what a claim does through `watching.py`.
"""
