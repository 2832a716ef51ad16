"""Two ways to run a batch of prompts with an edit.

They share the batch, the cached runs, the ablation values and the edit itself, which are the files here.
"""
