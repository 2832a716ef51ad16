"""Reading rows from tables whose columns have types: Parquet files and pandas DataFrames."""

from __future__ import annotations

import datetime
import io
import os
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from importlib import import_module
from pathlib import Path
from typing import Any

from .._deferred import for_tables
from .._errors import ClaimError, brief
from .._text import MAX_BYTES, MAX_VALUES, check_count, read_bytes
from .rows import MAX_FIELDS, MAX_PROMPTS, PlacedRows

_BATCH = 1024  # rows
_UNPACKED = "bytes when unpacked"


def parquet_rows(path: str | os.PathLike[str]) -> PlacedRows:
    arrow, parquet = (for_tables(name, f"Reading {path}") for name in ("pyarrow", "pyarrow.parquet"))
    content = read_bytes(Path(path), MAX_BYTES)
    rows: list[dict[str, Any]] = []
    try:
        file = parquet.ParquetFile(io.BytesIO(content))
        _check_shape(file.metadata.num_rows, file.schema_arrow.names, str(path))
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        check_count(values, MAX_VALUES, "values", path)
        stored = sum(group.total_byte_size for group in groups)
        check_count(stored, MAX_BYTES, _UNPACKED, path)
        check_count(_repeated_bytes(content, file), MAX_BYTES, _UNPACKED, path)
        unpacked = 0
        # Other encodings also expand, so count as we read. One row is never larger than all the stored bytes.
        for batch in file.iter_batches(min(_BATCH, MAX_BYTES // max(stored, 1)), use_threads=False):
            check_count(unpacked := unpacked + batch.nbytes, MAX_BYTES, _UNPACKED, path)
            rows += batch.to_pylist(maps_as_pydicts="strict")
    except ClaimError:
        raise
    except (arrow.ArrowException, KeyError, OSError, OverflowError, ValueError) as error:
        raise ClaimError(
            f"{path} cannot be read as Parquet: {brief(str(error), 200)}. "
            "Check that it is a Parquet file, and that it was saved or downloaded whole."
        ) from None
    return _numbered_rows(rows)


def _repeated_bytes(content: bytes, file: Any) -> int:
    """The unpacked size of the dictionary-encoded text, computed without unpacking it."""
    compute, parquet, types = (import_module(f"pyarrow.{name}") for name in ("compute", "parquet", "types"))

    def size(array: Any) -> int:
        if types.is_dictionary(array.type):
            return compute.sum(compute.binary_length(array.dictionary).take(array.indices)).as_py() or 0
        if types.is_struct(array.type):
            return sum(map(size, array.flatten()))
        return size(array.values) if types.is_nested(array.type) else 0

    total = 0
    leaves = range(file.metadata.num_columns)
    coded = parquet.ParquetFile(io.BytesIO(content), read_dictionary=list(leaves))
    for group in range(file.num_row_groups):
        for leaf in leaves:
            chunk, column = file.metadata.row_group(group).column(leaf), file.schema.column(leaf)
            total += column.length * chunk.num_values if column.physical_type == "FIXED_LEN_BYTE_ARRAY" else 0
            is_repeated = chunk.has_dictionary_page or column.max_repetition_level
            if column.physical_type == "BYTE_ARRAY" and is_repeated and total <= MAX_BYTES:
                table = coded.reader.read_row_group(group, column_indices=[leaf], use_threads=False)
                total += sum(map(size, table.column(0).chunks))
    return total


def frame_rows(frame: Any, source: str) -> PlacedRows:
    """The rows of a DataFrame. A named index counts as a column, as it would after saving."""
    if not hasattr(frame, "reset_index"):
        raise ClaimError(f"{source} is given a table that is not pandas's. Add .to_pandas().")
    _check_shape(len(frame), list(frame.columns), source)
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    return _numbered_rows(frame.to_dict("records"))


def _check_shape(rows: int, names: Sequence[Any], source: str) -> None:
    if rows > MAX_PROMPTS:
        raise ClaimError(f"{source} has over {MAX_PROMPTS:,} prompts, the limit. Take a sample of them.")
    if len(names) > MAX_FIELDS:
        raise ClaimError(f"{source} has over {MAX_FIELDS:,} columns, the limit. Keep those that you need.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ClaimError(f"{source} has two columns called {brief(repeated[0])}. Rename one.")


def _numbered_rows(rows: Sequence[dict[Any, Any]]) -> PlacedRows:
    for number, row in enumerate(rows, 1):
        yield f"row {number}", {name: _plain(value) for name, value in row.items()}


def _plain(value: Any) -> Any:
    """Turn dates and decimals into text, so that the rows can be saved as JSON."""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal):
        return str(value) if value == value else None  # an empty date is NaT, which is not equal to itself
    return value
