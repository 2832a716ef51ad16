"""Two engines that run a batch of prompts with an intervention: `hooks` and `incremental`.

The files here are what they share: batches, cached activations, ablation values and the edit itself. The runner
in `_runs` chooses an engine and calls it.
"""
