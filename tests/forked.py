"""A command in a process of its own, forked from one that has imported torch, which is most of its time."""

import multiprocessing
import shlex

import pytest

needs_fork = pytest.mark.skipif(
    "forkserver" not in multiprocessing.get_all_start_methods(), reason="needs fork"
)
PRELOADED = ["transformers.models.gpt_neox.modeling_gpt_neox", "scipy.stats"]
MODULES = {"python": [], "pytest": ["-m", "pytest"], "circuitlens": ["-m", "pytest_circuitlens"]}
AS_PYTHON_WOULD = """
import os, runpy, sys
os.environ.update(environment)
os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
if arguments[0] == "-m":
    sys.argv = arguments[1:]
    runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(arguments[0], run_name="__main__")
"""


def run(command, scratch):
    """The exit status and the output of a command in MODULES. Its cache is `scratch / "cache"`."""
    program, *arguments = shlex.split(command)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    given = {
        "arguments": [*MODULES[program], *arguments],
        "environment": {"CIRCUITLENS_CACHE": str(scratch / "cache"), "COLUMNS": "110"},
        "output": scratch / "output",
    }
    process = context.Process(target=exec, args=(AS_PYTHON_WOULD, given))
    process.start()
    process.join()
    return process.exitcode, given["output"].read_text()
