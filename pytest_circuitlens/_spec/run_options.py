"""The options of a run, which pytest and `circuitlens run` both take."""

from __future__ import annotations

from typing import Literal, NamedTuple

from .flags import FLAGS
from .method import ABLATIONS, DTYPES, ENGINES


class Option(NamedTuple):
    name: str  # the flag is --circuit-NAME, and the key is circuit_NAME
    kind: Literal["string", "int", "float", "bool", "args"]
    metavar: str
    help: str


OPTIONS = (
    Option("model", "args", "NAME", "The model to run; repeat it for several. Short: --model"),
    Option("device", "string", "DEVICE", "Default: cuda if present, else cpu. Short: --device"),
    Option("dtype", "string", "DTYPE", f"One of {', '.join(DTYPES)}. Default: float32"),
    Option("prompts", "int", "N", "Generate N prompts, or sample N from a file. Short: --n-prompts"),
    Option("tasks", "args", "A,B", "Only the claims on these tasks. Short: --tasks"),
    Option("seed", "int", "N", "Override every claim's seed"),
    Option("controls", "int", "N", "Override every claim's number of random circuits"),
    Option("ablation", "string", "NAME", f"Override every claim's ablation: {', '.join(ABLATIONS)}"),
    Option("engine", "string", "NAME", f"Override every claim's engine: {', '.join(ENGINES)}"),
    Option("memory", "string", "SIZE", "The budget for activations, such as 1GB"),
    Option("adaptive", "bool", "", "Judge each threshold on as few prompts as settle it"),
    Option("strict", "bool", "", "A borderline pass fails too, and so does any uninformative one"),
    Option("fail_on", "args", "A,B", f"A pass with one of these flags fails: {', '.join(FLAGS)}"),
    Option("json", "string", "FILE", "Write the results as JSON"),
    Option("html", "string", "FILE", "Write the results as one self-contained page"),
    Option("baseline", "string", "FILE", "Compare with an earlier --circuit-json; a regression fails"),
    Option("tolerance", "float", "SHARE", "How far a value may fall from the baseline's. Default: 0.05"),
    Option("cache", "string", "DIR", "Where finished runs are kept. Default: the user's cache folder"),
    Option("no_cache", "bool", "", "Keep no runs on disk"),
    Option("data_only", "bool", "", "Collect only *.claim.toml files, and import nothing beside them"),
)
SHORT = {"--model": "model", "--device": "device", "--n-prompts": "prompts", "--tasks": "tasks"}


def flag_of(name: str) -> str:
    return f"--circuit-{name.replace('_', '-')}"
