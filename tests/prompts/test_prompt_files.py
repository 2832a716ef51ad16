import contextlib
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_circuitlens import ClaimError, Task
from pytest_circuitlens._prompts.task import definition_of
from pytest_circuitlens._text import MAX_BYTES

ROWS = [
    {"clean": "Zoë left, so Tom rang", "answer": " Zoë", "wrong": " Tom"},
    {"clean": "It ran from 1732 to 17", "answer": ["33", "34"], "wrong": "07"},
]
CSV = 'clean,answer,wrong\n"Zoë left, so Tom rang", Zoë, Tom\nIt ran from 1732 to 17,"[""33"", ""34""]",07\n'
TSV = "clean\tanswer\twrong\nZoë left, so Tom rang\t Zoë\t Tom\nIt ran from 1732 to 17\t['33', '34']\t07\n"
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "a.csv": CSV,
    "a.tsv": TSV,
    "a.jsonl": JSONL,
    "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
}


def load(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [row.fields for row in definition_of(Task.load(folder / name, **options)).rows]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", "\n\n")],
)
def test_every_format_in_every_encoding(tmp_path, name, encoding, newline):
    assert load(tmp_path, name, FILES[name].replace("\n", newline).encode(encoding)) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("semicolons.csv", TSV.replace("\t", ";")),
        ("hint.csv", "sep=;\n" + TSV.replace("\t", ";")),
        ("header.CSV", CSV.replace("clean,answer,wrong", ' Clean , "ANSWER",Wrong Answers')),
        ("title.csv", "My prompts,,\nclean,,\n,,\n" + CSV),
        ("index.csv", "".join(f"{i or ''},{line}\n" for i, line in enumerate(CSV.splitlines()))),
        ("padded.csv", CSV.replace("\n", ",,\n") + ",,,,\n \n"),
        ("header_again.csv", CSV + "clean,answer,wrong\n"),
        ("typed.csv", TSV.replace("\t", "; ")),
        (
            "typed_but_for_quotes.csv",
            CSV.replace(", Zoë, Tom", ",  Zoë,  Tom")
            .replace(",07", ", 07")
            .replace("clean,answer,", "clean, answer, "),
        ),
        ("lines.json", JSONL),
        ("array.jsonl", json.dumps(ROWS)),
    ],
)
def test_a_file_as_people_save_it(tmp_path, name, text):
    assert load(tmp_path, name, text) == ROWS


def test_a_spaced_header_does_not_take_an_answers_own_space(tmp_path):
    assert load(tmp_path, "a.csv", "clean, answer\nto, Tom\n") == [{"clean": "to", "answer": " Tom"}]


def test_messages_in_a_cell_are_messages(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    assert load(tmp_path, "a.csv", f'clean,answer\n"{messages}",7\n', chat=True) == [
        {"clean": messages, "answer": "7"}
    ]


def test_a_table_of_prompts_alone(tmp_path):
    assert load(tmp_path, "a.csv", 'Prompt\n"So, Tom"\nAnn\n') == [{"clean": "So, Tom"}, {"clean": "Ann"}]


def test_a_group_or_label_is_the_same_in_every_format(tmp_path):
    row = {"clean": "a", "group": " said ", "label": "yes "}
    expected = [{"clean": "a", "group": "said", "label": "yes"}]
    assert load(tmp_path, "a.jsonl", json.dumps(row)) == expected
    assert load(tmp_path, "a.csv", "clean,group,label\na, said ,yes \n") == expected


def test_the_task_is_named_after_its_file(tmp_path):
    (tmp_path / "ioi.csv").write_text(CSV, encoding="utf-8")
    assert Task.load(tmp_path / "ioi.csv").name == "ioi"


def test_auto_circuit_json(tmp_path):
    prompt = {"clean": "a b", "corrupt": "c b", "answers": [" a"], "wrong_answers": [" c"]}
    text = json.dumps({"seq_labels": ["IO", "end"], "word_idxs": {"IO": 0}, "prompts": [prompt]})
    assert load(tmp_path, "a.json", text) == [
        {"clean": "a b", "corrupt": "c b", "answer": [" a"], "wrong": [" c"], "word_idxs": {"IO": 0}}
    ]


def test_ids_in_a_table(tmp_path):
    assert load(tmp_path, "a.csv", ",clean,corrupted,correct_idx,incorrect_idx\n4,a,b,17,18.0\n") == [
        {"clean": "a", "corrupt": "b", "answer": 17, "wrong": 18}
    ]
    assert load(
        tmp_path, "a.csv", "text,answer,positions\n\"[1, 2]\",3,{'x': 1}\n", columns={"clean": "text"}
    ) == [{"clean": [1, 2], "answer": 3, "positions": {"x": 1}}]


@pytest.mark.parametrize("clean", ['"Go," she said to', '"Go', "[a] or [b]", "{a}"])
def test_quotes_and_brackets_in_a_prompt_are_text(tmp_path, clean):
    assert load(tmp_path, "a.tsv", f"clean\tanswer\n{clean}\t x\n") == [{"clean": clean, "answer": " x"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", " \n", "is empty"),
        ("a.csv", "clean,answer\n", "has no prompts"),
        ("a.xlsx", "x", r"\.jsonl, \.json, \.csv, \.tsv and \.parquet"),
        ("a.csv", b"PK\3\4\0\0", "not text"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", "text,answer\na,b\n", "first line has 'text', 'answer'.*columns="),
        ("a.csv", "clean,answer,answer\na,b,c\n", "two columns are called 'answer'"),
        ("a.csv", "clean,answer\n\nSo, then,b\n", "line 3 has 3 cells.*double quotes"),
        ("a.csv", 'clean,answer\n"a,b\nc,d\n', "line 2: the row cannot be read"),
        ("a.csv", 'Title\nclean,answer\n"a\nb",c\nd,\n', "line 5: it has no 'answer'"),
        ("a.csv", 'clean,correct_idx\na,"12,000"\n', "'12,000', which is no token id"),
        ("a.csv", "clean,answer,split\na,b,Held out\n", "only 'test' marks"),
        ("a.jsonl", JSONL + '{"clean": }', "line 3, column 11"),
        ("a.jsonl", '{"clean": "a", "clean": "b"}', "'clean' comes twice"),
        pytest.param("a.json", "[" * 100_000, "nest too deeply", id="nested"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(ClaimError, match=f"(?s){name}.*{message}"):
        load(tmp_path, name, content)


def test_what_is_no_small_regular_file_is_refused_unread(tmp_path):
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "huge.csv").touch()
    os.truncate(tmp_path / "huge.csv", MAX_BYTES + 1)
    for name, message in [("folder", "not a regular file"), ("huge", "limit"), ("hug", "mean 'huge.csv'")]:
        with pytest.raises(ClaimError, match=message):
            Task.load(tmp_path / f"{name}.csv")


KEYS = st.sampled_from(
    [
        "clean",
        "corrupt",
        "answer",
        "wrong",
        "correct_idx",
        "group",
        "split",
        "positions",
        "word_idxs",
        "prompts",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    name=st.sampled_from(sorted(FILES)),
    at=st.integers(0, 150),
    cut=st.integers(0, 20),
    junk=st.binary(max_size=4) | st.text('",;\t\n[]{}\\', max_size=4).map(str.encode),
    fields=st.dictionaries(KEYS, VALUES, max_size=3),
)
def test_malformed_input_gives_usable_rows_or_a_claim_error(tmp_path_factory, name, at, cut, junk, fields):
    whole = FILES[name].encode()
    damaged = {name: whole[:at] + junk + whole[at + cut :], "odd.jsonl": json.dumps(ROWS[0] | fields)}
    for file, content in damaged.items():
        with contextlib.suppress(ClaimError):
            rows = load(tmp_path_factory.getbasetemp(), file, content)
            assert all(row["clean"] and ("answer" in row or "wrong" not in row) for row in rows)
