"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Literal, NamedTuple

from raytrain.data.formats.cells import decode_cell
from raytrain.data.formats.jsonl import MOST_LINE_BYTES
from raytrain.data.formats.text import Fault, Rows, lines_of
from raytrain.data.records import CHAT_FIELDS, EXTRACTION_VALUES, field_names, text_fields
from raytrain.errors import UserError, folded
from raytrain.job import SPAN_TASKS, Data, Job
from raytrain.storage.paths import AnyPath

_DELIMITERS = {None: ",\t;|", "csv": ",;\t|", "tsv": "\t"}
_HEADER_WITHIN_LINES = 20
_MOST_WATCHED = 10_000
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+\s*")
_ESCAPED_QUOTE = re.compile(r'(^|\t)"[^\t]*""[^\t]*"(\t|\r?$)')

_Cells = Iterator[tuple[int, dict[str, str] | Fault]]


class Header(NamedTuple):
    line: int
    """0 where the job names the columns."""
    delimiter: str
    names: list[str]
    is_spaced: bool
    """Whether a space follows each delimiter. If not, a space at a cell's start is part of its text."""


class _Record(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


class _Unreadable(UserError):
    pass


def read_table(path: AnyPath, job: Job) -> Rows:
    data, fields = job.data, job.data.fields
    texts = {*text_fields(job)} - {*(EXTRACTION_VALUES if job.task in SPAN_TASKS else ())} | {
        *(data.token_columns or ())
    }
    nested = {name.partition(".")[0] for name in field_names(job) if "." in name}
    chats = (*CHAT_FIELDS, "tools") if job.task == "causal_lm" else ()
    values = {fields.label, fields.choices, *EXTRACTION_VALUES, *nested, *chats} - texts
    # A table cannot tell an empty text from none.
    optional = {fields.context, fields.question, fields.target} & texts
    header = _find_header(path, data, {*values, *texts, *field_names(job), "input"})
    has_decimal_commas = header.delimiter == ";" and job.task == "regression"
    rows = read_cells(path, data, header)
    if job.task == "classification" and data.quotes is None and fields.label in header.names:
        rows = _without_swallowed(rows, path, header, fields.label)
    for line, row in rows:
        if isinstance(row, Fault):
            yield line, row
            continue
        record: dict[str, object] = {**row, **{name: decode_cell(row[name]) for name in values & row.keys()}}
        record |= {name: None for name in optional if row.get(name) == ""}
        if has_decimal_commas and _DECIMAL_COMMA.fullmatch(label := row.get(fields.label, "")):
            record[fields.label] = label.strip().replace(",", ".")
        elif data.label_separator and record.get(fields.label, "") is None:
            record[fields.label] = ""
        yield line, record


def _without_swallowed(rows: _Cells, path: AnyPath, header: Header, field: str) -> _Cells:
    """Two stray quotes make one valid cell of the rows between them. It shows in the labels that its lines have."""
    labels, suspects, column = set[str](), list[tuple[int, set[str]]](), header.names.index(field)
    for line, row in rows:
        yield line, row
        if isinstance(row, Fault) or max(len(labels), len(suspects)) > _MOST_WATCHED:
            continue
        labels.add(row[field])
        if "\n" in (joined := header.delimiter.join(row.values())):
            inner = [each.split(header.delimiter) for each in joined.splitlines() if each]
            if len(inner) > 1 and all(len(cells) == len(header.names) for cells in inner):
                suspects.append((line, {cells[column] for cells in inner}))
    for line, own in suspects:
        if own <= labels - {""}:
            raise _two_readings(path, line)


def _two_readings(path: AnyPath, line: int) -> UserError:
    return UserError(
        f"{path}:{line}: a quote opens a cell that takes in lines which look like rows; "
        "set data.quotes=true if it is one cell, or data.quotes=false if quotes are plain characters"
    )


def read_cells(path: AnyPath, data: Data, header: Header) -> _Cells:
    names = [plain_name(name) for name in header.names if name]
    quoted = data.quotes if data.quotes is not None else header.delimiter != "\t" or _is_quoted(path, data, header)
    longest = 2 * max(map(len, names), default=0) + 8
    for line, _, cells in _records(path, data, header, quoted=quoted):
        own = [plain_name(cell) for cell in cells if cell] if max(map(len, cells)) <= longest else []
        if len(names) > 1 and own == names:
            yield line, Fault("the line repeats the header", header.delimiter.join(cells), is_left_out=True)
        elif len(names) > 1 and sorted(own) == sorted(names):
            raise UserError(f"{path}:{line}: a second header has the columns in another order; keep the files apart")
        elif _fits(cells, header):
            yield line, dict(zip(header.names, cells, strict=False))
        else:
            named = f"the header on line {header.line}" if header.line else "data.columns"
            cause = f"the row has {len(cells)} cells, but {named} has {len(header.names)}"
            yield line, Fault(cause, header.delimiter.join(cells))


def possible_headers(path: AnyPath, data: Data) -> Iterator[Header]:
    """Each of the first lines, cut at each delimiter."""
    csv.field_size_limit(MOST_LINE_BYTES)
    lines = list(islice(lines_of(path, data.encoding), _HEADER_WITHIN_LINES))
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


def plain_name(name: str) -> str:
    return "_".join(folded(name).strip('\ufeff"').split())


def _find_header(path: AnyPath, data: Data, wanted: Collection[str]) -> Header:
    """The line with the most of the job's fields, or else the first of the widest lines."""
    headers = list(possible_headers(path, data))
    if data.columns:
        fitting = [header.delimiter for header in headers if len(header.names) == len(data.columns)]
        return Header(0, max(fitting, key=fitting.count, default=headers[0].delimiter), data.columns, is_spaced=False)
    spelled = {plain_name(name): name for name in sorted(wanted)}
    for header in headers:
        header.names[:] = [name if name in wanted else spelled.get(plain_name(name), name) for name in header.names]

    def fit(header: Header) -> tuple[int, int]:
        known = len(set(wanted).intersection(header.names))
        return known, 0 if known else min(sum(map(bool, header.names)), 2)

    header = max(headers, key=fit)
    if repeated := [name for name in sorted(wanted) if header.names.count(name) > 1]:
        raise UserError(f"{path}:{header.line}: two columns are named '{repeated[0]}'")
    return header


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


def _fits(cells: list[str], header: Header) -> bool:
    return len(cells) >= len(header.names) and not any(map(str.strip, cells[len(header.names) :]))


def _is_quoted(path: AnyPath, data: Data, header: Header) -> bool:
    """Some TSV files quote their cells, and in others a quote is just a character."""
    names = islice(lines_of(path, data.encoding), max(header.line - 1, 0), header.line)
    if any(line.startswith('"') and '"\t"' in line for line in names):  # Its writer quotes every text.
        return True
    broken, has_escapes = set(), False
    for line, _, cells in _records(path, data, header, quoted=False):
        has_escapes = has_escapes or bool(_ESCAPED_QUOTE.search("\t".join(cells)))
        if not _fits(cells, header):
            broken.add(line)
    misfits = swallowing = 0
    try:
        for line, last_line, cells in _records(path, data, header, quoted=True):
            misfits += not _fits(cells, header)
            if last_line > line and len(cells) > 1 and len(broken & {*range(line, last_line + 1)}) < last_line - line:
                swallowing = swallowing or line  # Two or more of its lines would be whole rows by themselves.
    except _Unreadable:
        return False
    if swallowing and (has_escapes or misfits < len(broken)):
        raise _two_readings(path, swallowing)
    return not swallowing and misfits <= len(broken)
