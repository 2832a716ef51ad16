"""What a metric may ask for: the scores of runs on samples of prompts, bootstrap intervals and random circuits.

A metric receives a `Study` and never sees a hook or a weight. The study sends its runs to the runner in `_runs`.
"""
