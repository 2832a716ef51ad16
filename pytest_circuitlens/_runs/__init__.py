"""Runs by content: the runner computes those that the store lacks, and a readout says what to keep of each.

Logits never leave this folder.
"""
