"""A torch model as the user has it: where its activations lie, and what the user has done to it.

Nothing here knows of prompts or runs. The engines and the checks on a model are built on it.
"""
