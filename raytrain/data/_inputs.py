"""The rows that are to be predicted, read in order and a chunk at a time."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from raytrain._storage import AnyPath
from raytrain.data._jsonl import ByteRange, read_lines
from raytrain.data.formats._spool import as_line, format_of, read_rows
from raytrain.data.formats._text import Fault, lines_of
from raytrain.job import Job

_CHUNK_ROWS = 256
_CHUNK_BYTES = 2**20


class Line(NamedTuple):
    place: str
    row: bytes | str | Fault
    """JSON as bytes, or a bare text."""


def read_inputs(files: Sequence[AnyPath], job: Job, folder: Path) -> Iterator[Line]:
    """Relative paths start at `folder`."""
    for named in files:
        file = folder / named if isinstance(named, Path) else named
        name, kind = str(named).encode(errors="backslashreplace").decode(), format_of(file, job)
        rows: Iterable[tuple[int, bytes | str | Fault]]
        if kind == "plain":
            rows = enumerate(read_lines(ByteRange(file, 0, 2**62)), 1)
        elif kind == "table" and ".txt" in file.name.lower():
            rows = enumerate((line.strip() for line in lines_of(file)), 1)
        else:
            rows = ((number, row if isinstance(row, Fault) else as_line(row)) for number, row in read_rows(file, job))
        yield from (Line(f"{name}:{number}", row) for number, row in rows if row)


def in_chunks(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Their bounds depend on the rows alone, so any number of actors gives the same micro-batches."""
    chunk, size = [], 0
    for line in lines:
        chunk.append(line)
        size += len(line.row)
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
