"""Train the models in `kept/` again: `python -m example_claims.circuit_probing.make_weights [PROBLEM]`.

It saves as it goes, so the same command resumes an interrupted training.
"""

import argparse

import torch

from .arithmetic import DIFFERENCE_OF_SQUARES, TWO_TASKS
from .toy_models import KEPT, file_name, train_into

RECIPES = {recipe.problem: recipe for recipe in (DIFFERENCE_OF_SQUARES, TWO_TASKS)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", nargs="?", choices=RECIPES, help="the default is both")
    problem = parser.parse_args().problem
    torch.set_num_threads(1)  # the order of a sum depends on the threads, and training magnifies rounding
    for recipe in [RECIPES[problem]] if problem else RECIPES.values():
        train_into(KEPT / file_name(recipe), recipe)
