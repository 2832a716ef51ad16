"""Fitting neuron masks and probes to one block of a frozen model."""
