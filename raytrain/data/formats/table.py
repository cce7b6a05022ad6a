"""CSV and TSV, as spreadsheets and scripts write them."""

import ast
import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Literal, NamedTuple

from raytrain.data.formats.jsonl import MOST_LINE_BYTES
from raytrain.data.formats.text import Fault, Rows, lines_of
from raytrain.errors import UserError
from raytrain.job import Job
from raytrain.storage.paths import AnyPath

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 20
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+\s*")
_EXTRACTION_VALUES = (
    *("output", "schema", "entities", "spans", "relations", "json_structures", "classifications"),
    *("tokens", "tokenized_text", "words", "tags", "ner_tags", "ner", "labels"),
)


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def read_table(path: AnyPath, job: Job) -> Rows:
    csv.field_size_limit(MOST_LINE_BYTES)
    fields = job.data.fields
    values = {fields.label, fields.choices, *_EXTRACTION_VALUES}
    header = _find_header(path, {*values, *fields.model_dump().values(), "input"})
    quoted = header.delimiter != "\t" or _misfits(path, header, quoted=True) <= _misfits(path, header, quoted=False)
    has_decimal_commas = header.delimiter == ";" and job.task == "regression"
    for line, cells in _records(path, header, quoted=quoted):
        if not _fits(cells, header):
            cause = f"the row has {len(cells)} cells, but the header on line {header.line} has {len(header.names)}"
            yield line, Fault(cause, header.delimiter.join(cells))
            continue
        record: dict[str, object] = dict(zip(header.names, cells, strict=False))
        record |= {name: _value(str(record[name])) for name in values & record.keys()}
        if has_decimal_commas and _DECIMAL_COMMA.fullmatch(label := str(record.get(fields.label))):
            record[fields.label] = label.replace(",", ".")
        yield line, record


def _find_header(path: AnyPath, wanted: set[str]) -> _Header:
    """The line with the most of the job's fields, or else the first of the widest lines."""
    spelled = {_plain(name): name for name in sorted(wanted)}
    lines = list(islice(lines_of(path), _HEADER_WITHIN_LINES))
    candidates = []
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            names = [cell if cell in wanted else spelled.get(_plain(cell), cell) for cell in cells]
            candidates.append(_Header(number, delimiter, names))

    def fit(header: _Header) -> tuple[int, int]:
        known = len(wanted.intersection(header.names))
        return known, 0 if known else min(sum(map(bool, header.names)), 2)

    header = max(candidates, key=fit)
    if repeated := [name for name in sorted(wanted) if header.names.count(name) > 1]:
        raise UserError(f"{path}:{header.line}: two columns are named '{repeated[0]}'")
    return header


def _plain(name: str) -> str:
    return "_".join(name.casefold().split())


def _records(path: AnyPath, header: _Header, *, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    lines = islice(lines_of(path), header.line, None)
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=header.delimiter, quoting=quoting, strict=True, skipinitialspace=header.delimiter != "\t"
    )
    line = header.line + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise _Unreadable(f"{path}:{line}: a quote is out of place, so rows cannot be told apart: {error}") from None


class _Unreadable(UserError):
    pass


def _fits(cells: list[str], header: _Header) -> bool:
    return len(cells) >= len(header.names) and not any(cells[len(header.names) :])


def _misfits(path: AnyPath, header: _Header, *, quoted: bool) -> float:
    """Some TSV files quote their cells, and in others a quote is just a character."""
    try:
        return sum(not _fits(cells, header) for _, cells in _records(path, header, quoted=quoted))
    except _Unreadable:
        return float("inf")


def _value(cell: str) -> object:
    """A list or an object may be written as JSON, or as pandas writes it."""
    cell = cell.strip()
    if cell.startswith(("[", "{")):
        for decode in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return decode(cell)
    return cell or None
