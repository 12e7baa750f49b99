"""Parquet, in which the model hub keeps datasets. A row's number stands for its line."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from llm_bench.workloads.formats.builder import RowsBuilder
from llm_bench.workloads.formats.catalog import TICKS_PER_S
from llm_bench.workloads.formats.records import RecordReader
from llm_bench.workloads.formats.rows import FileError

_MAGIC = b"PAR1"
_BATCH_ROWS = 1024


def is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read_parquet(path: Path, rows: RowsBuilder) -> None:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise FileError(
            "is a Parquet file, which needs an extra: pip install 'llm-bench[parquet]', or pyarrow"
        ) from None

    if rows.column_map.records:
        raise FileError("is a Parquet file, whose rows are its records. Leave workload.columns.records unset.")
    reader = RecordReader(rows)
    line = 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows.names |= dict.fromkeys(file.schema_arrow.names)
            rows.units = {field.name: "s" for field in file.schema_arrow if pyarrow.types.is_duration(field.type)}
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                names = batch.schema.names
                for values in zip(*map(_values, batch.columns), strict=True):
                    line += 1
                    reader.add(line, dict(zip(names, values, strict=True)))
        reader.finish()
    except pyarrow.ArrowException as error:
        raise FileError(f"cannot be read as Parquet: {error}") from None


def _values(column: Any) -> list[Any]:
    """A column's values as JSON would give them. A duration is in seconds."""
    import pyarrow

    types = pyarrow.types
    if types.is_duration(column.type):
        per_second = TICKS_PER_S[column.type.unit]
        return [None if ticks is None else ticks / per_second for ticks in column.cast(pyarrow.int64()).to_pylist()]
    if types.is_timestamp(column.type):  # Without its zone it is in UTC, which needs no database of zones.
        column = column.cast(pyarrow.timestamp(column.type.unit)).cast(pyarrow.string())
    elif types.is_time(column.type) or types.is_date(column.type):
        column = column.cast(pyarrow.string())
    elif types.is_decimal(column.type):
        column = column.cast(pyarrow.float64())
    values: list[Any] = column.to_pylist()
    if "struct<" in str(column.type):
        real_nulls = _fields_of_only_nulls(column.type)
        return [_without_nulls(value, real_nulls) for value in values]
    return values


def _fields_of_only_nulls(kind: Any, path: tuple[str, ...] = ()) -> set[tuple[str, ...]]:
    """A field that never has a value exists only because a record spells its null, as in {"default": null}."""
    import pyarrow

    if pyarrow.types.is_null(kind):
        return {path}
    if pyarrow.types.is_struct(kind):
        return {found for field in kind for found in _fields_of_only_nulls(field.type, (*path, field.name))}
    is_list = hasattr(kind, "value_type") and not pyarrow.types.is_null(kind.value_type)
    return _fields_of_only_nulls(kind.value_type, path) if is_list else set()


def _without_nulls(value: Any, real_nulls: set[tuple[str, ...]], path: tuple[str, ...] = ()) -> Any:
    """All objects of a column have the same fields, so each has a null for those that only the others use."""
    if isinstance(value, dict):
        kept = [key for key in value if value[key] is not None or (*path, key) in real_nulls]
        return {key: _without_nulls(value[key], real_nulls, (*path, key)) for key in kept}
    if isinstance(value, list):
        return [_without_nulls(item, real_nulls, path) for item in value]
    return value
