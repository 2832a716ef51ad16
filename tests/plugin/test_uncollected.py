"""A protocol that pytest would not collect is an error, not a green run."""

import pytest

from pytest_circuitlens import protocol  # noqa: F401  pytester forgets what its runs import

HEADER = "import pytest\nfrom pytest_circuitlens import protocol\ndef test_plain(): pass\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('d01 = protocol("D01")', "test_it.py:4: protocol('D01') is named `d01`, * such as test_d01."),
        ('class TestIt:\n    first = protocol("D01")', "test_it.py:5: * is named `first`, *"),
        ('protocol("D01")', "test_it.py:4: protocol('D01') is not assigned to a name*"),
        ('test_a = protocol("D01")\ntest_a = protocol("D02")', "test_it.py:4: * or the name was reused*"),
    ],
)
def test_protocol_without_a_tests_name_is_a_collection_error(pytester, body, message):
    pytester.makepyfile(test_it=HEADER + body)
    result = pytester.runpytest()
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(["*ERROR collecting test_it.py*", message])


@pytest.mark.parametrize(
    ("body", "flags", "count"),
    [
        ('one = protocol("knockout")\ntest_one = pytest.mark.claim(seed=1)(one)', [], 2),
        ('one = protocol("knockout")\nclass TestIt:\n    test_one = one', ["test_it.py::test_plain"], 1),
        ('class Base:\n    test_one = protocol("knockout")\nclass TestIt(Base): pass', [], 2),
        ('check = protocol("knockout")', ["-o", "python_functions=check"], 1),
        ('test_one = protocol("knockout")', ["-o", "collect_imported_tests=false"], 2),
    ],
)
def test_protocol_that_a_tests_name_holds_is_no_error(pytester, body, flags, count):
    pytester.makepyfile(test_it=HEADER + body)
    result = pytester.runpytest("--collect-only", "-q", *flags)
    assert result.ret == 0
    result.stdout.fnmatch_lines([f"{count} test* collected*"])


def test_another_file_may_give_the_name(pytester):
    pytester.makepyfile(
        test_a=HEADER + 'shared = protocol("knockout")', test_b="from test_a import shared as test_shared"
    )
    assert pytester.runpytest("--collect-only").ret == 0
