"""`circuitlens draft`: from a table of prompts to a claim file."""

from __future__ import annotations

import argparse
import ast
import json
import os
import re
import shlex
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._discovery.ranking import LEVELS
from ._errors import ClaimError, Inconclusive, brief, counted, first_few
from ._machine import parse_size
from ._prompts.task import SCORES, Task
from ._report.terminal import printable
from ._spec.method import ABLATIONS, DTYPES

ABOUT = (
    "Rank a model's parts on half of the prompts, take the best that reach the faithfulness, and write a claim "
    "on the other half. The exit status is 0 if the file was written, whatever its verdicts, and 2 for bad input."
)
_FLAGS = {
    r"\badd_space=True": "--add-space",
    r"\bchat=True": "--chat",
    r"\bchat=False": "no --chat",
    r"\bbos=False": "--no-bos",
    r"\bquoted=True": "--quoted",
    r"\bquoted=False": "--no-quoted",
    r"--circuit-(device|dtype|memory)\b": r"--\1",
    r"\A(faithfulness|steps|seed)(?= is )": r"--\1",
    r"\AA task's system is text, and": "--system",
    r"\Acolumns\b": "--columns",
    r"\b([Gg]ive) the task (?=--)": r"\1 ",
}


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
    add("--own-columns", nargs="+", action="extend", default=[], metavar="COLUMN", help="read as no field")
    add("--encoding", metavar="NAME", help="of the file, as in cp1250 (default: detected)")
    add("--quoted", action=argparse.BooleanOptionalAction, help="whether quotation marks only wrap a cell")
    add(
        "--add-space",
        action="store_true",
        help="give each answer a leading space, unless it begins a line or turn",
    )
    add("--answer-tokens", choices=("one", "first", "all"), default="one", help="of an answer, to score")
    add("--score", choices=SCORES, help="default: logit_diff, or prob with no wrong answers")
    add("--chat", action="store_true", help="wrap each prompt in the model's chat template")
    add(
        "--chat-arguments",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="for the template, as in enable_thinking=false; implies --chat",
    )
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
    try:
        return _draft(given)
    except (ClaimError, Inconclusive) as error:
        raise ClaimError(_in_flags(str(error))) from None


def _in_flags(message: str) -> str:
    """The message with each option of Python's as this command spells it."""

    def pairs(found: re.Match[str]) -> str:
        flag = "--columns" if found[1] == "columns" else "--chat-arguments"
        with suppress(ValueError, SyntaxError, AttributeError):
            return shlex.join(
                [flag, *(f"{name}={value}" for name, value in ast.literal_eval(found[2]).items())]
            )
        return flag

    def names(found: re.Match[str]) -> str:
        listed = [name for _, name in re.findall(r"""(["'])(.*?)\1""", found[2])]
        return shlex.join([f"--{found[1].replace('_', '-')}", *listed])

    message = re.sub(r"\b(columns|chat)=(\{.*?\})", pairs, message)
    message = re.sub(r"\b(own_columns|keep)=\[(.*?)\]", names, message)
    message = re.sub(
        r"""\b(invalid|answer_tokens|score|encoding|ablation|device|dtype)=(["'])([\w:-]+)\2""",
        lambda found: f"--{found[1].replace('_', '-')} {found[3]}",
        message,
    )
    for option, flag in _FLAGS.items():
        message = re.sub(option, flag, message)
    return message


def _draft(given: argparse.Namespace) -> int:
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
        chat=_chat_arguments(given.chat_arguments) or given.chat,
        system=given.system,
        own_columns=given.own_columns,
        encoding=given.encoding,
        quoted=given.quoted,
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
            print(printable(_in_flags(str(note.message))))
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


def _chat_arguments(given: list[str]) -> dict[str, Any]:
    """A value is JSON or else text. Python's False must not pass for text, which a template takes as true."""
    arguments: dict[str, Any] = {}
    for pair in given:
        name, equals, value = pair.partition("=")
        if not name.isidentifier() or not equals or name in arguments:
            raise ClaimError(
                f"--chat-arguments has {brief(pair)}. Name each once, as in enable_thinking=false."
            )
        try:
            arguments[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        except ValueError:
            arguments[name] = value
    return arguments
