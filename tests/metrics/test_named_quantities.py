"""`q`, `d` and the other named quantities are objects, so their docstrings are the strings that follow them."""

import ast
import doctest
import inspect
from itertools import pairwise

import pytest

from pytest_circuitlens._spec import threshold

DOCSTRINGS = {
    named.targets[0].id: text.value.value
    for named, text in pairwise(ast.parse(inspect.getsource(threshold)).body)
    if isinstance(named, ast.Assign) and isinstance(text, ast.Expr)
}


@pytest.mark.parametrize("name", ["q", "d", "monotonicity", "selectivity"])
def test_the_example_runs(name, planted_claim, planted_folder):
    names = {"model": planted_folder, "task": planted_claim.task, "circuit": planted_claim.circuit}
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], names, name, None, None)
    result = doctest.DocTestRunner(verbose=False).run(example)
    assert result.attempted
    assert not result.failed
