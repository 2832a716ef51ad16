"""Running the model and keeping the results, so that no run is computed twice.

The runner looks each run up in the store, chooses an engine for the missing ones, and computes them. A readout
reduces each run to a few numbers for each prompt, so logits never leave this folder.
"""
