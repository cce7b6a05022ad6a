"""Parquet, whose rows are numbered from 1."""

from typing import Any

import pyarrow as pa
from pyarrow import parquet

from raytrain.data.formats.text import Rows
from raytrain.errors import UserError
from raytrain.storage.paths import AnyPath

_ROWS_AT_A_TIME = 1024


def read_parquet(path: AnyPath) -> Rows:
    with path.open("rb") as file:
        try:
            batches = parquet.ParquetFile(file).iter_batches(_ROWS_AT_A_TIME)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            yield from enumerate(map(without_nulls, rows), 1)
        except (pa.ArrowException, KeyError, UnicodeDecodeError) as error:
            raise UserError(f"{path}: cannot be read as Parquet: {error}") from None


def without_nulls(value: object) -> Any:
    """Parquet gives each row every key that any row has, as a null."""
    if isinstance(value, dict):
        return {key: without_nulls(member) for key, member in value.items() if member is not None}
    if isinstance(value, list):
        return list(map(without_nulls, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
