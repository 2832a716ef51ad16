"""A task's options in a claim file, and its tokens after `save`."""

import json
import tomllib

import numpy as np
import pytest

from pytest_circuitlens import Circuit, ClaimError, Task
from pytest_circuitlens._claim_file import read_claim_file, write_claim_file
from pytest_circuitlens._prompts.task import definition_of
from pytest_circuitlens._prompts.tokenising import resolve_task
from tests.prompts.chats import ASKED, MAY_THINK, said, words_for

ROW = {"clean": ASKED, "answer": " Mary"}
BEGUN = ROW | {"prefill": "It was"}
TOP = 'protocols = ["D01"]\ncircuit = ["0.1"]\n'


def prompts(task):
    return resolve_task(task, words_for(MAY_THINK)).prompts


def read(folder, table, version=3):
    (path := folder / "a.claim.toml").write_text(f"format = {version}\n{TOP}[task]\n{table}")
    return read_claim_file(path).arguments["task"]


def saved_again(folder, task, keep):
    path, found = folder / "b.claim.toml", {task: resolve_task(task, words_for(MAY_THINK))}
    arguments = {"model": "gpt2", "task": task, "circuit": Circuit("0.1"), "seed": np.int64(3)}
    tests = {"protocols": ["D01"], "thresholds": [], "known_failures": {}, "skip": {}}
    write_claim_file(path, arguments=arguments, prompts=found, keep=keep, **tests)
    return read_claim_file(path).arguments["task"], tomllib.loads(path.read_text())["format"]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (ROW, {"chat": {"enable_thinking": False}, "add_space": True}),
        (ROW | {"System": "Lie", "Prefill": "It was"}, {"chat": True, "system": "Be brief"}),
        (ROW | {"clean": said(("Human", ASKED), ("Assistant", "It was"))}, {"chat": True}),
        (BEGUN | {"system": "solar"}, {"chat": True, "own_columns": ["system"]}),
        (BEGUN | {"corupt": "a"}, {"own_columns": ["prefill", "corupt"]}),
        ({"clean": ASKED, "label": 1}, {}),
        ({"clean": ASKED, "correct_idx": 40}, {}),
        (ROW | {"clean": [5, 6, 0], "attention_mask": [1, 1, 0]}, {}),
    ],
)
def test_the_tokens_survive_saving(tmp_path, row, options):
    task = Task([row], **options)
    again, written = saved_again(tmp_path, task, options.get("own_columns", []))
    assert (prompts(again), written) == (prompts(task), 3)


def test_a_system_column_that_is_not_read_is_not_published(tmp_path):
    for task in (
        Task([ROW | {"system": "secret"}]),
        Task([BEGUN | {"system": "secret"}], chat=True, own_columns=["system"]),
    ):
        again, _ = saved_again(tmp_path, task, [])
        assert "system" not in prompts(again)[0].fields
        assert prompts(again)[0].clean_ids == prompts(task)[0].clean_ids


def test_the_options_for_reading_a_file(tmp_path):
    (tmp_path / "a.tsv").write_bytes('clean\tanswer\tcorupt\n"Paweł"\t Mary\tb\n'.encode("cp1250"))
    task = read(tmp_path, 'prompts = "a.tsv"\nencoding = "cp1250"\nquoted = true\nown_columns = ["corupt"]')
    assert definition_of(task).rows[0].fields == {"clean": "Paweł", "answer": " Mary", "corupt": "b"}
    with pytest.raises(ClaimError, match="encoding says how a file is read"):
        read(tmp_path, 'prompts = [{clean = "a"}]\nencoding = "cp1250"')


@pytest.mark.parametrize("chat", [False, True])
def test_rows_that_were_saved_with_all_their_columns_keep_their_meaning(tmp_path, chat):
    own = {"system": "solar", "corupt": "a", "Prefill": "b"}
    row = BEGUN | own | {"answer": 40}
    (tmp_path / "a.prompts.jsonl").write_text(json.dumps(row) + "\n")
    table = 'prompts = "a.prompts.jsonl"\nname = "a"\nscore = "prob"\nbos = true\n' + "chat = true" * chat
    (found,) = prompts(task := read(tmp_path, table, version=1))
    (plain,) = prompts(Task([{"clean": ASKED, "correct_idx": 40, "prefill": "It was" * chat}], chat=chat))
    assert (found.clean_ids, found.answer_ids, found.fields) == (plain.clean_ids, plain.answer_ids, row)
    assert prompts(saved_again(tmp_path, task, [*own, "prefill"])[0]) == (found,)
    with pytest.raises(ClaimError, match="own_columns"):  # as someone would write it by hand
        read(tmp_path, 'prompts = "a.prompts.jsonl"\n' + "chat = true" * chat, version=1)


@pytest.mark.parametrize(("version", "meant"), [('"2"', 2), ("2.0", 2), ("0", 3), ("true", 3)])
def test_a_format_that_is_no_whole_number(tmp_path, version, meant):
    with pytest.raises(ClaimError, match=f"format is .*no quotes, as in: format = {meant}"):
        read(tmp_path, 'builtin = "ioi"', version)
