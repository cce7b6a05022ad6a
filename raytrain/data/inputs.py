"""Rows that do not come from a job's files: those to be predicted, and those that a Python caller hands over."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from raytrain.data.formats.detect import detect
from raytrain.data.formats.jsonl import ByteRange, read_lines
from raytrain.data.formats.parquet import without_nulls
from raytrain.data.formats.spool import as_line, read_rows
from raytrain.data.formats.text import DataFile, Fault, Notes
from raytrain.data.reader import Reader, reader_of
from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.storage.files import copy, writing_to
from raytrain.storage.paths import AnyPath

_CHUNK_ROWS = 256
_CHUNK_BYTES = 2**20


@runtime_checkable
class Dataset(Protocol):
    """This stands for a `ray.data.Dataset`, without importing Ray."""

    def iter_batches(self, *, batch_size: None, batch_format: Literal["pyarrow"]) -> Any: ...


class Line(NamedTuple):
    place: str
    row: bytes | str | Fault
    """Bytes are JSON, and a string is a bare text."""


def read_inputs(files: Sequence[AnyPath], job: Job, folder: Path) -> Iterator[Line]:
    """Yields the rows of the files that are to be predicted. Relative paths start at `folder`."""
    reader = reader_of(job)
    for named in files:
        file = folder / named if isinstance(named, Path) else named
        name = str(named).encode(errors="backslashreplace").decode()
        rows = numbered_rows(detect(file, reader, may_be_texts=True), reader)
        yield from (
            Line(f"{name}:{number}", row)
            for number, row in rows
            if row and not (isinstance(row, Fault) and row.is_left_out)
        )


def numbered_rows(file: DataFile, reader: Reader) -> Iterable[tuple[int, bytes | str | Fault]]:
    """Yields the file's rows with the line numbers that preparation gives them."""
    if file.format == "plain":
        return enumerate(read_lines(ByteRange(file.path, 0, 2**62)), 1)
    if file.format == "text":
        return file.texts()
    return ((line, row if isinstance(row, Fault) else as_line(row)) for line, row in read_rows(file, reader, Notes()))


def in_chunks(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Cuts the lines into chunks by the rows alone, so that any number of actors gives the same micro-batches."""
    chunk, size = [], 0
    for line in lines:
        chunk.append(line)
        size += len(line.row)
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def paths_in(data: object) -> list[str] | None:
    """Returns the paths if `data` is a path or a list of them, and otherwise None."""
    given = data if isinstance(data, list | tuple) and data else [data]
    paths = [os.fspath(each) for each in given if isinstance(each, str | os.PathLike)]
    return paths if len(paths) == len(given) else None


def store_lines(chunks: Iterable[bytes], name: str, folder: AnyPath) -> AnyPath:
    """Whole JSON lines are stored under a digest, so that every node reads them and a run can resume on them."""
    with tempfile.TemporaryDirectory(prefix="raytrain-") as scratch:
        draft, digest = Path(scratch, "rows"), hashlib.sha256()
        with draft.open("wb") as file:
            for chunk in chunks:
                file.write(chunk)
                digest.update(chunk.replace(b"\n", b""))
        if not draft.stat().st_size:
            raise UserError(f"{name}: there are no rows")
        with writing_to(folder):
            if not (stored := folder / f"{name}-{digest.hexdigest()[:16]}.jsonl").exists():
                copy(draft, stored)
    return stored


def as_lines(data: object, name: str) -> Iterator[bytes]:
    for number, row in enumerate(rows_of(data, name), 1):
        try:
            yield json.dumps(row, ensure_ascii=False, default=_plain).encode(errors="surrogatepass")
        except (TypeError, ValueError) as error:
            raise UserError(f"{name}:{number}: the row cannot be written as JSON: {error}") from None


def rows_of(data: object, name: str) -> Iterable[object]:
    # Neither library is imported here: a caller who has such an object has done so.
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        if not data.columns.is_unique:
            raise UserError(f"{name}: two columns are named '{data.columns[data.columns.duplicated()][0]}'")
        return map(without_nulls, data.astype(object).where(data.notna(), None).to_dict("records"))
    if (datasets := sys.modules.get("datasets")) and isinstance(data, datasets.Dataset | datasets.IterableDataset):
        return (without_nulls(_with_class_names(row, data.features)) for row in data.with_format(None))
    if isinstance(data, dict | bytes) or hasattr(data, "columns") or not isinstance(data, Iterable):
        kinds = "paths, a list of rows, a pandas frame, or a Dataset of Ray's or of datasets"
        raise UserError(f"{name}: give {kinds}, not a {type(data).__name__}")
    return data


def _with_class_names(value: object, feature: object) -> object:
    """Replaces the numbers of classes by their names. To `datasets`, the class -1 means no label."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _with_class_names(member, feature.get(key)) for key, member in value.items()}
    if isinstance(value, list):
        return [_with_class_names(member, getattr(feature, "feature", None)) for member in value]
    if isinstance(value, int) and (names := getattr(feature, "names", None)):
        return names[value] if value >= 0 else None
    return value


def rows_of_table(table: Any) -> Iterable[object]:
    return map(without_nulls, table.to_pylist(maps_as_pydicts="strict"))


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
