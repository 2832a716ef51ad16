"""Tasks: the prompts and answers that a claim is tested on.

Rows come from a list, a file or templates, and are checked as far as possible without a model. `tokenising.py` then
turns them into one model's token ids, which is what the engines run. Nothing here imports torch.
"""
