"""From a file or templates to a Task, and from a Task to one model's tokens.

Only the last step needs a tokenizer, and none needs torch.
"""
