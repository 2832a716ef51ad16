import pytest

from pytest_circuitlens import Task


@pytest.fixture
def with_rows(planted_claim):
    """The planted claim on its own rows, each changed by `change`."""

    def build(change=dict, count=None, **options):
        rows = [change(dict(prompt.fields)) for prompt in planted_claim.prompts[:count]]
        return planted_claim.replace(task=Task(rows, **options))

    return build
