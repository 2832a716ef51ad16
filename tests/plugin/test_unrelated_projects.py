"""An installed plugin changes nothing for a project that has no claims."""

import re

import pytest

ALONE = ["-p", "no:jaxtyping"]  # a plugin that comes with TransformerLens, and imports NumPy itself
NOTHING_HEAVY = """
import sys

def pytest_unconfigure():
    print("heavy:", sorted({"torch", "numpy", "scipy", "transformers", "matplotlib"} & set(sys.modules)))
"""


def test_output_is_the_same_as_without_the_plugin(pytester):
    pytester.makeini("[pytest]\nmarkers = claim: an insurance claim\nfilterwarnings = error")
    pytester.makeconftest(
        NOTHING_HEAVY
        + """
def pytest_addoption(parser):
    parser.addoption("--model")
    parser.addoption("--tasks", action="store_true")
"""
    )
    pytester.makepyfile(
        other_plugin="""
        import pytest

        def pytest_addoption(parser):
            parser.addoption("--device")

        @pytest.fixture(scope="session", params=["a", "b"])
        def model(request):
            return request.param
        """,
        test_shop="""
        import pytest

        @pytest.fixture(scope="session")
        def server(model):
            return model

        def test_flags(server, pytestconfig):
            assert [pytestconfig.getoption(name) for name in ("model", "device", "tasks")] == ["m", "d", True]

        @pytest.mark.parametrize("claim, task", [(1, 2)])
        def test_parameters(claim, task):
            assert claim < task

        @pytest.mark.claim(number=7, model="saloon")
        class TestInsurance:
            @pytest.fixture
            def claim(self):
                return 7

            @pytest.mark.xfail
            def test_crash(self, claim):
                claim / 0

            @pytest.mark.skip
            def test_skipped(self):
                assert False
        """,
    )
    arguments = [
        *ALONE,
        "-q",
        "-ra",
        "-p",
        "other_plugin",
        "--model",
        "m",
        "--device=d",
        "--tasks",
        "test_shop.py",
    ]
    ours, plain = (
        pytester.runpytest_subprocess(*arguments, *more) for more in ([], ["-p", "no:circuitlens"])
    )
    ours.assert_outcomes(passed=3, xfailed=1, skipped=1)
    assert re.sub(r" in .*s", "", ours.stdout.str()) == re.sub(r" in .*s", "", plain.stdout.str())
    assert (ours.ret, ours.errlines, ours.outlines[-1]) == (0, [], "heavy: []")


@pytest.mark.parametrize("name", ["model", "task", "prompts", "circuit"])
def test_fixture_that_a_project_lacks_is_still_not_found(pytester, name):
    pytester.makepyfile(f"def test_it({name}): pass")
    result = pytester.runpytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([f"*fixture '{name}' not found*"])


def test_short_flags_value_does_not_hide_the_conftest_in_testpaths(pytester):
    pytester.makeini("[pytest]\ntestpaths = checks")
    pytester.makepyfile(
        **{
            "checks/conftest": "def pytest_addoption(parser): parser.addoption('--theirs')",
            "checks/test_it": "def test_it(pytestconfig): assert pytestconfig.option.circuit_model",
        }
    )
    pytester.runpytest("--model", "gpt2", "--theirs=1").assert_outcomes(passed=1)


def test_collecting_claims_imports_no_torch(pytester):
    pytester.makeconftest(NOTHING_HEAVY)
    pytester.makepyfile("""
        import pytest
        from pytest_circuitlens import assert_holds, circuits, protocol, tasks

        pytestmark = pytest.mark.claim(model="gpt2", task=tasks.ioi(), circuit=circuits.ioi())
        test_d01 = protocol("D01")
    """)
    claim_file = 'format = 1\nprotocols = ["D01"]\ntask = {builtin = "ioi"}\ncircuit = ["9.9"]'
    pytester.makefile(".claim.toml", claim_file)
    result = pytester.runpytest_subprocess(
        *ALONE, "--collect-only", "-q", "--model=a", "--model=b", "--circuit-json=r.json"
    )
    result.stdout.fnmatch_lines(["32 tests collected*", "heavy: []"])
    assert not (pytester.path / "r.json").exists()
