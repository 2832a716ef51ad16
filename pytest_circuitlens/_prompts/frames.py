"""Tables whose columns have types (Parquet files and DataFrames) to rows, each with its place."""

from __future__ import annotations

import datetime
import io
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from .._deferred import for_tables
from .._errors import ClaimError, brief
from .._text import MAX_BYTES, MAX_VALUES, Note, _read_bytes, check_count
from .rows import ID_NAMES, MAX_FIELDS, MAX_PROMPTS, RowFault, field_names

Rows = Iterator[tuple[str, Any]]
_BATCH = 16  # rows; a value that is stored once may stand in every row, so the size shows only on reading


def parquet_rows(path: str | os.PathLike[str], columns: Mapping[str, str], note: Note) -> Rows:
    arrow, parquet = (for_tables(name, f"Reading {path}") for name in ("pyarrow", "pyarrow.parquet"))
    content = _read_bytes(Path(path), MAX_BYTES)
    rows: list[dict[str, Any]] = []
    try:
        file = parquet.ParquetFile(io.BytesIO(content))
        _check_shape(file.metadata.num_rows, file.schema_arrow.names, str(path))
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        check_count(values, MAX_VALUES, "values", path)
        check_count(sum(group.total_byte_size for group in groups), MAX_BYTES, "bytes when unpacked", path)
        unpacked = 0
        for batch in file.iter_batches(_BATCH, use_threads=False):
            check_count(unpacked := unpacked + batch.nbytes, MAX_BYTES, "bytes when unpacked", path)
            rows += batch.to_pylist(maps_as_pydicts="strict")
    except ClaimError:
        raise
    except (arrow.ArrowException, KeyError, OSError, OverflowError, ValueError) as error:
        raise ClaimError(
            f"{path} cannot be read as Parquet: {brief(str(error), 200)}. "
            "Check that it is a Parquet file, and that it was saved or downloaded whole."
        ) from None
    return _placed(rows, columns, note)


def frame_rows(frame: Any, source: str, columns: Mapping[str, str], note: Note) -> Rows:
    """Of a pandas DataFrame. A named index is a column too, as it is once saved."""
    if not hasattr(frame, "reset_index"):
        raise ClaimError(f"{source} is given a table that is not pandas's. Add .to_pandas().")
    _check_shape(len(frame), list(frame.columns), source)
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    return _placed(frame.to_dict("records"), columns, note)


def _check_shape(rows: int, names: Sequence[Any], source: str) -> None:
    if rows > MAX_PROMPTS:
        raise ClaimError(f"{source} has over {MAX_PROMPTS:,} prompts, the limit. Take a sample of them.")
    if len(names) > MAX_FIELDS:
        raise ClaimError(f"{source} has over {MAX_FIELDS:,} columns, the limit. Keep those that you need.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ClaimError(f"{source} has two columns called {brief(repeated[0])}. Rename one.")


def _placed(rows: Sequence[dict[Any, Any]], columns: Mapping[str, str], note: Note) -> Rows:
    for doubt in _numbers_read_as_ids(rows[0], columns) if rows else ():
        note(doubt)
    for number, row in enumerate(rows, 1):
        yield f"row {number}", {name: _plain(value) for name, value in row.items()}


def _plain(value: Any) -> Any:
    """Dates and decimals as text, which a saved claim's prompts can hold."""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal):
        return str(value) if value == value else None  # pandas has NaT for an empty date
    return value


def _numbers_read_as_ids(row: dict[Any, Any], columns: Mapping[str, str]) -> Iterable[str]:
    """pandas reads a CSV's answer "33" as the number 33, which here is a token id."""
    try:
        keys = dict(field_names(list(row), columns))
    except RowFault:  # the rows' own check says so
        return []
    return [
        f"The prompts' column {keys[field]!r} holds "
        f"numbers, such as {row[keys[field]]}, which are read as token ids. If they are text, keep them so, as "
        f"with read_csv(..., dtype=str). If they are ids, give columns={{{id_name!r}: {keys[field]!r}}}."
        for field, id_name in ID_NAMES.items()
        if isinstance(row.get(keys.get("clean")), str)
        and type(value := row.get(keys.get(field))) in (int, float)
        and value == value
    ]
