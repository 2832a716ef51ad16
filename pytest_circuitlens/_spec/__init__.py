"""Plain immutable data: what a claim says (circuit, method, thresholds) and what measuring it gave.

Every higher layer passes these records around. They are built while pytest collects tests, so nothing here
imports torch.
"""
