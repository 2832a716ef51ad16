"""Circuit probing (Lepori et al.): finding the neurons of one block that compute a variable.

This folder trains a neuron mask, or a classifier for comparison, on a frozen model. The metrics in `_metrics/` call
it, and the public `probing` module exports `NeuronMask` and `BlockSearch`.
"""
