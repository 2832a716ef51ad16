"""Chooses how many of the tests run: `--quick` for fewer, and `--slow` for all. It covers the example claims too."""

import re

# Each takes over ten seconds even in its first cases, because it starts processes or tries many random changes.
LONG_FILES = {"test_devices.py", "test_random_changes.py", "test_xdist.py"}


def pytest_addoption(parser):
    group = parser.getgroup("this repository's tests")
    group.addoption(
        "--quick",
        action="store_true",
        help="Leave out pretrained models and a few long files, and run only the first case of each parametrised test",
    )
    group.addoption("--slow", action="store_true", help="Also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    # An expression such as `-m slow` makes its own choice among the slow tests.
    with_slow = config.option.slow or re.search(r"\bslow\b", config.option.markexpr)
    kept = [item for item in items if with_slow or not item.get_closest_marker("slow")]
    if config.option.quick:
        first_cases = {}
        for item in kept:
            if not item.get_closest_marker("real_model") and item.path.name not in LONG_FILES:
                first_cases.setdefault(item.nodeid.partition("[")[0], item)
        kept = list(first_cases.values())
    chosen = set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = kept
