"""Experiments from Lepori et al., "Uncovering Causal Variables in Transformers using Circuit Probing"."""
