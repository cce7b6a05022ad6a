"""Opening a file as text, whatever its compression and encoding."""

import codecs
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import pyarrow as pa

from raytrain.data.formats.jsonl import MOST_LINE_BYTES, SET_ENCODING, TOO_LONG
from raytrain.errors import UserError
from raytrain.storage.paths import AnyPath, reason

HEAD_BYTES = 2**16
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as .xlsx (data.format=xlsx if it is one)",
    b"\xd0\xcf\x11\xe0": "of an old Office format, such as .xls; save it as .xlsx or CSV",
    b"BZh91": "bzip2; unpack it",
    b"\xfd7zXZ": "xz; unpack it",
}


class Fault(NamedTuple):
    """In place of a row that could not be read."""

    reason: str
    text: str
    is_left_out: bool = False
    """Whether it is no row at all, such as a second header."""


Rows = Iterator[tuple[int, str | dict[str, object] | Fault]]
"""Each row after its line number, as JSON text or decoded."""


@dataclass
class Notes:
    """What a reader finds out about a file, beside its rows."""

    unread_columns: Counter[str] = field(default_factory=Counter)
    """Those that are left out of the rows, with the number of rows that have each."""
    unread_sheets: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    """Why the labels cannot be learnt or scored. The rows can still be predicted."""


class Packing(NamedTuple):
    compression: str | None
    encoding: str


def is_parquet(path: AnyPath) -> bool:
    """The byte after the mark opens a page, and is one that no text has there."""
    with _bytes_of(path, None) as file:
        return file.read(5) == b"PAR1\x15"


def packing_of(path: AnyPath, encoding: str | None) -> Packing:
    with _bytes_of(path, None) as file:
        head = file.read(8)
    for magic, name in _UNREADABLE.items():
        if head.startswith(magic):
            raise UserError(f"{path}: the file is {name}")
    compression = next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)
    with _bytes_of(path, compression) as file:
        head = file.read(4)
    if not head:
        raise UserError(f"{path}: the file is empty")
    if encoding:
        name = codecs.lookup(encoding).name
        return Packing(compression, "utf-8-sig" if name == "utf-8" else name)
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return Packing(compression, "utf-32")
    if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return Packing(compression, "utf-16")
    unmarked = {head[1::2]: "utf-16-le", head[::2]: "utf-16-be"}
    return Packing(compression, unmarked.get(b"\0\0", "utf-8-sig"))


@contextmanager
def _bytes_of(path: AnyPath, compression: str | None) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise UserError(f"{path}: cannot be read: {reason(error)}") from None
        yield io.BufferedReader(_Unpacked(path, file, compression)) if compression else file


class _Unpacked(io.RawIOBase):
    def __init__(self, path: AnyPath, file: IO[bytes], compression: str) -> None:
        self._path = path
        self._stream = pa.CompressedInputStream(pa.PythonFile(file, "r"), compression)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto(buffer))
        except OSError as error:
            raise UserError(f"{self._path}: the compressed file is damaged or cut short: {error}") from None


@contextmanager
def open_text(path: AnyPath, encoding: str | None, *, newline: str = "") -> Iterator[IO[str]]:
    """Bytes that the encoding lacks become lone surrogates, for which their row alone is rejected."""
    compression, encoding = packing_of(path, encoding)
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    with _bytes_of(path, compression) as file:
        try:
            yield io.TextIOWrapper(file, encoding, errors, newline)
        except UnicodeError as error:
            raise UserError(f"{path}: the file is not {encoding.upper()} ({error}); {SET_ENCODING}") from None


def lines_of(path: AnyPath, encoding: str | None, *, newline: str = "") -> Iterator[str]:
    """With their endings. U+2028 and U+0085 end no line."""
    with open_text(path, encoding, newline=newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_LINE_BYTES + 1), ""), 1):
            if len(line) > MOST_LINE_BYTES:
                raise UserError(f"{path}:{number}: {TOO_LONG}")
            yield line
