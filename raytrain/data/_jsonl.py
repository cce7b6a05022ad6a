"""Finding JSONL files, and reading them by byte range so that one file can feed many tasks."""

import codecs
import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from raytrain._errors import RowError, UserError

_SUFFIXES = (".jsonl", ".ndjson")
_OTHER_FORMATS = {
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PAR1": "Parquet",
    b"[": "a JSON array",
}


class ByteRange(NamedTuple):
    """The lines of a file whose first byte lies in `[start, stop)`."""

    path: Path
    start: int
    stop: int


def find_files(sources: Sequence[str], key: str) -> list[Path]:
    """The files that the job's `key` names, in an order that depends on their names alone."""
    files = []
    for source in sources:
        if "://" in source:
            raise UserError(f"{key}: '{source}' is a URI; only files on a mounted disk can be read")
        path = Path(source).expanduser()
        if path.is_dir():
            found = [file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES]
            found = [file for file in found if not file.name.startswith(".")]
        elif path.exists():  # Before globbing, since a real name may hold brackets.
            found = [path]
        else:
            found = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        found = sorted(file for file in found if file.is_file())
        if not found:
            raise UserError(f"{key}: no JSONL file matches '{source}' (looked from {Path.cwd()})")
        files += found
    for file in files:
        _check_is_jsonl(file)
    return files


def _check_is_jsonl(path: Path) -> None:
    try:
        with path.open("rb") as file:
            head = file.read(4096).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from None
    if not head:
        raise UserError(f"{path}: the file is empty")
    for magic, name in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UserError(f"{path}:1: the file is {name}; save it as UTF-8, one JSON object a line")


def split_file(path: Path, range_bytes: int) -> list[ByteRange]:
    size = path.stat().st_size
    return [ByteRange(path, start, min(start + range_bytes, size)) for start in range(0, size, range_bytes)]


def read_lines(part: ByteRange) -> Iterator[bytes]:
    """Each line of the range, blank ones too. Only a line feed ends a line, U+2028 does not."""
    with part.path.open("rb") as file:
        if part.start:
            file.seek(part.start - 1)
            file.readline(part.stop - part.start + 1)
        elif file.read(3) != codecs.BOM_UTF8:
            file.seek(0)
        else:
            yield file.readline().strip()
        while file.tell() < part.stop and (line := file.readline()):
            yield line.strip()


def decode_record(line: bytes) -> dict[str, Any]:
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError as error:
        try:
            line.decode()
        except UnicodeDecodeError as undecodable:
            raise RowError(f"invalid UTF-8 at byte {undecodable.start + 1}") from None
        raise RowError(f"broken JSON at column {error.colno}: {error.msg}") from None
    if not isinstance(record, dict):
        raise RowError("a row must be a JSON object")
    return record
