"""What a metric may ask for: samples of prompts and their runs, the bootstrap, controls and damage.

A metric sees a Study, and never a hook or a weight.
"""
