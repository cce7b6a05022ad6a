"""Writing predicted rows as they come, as JSONL or Parquet. The file gets its name only once it is whole."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
from pyarrow import parquet

from raytrain.errors import UserError
from raytrain.results import OutputRows
from raytrain.storage.files import atomic
from raytrain.storage.paths import AnyPath, reason

Chunks = Iterable[OutputRows]
_ROWS_PER_GROUP = 16_384


def check_output(path: AnyPath, inputs: Iterable[AnyPath]) -> None:
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".parquet") or path.is_dir():
        raise UserError(f"--output: {path} should be a file whose name ends in .jsonl or .parquet")
    if any(_is_same_file(path, file) for file in inputs):
        raise UserError(f"--output: {path} is also an input; name another file")


def _is_same_file(output: AnyPath, file: AnyPath) -> bool:
    if isinstance(output, Path) and isinstance(file, Path):
        return output.resolve().exists() and output.resolve().samefile(file)
    return str(output) == str(file)


def write_output(path: AnyPath, chunks: Chunks) -> None:
    try:
        with atomic(path) as draft, draft.open("wb") as file:
            (_write_parquet if path.suffix.lower() == ".parquet" else write_jsonl)(file, chunks)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"--output: cannot write {path}: {reason(error)}") from None


def write_jsonl(file: IO[bytes], chunks: Chunks) -> None:
    for chunk in chunks:
        file.writelines(f"{_as_json(row)}\n".encode() for row in chunk)


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_parquet(file: IO[bytes], chunks: Chunks) -> None:
    """In two passes, since a column's type is known only after the last row. One without a type is JSON text."""
    types: dict[str, pa.DataType | None] = {}

    def typed() -> Iterator[OutputRows]:
        for chunk in chunks:
            for name in dict.fromkeys(name for row in chunk for name in row):
                types[name] = _widened(types.get(name, pa.null()), [row.get(name) for row in chunk])
            yield chunk

    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch, Path(scratch, "rows").open("w+b") as spill:
        write_jsonl(spill, typed())
        spill.seek(0)
        as_text = {name for name, kind in types.items() if kind is None or "struct<>" in str(kind)}
        schema = pa.schema({name: pa.string() if name in as_text else kind for name, kind in types.items()})
        with parquet.ParquetWriter(file, schema) as writer:
            while rows := [json.loads(line) for _, line in zip(range(_ROWS_PER_GROUP), spill, strict=False)]:
                rows = [row | {name: _as_json(row[name]) for name in as_text & row.keys()} for row in rows]
                writer.write_table(pa.Table.from_pylist(rows, schema))


def _widened(kind: pa.DataType | None, values: list[object]) -> pa.DataType | None:
    """The type that holds both, if there is one."""
    if kind is None:
        return None
    try:
        schemas = [pa.schema({"column": each}) for each in (kind, pa.array(values).type)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowException, OverflowError):
        return None
