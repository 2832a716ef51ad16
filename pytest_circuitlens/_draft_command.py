"""`circuitlens draft`: from a table of prompts to a claim file."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import warnings
from pathlib import Path

from ._discovery.ranking import LEVELS
from ._errors import ClaimError, brief, counted, first_few
from ._machine import parse_size
from ._prompts.task import SCORES, Task
from ._report.terminal import printable
from ._spec.method import ABLATIONS, DTYPES

ABOUT = (
    "Rank a model's parts on half of the prompts, take the best that reach the faithfulness, and write a claim "
    "on the other half. The exit status is 0 if the file was written, whatever its verdicts, and 2 for bad input."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompts", type=Path, metavar="PROMPTS", help="a table with clean, corrupt, answer and wrong")
    add("--model", required=True, help="a hub name, or a folder inside the output's folder")
    add("--output", required=True, type=Path, metavar="FILE", help="a new *.claim.toml file")
    add("--title", help="the claim's title in reports")
    add = parser.add_argument_group("the circuit").add_argument
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--kind", choices=LEVELS, default="heads", help="what to rank (default: heads)")
    kinds.add_argument("--dictionary", metavar="FOLDER", help="rank this dictionary's features")
    add("--faithfulness", type=float, default=0.8, metavar="F", help="the target (default: 0.8)")
    add("--ablation", choices=ABLATIONS, default="resample", help="default: resample")
    add("--steps", type=int, default=5, metavar="N", help="inputs to average the gradient over (default: 5)")
    add("--seed", type=int, default=0, metavar="N", help="of the split and the controls (default: 0)")
    add = parser.add_argument_group("the prompts").add_argument
    add(
        "--columns", nargs="+", action="extend", default=[], metavar="FIELD=COLUMN", help="as in clean=prompt"
    )
    add(
        "--keep",
        nargs="+",
        action="extend",
        metavar="COLUMN",
        help="write these too, though no metric reads them",
    )
    add("--add-space", action="store_true", help="put a space before each answer that has none")
    add("--answer-tokens", choices=("one", "first", "all"), default="one", help="of an answer, to score")
    add("--score", choices=SCORES, help="default: logit_diff, or prob with no wrong answers")
    add("--chat", action="store_true", help="wrap each prompt in the model's chat template")
    add("--system", metavar="TEXT", help="the system message, with --chat")
    add("--no-bos", action="store_true", help="add no start token")
    add(
        "--invalid",
        choices=("error", "drop"),
        default="error",
        help="what to do with a row that cannot be used",
    )
    add = parser.add_argument_group("the machine").add_argument
    add("--device", help="default: CUDA if present")
    add("--dtype", choices=DTYPES, help="default: float32")
    add("--memory", metavar="SIZE", help="for activations, as in 2GB")


def run(given: argparse.Namespace) -> int:
    from . import discovery
    from ._claim.claim import Claim
    from ._claim_file.writing import check_destination
    from ._models.workspace import Workspace
    from ._parts.dictionary import Dictionary

    _require_new(given.output)
    check_destination(given.output)
    task = Task.load(
        given.prompts,
        score=given.score,
        bos=not given.no_bos,
        invalid=given.invalid,
        answer_tokens=given.answer_tokens,
        columns=_columns(given.columns),
        add_space=given.add_space,
        chat=given.chat,
        system=given.system,
    )
    dictionary = Dictionary.load(given.dictionary) if given.dictionary else None
    workspace = Workspace(given.device, given.dtype)
    if given.memory:
        workspace.memory = parse_size(given.memory)
    with workspace.active():
        check_destination(given.output, Claim(given.model, task, [])._model.address(), dictionary)
        claim = discovery.draft(
            given.model,
            task,
            dictionary or given.kind,
            faithfulness=given.faithfulness,
            ablation=given.ablation,
            steps=given.steps,
            seed=given.seed,
        ).replace(title=given.title)
        _require_new(given.output)  # ranking takes long enough for a file to appear
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always", UserWarning)
            claim.save(given.output, keep=given.keep)
        names = list(claim.circuit)
        print(printable(claim._source))
        print(printable(f"The circuit has {counted(len(names), 'part')}: {first_few(names, 40)}."))
        print(
            printable(f"Wrote {given.output}, with the other {counted(len(claim.prompts), 'prompt')}."),
            flush=True,
        )
        for note in notes:
            print(printable(re.sub(r"keep=\[.*", "--keep COLUMN.", str(note.message))))
        print(f"\n{claim.judge('D01')!r}\n")
    flags = [f"--circuit-{name}={value}" for name in ("device", "dtype") if (value := getattr(given, name))]
    print(printable(f"To test it: {shlex.join(['circuitlens', 'run', str(given.output), *flags])}"))
    return 0


def _require_new(path: Path) -> None:
    if os.path.lexists(path):
        raise ClaimError(
            f"{path} exists, and draft never overwrites a file. Choose another --output, or move it away."
        )


def _columns(given: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for pair in (pair for text in given for pair in (text.split(",") if text.count("=") > 1 else [text])):
        field, _, column = (part.strip() for part in pair.partition("="))
        if not field or not column or field in columns:
            raise ClaimError(
                f"--columns has {brief(pair)}. Name each field once, as in clean=prompt answer=target."
            )
        columns[field] = column
    return columns
