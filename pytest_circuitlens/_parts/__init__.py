"""The parts that a circuit is made of: heads, MLPs, neurons, edges, directions and dictionary features.

Each kind implements the `Part` protocol in its own file, and has a row in `kinds.KINDS`. Claims are built while
pytest collects tests, so nothing here imports torch.
"""
