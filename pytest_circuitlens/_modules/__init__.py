"""Working with a torch model's own modules: finding its activations, hooking them, and running it exactly.

`Anatomy` says where each site is in a given model, and `alterations` finds what the user has changed in it. The
engines are built on these. Nothing here knows about prompts or runs.
"""
