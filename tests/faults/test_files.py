"""Files as the field publishes them and as people save them: the right rows, or a message with the cure."""

import csv
import io
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_circuitlens import Circuit, Claim, ClaimError, Task
from pytest_circuitlens import _text as text
from pytest_circuitlens._claim_file import read_claim_file
from pytest_circuitlens._prompts import files as prompts
from pytest_circuitlens._prompts.tokenising import resolve_rows, resolve_task
from tests.models import NAMES, PLANTED
from tests.small_tokenizers import vocabulary

HERE = Path(__file__).parent
P = "When Mary and John went to the store, John gave a drink to"
MIB = {
    "answer": "metadata.indirect_object",
    "wrong": "metadata.subject",
    "corrupt": "s2_io_flip_counterfactual.prompt",
}


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def fields(task, *names):
    return [tuple(row.fields[name] for name in names) for row in task._rows]


# Encodings


def test_a_table_in_windows_1251_is_refused(tmp_path):
    content = "clean,answer\nКогда Анна и Иван ушли Иван позвал, Анну\n".encode("cp1251")
    with pytest.raises(ClaimError, match="Save it as UTF-8"):
        Task.load(saved(tmp_path, "a.csv", content))


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("Zoë left, x\n".encode("cp1252"), "Zoë left, x"),
        ("Zoë left, x\n".encode() + b"a\xff, x\n", "ZoÃ« left, x"),
        ("Да, x\n".encode("cp1251"), "Äà, x"),
    ],
)
def test_windows_1252_is_noted_with_its_first_line_that_is_not_ascii(tmp_path, line, shown):
    task = Task.load(saved(tmp_path, "a.csv", b"clean,answer\n" + b"Then Tom spoke to, Mary\n" * 5 + line))
    (note,) = task._notes
    assert f"a.csv was read as Windows-1252, where line 7 reads {shown!r}" in note


@settings(max_examples=200)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), max_size=60))
@example("€3, €3\n→, ✓")
@example("# coding: cp1252\nZoë")
def test_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, content):
    path, notes = saved(tmp_path_factory.getbasetemp(), "a.txt", f"clean\n{content}"), []
    assert (text.read_text(path, note=notes.append), notes) == (f"clean\n{content}", [])


def test_notes_on_every_file_reach_the_report(tmp_path, planted_folder):
    rows = "".join(f"ask {name} about art then thank, {name},café\n" for name in NAMES)
    saved(tmp_path, "rows.csv", f"clean,answer,place\n{rows}".encode("cp1252"))
    saved(tmp_path, "heads.json", json.dumps({"rôle": list(PLANTED)}, ensure_ascii=False).encode("cp1252"))
    toml = 'format = 1\ntitle = "Zoë"\nprotocols = ["D01"]\ntask = "rows.csv"\ncircuit.file = "heads.json"\n'
    arguments = read_claim_file(saved(tmp_path, "a.claim.toml", toml.encode("cp1252"))).arguments
    with pytest.warns(UserWarning, match="Windows-1252"):
        notes = Claim(planted_folder, **arguments, controls=0).measure("knockout").notes
    noted = {note.split()[0] for note in notes if "Windows-1252" in note}
    assert noted == {"rows.csv", "heads.json", "a.claim.toml"}


# Answers


@pytest.mark.parametrize("add_space", [False, True])
def test_ids_read_as_text_are_refused_with_the_cure(add_space):
    task = Task.load(HERE / "ids.csv", columns={"answer": "clean_answer_idx"}, add_space=add_space)
    with pytest.raises(ClaimError, match=r"columns=\{'correct_idx': 'clean_answer_idx'\}"):
        resolve_task(task, vocabulary())


def test_the_cure_for_ids_reads_them():
    with pytest.raises(ClaimError, match=r"'correct_idx': 'its name'\} if it is a token id"):
        Task.load(HERE / "ids.csv")
    columns = {"correct_idx": "clean_answer_idx", "incorrect_idx": "corrupted_answer_idx"}
    assert fields(Task.load(HERE / "ids.csv", columns=columns), "answer", "wrong") == [(673, 339), (339, 673)]


@pytest.mark.parametrize(("column", "count"), [("Token ID", 1), ("year", 0)])
def test_ids_that_pass_for_text_get_a_note(column, count):
    task = Task([{"clean": "was in 17", column: "32"}], columns={"answer": column})
    notes = resolve_task(task, vocabulary()).notes
    assert [f"columns={{'correct_idx': {column!r}}}" in note for note in notes] == [True] * count


def test_an_id_column_of_a_table_holds_lists_too(tmp_path):
    task = Task.load(saved(tmp_path, "a.csv", 'clean,correct_idx\na,"[3, 4]"\n'))
    assert fields(task, "answer") == [([3, 4],)]


@pytest.mark.parametrize("family", ["bytes", "pieces"])
@pytest.mark.parametrize(("phrase", "adds_start"), [(" Tom Anna", False), (" Tomato", False), (" Tom", True)])
def test_ids_that_spell_a_phrase_get_a_note(family, phrase, adds_start):
    words = vocabulary(family, adds_start=adds_start)
    (note,) = resolve_task(Task([{"clean": P, "answer": words.tokenizer(phrase).input_ids}]), words).notes
    assert re.search(f"spell one phrase, '.*{phrase}'.*' Tom'.*answer_tokens", note)


def test_alternatives_get_no_note():
    words = vocabulary()
    for answer in ([" Tom", " Anna"], words.tokenizer.convert_tokens_to_ids(["3", "2"])):
        assert resolve_task(Task([{"clean": P, "answer": answer}]), words).notes == ()


def test_blimps_pairs_are_read_with_add_space():
    with pytest.raises(ClaimError, match="add_space=True"):
        resolve_task(Task.load(HERE / "minimal_pairs.jsonl"), vocabulary())
    task = Task.load(HERE / "minimal_pairs.jsonl", add_space=True)
    assert fields(task, "clean", "answer", "wrong") == [("Martha often praises", " herself", " himself")]


def test_add_space_leaves_spaced_answers_and_ids_and_holds_for_other_prompts():
    row = {"clean": P, "answer": ["Mary", " Tom", 7]}
    task = Task([row], add_space=True)
    assert fields(task, "answer") == [([" Mary", " Tom", 7],)]
    assert resolve_rows([row], task, vocabulary()) == resolve_task(task, vocabulary()).prompts
    with pytest.raises(ClaimError, match="add_space is true or false"):
        Task([row], add_space="no")


def test_a_template_is_not_offered_an_option_that_it_lacks():
    task = Task.from_templates([{"clean": P, "answer": "{x}"}], {"x": ["Mary"]})
    with pytest.raises(ClaimError, match="no leading space") as refusal:
        resolve_task(task, vocabulary())
    assert "add_space" not in str(refusal.value)


# Nested rows


def test_mibs_rows_are_named_with_dots_by_every_route(tmp_path):
    lines = (HERE / "nested.jsonl").read_text()
    rows = [json.loads(line) for line in lines.splitlines()]
    table = io.StringIO()
    csv.writer(table).writerows([rows[0].keys(), *(row.values() for row in rows)])
    saved(tmp_path, "nested.jsonl", lines)
    toml = 'format = 1\nprotocols = ["D01"]\ncircuit = ["0.0"]\n[task]\nprompts = "nested.jsonl"\nadd_space = true\n'
    toml += "".join(f'columns.{field} = "{name}"\n' for field, name in MIB.items())
    for task in (
        Task.load(HERE / "nested.jsonl", columns=MIB, add_space=True),
        Task.load(saved(tmp_path, "nested.csv", table.getvalue()), columns=MIB, add_space=True),
        Task(rows, columns=MIB, add_space=True),
        read_claim_file(saved(tmp_path, "a.claim.toml", toml)).arguments["task"],
    ):
        assert fields(task, "answer", "wrong", "corrupt") == [
            (" Nora", " Carl", "As Nora and Carl hiked, Nora passed a map to"),
            (" Rose", " Paul", "As Paul and Rose hiked, Rose passed a map to"),
        ]


def test_a_dotted_name_is_a_key_first_and_may_index_a_list():
    row = {"a.b": "flat", "a": {"b": "nested"}, "choices": [" x", " y"]}
    task = Task([row], columns={"clean": "a.b", "answer": "choices.1"})
    assert fields(task, "clean", "answer") == [("flat", " y")]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"answer": "metadata.indirect"}, "Did you mean 'metadata.indirect_object'"),
        ({"corrupt": "s2_io_flip_counterfactual"}, "'corrupt': 's2_io_flip_counterfactual.prompt'"),
    ],
)
def test_a_wrong_nested_name_is_given_the_right_one(columns, message):
    with pytest.raises(ClaimError, match=message):
        Task.load(HERE / "nested.jsonl", columns=MIB | columns)


# Cells


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (' x, "Then Tom said"', [(" x", "Then Tom said")]),
        ('" x" ,  "Then, ""Go"", "" he" ', [(" x", 'Then, "Go", " he')]),
        (' x, ", he said"', [(" x", ", he said")]),
        (' x, "Then\nhe said"', [(" x", "Then\nhe said")]),
        (' ",Tom said\n ",Ann said', [(' "', "Tom said"), (' "', "Ann said")]),
        (' x,He said "go" to', [(" x", 'He said "go" to')]),
    ],
)
def test_spaces_around_a_quoted_cell_are_padding(tmp_path, lines, expected):
    task = Task.load(saved(tmp_path, "a.csv", f"answer,clean\n{lines}\n"))
    assert fields(task, "answer", "clean") == expected


@pytest.mark.parametrize(
    ("cells", "expected", "note"),
    [
        (['"Go home"'], ['"Go home"'], "kept"),
        (['"Go, Tom"', "So, Ann"], ['"Go, Tom"', "So, Ann"], "kept"),
        (['"Go, Tom"', "So Ann"], ["Go, Tom", "So Ann"], "taken off"),
        (['"Go, Tom"', 'So "Ann"'], ['"Go, Tom"', 'So "Ann"'], None),
        (['"Go', 'home"'], ['"Go', 'home"'], None),
        (['"""Go home"""'], ['"Go home"'], None),
    ],
)
def test_quotes_in_a_tsv_stay_unless_a_writer_added_them(tmp_path, cells, expected, note):
    task = Task.load(saved(tmp_path, "a.tsv", "clean\tanswer\n" + "".join(f"{cell}\t x\n" for cell in cells)))
    assert [clean for (clean,) in fields(task, "clean")] == expected
    assert [f"line 2 reads {cells[0] + chr(9) + ' x'!r}" in n and note in n for n in task._notes] == [
        True
    ] * bool(note)


@settings(max_examples=300)
@given(
    rows=st.lists(st.tuples(*[st.text('a ",;\n', max_size=6).map("{}b".format)] * 2), min_size=1, max_size=3),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter, quoting):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter, quoting=quoting).writerows([("clean", "answer"), *rows])
    task = Task.load(saved(tmp_path_factory.getbasetemp(), "a.csv", table.getvalue()))
    assert (fields(task, "clean", "answer"), task._notes) == (rows, ())


def test_whole_numbers_may_be_written_as_floats():
    row = {"clean": [4.0, 5.0], "answer": 7.0, "positions": {"S2": 1.0, "IO": None}, "word_idxs": {"S": 0.0}}
    expected = {"clean": [4, 5], "answer": 7, "positions": {"S2": 1}, "word_idxs": {"S": 0}}
    assert repr(Task([row])._rows[0].fields) == repr(expected)
    with pytest.raises(ClaimError, match="to an index from 0"):
        Task([row | {"positions": {"S2": 0.5}}])


# Sizes


@pytest.mark.parametrize(
    ("load", "name", "start", "piece", "count", "what"),
    [
        (Task.load, "a.json", "[", "{},", 3_100_000, "lists and mappings"),
        (Circuit.load, "a.json", "[", "[],", 3_100_000, "lists and mappings"),
        (Task.load, "a.jsonl", "{}\n{}", "\n", 3_100_000, "lines"),
        (Task.load, "a.csv", "clean,answer", "\r\n", 3_100_000, "lines"),
        (Circuit.load, "a.txt", "9.9", "\n", 3_100_000, "lines"),
        (Task.load, "a.csv", "clean,answer\n", ",", 21_000_000, "cells"),
    ],
)
def test_a_file_of_too_many_parts_is_refused_unparsed(
    tmp_path, monkeypatch, load, name, start, piece, count, what
):
    monkeypatch.delattr(json, "loads")
    monkeypatch.delattr(prompts, "_unpadded")
    with pytest.raises(ClaimError, match=f"000 {what}, the limit"):
        load(saved(tmp_path, name, start + piece * count))


def test_a_row_of_too_many_fields_is_refused():
    with pytest.raises(ClaimError, match="over 10,000 fields"):
        Task([{"clean": "a", "answer": "b"} | dict.fromkeys(range(10_000))])


def test_brackets_in_prompts_do_not_count_towards_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_JSON_LIMITS", [("[{", 2, "lists and mappings")])
    row = {"clean": 'f(["[[{{', "answer": "]"}
    assert Task.load(saved(tmp_path, "a.json", json.dumps([row])))._rows[0].fields == row
    with pytest.raises(ClaimError, match="over 2 lists"):
        Task.load(saved(tmp_path, "a.json", json.dumps([row, row])))


# Circuits


def test_every_part_of_a_circuit_keeps_its_scope():
    whole, heads = Circuit({"heads": ["9.9"], "rest": ["m0"]}), Circuit(["9.9"], mlps=True)
    parts = [
        whole - "m0",
        whole - whole["rest"],
        whole["heads"],
        whole._subset(heads._components),
        Circuit() | (whole - "m0"),
        Circuit({"a role": heads}),
    ]
    assert parts == [heads] * len(parts)
    assert not Circuit(list(heads)).mlps
    assert not (Circuit(["9.9", "9.6"]) - "9.6").mlps


def test_auto_circuits_tokenwise_edges_keep_their_positions(tmp_path):
    page, namespace = (HERE.parents[1] / "docs/edges.md").read_text(), {}
    exec(re.search(r"def auto_circuit_names.*?(?=```)", page, re.DOTALL)[0], namespace)
    (prompt,) = resolve_task(Task([{"clean": [4, 5, 6, 7], "answer": 1}]), vocabulary()).prompts
    # auto-circuit counts the start token, and leaves out the tokens before a divergence.
    for left_out in (0, 2):
        edges = [SimpleNamespace(name="Resid Start->Resid End", seq_idx=at - left_out) for at in (2, 4)]
        names = namespace["auto_circuit_names"](edges, SimpleNamespace(seq_len=5 - left_out))
        circuit = Circuit.load(saved(tmp_path, "found.txt", "\n".join(names)))
        assert [prompt._token_at(member.position) for member in circuit._members] == [2, 4]


def test_auto_circuits_edges_without_their_positions_are_refused(tmp_path):
    with pytest.raises(ClaimError, match=r"found.txt.*'MLP 0->A9.9.V' is listed 2 times.*seq_idx"):
        Circuit.load(saved(tmp_path, "found.txt", "MLP 0->A9.9.V\nA9.9->Resid End\nMLP 0->A9.9.V\n"))
    assert len(Circuit(["m0->9.9:v", "m0->9.9:v"])) == 1
