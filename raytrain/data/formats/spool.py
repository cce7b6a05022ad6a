"""Telling a file's format, and copying its rows to a spool that can be read by byte range as JSONL can.

A spool's line is the row's line number in the user's file, a space, and then a space and the row, or `!` and a fault.
"""

import json
import re
from collections.abc import Iterator
from pathlib import PurePath

from raytrain.data.formats.conll import read_conll
from raytrain.data.formats.json_array import read_json
from raytrain.data.formats.jsonl import MOST_LINE_BYTES, TOO_LONG, ByteRange, read_lines
from raytrain.data.formats.parallel import read_parallel
from raytrain.data.formats.parquet import read_parquet
from raytrain.data.formats.table import read_table
from raytrain.data.formats.text import HEAD_BYTES, Fault, Packing, Rows, lines_of, open_text, packing_of
from raytrain.data.sources import COMPRESSED
from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.storage.files import atomic
from raytrain.storage.paths import AnyPath

_SPREAD_OUT = re.compile(r'\[|\{[ \t]*\r?\n\s+"')
_LONE_RETURN = re.compile(r"\}\r\{")
_TAGGED_LINE = re.compile(r"^\S+[ \t](.*[ \t])?(O|[BI]-\S+)\r?$", re.MULTILINE)


def format_of(path: AnyPath, job: Job) -> str:
    """`plain` needs no spool. A table goes by its ending, and the rest by their first characters."""
    if job.data.parallel:
        return "parallel"
    with open_text(path) as file:
        head = file.read(HEAD_BYTES).lstrip()
    name = PurePath(path.name.lower())
    ending = PurePath(name.stem).suffix if name.suffix in COMPRESSED else name.suffix
    if head.startswith("PAR1"):
        return "parquet"
    if ending in (".json", ".jsonl", ".ndjson") or (ending not in (".csv", ".tsv") and head.startswith(("{", "["))):
        if _SPREAD_OUT.match(head):
            return "json"
        return "plain" if packing_of(path) == Packing(None, "utf-8-sig") and not _LONE_RETURN.search(head) else "jsonl"
    if "\0" in head and ending not in (".csv", ".tsv"):
        raise UserError(f"{path}:1: the file is not text, nor Parquet, gzip or zstd")
    is_tagged = job.task == "extraction" and ending != ".csv" and _TAGGED_LINE.search(head)
    return "conll" if is_tagged or ending in (".conll", ".bio", ".iob", ".iob2") else "table"


def read_rows(path: AnyPath, job: Job) -> Rows:
    match format_of(path, job):
        case "parallel":
            return read_parallel(path, job.data)
        case "parquet":
            return read_parquet(path)
        case "json":
            return read_json(path)
        case "conll":
            return read_conll(path)
        case "table":
            return read_table(path, job)
        case _:
            return ((number, line.strip(" \t\r\n")) for number, line in enumerate(lines_of(path), 1) if line.strip())


def write_spool(path: AnyPath, job: Job, spool: AnyPath) -> None:
    with atomic(spool) as draft, draft.open("wb") as file:
        for number, row in read_rows(path, job):
            file.write(b"%d %b%b\n" % (number, b"!" if isinstance(row, Fault) else b" ", as_line(row)))


def as_line(row: str | dict[str, object] | Fault) -> bytes:
    text = row if isinstance(row, str) else json.dumps(row, ensure_ascii=False, default=str)
    return text.encode(errors="surrogatepass")


def read_spool(part: ByteRange) -> Iterator[tuple[int, bytes | Fault]]:
    for line in read_lines(part):
        number, _, row = line.partition(b" ")
        row = row if len(line) <= MOST_LINE_BYTES else b"!" + json.dumps([TOO_LONG, ""]).encode()
        yield int(number), Fault(*json.loads(row[1:])) if row.startswith(b"!") else row[1:]
