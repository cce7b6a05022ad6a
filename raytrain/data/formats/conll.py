"""One token to a line. CoNLL has a blank line between sentences, and a table has a column that names them."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from raytrain.data.formats.jsonl import MOST_LINE_BYTES, TOO_LONG, decode_line
from raytrain.data.formats.text import Fault, Rows, lines_of
from raytrain.errors import RowError, UserError
from raytrain.job import Data
from raytrain.storage.paths import AnyPath

TAG = re.compile(r"O|[BIESLUM][-_].+")
_BARE_TAG = re.compile(r"\S+")
_NUMBER = re.compile(r"\d+([-.]\d*)?")
_COMMENT = re.compile(r"# \S+ .*|#\s.*=.*")
_SENTENCES_SAMPLED = 200


class _Line(NamedTuple):
    number: int
    text: str
    cells: list[str]


def read_conll(path: AnyPath, data: Data) -> Rows:
    sample = _sample(path, data)
    if not data.conll_columns and (other := _other_columns(sample)):
        raise UserError(
            f"{path}:{sample[0][0].number}: {other[1]}; say which columns have the token and the tag, "
            f"as in data.conll_columns=[{other[0][0]},{other[0][1]}]"
        )
    token, tag = (column - 1 for column in data.conll_columns or (1, 0))
    tags = _column(sample, tag)
    is_bare = (data.conll_columns or _are_tags(tags)) and {*filter(TAG.fullmatch, tags)} == {"O"} != {*tags}
    form, least = _BARE_TAG if is_bare else TAG, max(token, tag, 1) + 1
    for sentence in _sentences(path, data):
        if bad := next(
            (line for line in sentence if len(line.cells) < least or not form.fullmatch(line.cells[tag])), None
        ):
            cause = "a token and a tag such as O or B-person should be on the line; data.conll_columns says where"
            yield bad.number, Fault(cause, bad.text)
        else:
            yield sentence[0].number, {"tokens": _column([sentence], token), "tags": _column([sentence], tag)}


def guess_columns(path: AnyPath, data: Data) -> tuple[list[int], str] | None:
    """`data.conll_columns` and the reason for it, if the file needs it."""
    return _other_columns(_sample(path, data))


def _sample(path: AnyPath, data: Data) -> list[list[_Line]]:
    return list(islice(_sentences(path, data), _SENTENCES_SAMPLED))


def _sentences(path: AnyPath, data: Data) -> Iterator[list[_Line]]:
    lines = ((number, line.strip(" \t\r\n")) for number, line in enumerate(lines_of(path, data.encoding), 1))
    for is_sentence, own in groupby(lines, lambda each: bool(each[1]) and not each[1].startswith("-DOCSTART-")):
        size, sentence = 0, list[_Line]()
        for number, line in own if is_sentence else ():
            if (size := size + len(line)) > MOST_LINE_BYTES:
                raise UserError(f"{path}:{number}: {TOO_LONG}")
            cells = [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else [*filter(None, line.split(" "))]
            is_comment = not sentence and line[0] == "#" and not TAG.fullmatch(cells[-1])
            if not (is_comment and (_COMMENT.fullmatch(line) or "\t[" in line)):
                sentence.append(_Line(number, line, cells))
        if sentence:
            yield sentence


def _column(sentences: Sequence[Sequence[_Line]], index: int) -> list[str]:
    return [line.cells[index] for sentence in sentences for line in sentence if len(line.cells) > index]


def _are_tags(values: Sequence[str]) -> bool:
    """Bare types are told from words by the many `O` among them."""
    return sum(bool(TAG.fullmatch(value)) for value in values) > len(values) / 4


def _are_ids(sample: Sequence[Sequence[_Line]], index: int) -> bool:
    """Of the tokens, or of their sentences."""
    values, long = _column(sample, index), [sentence for sentence in sample if len(sentence) > 2]
    are_numbers = sum(bool(_NUMBER.fullmatch(value)) for value in values) > 0.9 * len(values)
    return are_numbers or (bool(long) and all(len({*_column([sentence], index)}) == 1 for sentence in long))


def _other_columns(sample: Sequence[Sequence[_Line]]) -> tuple[list[int], str] | None:
    widths = sorted(len(line.cells) for sentence in sample for line in sentence)
    columns = [_column(sample, index) for index in range(widths[len(widths) // 2] if widths else 0)]
    tagged = [index for index, values in enumerate(columns) if _are_tags(values)]
    numbers = [index for index in range(len(columns)) if _are_ids(sample, index)]
    token = next((index for index in range(len(columns)) if index not in (*tagged, *numbers)), None)
    if token is None or not tagged:
        return None
    tag = tagged[-1]
    if tag - 1 in tagged:  # GermEval's last column has only the spans that lie within others.
        outer, inner = ({value[2:] for value in columns[index]} for index in (tag - 1, tag))
        tag -= bool(token and inner <= outer and columns[tag].count("O") > columns[tag - 1].count("O"))
    if token:
        return [
            token + 1,
            tag + 1,
        ], f"the first column holds {'numbers or ids' if 0 in numbers else 'tags'}, not the tokens"
    return ([1, tag + 1], "the last column does not hold the tags") if tag < len(columns) - 1 else None


def as_sentences(path: AnyPath, rows: Rows, names: Sequence[str]) -> Rows:
    """Rows of one token each, joined while their sentence's id stays the same or is empty."""
    current, first = None, 0
    tokens, tags = list[str](), list[object]()
    for number, row in rows:
        if isinstance(row, Fault) and row.is_left_out:
            yield number, row
            continue
        try:
            sentence, token, tag = _token(row, names)
        except RowError as error:  # Skipping it would leave a hole in a sentence.
            raise UserError(f"{path}:{number}: {error}") from None
        if sentence not in (None, "", current):
            if tokens:
                yield first, {"tokens": tokens, "tags": tags}
            current, first, tokens, tags = sentence, number, [], []
        if current is None:
            raise UserError(f"{path}:{number}: the field '{names[0]}' is missing or empty; data.token_columns names it")
        tokens.append(str(token))
        tags.append(int(tag) if isinstance(tag, str) and tag.isdecimal() else tag)
    if tokens:
        yield first, {"tokens": tokens, "tags": tags}


def _token(row: str | dict[str, object] | Fault, names: Sequence[str]) -> list[object]:
    if isinstance(row, Fault):
        raise RowError(row.reason)
    record = decode_line(row.encode(errors="surrogatepass"))[0] if isinstance(row, str) else row
    if missing := [name for name in names[1:] if record.get(name) in (None, "")]:
        raise RowError(f"the field '{missing[0]}' is missing or empty; data.token_columns names it")
    return [record.get(name) for name in names]
