"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from raytrain.data.formats.jsonl import MOST_LINE_BYTES
from raytrain.data.formats.table import HEADER_WITHIN_LINES, Header, fits
from raytrain.data.formats.text import lines_of
from raytrain.errors import UserError
from raytrain.job import Data
from raytrain.storage.paths import AnyPath

_DELIMITERS = {None: ",\t;|", "csv": ",;\t|", "tsv": "\t"}
_MOST_WATCHED = 10_000
_ESCAPED_QUOTE = re.compile(r'(^|\t)"[^\t]*""[^\t]*"(\t|\r?$)')


class _Record(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


class _Unreadable(UserError):
    pass


class Delimited:
    """A `Table`. `classes` names the column that has a few values only, if there is one."""

    def __init__(self, path: AnyPath, data: Data, classes: str | None = None) -> None:
        self.path, self._data, self._classes = path, data, classes

    def possible_headers(self) -> list[Header]:
        return list(_possible_headers(self.path, self._data))

    def lines_below(self, header: Header) -> Iterator[tuple[int, list[str]]]:
        path, data = self.path, self._data
        quoted = data.quotes if data.quotes is not None else header.delimiter != "\t" or _is_quoted(path, data, header)
        records = _records(path, data, header, quoted=quoted)
        if data.quotes is None and self._classes in header.names:
            records = _without_swallowed(records, path, header, header.names.index(self._classes))
        return ((line, cells) for line, _, cells in records)


def _without_swallowed(records: Iterator[_Record], path: AnyPath, header: Header, column: int) -> Iterator[_Record]:
    """Two stray quotes make one valid cell of the rows between them. It shows in the labels that its lines have."""
    labels, suspects = set[str](), list[tuple[int, set[str]]]()
    for record in records:
        yield record
        if not fits(record.cells, header) or max(len(labels), len(suspects)) > _MOST_WATCHED:
            continue
        labels.add(record.cells[column])
        if "\n" in (joined := header.delimiter.join(record.cells[: len(header.names)])):
            inner = [each.split(header.delimiter) for each in joined.splitlines() if each]
            if len(inner) > 1 and all(len(cells) == len(header.names) for cells in inner):
                suspects.append((record.line, {cells[column] for cells in inner}))
    for line, own in suspects:
        if own <= labels - {""}:
            raise _two_readings(path, line)


def _two_readings(path: AnyPath, line: int) -> UserError:
    return UserError(
        f"{path}:{line}: a quote opens a cell that takes in lines which look like rows; "
        "set data.quotes=true if it is one cell, or data.quotes=false if quotes are plain characters"
    )


def _possible_headers(path: AnyPath, data: Data) -> Iterator[Header]:
    """Each of the first lines, cut at each delimiter."""
    csv.field_size_limit(MOST_LINE_BYTES)
    lines = list(islice(lines_of(path, data.encoding), HEADER_WITHIN_LINES))
    delimiters = _DELIMITERS.get(data.format, _DELIMITERS[None])
    # A quote after a space opens a cell only if the space is skipped.
    spaced = {each for each in delimiters for line in lines if _cells(line, each, False) != _cells(line, each, True)}
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            names = _cells(line, delimiter, True)
            is_spaced = delimiter in spaced or 0 < line.count(f"{delimiter} ") >= len([*filter(None, names)]) - 1
            yield Header(number, delimiter, names, is_spaced and delimiter != "\t")


def _cells(line: str, delimiter: str, skips_spaces: bool) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=skips_spaces), [])]


def _records(path: AnyPath, data: Data, header: Header, *, quoted: bool) -> Iterator[_Record]:
    lines = islice(lines_of(path, data.encoding), header.line, None)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=header.delimiter, quoting=quoting, strict=True, skipinitialspace=header.is_spaced
    )
    line = header.line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield _Record(line, header.line + reader.line_num, cells)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise _Unreadable(
            f"{path}:{line}: a quote is out of place, so rows cannot be told apart: {error}. "
            "If no cell is meant to be quoted, set data.quotes=false"
        ) from None


def _is_quoted(path: AnyPath, data: Data, header: Header) -> bool:
    """Some TSV files quote their cells, and in others a quote is just a character."""
    names = islice(lines_of(path, data.encoding), max(header.line - 1, 0), header.line)
    if any(line.startswith('"') and '"\t"' in line for line in names):  # Its writer quotes every text.
        return True
    broken, has_escapes = set(), False
    for line, _, cells in _records(path, data, header, quoted=False):
        has_escapes = has_escapes or bool(_ESCAPED_QUOTE.search("\t".join(cells)))
        if not fits(cells, header):
            broken.add(line)
    misfits = swallowing = 0
    try:
        for line, last_line, cells in _records(path, data, header, quoted=True):
            misfits += not fits(cells, header)
            if last_line > line and len(cells) > 1 and len(broken & {*range(line, last_line + 1)}) < last_line - line:
                swallowing = swallowing or line  # Two or more of its lines would be whole rows by themselves.
    except _Unreadable:
        return False
    if swallowing and (has_escapes or misfits < len(broken)):
        raise _two_readings(path, swallowing)
    return not swallowing and misfits <= len(broken)
