"""Parquet files, DataFrames and Datasets give the rows that were put in them."""

import datetime
import json
import sys

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pytest_circuitlens import ClaimError, Task
from pytest_circuitlens._prompts.task import definition_of

ROWS = [
    {
        "clean": "Zoë left, so Tom rang",
        "answer": [" Zoë"],
        "wrong": " Tom",
        "positions": {"S": 13},
        "label": 1,
    },
    {
        "clean": "From 1732 to 17",
        "answer": ["33", "34"],
        "wrong": "07",
        "positions": {"Y": 7},
        "split": "test",
    },
]
COLUMNS = {name: [row.get(name) for row in ROWS] for name in ROWS[0] | ROWS[1]}


def fields(task):
    return [dict(row.fields) for row in definition_of(task).rows]


def saved(table, folder, **options):
    pq.write_table(table, folder / "prompts.parquet", **options)
    return folder / "prompts.parquet"


@pytest.mark.parametrize(
    "make",
    [
        lambda _: pd.DataFrame(ROWS),
        lambda _: pd.DataFrame(ROWS).convert_dtypes(),
        lambda _: pd.DataFrame(ROWS).astype({"wrong": "category"}).set_index("clean"),
        lambda _: pd.DataFrame(ROWS, index=[7, 7]),
        pd.read_parquet,
        lambda path: pd.read_parquet(path, dtype_backend="pyarrow"),
        lambda _: datasets.Dataset.from_dict(COLUMNS),
        pytest.param(
            lambda _: datasets.Dataset.from_dict(COLUMNS).with_format("numpy"),
            marks=pytest.mark.skipif(datasets.__version__.startswith("2."), reason="it fails with NumPy 2"),
        ),
        lambda _: datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset(),
    ],
    ids=["plain", "nullable", "indexed", "repeated index", "read", "arrow", "dataset", "arrays", "streamed"],
)
def test_a_table_in_memory(make, tmp_path):
    task = Task(make(saved(pa.table(COLUMNS), tmp_path)))
    assert (fields(task), definition_of(task).notes) == (ROWS, ())


@pytest.mark.parametrize(
    "write",
    [
        pd.DataFrame(ROWS).to_parquet,
        lambda path: pd.DataFrame(ROWS).set_index("clean").to_parquet(path, compression="gzip"),
        datasets.Dataset.from_dict(COLUMNS).to_parquet,
        lambda path: pq.write_table(pa.table(COLUMNS), path, row_group_size=1, compression="zstd"),
    ],
    ids=["pandas", "indexed", "datasets", "row groups"],
)
def test_parquet_as_each_library_writes_it(write, tmp_path):
    write(tmp_path / "names.PARQUET")
    task = Task.load(tmp_path / "names.PARQUET")
    assert (task.name, fields(task)) == ("names", ROWS)


def test_nested_columns_maps_and_dates(tmp_path):
    table = {
        "prompt": ["Ann met"],
        "metadata": [{"io": "Tom"}],
        "positions": pa.array([[("S", 0)]], pa.map_(pa.string(), pa.int32())),
        "made": [datetime.date(2024, 2, 1)],
    }
    task = Task.load(saved(pa.table(table), tmp_path), columns={"answer": "metadata.io"}, add_space=True)
    (row,) = json.loads(json.dumps(fields(task)))  # as a saved claim holds them
    assert (row["answer"], row["positions"], row["made"]) == (" Tom", {"S": 0}, "2024-02-01")


def test_lists_of_lists_that_pandas_read(tmp_path):
    row = {"clean": [1, 2], "answer": [[3, 4], [5]]}
    frame = pd.read_parquet(saved(pa.Table.from_pylist([row]), tmp_path))
    assert fields(Task(frame, answer_tokens="all")) == [row]


def test_digits_that_a_library_made_numbers_are_refused(tmp_path):
    (tmp_path / "years.csv").write_text("clean,answer\nFrom 1732 to 17,33\n")
    frame = pd.read_csv(tmp_path / "years.csv")
    frame.to_parquet(tmp_path / "years.parquet")
    for build, given in (
        (Task, frame),
        (Task, frame.astype({"answer": float})),
        (Task, datasets.Dataset.from_pandas(frame)),
        (Task.load, tmp_path / "years.parquet"),
    ):
        with pytest.raises(ClaimError, match=r"number 33.*dtype=str.*columns=\{'correct_idx': 'answer'\}"):
            build(given, invalid="drop")
        assert fields(build(given, columns={"correct_idx": "answer"}))[0]["answer"] == 33
    assert fields(Task(pd.read_csv(tmp_path / "years.csv", dtype=str)))[0]["answer"] == "33"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            pd.DataFrame([["a", " b", " c"]], columns=["clean", "answer", "answer"]),
            "two columns called 'answer'",
        ),
        (pd.DataFrame({"clean": ["a", None], "answer": " b"}), "row 2: it has no 'clean'"),
        (pd.DataFrame(columns=["clean", "answer"]), "has no prompts"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict(COLUMNS)), r"Task\(dataset\['train'\]\)"),
        (pa.table(COLUMNS), r"Add \.to_pandas\(\)"),
    ],
)
def test_a_table_that_cannot_be_used(rows, message):
    with pytest.raises(ClaimError, match=message):
        Task(rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-20], "cannot be read as Parquet"),
        (lambda content: content[:4] + bytes(100) + content[104:], "cannot be read as Parquet"),
        (lambda _: b"", "cannot be read as Parquet"),
        (lambda _: b"clean,answer\na, b\n", "Check that it is a Parquet file"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_not_whole_parquet(change, message, tmp_path):
    path = saved(pa.table(COLUMNS), tmp_path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ClaimError, match=message):
        Task.load(path)


@pytest.mark.parametrize(
    ("rows", "text", "message"),
    [(100_001, "a", "over 100,000 prompts"), (700, "a" * 150_000, "when unpacked")],
    ids=["rows", "bytes"],
)
def test_a_small_file_that_unpacks_past_the_limits(rows, text, message, tmp_path):
    repeated = pa.DictionaryArray.from_arrays([0] * rows, [text])
    path = saved(pa.table({"clean": repeated, "answer": [" b"] * rows}), tmp_path, store_schema=False)
    assert path.stat().st_size < 100_000
    with pytest.raises(ClaimError, match=message):
        Task.load(path)


@pytest.mark.parametrize("place", ["rows", "a list", "a mapping"])
def test_text_that_is_stored_once_is_measured_before_it_is_written_out(place, tmp_path, monkeypatch):
    column = pa.DictionaryArray.from_arrays([0] * 200, ["a" * 1_000_000])
    if place != "rows":
        column = pa.ListArray.from_arrays([0, 200], column)
    if place == "a mapping":
        column = pa.StructArray.from_arrays([column], ["inner"])
    table = pa.table({"clean": ["a"] * len(column), "other": column})
    path = saved(table, tmp_path, store_schema=False, compression="zstd")
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    with pytest.raises(ClaimError, match="when unpacked"):
        Task.load(path)


def test_without_pyarrow_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ClaimError, match=r"Reading a.parquet needs pyarrow .* extra \[tables\]"):
        Task.load("a.parquet")
