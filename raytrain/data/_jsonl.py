"""Finding JSONL files, and reading them by byte range so that one file can feed many tasks."""

import codecs
import glob
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from raytrain._errors import RowError, UserError
from raytrain._storage import AnyPath, files_below, locate, reason, stamp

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

    path: AnyPath
    start: int
    stop: int


def find_files(
    sources: Sequence[str], key: str, options: Mapping[str, str] | None = None, text_ending: str | None = None
) -> list[AnyPath]:
    """The files that the job's `key` names, in an order that depends on their names alone.

    They are JSONL, or plain text if `text_ending` says how such files end.
    """
    files = []
    for source in sources:
        try:
            found = _matches(locate(source, options), (text_ending.lower(),) if text_ending else _SUFFIXES)
        except OSError as error:
            raise UserError(f"{key}: cannot list '{source}': {reason(error)}") from None
        if not found:
            raise UserError(f"{key}: no {text_ending or 'JSONL'} file matches '{source}' (looked from {Path.cwd()})")
        files += found
    for file in () if text_ending else files:
        _check_is_jsonl(file)
    return files


def _matches(path: AnyPath, endings: tuple[str, ...]) -> list[Any]:
    if path.is_dir():
        return [file for file in files_below(path) if file.name.lower().endswith(endings) and file.name[0] != "."]
    if path.exists():  # Before globbing, since a real name may hold brackets.
        return [path]
    if isinstance(path, Path):
        found = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        return sorted(file for file in found if file.is_file())
    folder = path.parent
    while glob.has_magic(str(folder.key)):
        folder = folder.parent
    pattern = path.relative_to(folder).parts
    return [file for file in files_below(folder) if _fits(file.relative_to(folder).parts, pattern)]


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern) or len(pattern) == 1
    return fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


def _check_is_jsonl(path: AnyPath) -> None:
    try:
        with path.open("rb") as file:
            head = file.read(4096).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {reason(error)}") from None
    if not head:
        raise UserError(f"{path}: the file is empty")
    for magic, name in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UserError(f"{path}:1: the file is {name}; save it as UTF-8, one JSON object a line")


def split_file(path: AnyPath, range_bytes: int) -> list[ByteRange]:
    size = stamp(path).size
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
